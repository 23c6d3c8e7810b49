"""Wide accesses: for halves, for windows and channels, and for totals that are kept on the way."""

import numpy as np
import pytest

import opreg
from opreg import dsl, dtypes, ir, ops
from opreg.backends.maths import special_unit
from opreg.schedules.cuda import lanes


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_halves_are_rounded_in_pairs_to_the_nearest_even(dtype, emulated, rng):
    half = dtypes.to_numpy(dtype)
    bits = rng.integers(0, 1 << 32, 4003, "uint32")
    bits[:2000] &= 0xFFFF8000 if dtype == "bfloat16" else 0xFFFFF000  # many are ties
    x = bits.view("float32")
    executable = emulated(lambda x: ops.cast(x, dtype=dtype), x)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(executable(x).astype("f"), x.astype(half).astype("f"))
    assert f"pair_of_{dtype}(v" in executable.source().split("void launch0(")[1]


def test_the_special_function_unit_keeps_the_whole_range(emulated, rng):
    @opreg.register
    def functions(x):
        each = lambda i: tuple(getattr(dsl, name)(x[i]) for name in special_unit.EXPANSIONS)
        return dsl.compute(x.shape, each)

    ends = [0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-40]
    x = np.array([*ends, *rng.uniform(-110, 110, 4000), *rng.uniform(-11, 11, 4000)], "float32")
    for name, got in zip(special_unit.EXPANSIONS, emulated(functions, x)(x), strict=True):
        exact = ir.operations.evaluate(name, [x], "float64")
        with np.errstate(all="ignore"):
            rounded = exact.astype("float32")
            same = (got == rounded) | (np.isnan(got) & np.isnan(exact))
            assert (same | (abs(got - exact) <= 4 * np.spacing(abs(rounded)))).all(), name


def test_a_pack_has_gaps_only_where_it_cannot_overrun():
    base = ir.apply("mul", ir.axis(9), ir.const(4))
    places = {k: ir.apply("add", base, ir.const(k)) for k in (-1, 0, 1, 2, 4, 5)}
    found = lambda size: [(p.length, list(p.members)) for p in lanes.packs(places, "float32", size)]
    assert found(40) == [(4, [0, 1, 2]), (2, [4, 5])]
    assert found(39) == [(2, [0, 1]), (2, [4, 5])]


def test_a_window_over_channels_moves_whole_pixels(emulated, rng):
    @opreg.register
    def dilated(x):
        p, q = dsl.reduce_axis(3), dsl.reduce_axis(3)
        near = lambda i, k, axis: dsl.clip(i + k - 1, 0, x.shape[axis] - 1)
        pixel = lambda i, j, c: dsl.max(x[near(i, p, 0), near(j, q, 1), c], axis=(p, q))
        return dsl.compute(x.shape, pixel)

    x = rng.integers(0, 256, (8, 64, 3), "uint8")
    padded = np.pad(x, [(1, 1), (1, 1), (0, 0)], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))
    executable = emulated(dilated, x)
    np.testing.assert_array_equal(executable(x), windows.max((3, 4)))
    # One warp: for each of three rows, three packs and a pixel on each side; and three stores.
    assert executable.kernels[0].cuda.traffic.requests == 3 * (3 + 6) + 3


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"), [((72, 136), (1, 0), "float16"), ((2, 256, 3), (0, 2, 1), "uint8")]
)
def test_a_transpose_moves_packs_both_ways(shape, axes, dtype, emulated, rng):
    x = rng.integers(0, 256, shape).astype(dtype)
    executable = emulated(ops.transpose.bind(axes=axes), x)
    np.testing.assert_array_equal(executable(x), x.transpose(axes))
    traffic = executable.kernels[0].cuda.traffic
    assert traffic.requests * 128 < traffic.bytes == 2 * x.nbytes and not traffic.conflicts


def test_a_scan_writes_what_follows_it_in_the_same_launch(emulated, rng):
    x = rng.integers(-2, 3, (3, 1000)).astype("float16")
    executable = emulated(ops.cumsum.bind(axis=1, reverse=True), x)
    np.testing.assert_array_equal(executable(x), np.cumsum(x[:, ::-1], 1)[:, ::-1])
    assert executable.kernels[0].cuda.traffic.bytes == 2 * x.nbytes


@pytest.mark.parametrize("shape", [(9, 2051), ("m", "n")])
def test_long_rows_that_start_anywhere_still_move_in_packs(shape, emulated, rng):
    x = rng.standard_normal((9, 2051)).astype("float16")
    executable = emulated(ops.softmax, opreg.Spec(shape, "float16"))
    weights = np.exp(x.astype("float64"))
    np.testing.assert_allclose(executable(x), weights / weights.sum(1)[:, None], 1e-3, 1e-7)
    traffic = executable.kernels[0].cuda.traffic
    assert traffic.bytes > 128 * traffic.requests  # a warp's single halves come to 64


def test_a_norms_gradient_sums_its_columns_while_it_has_the_rows(emulated, rng):
    (x, g), weight = rng.standard_normal((2, 515, 200), "float32"), rng.random(200, "float32")
    executable = emulated(opreg.backprop(ops.rms_norm.bind(eps=0.5)), x, weight, g)
    assert [kernel.rule for kernel in executable.kernels] == ["rows_and_columns"]
    scale = (np.mean(x.astype("float64") ** 2, 1, keepdims=True) + 0.5) ** -0.5
    along = np.mean(g * weight * x, 1, keepdims=True)
    expected = scale * (g * weight - x * along * scale**2), (g * x * scale).sum(0)
    for got, wanted in zip(executable(x, weight, g), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=3e-5)
