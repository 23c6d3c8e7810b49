"""Stencils over every edge rule, count of channels and stride give NumPy's very bits."""

import numpy as np
import pytest

import opreg
from opreg import Spec, Target, dsl
from tests.backends.cpu.test_vector_edges import fenced

EDGES = {
    "edge": lambda i, n: dsl.clip(i, 0, n - 1),
    "reflect": lambda i, n: dsl.clip(n - 1 - abs(n - 1 - abs(i)), 0, n - 1),
    "symmetric": lambda i, n: dsl.clip(
        dsl.where(i < 0, -1 - i, dsl.where(i < n, i, 2 * n - 1 - i)), 0, n - 1
    ),
    "wrap": lambda i, n: i % n,
    "constant": None,
}


def read(x, edge, i, j, c):
    height, width, _ = x.shape
    if edge == "constant":
        return dsl.where((i >= 0) & (i < height) & (j >= 0) & (j < width), x[i, j, c], 0)
    return x[EDGES[edge](i, height), EDGES[edge](j, width), c]


def window(edge, kind, size, stride, swapped):
    def definition(x):
        height, width, channels = x.shape
        p, q = dsl.reduce_axis(3), dsl.reduce_axis(size)

        def pixel(i, j, c):
            c = channels - 1 - c if swapped else c
            value = read(x, edge, i * stride + p - 1, j * stride + q - size // 2, c)
            if kind == "max":
                return dsl.max(value, axis=(p, q))
            return dsl.sum(dsl.cast(value, "int32") * (p + 2 * q - 3), axis=(p, q), dtype="int32")

        return dsl.compute((-(-height // stride), -(-width // stride), channels), pixel)

    return opreg.register(definition)


def expected(x, edge, kind, size, stride, swapped):
    padded = np.pad(x[..., ::-1] if swapped else x, ((1, 1), (size // 2,) * 2, (0, 0)), edge)
    taps = np.lib.stride_tricks.sliding_window_view(padded, (3, size), (0, 1))[::stride, ::stride]
    if kind == "max":
        return taps.max((-2, -1))
    weights = np.arange(3)[:, None] + 2 * np.arange(size) - 3
    return (taps.astype("int32") * weights).sum((-2, -1), dtype="int32")


@pytest.mark.parametrize("seed", range(20))
def test_a_window_matches_numpy_and_stays_inside_its_arrays(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]
    edge, dtype = list(EDGES)[seed % 5], pick("uint8", "uint8", "int16", "float32")
    how = edge, pick("max", "sum"), pick(3, 3, 5, 19), pick(1, 1, 2), pick(False, False, True)
    channels, dynamic = pick(1, 2, 3, 3, 4, 9), seed % 3 == 0
    widths = [10, 23, 64, 150, 331] if dynamic else [pick(10, 23, 64, 150, 331)]
    spec = Spec((5, "width" if dynamic else widths[0], channels), dtype)
    target = Target(cpu=pick(None, "x86-64-v3"))
    executable = opreg.compile(window(*how), spec, target=target)
    for width in widths if not executable.program.unrunnable else ():
        x = rng.integers(0, 256, (5, width, channels)).astype(dtype)
        want = expected(x, *how)
        for at_end in (False, True):
            out = fenced(np.zeros_like(want), at_end)
            np.testing.assert_array_equal(executable(fenced(x, at_end), out=out), want)


@pytest.mark.parametrize("width", [70, "width"])
@pytest.mark.parametrize("factor", [2, 3])
def test_divided_columns_and_channels_that_differ(width, factor, rng):
    def definition(x, gains):
        def pixel(i, j, c):
            value = x[i, j // factor, c] * gains[c]
            return dsl.where(j % 2 == 0, value, value + x[i, j // factor, 0])

        return dsl.compute((x.shape[0], x.shape[1] * factor - 1, 3), pixel)

    x, gains = rng.integers(0, 256, (4, 70, 3), "uint8"), np.array([1, 2, 3], "uint8")
    executable = opreg.compile(opreg.register(definition), Spec((4, width, 3), "uint8"), gains)
    wide = x.repeat(factor, 1)[:, :-1]
    want = wide * gains
    want[:, 1::2] += wide[:, 1::2, :1]
    np.testing.assert_array_equal(executable(fenced(x, True), gains), want)


@pytest.mark.parametrize("width", [101, "width"])
def test_the_last_vector_does_not_repeat_an_update_in_place(width, rng):
    def definition(total, x):
        last = x.shape[1] - 1
        return dsl.compute(x.shape, lambda i, j: total[i, j] + x[i, dsl.minimum(j + 1, last)])

    total, x = rng.integers(0, 256, (2, 3, 101), "uint8")
    want = total + np.pad(x, ((0, 0), (0, 1)), "edge")[:, 1:]
    executable = opreg.compile(opreg.register(definition), *[Spec((3, width), "uint8")] * 2)
    np.testing.assert_array_equal(executable(total, x, out=total), want)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_statistics_of_each_channel_run_across_the_pixels(dtype, rng):
    @opreg.register
    def histograms(x):
        zeros = dsl.compute((3, 256), lambda c, level: dsl.const(0, "int32"))
        place = lambda i, j, c: (c, dsl.cast(x[i, j, c], "uint8"))
        return dsl.scatter(zeros, x.shape, place, lambda i, j, c: 1)

    x = rng.integers(0, 60, (301, 403, 3)).astype(dtype)
    totals = opreg.compile(lambda x: opreg.ops.sum(x, axis=(0, 1)), x)
    np.testing.assert_array_equal(totals(fenced(x, True)), x.sum((0, 1), "int64"))
    assert totals.kernels[0].rule == "outer reduction"
    counts = [np.bincount(plane.ravel().astype(int), minlength=256) for plane in x.T]
    np.testing.assert_array_equal(histograms(x), counts)


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 12), ("int16", 6), ("float64", 8)])
def test_many_channels_are_woven_in_their_order(dtype, channels, rng):
    @opreg.register
    def levels(x):
        def pixel(i, c):
            value = x[i]
            for k in range(1, channels):
                value = dsl.where(c == k, dsl.maximum(x[i], 8 * k) + x[i] * x[i], value)
            return value

        return dsl.compute((*x.shape, channels), pixel)

    x = rng.integers(0, 100, 333).astype(dtype)
    want = [x, *[np.maximum(x, 8 * k) + x * x for k in range(1, channels)]]
    np.testing.assert_array_equal(levels(x), np.stack(want, 1))
