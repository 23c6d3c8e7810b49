import json
from pathlib import Path

import pytest

import opreg
from opreg.tuning import offline


def test_tune_a_gradient_then_show_plot_merge_and_prune(shell):
    line = "tune my_ops.py:shift float32[50,70] by=2 --gradient --trials 3 --log a.jsonl --json"
    report = json.loads(shell(line))
    shown = json.loads(shell("logs show a.jsonl --json"))
    assert report["trials"] == sum(search["trials"] for search in shown) == 3
    assert report["seconds"] in [search["seconds"] for search in shown]
    shell("logs plot a.jsonl -o a.svg")
    assert "<svg" in Path("a.svg").read_text()

    newer = '{"format": 9}\n'
    Path("b.jsonl").write_text(newer)
    records = map(json.loads, Path("a.jsonl").read_text().splitlines())
    Path("sorted.jsonl").write_text("\n".join(json.dumps(r, sort_keys=True) for r in records))
    shell("logs merge a.jsonl sorted.jsonl -o b.jsonl")
    assert Path("b.jsonl").read_text() == Path("a.jsonl").read_text() + newer
    assert f"has {sum(search['decided'] for search in shown)}" in shell("logs prune b.jsonl")
    assert Path("b.jsonl").read_text().endswith(newer)
    winners = lambda searches: [search["knobs"] for search in searches if search["decided"]]
    assert winners(json.loads(shell("logs show b.jsonl --json"))) == winners(shown) != []


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_mistakes_are_one_line_and_lose_nothing(shell):
    mine = Path("my_ops.py").read_text()
    assert "absent.jsonl" in shell.refuses("logs show absent.jsonl")
    assert "absent.jsonl" in shell.refuses("logs prune absent.jsonl")
    assert "none" in shell.refuses("logs prune none") and not Path("none").exists()
    assert "not a tuning log" in shell.refuses("logs prune my_ops.py")
    assert "absent.jsonl" in shell.refuses("tune relu float32[8] --logs absent.jsonl")
    assert "trials" in shell.refuses("tune relu float32[8] --trials 0")
    assert Path("my_ops.py").read_text() == mine and not Path("absent.jsonl").exists()


def test_a_gpu_bundles_results_become_records_unless_emulated(shell):
    target, spec = opreg.Target("cuda", emulate=True), opreg.Spec((1 << 16,))
    ((ticket, built),) = offline.candidates(opreg.ops.relu, spec, target=target, limit=3)
    assert len({executable.program.steps[0].module.source for _, executable in built}) == 3
    timings = [
        {"knobs": knobs, "ok": ok, "error": None, "seconds": [seconds] * 7}
        for (knobs, _), ok, seconds in zip(built, (True, True, False), (3, 2, 1), strict=True)
    ]
    results = {"format": "opreg-gpu-results", "version": 1, "emulated": True}
    results["device"] = {"name": "Some GPU", "arch": ticket["family"]}
    results["tuning"] = [{"ticket": ticket, "candidates": timings}]
    Path("results.json").write_text(json.dumps(results))
    assert "emulator" in shell.refuses("logs merge results.json -o gpu.jsonl")

    Path("results.json").write_text(json.dumps(results | {"emulated": False}))
    shell("logs merge results.json -o gpu.jsonl")
    assert "had 3 records, and has 3" in shell("logs merge results.json -o gpu.jsonl")
    (kernel,) = opreg.compile(opreg.ops.relu, spec, target=target, logs="gpu.jsonl").kernels
    assert kernel.knobs == built[1][0] and "Some GPU" in kernel.record
