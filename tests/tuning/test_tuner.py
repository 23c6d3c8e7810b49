import json

import numpy as np
import pytest

import opreg
from opreg import Spec, ops
from opreg.records import files
from opreg.tuning import campaign
from opreg.tuning.job import Job, Place, TuningError
from opreg.tuning.programs import Programs
from opreg.tuning.worker import Worker

X = Spec((4096,), "float32")


def lines(log, *statuses):
    records = map(json.loads, log.read_text().splitlines())
    return [record for record in records if record["status"] in statuses]


def test_faulty_candidates_cost_a_trial_each_and_never_win(planted, tmp_path, rng, capsys):
    wave = planted(["slow", "crash", "hang", "wrong", "illegal", "decline", "fast", "twin"])
    log, x = tmp_path / "log.jsonl", rng.standard_normal(4096, np.float32)
    log.touch()
    jitted = opreg.jit(wave, logs=log)
    assert jitted.compiled(x).kernels[0].knobs == {"how": "slow"}

    report = opreg.tune(wave, X, log=log, timeout=4)
    errors = {record["knobs"]["how"]: record["error"] for record in lines(log, "failed")}
    reasons = {"crash": "Segmentation", "hang": "stopped after 4 s", "wrong": "wrong answer"}
    reasons |= {"illegal": "schedule failed", "decline": "not today"}
    assert errors.keys() == reasons.keys() and all(reasons[k] in errors[k] for k in errors)
    first, twin = lines(log, "trial")
    assert first["seconds"] == twin["seconds"] and report.trials == 7
    assert report.kernels[0].knobs == first["knobs"] and "gain" in capsys.readouterr().out

    assert jitted.compiled(x).kernels[0].knobs == first["knobs"]
    assert "(tuned)" in jitted.compiled(x).explain()
    np.testing.assert_allclose(jitted(x), 2 * np.exp(np.tanh(x[::-1])), rtol=1e-5)

    before = log.read_bytes()  # the space is used up, and the crash and the hang are not repeated
    assert opreg.tune(wave, X, log=log).kernels == report.kernels and log.read_bytes() == before


def test_a_wrong_default_loses_to_a_slower_candidate(planted, tmp_path):
    report = opreg.tune(planted(["wrong", "slow"]), X, log=tmp_path / "log")
    assert report.kernels[0].knobs == {"how": "slow"}


def test_it_is_an_error_if_every_trial_fails(planted, tmp_path):
    with pytest.raises(TuningError, match="every trial .* failed.*Segmentation"):
        opreg.tune(planted(["slow", "fast"], everywhere="crash"), X, log=tmp_path / "log")


def test_an_interrupted_search_resumes(tmp_path, monkeypatch):
    log, append, spec = tmp_path / "log", files.append, Spec((40, 100), "float32")

    def interrupted(path, records):
        append(path, records)
        if len(lines(log, "trial")) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "append", interrupted)
        opreg.tune(ops.relu, spec, trials=5, log=log)
    assert "no winner yet" in opreg.compile(ops.relu, spec, logs=log).explain()
    assert opreg.tune(ops.relu, spec, trials=5, log=log).trials == 5
    assert len({str(record["knobs"]) for record in lines(log, "default", "trial")}) == 6
    assert len(lines(log, "winner")) == 1


def test_a_kernel_that_time_did_not_reach_is_unfinished(tmp_path):
    specs = Spec((24, 24)), Spec((24, 24))
    report = opreg.tune(ops.matmul, *specs, seconds=1e-9, log=tmp_path / "log", seed=np.int64(1))
    missed = [kernel.row()[-1] for kernel in report.kernels if kernel.seconds is None]
    assert report.trials == 1 and set(missed) == {"unfinished"}


def test_a_trial_that_outlasts_the_run_is_dropped_and_comes_first_in_the_next(
    planted, tmp_path, monkeypatch
):
    wave, log, requests = planted(["slow", "fast", "twin"]), tmp_path / "log", []
    request = Worker.request

    def watched(self, *call, within):
        requests.append(outcome := request(self, *call, within=within))
        return outcome

    monkeypatch.setattr(Worker, "request", watched)
    monkeypatch.setattr(campaign, "_GRACE", -1e9)
    for made in (1, 2):
        assert opreg.tune(wave, X, seconds=1000, log=log, progress=False).trials == made
        assert any(outcome.late for outcome in requests) and not lines(log, "failed")


def test_each_kernel_alone_gets_what_the_whole_function_would_give_it(rng):
    a, b = rng.standard_normal((2, 24, 24), np.float32)
    workload = Programs(Job(lambda a: ops.relu(a @ b) @ b, (a,), opreg.Target())).workload(Place())
    last = len(workload.whole.kernels) - 1
    (result,) = workload.reference(last).call_flat(workload.operands(last, [a]))
    assert last > 0
    np.testing.assert_allclose(result.reshape(24, 24), np.maximum(a @ b, 0) @ b, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trials": 0}, "trials must be"),
        ({"trials": None}, "needs a limit"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"seed": [1]}, "seed must be"),
        ({"timeout": -1}, "timeout must be"),
        ({"log": "absent/log"}, "folder that exists"),
        ({"log": "notes.txt"}, "not a tuning log"),
        ({"log": "none"}, "only for logs="),
        ({"logs": "absent"}, "cannot read"),
        ({"target": opreg.Target("cuda", emulate=True)}, "emulator"),
        ({"spec": Spec(("batch",))}, "size for the extent 'batch'"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*skipped")
def test_bad_arguments_are_refused_and_write_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(opreg.OpregError, match=message):
        opreg.tune(ops.relu, arguments.pop("spec", X), **arguments)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
