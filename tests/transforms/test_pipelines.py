"""Separated windows, sliding rows and running sums along vectors give NumPy's results."""

import functools
import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opreg
from opreg import Spec, Target, dsl
from opreg.api.dispatch import compile_with
from opreg.compiler.options import Options
from opreg.transforms import pipelines
from tests.backends.cpu.test_stencils import read


@pytest.fixture
def small_planes_slide(monkeypatch):
    monkeypatch.setattr(pipelines, "_LARGE", 0)
    monkeypatch.setattr(pipelines, "_LEAST_SAVING", 0)


def decided(executable):
    return {(d.name.partition(":")[0], d.value) for d in executable.decisions}


def filtered(x, weights, edge, stride=1):
    """Correlate an image with integer weights."""
    (height, width, channels), (rows, columns) = x.shape, weights.shape
    p, q, table = dsl.reduce_axis(rows), dsl.reduce_axis(columns), dsl.const(weights, "int32")

    def pixel(i, j, c):
        value = read(x, edge, i * stride + p - rows // 2, j * stride + q - columns // 2, c)
        return dsl.sum(table[p, q] * dsl.cast(value, "int32"), axis=(p, q), dtype="int32")

    return dsl.compute((-(-height // stride), -(-width // stride), channels), pixel)


def correlated(x, weights, edge, stride=1):
    padded = np.pad(x, [*[(n // 2, n // 2) for n in weights.shape], (0, 0)], edge)
    taps = sliding_window_view(padded, weights.shape, (0, 1))[::stride, ::stride]
    return (taps * weights).sum((-2, -1)).astype("int32")


@pytest.mark.parametrize(("edge", "stride"), [("reflect", 1), ("constant", 2), ("wrap", 1)])
@pytest.mark.parametrize("rank", [1, 2])
def test_a_window_is_separated_just_if_its_weights_have_rank_one(rank, edge, stride, rng):
    weights = np.outer([2, -6, 0, 4, 2], [3, 1, 4, 1, 5, -9, 2])
    weights[0, 0] += rank - 1
    x = rng.integers(0, 256, (9, 61, 3), "uint8")
    executable = opreg.compile(
        opreg.register(lambda x: filtered(x, weights, edge, stride), name="f"), x
    )
    assert (("window", "separated") in decided(executable)) == (rank == 1)
    np.testing.assert_array_equal(executable(x), correlated(x, weights, edge, stride))


@pytest.mark.parametrize(("edge", "width"), [("edge", "width"), ("wrap", 61), ("reflect", 61)])
def test_a_window_written_term_by_term_shares_the_columns_that_repeat(edge, width, rng):
    weights = np.outer([2, -6, 1, 4, 2, 3, 1], [3, 1, -4, 1, 5, 9, 2])
    weights[3, 3] += 1  # so that one column is left as it was

    @opreg.register
    def written(x):
        def pixel(i, j, c):
            near = lambda p, q: dsl.cast(read(x, edge, i + p - 3, j + q - 3, c), "int32")
            return sum(int(weight) * near(*at) for at, weight in np.ndenumerate(weights))

        return dsl.compute(x.shape, pixel)

    x = rng.integers(0, 256, (9, 61, 3), "uint8")
    executable = opreg.compile(written, Spec((9, width, 3), "uint8"))
    assert ("window", "separated") in decided(executable)
    np.testing.assert_array_equal(executable(x), correlated(x, weights, edge))


@pytest.mark.usefixtures("small_planes_slide")
@pytest.mark.parametrize("seed", [0, 1, 2, 4, 7])
def test_stencils_of_stencils_slide_down_their_rows(seed):
    rng = np.random.default_rng(seed)
    edge, dynamic = ["edge", "constant", "reflect", "edge"][seed % 4], seed % 4 == 3
    steps = [
        (rng.integers(1, 4, (rng.choice([3, 5]), 3)), edge, rng.choice([1, 1, 2])) for _ in "abc"
    ]

    @opreg.register
    def chain(x):
        for weights, edge, stride in steps:
            x = filtered(x, weights, edge, int(stride))
        return x

    shape = (int(rng.integers(30, 140)), 45, 2)
    executable = opreg.compile(chain, Spec(("h", "w", 2) if dynamic else shape, "uint8"))
    assert [kernel.rule for kernel in executable.kernels] == ["sliding window"]
    for size in [shape, (1, 3, 2), (7, 70, 2)] if dynamic else [shape]:
        want = x = rng.integers(0, 256, size, "uint8")
        for step in steps:
            want = correlated(want, *step)
        np.testing.assert_array_equal(executable(x), want)


def mixed(x, weights, stride):
    """Make planes of the planes of each image, from three of their rows."""
    (images, planes, height, width), table = x.shape, dsl.const(weights, "int32")
    k = dsl.reduce_axis(3)

    def pixel(n, c, i, j):
        row = dsl.clip(i * stride + k - 1, 0, height - 1)
        value = sum(x[n, (c + m) % planes, row, j] * table[c, m, k] for m in range(planes))
        return dsl.sum(value, axis=k, dtype="int32")

    return dsl.compute((images, len(weights), (height + stride - 1) // stride, width), pixel)


def mixed_in_numpy(x, weights, stride):
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (0, 0)), "edge")
    taps = sliding_window_view(padded, 3, 2)[:, :, ::stride]
    made = [np.einsum("nmijk,mk->nij", np.roll(taps, -c, 1), w) for c, w in enumerate(weights)]
    return np.stack(made, 1).astype("int32")


@pytest.mark.usefixtures("small_planes_slide")
@pytest.mark.parametrize(
    ("images", "planes", "strides", "dynamic"),
    [
        (1, (3, 1, 3), (1, 1), False),
        (2, (1, 3, 2, 1), (1, 2, 1), False),
        (1, (2, 2, 2), (2, 1), True),
    ],
)
def test_stages_with_planes_of_their_own_slide_too(images, planes, strides, dynamic, rng):
    tables = [rng.integers(-3, 4, (b, a, 3)) for a, b in itertools.pairwise(planes)]
    steps = list(zip(tables, strides, strict=True))
    chain = opreg.register(
        lambda x: functools.reduce(lambda y, s: mixed(y, *s), steps, x), name="f"
    )
    sizes = [(57, 45), (1, 3)] if dynamic else [(57, 45)]
    spec = Spec((images, planes[0], *(("h", "w") if dynamic else sizes[0])), "int32")
    executable = opreg.compile(chain, spec)
    assert [kernel.rule for kernel in executable.kernels] == ["sliding window"]
    for size in sizes:
        x = rng.integers(-99, 99, (images, planes[0], *size), "int32")
        want = functools.reduce(lambda y, step: mixed_in_numpy(y, *step), steps, x)
        np.testing.assert_array_equal(executable(x), want)


def test_rows_that_are_split_in_two_still_fuse_with_their_reader(rng):
    @opreg.register
    def enlarged(x):
        shape = (3, 2 * x.shape[1], x.shape[2])
        tall = dsl.compute(shape, lambda c, i, j: dsl.exp(x[c, i // 2, j] + i % 2))
        return dsl.compute((2, *shape[1:]), lambda c, i, j: tall[c, i, j] / tall[2, i, j])

    x = rng.standard_normal((3, 100, 300), "float32")
    executable = opreg.compile(enlarged, x, decisions={"inline": "stored"})
    assert [len(kernel.stages) for kernel in executable.kernels] == [2]
    tall = np.exp(x.repeat(2, 1) + np.arange(200)[:, None] % 2)
    np.testing.assert_allclose(executable(x), tall[:2] / tall[2], rtol=1e-5)


@opreg.register
def smooth(u):
    last = u.shape[1] - 1
    near = lambda b, i, j: u[b, dsl.maximum(i - 1, 0), j] + u[b, dsl.minimum(i + 1, last), j]
    return dsl.compute(u.shape, lambda b, i, j: (near(b, i, j) + u[b, i, j] * 2) / 4)


@pytest.mark.parametrize("rows", ["sliding", "stored"])
def test_time_steps_give_the_same_bits_either_way_and_in_place(rows, rng):
    want = u = rng.standard_normal((2, 301, 250))
    for _ in range(3):
        padded = np.pad(want, ((0, 0), (1, 1), (0, 0)), "edge")
        want = (padded[:, :-2] + padded[:, 2:] + want * 2) / 4
    options = Options(decisions={"storage": rows})
    executable = compile_with(lambda u: smooth(smooth(smooth(u))), [u], Target(), options)
    assert ("storage", rows) in decided(executable)
    assert (executable.kernels[-1].rule == "sliding window") == (rows == "sliding")
    np.testing.assert_array_equal(executable(u, out=u), want)


@pytest.mark.usefixtures("small_planes_slide")
@pytest.mark.parametrize("width", [77, "width"])
@pytest.mark.parametrize(("dtype", "channels"), [("int32", 1), ("int32", 3), ("float32", 2)])
def test_an_integral_image_is_one_pass(dtype, channels, width, rng):
    @opreg.register
    def integral(x):
        start = lambda *_: dsl.const(3, dtype)
        across = dsl.scan(x.shape, 1, start, lambda total, *i: total + dsl.cast(x[i], dtype))
        return dsl.scan(x.shape, 0, start, lambda total, *i: total + across[i])

    executable = opreg.compile(integral, Spec((20, width, channels), "uint8"))
    assert len(executable.kernels) == 1
    for size in [77] if width == 77 else [1, 16, 77]:
        x = rng.integers(0, 256, (20, size, channels), "uint8")
        np.testing.assert_array_equal(executable(x), (x.cumsum(1) + 3).cumsum(0) + 3)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_running_maximum_keeps_its_start_and_a_nan(dtype, rng):
    @opreg.register
    def peak(x):
        start = lambda *_: dsl.const(5, dtype)
        return dsl.scan(x.shape, 1, start, lambda best, i, j: dsl.maximum(best, x[i, j]))

    x = (rng.integers(-60, 0, (3, 150)) + np.arange(150) // 2).astype(dtype)
    if dtype == "float32":
        x[1, 70] = np.nan
    np.testing.assert_array_equal(peak(x), np.maximum.accumulate(np.maximum(x, 5), 1))
