import json

import attrs
import numpy as np
import pytest

import opreg
from opreg import Spec, dsl, ops
from opreg.records import files
from opreg.transforms import temporaries
from opreg.tuning import profiles, tuner, verdicts
from opreg.tuning.job import Job, Place
from opreg.tuning.programs import Programs
from opreg.tuning.verdicts import disagreement

X = Spec((80, 512))


@opreg.register
def smear(x):
    dear = dsl.compute(x.shape, lambda *at: dsl.exp(dsl.tanh(x[at])), name="dear")
    k, shape = dsl.reduce_axis(64), (x.shape[0] - 63, *x.shape[1:])
    return dsl.compute(shape, lambda i, *at: dsl.sum(dear[(i + k, *at)], axis=k), name="total")


def value_of(executable, name):
    return next((d.value, d.source) for d in executable.decisions if d.name == name)


def test_a_bad_structure_is_mended_resumed_and_used(tmp_path, rng):
    log, job = tmp_path / "log", Job(smear, (X,), opreg.Target(), start={"inline": "inlined"})
    report = tuner.search(job, tuner.budget_of(2, None), log, progress=False)
    assert report.structures[0].knobs == {"inline:dear": "stored"} and report.trials == 2
    assert report.seconds < report.default_seconds and "the function" in str(report)
    before = log.read_bytes()
    assert tuner.search(job, tuner.budget_of(2, None), log, progress=False).trials == 2
    assert log.read_bytes() == before

    near = opreg.compile(smear, Spec((90, 500)), logs=log)
    assert value_of(near, "inline:dear") == ("stored", "tuned") and "log:" in near.explain()
    x = rng.standard_normal((90, 500), "float32")
    windows = np.lib.stride_tricks.sliding_window_view(np.exp(np.tanh(x.astype(float))), 64, 0)
    np.testing.assert_allclose(near(x), windows.sum(-1), rtol=1e-5)
    assert "distant shapes" in opreg.compile(smear, Spec((80, 16)), logs=log).record
    pinned = opreg.compile(smear, X, logs=log, decisions={"inline:dear": "inlined"})
    assert value_of(pinned, "inline:dear") == ("inlined", "chosen") and "pins" in pinned.record
    assert "no such choice" not in near.record
    log.write_text(log.read_text().replace('"stored"', '"kept"'))
    assert "no such choice as inline:dear='kept'" in opreg.compile(smear, X, logs=log).record


def test_a_wrong_structure_costs_a_trial_and_pins_are_left_alone(tmp_path, monkeypatch):
    def doubled(stage, order, in_order=temporaries._in_order):
        return attrs.evolve(in_order(stage, order), body=opreg.ir.apply("add", *[stage.body] * 2))

    monkeypatch.setattr(temporaries, "_in_order", doubled)
    pins = {"inline": "stored", "fuse": "fused", "rule": "first that fits"}
    fn = opreg.jit(smear, decisions=pins)
    report = opreg.tune(fn, Spec((64, 40, 3)), trials=2, log=tmp_path / "log", progress=False)
    (search,) = report.structures
    assert not search.knobs and "wrong answer" in "".join(search.failures)
    (failed,) = [r for r in files.read(tmp_path / "log").records if r.status == "failed"]
    assert list(failed.knobs) == ["layout:dear"]


def test_rounding_may_tip_a_few_integers_of_a_whole_function_by_one():
    expected = np.arange(1000).astype("uint8")
    few, many, far = expected.copy(), expected + 1, expected.copy()
    few[5], far[5] = 4, 7
    assert disagreement(few, expected, 1, {"float32"}) is None and disagreement(few, expected, 1)
    assert all(disagreement(got, expected, 1, {"float32"}) for got in (many, far))


def test_a_function_with_nothing_to_compute_has_nothing_to_record(tmp_path):
    report = opreg.tune(lambda x: ops.softmax(x + 1), Spec((0, 5)), log=tmp_path / "log")
    assert report.trials == 0 and not (tmp_path / "log").read_text()


def test_a_kernel_at_its_bound_is_left_alone(tmp_path, monkeypatch):
    assert not verdicts.is_at_bound(0.5, 1) and not verdicts.is_at_bound(2, 1)
    monkeypatch.setattr(verdicts, "_NEAR_BOUND", 1e9)
    report = opreg.tune(ops.relu, X, log=tmp_path / "log", progress=False)
    assert report.trials == 0 and report.kernels[0].decided and "at its bound" in str(report)


def test_knobs_that_win_alone_but_lose_in_their_function_are_not_used(
    planted, tmp_path, monkeypatch
):
    def clock(executable, inputs, held):
        return lambda: [1e-3 * (1 + (executable.kernels[0].knobs["how"] == "fast"))]

    monkeypatch.setattr(profiles, "clock", clock)
    report = opreg.tune(planted(["slow", "fast"]), Spec((4096,)), log=tmp_path / "log")
    finalist = next(r for r in files.read(tmp_path / "log").records if r.status == "finalist")
    assert finalist.gain > 1 and report.kernels[0].decided and not report.kernels[0].knobs


def test_tuning_a_gradient_serves_the_pair_that_pytorch_runs(tmp_path):
    torch = pytest.importorskip("torch")
    layer, log = lambda x, w: ops.tanh(x @ w) * x, tmp_path / "log"
    specs = Spec((96, 256)), Spec((256, 256))
    programs = Programs(Job(opreg.backprop(layer), (*specs, specs[0]), opreg.Target()))
    (residual,) = programs.decisions(Place("pair"))
    other = next(option for option in residual.options if option != residual.value)
    saved = ((residual.name, json.dumps(other)),)
    won = {"status": "winner", "seconds": 1.0, "default_seconds": 2.0}
    pair = programs.survey(Place("pair")).whole.blank
    files.append(log, [attrs.evolve(pair, knobs={residual.name: other}, **won)])
    for part in ("forward", "backward"):
        blank = programs.survey(Place(part, saved)).whole.blank
        files.append(log, [attrs.evolve(blank, knobs={"fuse": "apart"}, **won)])

    fn = opreg.jit(layer, logs=log)
    x, w = (torch.randn(s.shape).mul_(0.1).requires_grad_() for s in specs)
    y = fn(x, w)
    ours = torch.autograd.grad(y.sum(), (x, w))
    torch.testing.assert_close(ours, torch.autograd.grad(((x @ w).tanh() * x).sum(), (x, w)))
    forward = y.grad_fn.call[0]
    (backward,) = forward._gradients.values()
    assert value_of(fn.compiled(x, w), residual.name) == (other, "tuned")
    assert "log:2" in forward.executable.record and "log:3" in backward.executable.record
