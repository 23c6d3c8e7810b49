"""What only a repeated call on a GPU gets: shortcuts, and graphs of long loops."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import opreg
from opreg import Spec, Target
from opreg.interop.torch import calls, library, shortcuts
from opreg.runtime.cuda import device_call, driver, plan, tape

STEPS = 12


def compiled(fn, *specs):
    return opreg.compile(fn, *specs, target=Target("cuda", arch=driver.default_arch()))


def doubling():
    """Return a scan whose result shows the order of its steps. It needs no workspace."""
    fn = lambda xs: opreg.scan(lambda c, x: (2 * c + x,) * 2, np.ones(3, "int64"), xs)[1]
    return compiled(fn, Spec(("steps", 3), "int64"))


def doubled(xs):
    rows = [1]
    for x in xs:
        rows.append(2 * rows[-1] + x)
    return np.stack(rows[1:])


def sequence(rng, steps=STEPS):
    return rng.integers(-9, 9, (steps, 3))


def test_a_scan_is_right_at_new_and_at_old_addresses_on_any_stream(gpu, rng):
    exe, arrays = doubling(), [gpu.put(sequence(rng)) for _ in range(4)]
    for source, target in [(0, 1), (0, 1), (0, 2), (3, 1), (0, 1), (3, 1), (3, 1)]:
        fresh = gpu.put(xs := sequence(rng))
        with gpu.side():
            arrays[source][...] = fresh
            exe(arrays[source], out=arrays[target])
        assert_array_equal(gpu.get(arrays[target]), doubled(xs))


def test_addresses_that_come_again_get_one_graph_but_not_in_a_capture(mocked_torch, mock, rng):
    exe, xs = doubling(), sequence(rng)
    given, out = mocked_torch.put(xs), mocked_torch.put(xs)
    for _ in range(4):
        exe(given, out=out)
    names = ("cuLaunchKernelEx", "cuGraphInstantiateWithFlags", "cuGraphLaunch")
    assert [mock.calls[name] for name in names] == [STEPS, 1, 3]
    replay = mocked_torch.captured(lambda: exe(given, out=out))[1]
    given[...] = mocked_torch.put(xs := sequence(rng))
    replay()
    assert_array_equal(mocked_torch.get(out), doubled(xs))


def test_no_python_runs_between_the_steps_at_new_addresses(mocked_torch, rng):
    exe, kept = doubling(), []

    def lines_run(steps):
        kept.append(exe(given := mocked_torch.put(sequence(rng, steps))))
        kept.append(exe(given))
        lines = []

        def trace(frame, event, _):
            if frame.f_globals["__name__"] in (plan.__name__, tape.__name__, driver.__name__):
                lines.append(frame.f_lineno)
                return trace

        sys.settrace(trace)
        try:
            kept.append(exe(given))
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_run(STEPS) == lines_run(3 * STEPS) > 0


def test_graphs_and_recordings_are_bounded(mocked_torch, mock, rng, monkeypatch):
    monkeypatch.setattr(tape, "MOST_IN_GRAPHS", 2 * STEPS)
    exe, xs = doubling(), sequence(rng)
    given, *outs = [mocked_torch.put(xs) for _ in range(5)]
    for out in outs:
        for _ in range(3):
            exe(given, out=out)
        assert_array_equal(mocked_torch.get(out), doubled(xs))
    assert [handle.kind for handle in mock.handles.values()].count("ready") <= 2
    assert mock.calls["cuGraphExecDestroy"]
    monkeypatch.setattr(plan, "_LONGEST_TAPE", 5)
    monkeypatch.setattr(plan, "_MOST_RECORDED", 20)
    for xs in (sequence(rng, 17), sequence(rng, 23)) * 2:
        assert_array_equal(mocked_torch.get(exe(mocked_torch.put(xs))), doubled(xs))


def test_threads_share_a_scan(mocked_torch, rng):
    exe = doubling()

    def work(xs):
        given, out = mocked_torch.put(xs), mocked_torch.put(xs)
        return [mocked_torch.get(exe(given, out=out)) for _ in range(3)]

    jobs = [sequence(rng) for _ in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for xs, results in zip(jobs, pool.map(work, jobs), strict=True):
            assert_array_equal(results, [doubled(xs)] * 3)


def test_a_launch_that_fails_raises_and_stops_the_rest(mocked_torch, mock, rng):
    exe, given = doubling(), mocked_torch.put(sequence(rng))
    kept = exe(given)
    for handle in mock.handles.values():
        if handle.kind == "function":
            handle.device = 1
    mock.calls.clear()
    for _ in range(2):
        with pytest.raises(opreg.TargetError, match="^<lambda>: cuLaunchKernelEx.*INVALID_HANDLE"):
            exe(given)
    assert mock.calls["cuLaunchKernelEx"] == 2 and kept is not None


def test_a_repeated_call_skips_the_checks_only_where_they_would_pass(mocked_torch, monkeypatch):
    exe = compiled(lambda x, scale: x * scale + 1, Spec(("n",)), 0.5)
    x = mocked_torch.put(values := np.arange(9, dtype="float32"))
    exe(x[:8], 1.0), exe(x[:8], 1.0)
    with monkeypatch.context() as patch:
        patch.setattr(device_call, "call", None)
        assert_array_equal(mocked_torch.get(exe(x[:8], 2.0)), values[:8] * 2 + 1)
        assert_array_equal(mocked_torch.get(exe(x[1:], -3.0)), values[1:] * -3 + 1)
    wide = mocked_torch.put(np.arange(16, dtype="float32"))
    assert_array_equal(mocked_torch.get(exe(wide[::2], 1.0)), values[:8] * 2 + 1)
    assert_array_equal(mocked_torch.get(exe(x[:8]._neg_view(), 1.0)), 1 - values[:8])
    assert_array_equal(mocked_torch.get(exe(x[:8], 3)), values[:8] * 3 + 1)
    assert exe(mocked_torch.put(values[:8], 1), 1.0).get_device() == 1
    with pytest.raises(opreg.DTypeError, match="needs float32"):
        exe(x[:8].double(), 1.0)
    with torch.no_grad():
        exe(x.requires_grad_(), 1.0), exe(x, 1.0)
    with pytest.raises(opreg.DTypeError, match="requires a gradient"):
        exe(x, 1.0)


def test_a_repeated_call_into_out_still_minds_overlaps(mocked_torch):
    exe, x = compiled(lambda x: (x + 1, x[::-1] * 2), Spec((4,))), np.arange(16, dtype="float32")
    for starts in [(0, 4, 8)] * 3 + [(0, 8, 0), (3, 0, 8), (0, 8, 3), (4, 4, 12), (4, 0, 8)]:
        memory, expected = mocked_torch.put(x), x.copy()
        source, first, second = (slice(start, start + 4) for start in starts)
        expected[first], expected[second] = x[source] + 1, x[source][::-1] * 2
        exe(memory[source], out=(memory[first], memory[second]))
        assert_array_equal(mocked_torch.get(memory), expected)
        assert memory._version
    with pytest.raises(opreg.ShapeError, match="overlap each other"):
        exe(memory[:4], out=(memory[4:8], memory[7:11]))
    with pytest.raises(opreg.ShapeError, match="needs shape"):
        exe(memory[:4], out=(memory[4:8], memory[8:11]))


def test_autograd_on_a_gpu_skips_the_dispatcher_and_then_the_checks(mocked_torch, monkeypatch):
    x = mocked_torch.put(values := np.arange(9, dtype="float32")).requires_grad_()
    for module in (calls, library, shortcuts):
        monkeypatch.setattr(module, "PLAIN", {type(x), torch.Tensor})
    monkeypatch.setattr(library, "node", None)
    fn = opreg.jit(lambda x, scale: x * x * scale)
    y = fn(x, 1.0)
    with torch.no_grad():
        y.grad_fn.apply(x), y.grad_fn.apply(x)
    monkeypatch.setattr(device_call, "call", None)
    for scale in (2.0, -3.0):
        y = fn(x, scale)
        assert_array_equal(mocked_torch.get(y.detach()), values**2 * scale)
        with torch.no_grad():  # the engine would hand over a tensor that is plainly the CPU's
            assert_array_equal(mocked_torch.get(y.grad_fn.apply(x)[1]), 2 * values**2 * scale)
