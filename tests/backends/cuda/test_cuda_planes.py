"""Planes in the emulator agree with PyTorch's plain maths in float64."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from examples.attention import attention
from opreg import Spec, Target, dsl, ops
from opreg.api.dispatch import compile_with, traced
from opreg.backends.cuda import toolchain
from opreg.compiler.options import Choices, Options
from opreg.compiler.pipeline import build
from opreg.runtime.cuda.plan import GpuPlan
from opreg.transforms.decisions import Decisions
from opreg.transforms.saving import plan_saving

BFLOAT16 = ml_dtypes.bfloat16
HOPPER = Target("cuda", arch="sm_90", emulate=True)
ROWS, COLUMNS = 71, 107


def normal(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def heads(rows=ROWS, columns=COLUMNS, dtype="float32"):
    """Return queries in two groups, keys, values and a cotangent."""
    return normal(*[(1, 2, rows, 20), *[(1, 1, columns, 20)] * 2, (1, 2, rows, 20)], dtype=dtype)


def tiled(fn, *specs, target=HOPPER, **knobs):
    options = Options(
        choices=Choices({"columns": 32, **knobs}, logs=None), decisions={"plane": "tiled"}
    )
    exe = compile_with(fn, specs, target, options)
    planes = [kernel for kernel in exe.kernels if kernel.rule == "plane"]
    assert planes and all(knobs.items() <= kernel.knobs.items() for kernel in planes)
    return exe


def wide(*arrays):
    return [torch.tensor(x.astype(float), requires_grad=True) for x in arrays]


def close(got, want, tolerance=2e-6):
    want = want.detach().numpy()
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    assert_allclose(np.asarray(got, float), want, rtol=0, atol=tolerance * scale)


def plain(q, k, v, window=math.inf, cap=None):
    distance = (
        torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2] - torch.arange(k.shape[2])
    )
    scores = q @ k.mT / math.sqrt(q.shape[3])
    scores = cap * torch.tanh(scores / cap) if cap else scores
    return scores.masked_fill((distance < 0) | (distance >= window), -math.inf).softmax(-1) @ v


def check_gradients(exe, arrays, tolerance, **params):
    *inputs, dy = wide(*arrays)
    wanted = torch.autograd.grad(plain(*inputs, **params), inputs, dy)
    for got, want in zip(exe(*arrays), wanted, strict=True):
        close(got, want, tolerance)


def test_halves_backward_with_warpgroups_that_take_turns():
    arrays, params = heads(dtype=BFLOAT16), {"window": 50, "cap": 3.0}
    exe = tiled(opreg.backprop(attention.bind(**params)), *arrays, warps=8, staggered=True)
    check_gradients(exe, arrays, 2**-7, **params)


def test_singles_backward_with_dynamic_lengths_and_rows_that_are_wholly_masked():
    q, k = Spec((1, 2, "n", 20)), Spec((1, 1, "m", 20))
    exe = tiled(opreg.backprop(attention), q, k, k, q, team=8, height=2)
    for arrays in (heads(), heads(1, 2), heads(0, 5)):
        check_gradients(exe, arrays, 2e-6)
    # The first queries see no key, so their weights are NaN for every value.
    d_q, _, d_v = exe(*heads(ROWS, 40))
    assert np.isnan(d_v).all() and np.isfinite(d_q).all()


def test_a_cache_is_split_between_blocks_and_its_unused_part_is_not_read():
    q, k, v, _ = heads(rows=2, columns=300, dtype="float16")
    exe = tiled(attention, q, k, v, 0, target=Target("cuda", arch="sm_80", emulate=True), parts=4)
    assert np.isnan(exe(q, k, v, 0)).all()
    for length in (300, 130, 2):
        k[:, :, length:] = v[:, :, length:] = np.nan
        close(exe(q, k, v, length), plain(*wide(q, k[:, :, :length], v[:, :, :length])), 2**-10)


def _scores(q, k):
    d = dsl.reduce_axis(q.shape[1])
    return dsl.compute((q.shape[0], k.shape[0]), lambda i, j: dsl.sum(q[i, d] * k[j, d], axis=d))


@opreg.register
def squared_attention(q, k, v, like):
    s, t = _scores(q, k), dsl.reduce_axis(k.shape[0])
    mix = lambda i, c: dsl.cast(dsl.sum(s[i, t] * s[i, t] * v[t, c], axis=t), like.dtype)
    return dsl.compute((q.shape[0], v.shape[1]), mix)


@pytest.mark.parametrize(
    ("half", "result", "tolerance"), [(BFLOAT16, "float32", 2e-6), ("float16", "float16", 2**-10)]
)
def test_weights_keep_their_range_and_the_precision_of_the_result(half, result, tolerance):
    q, k, v = normal((ROWS, 20), (COLUMNS, 20), (COLUMNS, 33))
    growth = np.linspace(1, 30, COLUMNS)[:, None]
    q, k, v = (x.astype(half) for x in (q * 30, k * growth, v / 2**20))  # weights pass 10^8
    arrays = q, k, v, np.zeros(1, result)
    exe, (q, k, v) = tiled(squared_attention, *arrays, pack_columns=True), wide(q, k, v)
    assert "wgmma" in exe.source()
    close(exe(*arrays), (q @ k.mT) ** 2 @ v, tolerance)


def test_the_empty_tiles_of_any_mask_are_skipped():
    fn = lambda q, k, v, seen: ops.softmax(ops.where(seen, q @ k.mT / 4, -math.inf)) @ v
    q, k, v = normal((ROWS, 16), (200, 16), (200, 16), dtype=BFLOAT16)
    seen = np.random.default_rng(0).random((ROWS, 200)) < 0.2
    seen[:, :32] = seen[:, 96:160] = seen[5] = False
    seen[:5, 32:64] = seen[6:, 32:64] = True
    exe, (wide_q, wide_k, wide_v) = tiled(fn, q, k, v, seen), wide(q, k, v)
    scores = (wide_q @ wide_k.mT / 4).masked_fill(~torch.tensor(seen), -math.inf)
    v[:32] = v[96:160] = np.nan
    close(exe(q, k, v, seen), scores.softmax(-1) @ wide_v, 2**-6)
    assert len(exe.kernels) == 1


def test_distances_are_reduced_both_ways_and_their_least_is_found_again():
    def nearest(x, y):
        distances = ops.sum(ops.abs(x[:, None] - y), axis=2)
        return ops.argmin(distances, axis=1), ops.min(distances, axis=0)

    x, y = normal((ROWS, 11), (COLUMNS, 11))
    (places, least), distances = tiled(nearest, x, y)(x, y), torch.cdist(*wide(x, y), p=1)
    assert_array_equal(places, distances.argmin(1))
    close(least, distances.amin(0))


def test_weights_that_are_returned_are_stored():
    def both(q, k, v):
        weights = ops.sigmoid(q @ k.mT)
        return weights, weights @ v

    arrays = normal((ROWS, 20), (COLUMNS, 20), (COLUMNS, 3), dtype="float64")
    (q, k, v), exe = wide(*arrays), tiled(both, *arrays)
    for got, want in zip(exe(*arrays), (w := (q @ k.mT).sigmoid(), w @ v), strict=True):
        close(got, want, 1e-14)


def test_residuals_in_float32_do_not_make_a_forward_pass_slower():
    q = Spec((1, 2, 4096, 64), "bfloat16")
    graph, structure = traced(attention, (q, q, q), HOPPER)
    saving = plan_saving(graph, HOPPER, [0, 1, 2], [0], Decisions())
    forward, alone = (build(g, HOPPER, structure) for g in (saving.applied(graph, HOPPER), graph))
    assert len(forward.outputs) > 1 and len(forward.kernels) == 1
    assert forward.source().count("wgmma") == alone.source().count("wgmma")


def test_by_default_training_takes_linear_memory_and_a_deep_perceptron_is_left_alone():
    q = Spec((4, 8, 4096, 128), "bfloat16")
    exe = opreg.compile(opreg.backprop(attention), q, q, q, q, target=HOPPER)
    assert GpuPlan(exe.program, {}).workspace < 3 * math.prod(q.shape) * 2
    # The assembler only warns when it has to wait for each product in turn.
    log = toolchain.find_compiler().compile(exe.kernels[0].cuda.step.module.source, "sm_90a")[-1]
    assert "serialized" not in log and log.count(" 0 bytes spill stores") == log.count(
        "spill stores"
    )
    specs = Spec((4096, 1024), "bfloat16"), Spec((1024, 1024), "bfloat16")
    exe = opreg.compile(lambda x, w: ops.relu(x @ w) @ w, *specs, target=HOPPER)
    assert "plane" not in [kernel.rule for kernel in exe.kernels]
