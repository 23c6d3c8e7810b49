"""Race opreg's tuner against MetaSchedule, and plot best time against wall time.

Each search is saved as it ends, and the table and the plot cover all that are saved.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import opreg
from benchmarks.tuners import metaschedule
from benchmarks.tuners.workloads import WORKLOADS
from opreg.records import files
from opreg.runtime.cpu.threads import thread_count
from opreg.timing import duration, side_by_side
from opreg.tuning import tune

_SHARE = 0.09  # of MetaSchedule's time, so that the last trial and the final end within a tenth


def race(name: str, trials: int, folder: Path, reuse: bool) -> dict[str, Any]:
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in workload.shapes]
    saved, winner = (folder / f"{name}.metaschedule{suffix}" for suffix in (".json", ".o"))
    if not (reuse and saved.exists()):
        saved.unlink(missing_ok=True)
        with contextlib.redirect_stdout(sys.stderr):
            saved.write_text(json.dumps(metaschedule.tune(workload, inputs, trials, winner)))
        time.sleep(1)  # TVM's threads spin for a while
    curve, elapsed = json.loads(saved.read_text())

    log, start = folder / f"{name}.jsonl", time.time()
    log.unlink(missing_ok=True)
    report = tune(
        workload.opreg,
        *inputs,
        trials=None,
        seconds=_SHARE * elapsed,
        log=log,
        logs="none",
        progress=False,
    )
    best: dict[object, float] = {}
    ours = []
    for record in files.read(log).records:
        if record.seconds and record.is_whole and not record.is_final:
            ours.append((record.time - start, record.seconds))
        elif record.seconds and not record.is_final:
            best[record.task] = min(record.seconds, best.get(record.task, np.inf))
            if len(best) == len(report.kernels):
                ours.append((record.time - start, sum(best.values())))

    theirs = metaschedule.loader(workload, inputs)(winner)
    tuned = opreg.compile(workload.opreg, *inputs, logs=[log, "none"])
    default = opreg.compile(workload.opreg, *inputs, logs="none")
    out = tuned(*inputs)
    np.testing.assert_allclose(theirs().numpy(), out, rtol=1e-3, atol=1e-3)
    calls = {
        "MetaSchedule": theirs,
        "opreg": lambda: tuned(*inputs, out=out),
        "untuned": lambda: default(*inputs, out=out),
    }
    return {
        "threads": thread_count(),
        "winners": side_by_side(calls, 4, rounds=9),
        "MetaSchedule": {"trials": len(curve), "elapsed": elapsed, "curve": curve},
        "opreg": {"trials": report.trials, "elapsed": report.elapsed, "curve": ours},
    }


def summarise(folder: Path) -> str:
    """Write the table and the plot of the results in `folder`, and return the table."""
    saved = {name: folder / f"{name}.json" for name in WORKLOADS}
    results = {name: json.loads(path.read_text()) for name, path in saved.items() if path.exists()}
    lines = ["| workload | MetaSchedule | opreg | opreg untuned | speed | share of its time |"]
    lines.append("|---" * 6 + "|")
    figure = Figure((4.5 * len(results), 3.6), layout="constrained")
    row = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (name, result) in zip(row, results.items(), strict=True):
        winners, cells = result["winners"], []
        for tuner in ("MetaSchedule", "opreg"):
            run = result[tuner]
            cells += [
                f"{duration(winners[tuner])} ({run['trials']} trials, {run['elapsed']:.1f} s)"
            ]
            best = list(itertools.accumulate((1e3 * t for _, t in run["curve"]), min))
            moments = [moment for moment, _ in run["curve"]]
            if best:  # a very short search may end before each kernel has been timed
                axes.step([*moments, run["elapsed"]], [*best, best[-1]], where="post", label=tuner)
        speed = winners["MetaSchedule"] / winners["opreg"]
        share = result["opreg"]["elapsed"] / result["MetaSchedule"]["elapsed"]
        cells += [duration(winners["untuned"]), f"{speed:.2f}x", f"{share:.0%}"]
        lines.append(f"| {name} | {' | '.join(cells)} |")
        axes.set(title=name, xlabel="wall time, s", ylabel="best, ms", xlim=(0, None), yscale="log")
        axes.legend()
    figure.savefig(folder / "tuners.png")
    (folder / "tuners.md").write_text(table := "\n".join(lines) + "\n")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuners", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--trials", type=int, default=256, help="MetaSchedule's trials")
    parser.add_argument("--output", type=Path, default=Path("build/tuners"), help="a folder")
    parser.add_argument("--reuse", action="store_true", help="keep MetaSchedule's saved searches")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}")
    folder = arguments.output
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["OPREG_CACHE_DIR"] = cache  # opreg too builds every candidate
        for name in arguments.names or WORKLOADS:
            result = race(name, arguments.trials, folder, arguments.reuse)
            (folder / f"{name}.json").write_text(json.dumps(result))
            print(summarise(folder), flush=True)


if __name__ == "__main__":
    main()
