"""Each class of kernel gets its rule and is right for any knobs, at sizes that take many blocks."""

import numpy as np
import pytest

import opreg
from opreg import Spec, dsl, ops
from opreg.runtime.cuda import driver

needs_gpu = pytest.mark.skipif(not driver.devices(), reason="there is no GPU")


@opreg.register
def min_plus(a, b):
    k = dsl.reduce_axis(a.shape[1])
    shape = (a.shape[0], b.shape[1])
    return dsl.compute(shape, lambda i, j: dsl.min(a[i, k] + b[k, j], axis=k))


@opreg.register
def peak_to_come(x):
    step = lambda previous, i, j: dsl.maximum(previous, x[i, j] - j / 512)
    return dsl.scan(x.shape, 1, lambda i, j: x[i, j] + 4 - j / 512, step, reverse=True)


def peak_to_come_in_numpy(x):
    terms = x - np.arange(x.shape[1]) / 512
    return np.maximum(np.maximum.accumulate(terms[:, ::-1], 1)[:, ::-1], terms[:, -1:] + 4)


@opreg.register
def decay(x):
    return dsl.scan(x.shape, 0, lambda *_: 0, lambda previous, *i: previous / 2 + x[i])


def decay_in_numpy(x):
    steps = np.arange(len(x))
    return np.tril(0.5 ** np.subtract.outer(steps, steps)) @ x


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def norm(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)


def convolve(x, w):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, w)


def pooled(x):
    return np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3)).max((4, 5))


def resized(**params):
    op = ops.resize.bind(coordinates="half_pixel", **params)
    attrs = ops.resize.attrs(coordinates="half_pixel", **params)
    return op, lambda x: ops.resize.run_hook("reference", attrs, x)


def along(op, fn, axis):
    return op.bind(axis=axis), lambda x: fn(x, axis)


ROWS = np.random.default_rng(0).integers(0, 131, 97)
LAST = (0, 2, 3, 1)
CASES = {
    "broadcast": ("elementwise", ops.add, np.add, (131, 203), (203,)),
    "short rows": ("elementwise", ops.add, np.add, (1003, 3), (3,)),
    "transpose": ("transpose", ops.transpose, np.transpose, (131, 203)),
    "channels last": (
        "transpose", ops.transpose.bind(axes=LAST), lambda x: x.transpose(LAST), (2, 3, 29, 31)
    ),
    "slice": ("injective", lambda x: x[1::2, ::-1], lambda x: x[1::2, ::-1], (131, 203)),
    "take": ("gather", lambda x: ops.take(x, ROWS, axis=0), lambda x: x[ROWS], (131, 200)),
    "enlarge": ("gather", *resized(size=(45, 101)), (1, 5, 19, 43)),
    "shrink": ("gather", *resized(size=(13, 37), layout="NHWC"), (2, 21, 59, 3)),
    "pool": ("stencil", ops.max_pool.bind(kernel=(2, 2), strides=1), pooled, (1, 3, 29, 37)),
    "row sums": ("inner reduction", *along(ops.sum, np.sum, 1), (19, 1204)),
    "long rows": ("inner reduction", *along(ops.max, np.max, 1), (2, 20001)),
    "column sums": ("outer reduction", *along(ops.sum, np.sum, 0), (601, 52)),
    "softmax": ("normalisation", *along(ops.softmax, softmax, 1), (13, 1001)),
    "pixel softmax": ("normalisation", ops.pixel_softmax, lambda x: softmax(x, 1), (2, 21, 6, 22)),
    "layer norm": ("normalisation", ops.layer_norm, norm, (7, 2052)),
    "matmul": ("contraction", ops.matmul, np.matmul, (2, 67, 36), (36, 70)),
    "deep matmul": ("contraction", ops.matmul, np.matmul, (5, 4099), (4099, 6)),
    "conv": ("contraction", ops.conv.bind(padding=1), convolve, (2, 5, 7, 9), (6, 5, 3, 3)),
    "min plus": ("contraction", min_plus, lambda a, b: (a[..., None] + b).min(1), (33, 9), (9, 9)),
    "cumsum": ("scan", *along(ops.cumsum, np.cumsum, 1), (3, 1001)),
    "long reversed scan": ("scan", peak_to_come, peak_to_come_in_numpy, (1, 16401)),
    "long columns": ("scan", *along(ops.cumsum, np.cumsum, 0), (2101, 3)),
    "recurrence": ("scan", decay, decay_in_numpy, (23, 300)),
}  # fmt: skip


def departures(kernel):
    """Yield each knob at its two ends, and so a few of the tuner's candidates."""
    options = kernel.knob_options.items()
    yield {name: values[0] for name, values in options}
    if kernel.cuda.step.launches[1:] and kernel.rule == "contraction":
        return  # the largest tiles over a great depth take the emulator many seconds
    yield {name: values[-1] for name, values in options}
    yield {name: values[-1] for name, values in options if len(values) > 2}


@pytest.mark.parametrize("case", CASES)
def test_rule_is_right_for_any_knobs(case, emulated, rng):
    rule, fn, reference, *shapes = CASES[case]
    inputs = [rng.standard_normal(shape, "float32") for shape in shapes]
    expected = reference(*[x.astype("float64") for x in inputs])
    executable = emulated(fn, *inputs, cubin=True)
    (kernel,) = executable.kernels
    assert kernel.rule == rule
    others = [emulated(fn, *inputs, **knobs) for knobs in departures(kernel)]
    for variant in {e.source(): e for e in (executable, *others)}.values():
        np.testing.assert_allclose(variant(*inputs), expected, 0, 2e-6 * np.abs(expected).max())


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_agrees_with_the_emulator(case, dtype, emulated, rng):
    _, fn, _, *shapes = CASES[case]
    inputs = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    expected = emulated(fn, *inputs)(*inputs)
    result = opreg.compile(fn, *inputs, target="cuda")(*inputs)
    np.testing.assert_allclose(result, expected, 0, np.finfo(dtype).eps * np.abs(expected).max())


def test_planes_share_their_indices_without_a_window(emulated, rng):
    (fn, reference), x = resized(size=(19, 70)), rng.standard_normal((1, 6, 11, 30), "float32")
    result = emulated(fn, x, window=False, elements=4)(x)
    np.testing.assert_allclose(result, reference(x), atol=1e-6)


def scattering(combine):
    def compute(base, index, values):
        return dsl.scatter(base, index.shape, lambda i: (index[i],), lambda i: values[i], combine)

    return opreg.register(compute, name=f"scatter_{combine}")


@pytest.mark.parametrize("knobs", [{"private": False}, {"private": True}, {"in_order": True}])
@pytest.mark.parametrize(
    ("combine", "dtype"),
    [("add", "float32"), ("add", "int8"), ("max", "float16"), ("min", "int64"), ("set", "float64")],
)
def test_colliding_updates_all_count_and_bad_ones_are_skipped(combine, dtype, knobs, emulated, rng):
    base, values = rng.integers(-9, 9, 301).astype(dtype), rng.integers(-9, 9, 5003).astype(dtype)
    index = rng.integers(-20, 320, 5003)
    index[:2] = np.iinfo("int64").min, 1 << 32
    good, expected = (index >= 0) & (index < 301), base.copy()
    if combine == "set":
        expected[index[good]] = values[good]
    else:
        ufunc = {"add": np.add, "max": np.maximum, "min": np.minimum}[combine]
        ufunc.at(expected, index[good], values[good])
    executable = emulated(scattering(combine), base, index, values, cubin=True, **knobs)
    np.testing.assert_array_equal(executable(base, index, values), expected)


@pytest.mark.parametrize("in_order", [False, True])
def test_a_scatter_loops_over_an_extent_from_data(in_order, emulated, rng):
    @opreg.register
    def runs(x, starts, lengths):
        def total(i):
            k = dsl.reduce_axis(lengths[i])
            return dsl.sum(x[starts[i] + k], axis=k)

        return dsl.compute(starts.shape, total)

    x, weights = np.zeros(50, "float32"), rng.integers(-9, 9, 300).astype("float32")
    starts, lengths, expected = rng.integers(0, 40, 300), rng.integers(0, 10, 300), x.copy()
    for start, length, weight in zip(starts, lengths, weights, strict=True):
        expected[start : start + length] += weight
    inputs = x, starts, lengths, weights
    executable = emulated(opreg.backprop(runs), *inputs, in_order=in_order)
    assert all(
        launch.tiles[0] <= 2 for step in executable.program.steps for launch in step.launches
    )
    np.testing.assert_array_equal(executable(*inputs)[0], expected)


def test_atomic_sums_keep_subnormals(emulated):
    inputs = np.zeros(2, "float32"), np.arange(40) % 2, np.full(40, 1e-42, "float32")
    assert (emulated(scattering("add"), *inputs)(*inputs) == 20 * inputs[2][0]).all()


def test_a_bad_read_is_clamped(emulated):
    x, index = np.arange(5, dtype="float32"), np.array([1, 5, -1, -6, 1 << 32, -(1 << 63)])
    assert emulated(ops.take, x, index)(x, index).tolist() == [1, 4, 4, 0, 4, 0]
    anything = emulated(ops.take, Spec(["n"], "float32"), index)
    assert anything(x[:0], index).tolist() == [0] * 6


def test_nan_and_infinity_follow_the_same_rules_as_on_the_cpu(emulated):
    inf, nan = np.inf, np.nan
    x = np.array([[-inf, -inf, -inf], [1, nan, 2], [-inf, 0, 0], [inf, 1, 2]], "float32")
    fn = lambda x: (ops.max(x, axis=1), ops.softmax(x), ops.relu(x), x * 0, x != x)
    with np.errstate(invalid="ignore"):
        shares = softmax(x - x.max(1, keepdims=True), 1)
        expected = x.max(1), shares, np.maximum(x, 0), x * 0, x != x
    for got, wanted in zip(emulated(fn, x, cubin=True)(x), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_long_float32_sum_does_not_drift(emulated):
    x = np.full(1_000_000, 0.1, "float32")
    assert emulated(ops.sum, x)(x) == pytest.approx(x.sum(dtype="float64"), 1e-6)


def test_many_column_sums_of_halves_fit_in_shared_memory(emulated, rng):
    x = rng.random((40, 64)).astype("float16")
    fn = lambda x: sum(ops.sum(x**power, axis=0) for power in range(1, 6))
    result = emulated(fn, Spec(["n", 64], "float16"), threads=512)(x)
    expected = sum((x.astype("float64") ** power).sum(0) for power in range(1, 6))
    np.testing.assert_allclose(result, expected, 2e-3)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1)])
def test_dynamic_extents_may_be_empty(shape, emulated):
    fn = lambda x: (ops.sum(x, axis=0), ops.cumsum(x, axis=1), x @ ops.transpose(x), ops.sum(x))
    x = np.ones(shape, "float32")
    results = emulated(fn, Spec(["m", "n"], "float32"))(x)
    for got, wanted in zip(results, (x.sum(0), x.cumsum(1), x @ x.T, x.sum()), strict=True):
        np.testing.assert_array_equal(got, wanted)
