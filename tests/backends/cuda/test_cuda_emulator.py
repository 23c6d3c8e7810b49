"""The emulator catches faults that are planted in generated code, and reaches a GPU's limits."""

import re

import attrs
import numpy as np
import pytest

import opreg
from opreg import ScheduleError, Spec, ops
from opreg.runtime.cuda import emulator, launch


def on_device(x, offset=0):
    memory = emulator.device_memory(x.nbytes, offset).view(x.dtype).reshape(x.shape)
    memory[...] = x
    return memory


def run(executable, x, edit=None, **changes):
    """Run the one step of a function of one array, with a pattern in its source replaced."""
    (step,), (result,) = executable.program.steps, executable.outputs
    source, count = re.subn(*edit, step.module.source) if edit else (step.module.source, 1)
    assert count
    launches = tuple(attrs.evolve(each, **changes) for each in step.launches)
    step = attrs.evolve(step, module=attrs.evolve(step.module, source=source), launches=launches)
    y = on_device(np.zeros(result.shape, result.dtype))
    emulator.run_step(step, [x, y], {})
    return y


SUMS = ops.sum.bind(axis=1)
FAULTS = {
    "dropped barrier": (
        ops.transpose, (40, 40), (r"__syncthreads\(\);", ""), "reads shared memory that"
    ),
    "dropped barrier between warps": (
        SUMS, (2, 4096), (r"__syncthreads\(\);", ""), "reads shared memory that"
    ),
    "divergent barrier": (
        SUMS, (2, 4096), ("__syncthreads", "if (!tx) return; __syncthreads"), "misses a barrier"
    ),
    "divergent shuffle": (
        SUMS, (2, 4096), ("= shuffle_xor", "= tx == 3 ? 0 : shuffle_xor"), "misses a shuffle"
    ),
    "misaligned vector": (
        ops.relu, (1027,), (r"(_pack, x_0, \w+)", r"\1 + 1"), "misaligned address"
    ),
    "unguarded tail": (
        ops.relu, (1027,), (r"(bool \w+ = \w+) < (\w+);", r"\1 <= \2;"), "out of bounds"
    ),
    "write to an input": (
        ops.transpose, (41, 41), (r"WRITE\(transpose_1", "WRITE(((float*)x_0)"), "not given"
    ),
    "racing blocks": (
        SUMS, (2, 4096), (r"WRITE\((sum_1), \w+\)", r"WRITE(\1, 0)"), "order of its threads"
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_caught(fault, emulated, rng):
    fn, shape, edit, message = FAULTS[fault]
    x = on_device(rng.standard_normal(shape, "float32"))
    executable = emulated(fn, x)
    np.testing.assert_allclose(run(executable, x), fn(x), atol=1e-4)
    with pytest.raises(ScheduleError, match=message):
        run(executable, x, edit)


def test_a_block_past_the_limit_is_refused(emulated):
    x = on_device(np.ones(8, "float32"))
    with pytest.raises(ScheduleError, match="cannot launch a block"):
        run(emulated(ops.relu, x), x, block=(64, 32, 1))


def test_unaligned_arrays_take_the_entry_point_without_packs(emulated, rng):
    x = on_device(rng.standard_normal(1027, "float32"), offset=4)
    executable = emulated(ops.relu, x)
    np.testing.assert_array_equal(executable(x), np.maximum(x, 0))
    fastest = executable.program.steps[0].launches[0].variants[0]
    with pytest.raises(ScheduleError, match="misaligned"):
        run(executable, x, variants=(attrs.evolve(fastest, alignment=1),))


def test_results_may_overwrite_inputs(emulated, rng):
    x = rng.standard_normal((40, 40), "float32")
    for fn, expected in [(ops.negative, -x), (ops.transpose, x.T)]:
        y = x.copy()
        emulated(fn, x)(y, out=y)
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("fn", [ops.relu, ops.softmax, ops.transpose, ops.cumsum.bind(axis=1)])
def test_blocks_take_several_tiles_when_the_grid_is_at_its_limit(fn, emulated, monkeypatch, rng):
    executable = emulated(fn, Spec(["rows", 600], "float32"))
    monkeypatch.setattr(launch, "MOST_GRID", (3, 1, 1))
    x = rng.standard_normal((37, 600), "float32")
    np.testing.assert_allclose(executable(x), fn(x), atol=1e-4)


def test_indices_are_64_bit_only_past_2_to_the_31(emulated):
    executable = emulated(lambda x: x[:: 1 << 24], Spec(["n"], "uint8"), cubin=True)
    (step,) = executable.program.steps
    assert step.launches[0].entry({"n": 1 << 28}, [0]).endswith("narrow")
    x = np.zeros((1 << 31) + (1 << 25), "uint8")  # its pages are not touched
    x[:: 1 << 24] = range(130)
    y = on_device(np.zeros(130, "uint8"))
    emulator.run_step(step, [x, y], {"n": len(x)})
    assert y.tolist() == list(range(130))


def test_static_shapes_choose_their_index_width_while_compiling(emulated):
    body = lambda n: emulated(ops.transpose, Spec((n, n), "uint8")).source().split("LOCAL")[-1]
    assert not re.search(r"long long v\d", body(1 << 15))
    assert re.search(r"long long v\d", body(1 << 16))


def test_a_missing_host_compiler_is_explained(emulated, monkeypatch):
    x = np.ones(3, "float32")
    executable = emulated(lambda x: x * 1.234, x)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(opreg.TargetError, match=r"needs a C\+\+ compiler; install g\+\+"):
        executable(x)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_extremes_order_zeros_and_keep_nan_as_ptx_does(emulated, dtype):
    a = np.array([0.0, -0.0, -0.0, 0.0, 1, 2, np.nan, 1], dtype)
    b = np.array([-0.0, 0.0, -0.0, 0.0, 2, 1, 1, -np.nan], dtype)
    high, low = emulated(lambda a, b: (ops.maximum(a, b), ops.minimum(a, b)), a, b)(a, b)
    assert str(high.tolist()) == "[0.0, 0.0, -0.0, 0.0, 2.0, 2.0, nan, nan]"
    assert str(low.tolist()) == "[-0.0, -0.0, -0.0, 0.0, 1.0, 1.0, nan, nan]"
