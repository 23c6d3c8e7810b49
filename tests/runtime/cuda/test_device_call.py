"""Calls on a GPU's arrays. Those that take `gpu` also run on a real one, where there is one."""

import gc
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import Spec, Target, ops
from opreg.backends.cuda import toolchain
from opreg.errors import AllocationError
from opreg.runtime.cuda import driver
from opreg.runtime.cuda.stopwatch import Stopwatch

WEIGHT = np.arange(64, dtype="float32").reshape(8, 8) / 64
SQUARE = Spec((8, 8))


@pytest.fixture(autouse=True)
def quick_collections():
    """Keep `gc.collect` from walking all that earlier tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()


def compiled(fn, *specs):
    return opreg.compile(fn, *specs, target=Target("cuda", arch=driver.default_arch()))


def affine(x, scale):
    return x * scale + 1


def layered(x):
    """Several kernels, with a constant and an intermediate."""
    return (x @ WEIGHT) @ x


def scaler():
    return compiled(affine, Spec(("n",)), 0.5)


def square(rng):
    return rng.standard_normal((8, 8), np.float32)


def test_results_come_back_as_the_kind_that_went_in(gpu, rng):
    x, exe = square(rng), compiled(layered, SQUARE)
    assert exe.program.constants and exe.program.temporaries
    result = exe(given := gpu.put(x))
    assert type(result) is type(given)
    assert_allclose(gpu.get(result), layered(x), atol=1e-5)
    assert_allclose(exe(x), layered(x), atol=1e-5)
    assert_allclose(gpu.get(exe(given.T)), layered(x.T), atol=1e-5)


def test_the_target_is_the_device_of_the_inputs(gpu):
    fn, x = opreg.jit(affine), np.arange(9, dtype="float32")
    assert fn.compiled(gpu.put(x), 2.0).target == Target("cuda", arch=driver.default_arch())
    assert_array_equal(gpu.get(fn.compiled(gpu.put(x), 2.0)(gpu.put(x), 2.0)), x * 2 + 1)


@pytest.mark.parametrize("part", [np.s_[:], np.s_[1:], np.s_[::3], np.s_[:0]], ids=str)
def test_any_view_and_any_number_will_do(gpu, part):
    x, exe = np.arange(1003, dtype="float32"), scaler()
    for scale in (2.0, -0.1, 3, np.float64(5)):
        expected = x[part] * np.float32(scale) + 1
        assert_allclose(gpu.get(exe(gpu.put(x)[part], scale)), expected, 1e-6, 1e-6)


def test_out_may_be_strided_or_overlap_an_input(gpu):
    x, exe = np.arange(64, dtype="float32"), scaler()
    for source, target in [np.s_[:, :], np.s_[1:, :-1], np.s_[:-4, 4:], np.s_[:32, ::2]]:
        memory, expected = gpu.put(x), x.copy()
        expected[target] = x[source] * 2 + 1
        out = memory[target]
        assert exe(memory[source], 2.0, out=out) is out
        assert_array_equal(gpu.get(memory), expected)
    memory = gpu.put(x.reshape(8, 8))
    compiled(lambda x: x.T, SQUARE)(memory, out=memory)
    assert_array_equal(gpu.get(memory), x.reshape(8, 8).T)


def test_outs_may_interleave_but_not_overlap(gpu):
    exe = compiled(lambda x: (x + 1, x * 2), Spec((3,)))
    x, memory = gpu.put(np.float32([1, 2, 3])), gpu.put(np.zeros(6, "float32"))
    with pytest.raises(opreg.ShapeError, match="overlap each other"):
        exe(x, out=(memory[:3], memory[::2]))
    exe(x, out=(memory[::2], memory[1::2]))
    assert_array_equal(gpu.get(memory), [2, 2, 3, 4, 4, 6])


def test_work_follows_what_is_queued_on_a_side_stream(gpu, rng):
    x, exe = square(rng), compiled(layered, SQUARE)
    source, given = gpu.put(x), gpu.put(x * 0)
    exe(given)
    with gpu.side():
        given[...] = source
        result = exe(given)
    assert_allclose(gpu.get(result), layered(x), atol=1e-5)


def test_a_first_call_may_be_captured_and_the_graph_outlives_the_executable(gpu, rng):
    exe, given = compiled(lambda x, s: layered(x) * s, SQUARE, 0.5), gpu.put(square(rng))
    result, replay = gpu.captured(lambda: exe(given, 3.0))
    exe(given, 7.0)
    exe = None
    gc.collect()
    compiled(layered, SQUARE)(square(rng))  # which frees what has been abandoned
    x = square(rng)
    given[...] = gpu.put(x)
    replay()
    assert_allclose(gpu.get(result), layered(x) * 3, atol=1e-4)


def test_loops_replay_their_launches_on_rows_of_any_alignment(gpu):
    def fn(xs):
        halved = lambda x: opreg.while_loop(lambda s: s.max() > 1, lambda s: s / 2, x, 9)
        return opreg.scan(lambda c, x: (halved(c + x),) * 2, xs[0], xs, reverse=True)[1]

    xs = np.arange(15, dtype="float32").reshape(3, 5)
    assert_array_equal(gpu.get(compiled(fn, xs)(gpu.put(xs))), opreg.jit(fn)(xs))


def test_a_graph_captures_a_scan_but_no_while_loop(mocked_torch):
    xs = mocked_torch.put(np.float32([[1, 2], [3, 4]]))
    exe = compiled(lambda xs: opreg.scan(lambda c, x: (c * x,) * 2, xs[0], xs)[1], Spec((2, 2)))
    result, replay = mocked_torch.captured(lambda: exe(xs))
    replay()
    assert_array_equal(mocked_torch.get(result), [[1, 4], [3, 16]])
    exe = compiled(lambda x: opreg.while_loop(lambda s: s.max() > 1, ops.sqrt, x, 3), Spec((2, 2)))
    with pytest.raises(opreg.TargetError, match="no CUDA graph can capture it"):
        mocked_torch.captured(lambda: exe(xs))


def test_bad_arguments_are_named(gpu):
    exe, x = scaler(), gpu.put(np.ones(4, "float32"))
    with pytest.raises(opreg.DTypeError, match="^affine: the input 'x': needs float32; got int32"):
        exe(gpu.put(np.ones(4, "int32")), 1.0)
    with pytest.raises(opreg.ShapeError, match=r"^affine: .*'x' needs shape \(n,\).*got \(8, 8\)"):
        exe(gpu.put(WEIGHT), 1.0)
    with pytest.raises(opreg.ShapeError, match=r"^affine: out=: needs shape \(4,\); got \(3,\)"):
        exe(x, 1.0, out=x[1:])
    with pytest.raises(opreg.TargetError, match="'x' is on cuda:0, but out= is on the CPU; move"):
        exe(x, 1.0, out=np.ones(4, "float32"))
    with pytest.raises(opreg.TargetError, match="out= is on cuda:0, but .*'x' is on the CPU"):
        exe(np.ones(4, "float32"), 1.0, out=x)
    with pytest.raises(opreg.TargetError, match="CPU.*; compile for 'cuda'"):
        opreg.compile(affine, x, 1.0, target="llvm")(x, 1.0)


def test_a_warm_call_only_launches_on_the_callers_stream_and_memory(mocked, mock, rng):
    exe, x = compiled(layered, SQUARE), mocked.put(square(rng), 1)
    exe(x)
    mock.calls.clear(), mock.launches.clear()
    with mocked.side(1) as stream:
        result = exe(x)
    harmless = {"cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamIsCapturing"}
    assert mock.calls.keys() - harmless == {"cuLaunchKernelEx"}
    assert {(launch.device, launch.stream) for launch in mock.launches} == {(1, stream)}
    address = lambda y: y.data_ptr() if isinstance(y, torch.Tensor) else y.data.ptr
    assert {address(x), address(result)} <= set(mock.launches[-1].addresses)


def test_each_device_gets_its_own_code_and_constants(mocked, rng):
    exe, x = compiled(layered, SQUARE), square(rng)
    for device in (1, 0, 1):
        assert_allclose(mocked.get(exe(mocked.put(x, device))), layered(x), atol=1e-5)
    with pytest.raises(opreg.TargetError, match=r"for sm_90.*cuda:2 \(Mock 2.*arch='sm_80'"):
        exe(mocked.put(x, 2))
    assert opreg.compile(affine, mocked.put(x, 2), 1.0).target.arch == "sm_80"
    with pytest.raises(opreg.TargetError, match="'x' is on cuda:0, but .*'scale' is on cuda:1"):
        scaler()(mocked.put(x[0]), mocked.put(np.array(2.0), 1))


def test_a_misaligned_view_gets_the_general_entry_point(mocked, mock):
    x, exe = mocked.put(np.ones(1028, "float32")), scaler()
    exe(x[4:], 1.0), exe(x[1:-3], 1.0)
    assert [launch.entry.endswith("general") for launch in mock.launches] == [False, True]


def test_threads_do_not_share_parameters(mocked_torch):
    exe = scaler()
    work = lambda k: mocked_torch.get(exe(mocked_torch.put(np.full(5, k, "float32")), float(k)))[0]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == [k * k + 1 for k in range(40)]


def test_tensors_keep_autograd_honest(mocked_torch):
    exe, x = scaler(), mocked_torch.put(np.ones(4, "float32"))
    assert_array_equal(mocked_torch.get(exe(x._neg_view(), 2.0)), -1)
    version = x._version
    exe(x, 2.0, out=x)
    assert x._version > version
    with pytest.raises(opreg.DTypeError, match="requires a gradient"):
        exe(x.requires_grad_(), 2.0)


@pytest.mark.parametrize("mocked", ["cupy"], indirect=True)
def test_another_librarys_array_is_borrowed_and_waited_for(mocked, mock):
    class Foreign:
        def __init__(self, lent):
            self.lent, self.__dlpack_device__ = lent, lent.__dlpack_device__

        def __array_namespace__(self):
            return type("namespace", (), {"from_dlpack": Foreign})

    result = scaler()(Foreign(mocked.put(np.ones(4, "float32"))), 2.0)
    assert isinstance(result, Foreign) and mock.calls["cuStreamSynchronize"] == 1
    assert_array_equal(result.lent.get(), 3)


def test_numpy_goes_to_the_current_device_and_leaves_no_memory_behind(mock, rng):
    x = square(rng)
    with driver.device(1):
        assert_allclose(compiled(layered, SQUARE)(x), layered(x), atol=1e-5)
        gc.collect()
        exe = scaler()
        for _ in range(3):
            assert_array_equal(exe(x[0], 2.0, out=x[1]), x[0] * 2 + 1)
    assert {launch.device for launch in mock.launches} == {1} and not mock.allocated
    mock.capacity = 100
    with pytest.raises(AllocationError, match="^affine: the GPU's memory is full"):
        exe(x[0], 2.0)


def test_the_stopwatch_reads_the_gpus_clock_and_frees_everything(mock, rng):
    exe, x = compiled(lambda x: x @ x @ x, SQUARE), square(rng)
    with Stopwatch(exe, [x]) as watch:
        assert (watch.seconds(), watch.seconds(1)) == pytest.approx((2e-3, 1e-3))
        assert_allclose(watch.results()[0], x @ x @ x, atol=1e-4)
    kinds = [handle.kind for handle in mock.handles.values()]
    assert not mock.allocated and not {"event", "graph", "ready"} & set(kinds)
    with pytest.raises(opreg.TargetError, match="only code for a GPU"):
        Stopwatch(opreg.compile(ops.relu, x), [x])


def test_no_driver_or_no_gpu_says_what_to_do(mock, use_library, tmp_path):
    exe = opreg.compile(affine, Spec(("n",)), 0.5, target=Target("cuda", arch="sm_90"))
    mock.visible = False
    with pytest.raises(opreg.TargetError, match="^affine: .*no GPU is visible.*emulate=True"):
        exe(np.ones(3, "float32"), 1.0)
    use_library(tmp_path / "absent.so")
    with pytest.raises(opreg.TargetError, match="^affine: there is no usable NVIDIA.*emulate=True"):
        exe(np.ones(3, "float32"), 1.0)
    assert driver.devices() == () and driver.default_arch() == "sm_90"


def test_a_cubin_runs_on_later_models_of_its_generation(mock):
    device = driver.device(0)
    device.capability = (8, 6)
    names = ["sm_80", "sm_86", "sm_86a", "sm_80a", "sm_89", "sm_90", "sm_75", "sm_100", "hopper"]
    assert list(filter(device.runs, names)) == ["sm_80", "sm_86", "sm_86a"]


def test_a_loaded_file_runs_on_a_gpu_and_refuses_the_wrong_one(mocked_torch, tmp_path, rng):
    x, path = square(rng), tmp_path / "model"
    compiled(layered, SQUARE).export(path)
    assert_allclose(mocked_torch.get(opreg.load(path)(mocked_torch.put(x))), layered(x), atol=1e-5)
    opreg.compile(ops.relu, x, target=Target("cuda", arch="sm_100")).export(path)
    with pytest.raises(opreg.TargetError, match="compiled for sm_100.*Mock 0"):
        opreg.load(path)


@pytest.mark.parametrize(("version", "release"), [(13010, 13), (12080, 12), (11080, 13)])
def test_the_compiler_is_one_whose_code_the_driver_loads(version, release, mock, monkeypatch):
    found = [types.SimpleNamespace(release=n) for n in (13, 12)]
    monkeypatch.setattr(toolchain, "_compilers", lambda: found)
    mock.version = version
    assert toolchain.find_compiler.__wrapped__().release == release
    assert not mock.started
