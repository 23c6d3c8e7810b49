"""Contractions in each layout, on tensor cores and off them. Small integers make sums exact."""

import re

import attrs
import numpy as np
import pytest
import torch

import opreg
from opreg import ScheduleError, Spec, Target, dsl, dtypes, ops
from opreg.runtime.cuda import emulator


def whole(rng, shape, dtype):
    low, high = dtypes.limits(dtype) if dtypes.is_integer(dtype) else (-2, 2)
    return rng.integers(low, high + 1, shape).astype(dtypes.to_numpy(dtype))


def wide(x):
    return x.astype("float64")


def assert_exact(actual, expected):
    np.testing.assert_array_equal(wide(actual), wide(expected.astype(actual.dtype)))


LAYOUTS = {
    "a @ b": (lambda a, b: a @ b, lambda a, b: (a, b)),
    "a @ b.T": (lambda a, b: a @ b.T, lambda a, b: (a, b.T.copy())),
    "a.T @ b": (lambda a, b: a.T @ b, lambda a, b: (a.T.copy(), b)),
}
BY_WARPS = {"rows": 64, "columns": 64, "warpgroups": False}
PRODUCTS = [
    ("float16", "a @ b", {"rows": 128, "columns": 128, "steps": 4}, "wgmma"),
    ("bfloat16", "a @ b.T", {"rows": 64, "columns": 32, "depth": 32, "steps": 3}, "wgmma"),
    ("float16", "a.T @ b", {"rows": 64, "columns": 16, "depth": 16, "steps": 2}, "wgmma"),
    ("bfloat16", "a @ b", BY_WARPS, "ldmatrix.sync.aligned.m8n8.x4.trans"),
    ("float16", "a @ b.T", BY_WARPS | {"depth": 32}, "mma.sync.aligned.m16n8k16"),
    ("float16", "a.T @ b", {"rows": 32, "columns": 64, "steps": 1}, "mma.sync.aligned.m16n8k16"),
    ("float32", "a @ b", {"rows": 64, "columns": 64}, "cp.async.cg"),
    ("float32", "a @ b.T", {"rows": 32, "columns": 64, "depth": 32}, "cp.async.cg"),
    ("float64", "a.T @ b", {"rows": 64, "columns": 32}, "cp.async.cg"),
]


@pytest.mark.parametrize(("dtype", "layout", "knobs", "instruction"), PRODUCTS)
def test_products_in_each_layout(dtype, layout, knobs, instruction, emulated, rng):
    a, b = whole(rng, (72, 328), dtype), whole(rng, (328, 40), dtype)
    fn, arranged = LAYOUTS[layout]
    executable = emulated(fn, *arranged(a, b), cubin=True, splits=1, **knobs)
    assert_exact(executable(*arranged(a, b)), wide(a) @ wide(b))
    assert instruction in executable.source("ptx")


@pytest.mark.parametrize(("dtype", "layout", "knobs"), [p[:3] for p in PRODUCTS[:8:2]])
def test_more_depth_brings_no_more_bank_conflicts(dtype, layout, knobs, emulated, rng):
    fn, arranged = LAYOUTS[layout]
    counts = []
    for depth in (64, 128):
        inputs = arranged(whole(rng, (64, depth), dtype), whole(rng, (depth, 64), dtype))
        executable = emulated(fn, *inputs, **knobs)
        executable(*inputs)
        counts.append(executable.kernels[0].cuda.traffic)
    assert counts[1].wavefronts > counts[0].wavefronts
    assert counts[1].conflicts == counts[0].conflicts


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_that_are_not_whole_packs(dynamic, packed, emulated, rng):
    a, b = whole(rng, (35, 99), "float16"), whole(rng, (99, 21), "float16")
    specs = [Spec(shape, "float16") for shape in (("m", "k"), ("k", "n"))] if dynamic else [a, b]
    knobs = {"rows": 32, "columns": 32, "pack_rows": packed, "pack_columns": packed}
    executable = emulated(ops.matmul, *specs, **knobs)
    assert len(executable.kernels[0].cuda.step.launches) == 1 + 2 * packed
    assert_exact(executable(a, b), wide(a) @ wide(b))


def test_misaligned_operands_are_copied_by_element(emulated, rng):
    a, b = whole(rng, (64, 72), "float16"), whole(rng, (72, 16), "float16")
    shifted = emulator.device_memory(a.nbytes, 2).view(a.dtype).reshape(a.shape)
    shifted[...] = a
    assert_exact(emulated(ops.matmul, a, b, rows=64)(shifted, b), wide(a) @ wide(b))


def test_a_thin_product_splits_its_depth_before_its_epilogue(emulated, rng):
    a, b, bias = (whole(rng, shape, "float16") for shape in ((4, 2000), (2000, 24), (24,)))
    executable = emulated(lambda a, b, bias: ops.relu(a @ b + bias), a, b, bias)
    (kernel,) = executable.kernels
    assert len(kernel.cuda.step.launches) == 2 and "splits=4" in executable.explain()
    assert_exact(executable(a, b, bias), np.maximum(wide(a) @ wide(b) + wide(bias), 0))


@opreg.register
def quantised(a, b, zero):
    k = dsl.reduce_axis(a.shape[1])
    term = lambda i, j: (dsl.cast(a[i, k], "int32") - zero[()]) * dsl.cast(b[k, j], "int32")
    return dsl.compute((a.shape[0], b.shape[1]), lambda i, j: dsl.sum(term(i, j), axis=k))


@pytest.mark.parametrize(
    ("types", "knobs", "instruction"),
    [
        (("uint8", "int8"), {"rows": 64, "pack_columns": True}, "k32.s32.u8.s8"),
        (("int8", "int8"), {"rows": 32, "pack_columns": False}, "m16n8k32.row.col.s32.s8.s8"),
    ],
)
def test_bytes_with_a_zero_point(types, knobs, instruction, emulated, rng):
    a, b = whole(rng, (40, 160), types[0]), whole(rng, (160, 24), types[1])
    zero = np.array(113, types[0])
    executable = emulated(quantised, a, b, zero, cubin=True, **knobs)
    assert_exact(executable(a, b, zero), (wide(a) - 113) @ wide(b))
    assert instruction in executable.source("ptx")


@pytest.mark.parametrize(
    ("dtype", "layout", "kernels"),
    [("float16", "NCHW", 2), ("float16", "NHWC", 1), ("float32", "NCHW", 1)],
)
def test_a_convolution_pads_as_it_copies(dtype, layout, kernels, emulated, rng):
    x, weight = whole(rng, (2, 16, 6, 7), dtype), whole(rng, (24, 16, 3, 3), dtype)
    expected = torch.conv2d(torch.tensor(wide(x)), torch.tensor(wide(weight)), padding=1).numpy()
    if layout == "NHWC":
        x, expected = (y.transpose(0, 2, 3, 1).copy() for y in (x, expected))
    executable = emulated(ops.conv.bind(padding=1, layout=layout), x, weight, rows=32, columns=32)
    assert_exact(executable(x, weight), expected)
    assert len(executable.kernels) == kernels
    assert ("mma_f16_f16(conv" in executable.source()) == (dtype == "float16")


def test_an_older_gpu_gets_no_warpgroups_and_less_shared_memory():
    spec = Spec((4096, 4096), "float16")
    executable = opreg.compile(ops.matmul, spec, spec, target=Target("cuda", arch="sm_80"))
    (launch,) = executable.program.steps[0].launches
    assert "wgmma" not in executable.source("ptx") and 48 << 10 < launch.shared_bytes <= 99 << 10


IN_GROUPS = {"rows": 128, "columns": 16, "depth": 32, "steps": 4}
FAULTS = {
    "no wait for copies": (BY_WARPS, r"  await_copies<\d>\(\);", "", "before waiting for a copy"),
    "too short a wait": (IN_GROUPS, r"  await_copies<1>", "await_copies<2>", "reads shared"),
    "no barrier after it": (BY_WARPS, r"(?<=await_copies<2>\(\);)\s+__sync\w+\(\);", "", "shared"),
    "no proxy fence": (IN_GROUPS, r"  publish_shared\(\);", "", "has not published"),
    "no register fence": (IN_GROUPS, r"  begin_products\(\);", "", "without a fence"),
    "tile reused too soon": (IN_GROUPS, r"  await_products<1>", "await_products<2>", "shared"),
    "no last wait": (IN_GROUPS, r"  await_products<0>\(\);", "", "without waiting for a product"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_emulator_catches_a_missing_wait(fault, emulated, rng):
    knobs, pattern, replacement, message = FAULTS[fault]
    inputs = [whole(rng, shape, "float16") for shape in ((16, 320), (320, 16))]
    (step,) = emulated(ops.matmul, *inputs, **knobs).program.steps
    source, count = re.subn(pattern, replacement, step.module.source)
    assert count
    step = attrs.evolve(step, module=attrs.evolve(step.module, source=source))
    with pytest.raises(ScheduleError, match=message):
        emulator.run_step(step, [*inputs, np.zeros((16, 16), "float16")], {})


def test_tensor_cores_are_reported_as_unverified(emulated):
    spec = Spec((32, 32), "float16")
    assert "not verified by the emulator: tensor" in emulated(ops.matmul, spec, spec).explain()
    assert not emulated(ops.matmul, spec, spec, tensor_cores=False).kernels[0].cuda.unverified


def test_a_backward_pass_in_halves_stays_on_tensor_cores(emulated, rng):
    inputs = [whole(rng, (24, 24), "bfloat16") for _ in range(4)]
    backward = opreg.backprop(lambda x, first, second: ops.relu(x @ first) @ second)
    executable = emulated(backward, *inputs)
    products = [kernel for kernel in executable.kernels if kernel.rule == "contraction"]
    assert len(products) == 5 and all("tensor_cores" in dict(k.knobs) for k in products)
    for actual, expected in zip(executable(*inputs), backward(*inputs), strict=True):
        assert_exact(actual, expected)
