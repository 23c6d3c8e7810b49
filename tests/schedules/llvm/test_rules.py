"""Each class of kernel gets its rule, is vectorised and parallel, and is right for any knobs."""

import numpy as np
import pytest

import opreg
from opreg import Spec, dsl, ops
from opreg.api.dispatch import compile_with
from opreg.compiler.options import Choices, Options
from opreg.schedules.llvm.scatter import scatter


@opreg.register
def blur(x):
    h, w = x.shape
    a, b = dsl.reduce_axis(3), dsl.reduce_axis(3)
    at = lambda i, j: x[dsl.clip(i - 1, 0, h - 1), dsl.clip(j - 1, 0, w - 1)]
    return dsl.compute(x.shape, lambda i, j: dsl.sum(at(i + a, j + b), axis=(a, b)))


@opreg.register
def distances(a, b):
    k = dsl.reduce_axis(a.shape[1])
    shape = (a.shape[0], b.shape[0])
    return dsl.compute(shape, lambda i, j: dsl.sum(abs(a[i, k] - b[j, k]), axis=k))


@opreg.register
def min_plus(a, b):
    k = dsl.reduce_axis(a.shape[1])
    shape = (a.shape[0], b.shape[1])
    return dsl.compute(shape, lambda i, j: dsl.min(a[i, k] + b[k, j], axis=k))


@opreg.register
def mix_channels(image, matrix):
    k = dsl.reduce_axis(3)
    return dsl.compute(image.shape, lambda y, x, c: dsl.sum(image[y, x, k] * matrix[c, k], axis=k))


def box(x):
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, 1, "edge"), (3, 3)).sum((2, 3))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def add_at(x, index, updates):
    np.add.at(x := x.copy(), index, updates)
    return x


ROWS = np.random.default_rng(0).integers(0, 131, 97)
CASES = {
    "broadcast": ("elementwise", ops.add, np.add, [(131, 203), (203,)]),
    "short rows": ("elementwise", ops.add, np.add, [(5003, 3), (3,)]),
    "transpose": ("transpose", ops.transpose, np.transpose, [(131, 203)]),
    "slice": ("injective", lambda x: x[1::2, ::-1], lambda x: x[1::2, ::-1], [(131, 203)]),
    "take": ("gather", lambda x: ops.take(x, ROWS, axis=1), lambda x: x[:, ROWS], [(203, 131)]),
    "blur": ("stencil", blur, box, [(131, 203)]),
    "channels": ("stencil", mix_channels, lambda x, m: x @ m.T, [(61, 103, 3), (3, 3)]),
    "row max": ("inner reduction", ops.max.bind(axis=1), lambda x: x.max(1), [(131, 203)]),
    "column sum": ("outer reduction", ops.sum.bind(axis=0), lambda x: x.sum(0), [(131, 1203)]),
    "softmax": ("normalisation", ops.softmax, lambda x: softmax(x, -1), [(131, 203)]),
    "pixels": ("normalisation", ops.pixel_softmax, lambda x: softmax(x, 1), [(2, 7, 31, 67)]),
    "matmul": ("contraction", ops.matmul, np.matmul, [(2, 67, 41), (2, 41, 53)]),
    "l1": (
        "contraction",
        distances,
        lambda a, b: abs(a[:, None] - b).sum(-1),
        [(67, 41), (53, 41)],
    ),
    "min-plus": (
        "contraction",
        min_plus,
        lambda a, b: (a[:, :, None] + b).min(1),
        [(67, 41), (41, 53)],
    ),
    "scan down": ("scan", ops.cumsum.bind(axis=0), lambda x: x.cumsum(0), [(31, 1203)]),
    "scan along": ("scan", ops.cumsum.bind(axis=1), lambda x: x.cumsum(1), [(131, 203)]),
    "scatter": (
        "scatter",
        lambda x, updates: ops.scatter_add(x, ROWS, updates),
        lambda x, updates: add_at(x, ROWS, updates),
        [(131, 203), (97, 203)],
    ),
}


def assert_right(executable, reference, inputs):
    expected = reference(*[x.astype(np.float64) for x in inputs])
    np.testing.assert_allclose(executable(*inputs), expected, rtol=2e-5, atol=5e-5)


@pytest.mark.parametrize("name", CASES)
def test_rule_is_chosen_and_right_for_other_knobs(name, rng):
    rule, fn, reference, shapes = CASES[name]
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    executable = opreg.compile(fn, *inputs)
    kernel = executable.kernels[-1]
    gathers = ("a gather reads 'x' one lane at a time",) if rule == "gather" else ()
    assert (kernel.rule, kernel.notes) == (rule, gathers)
    assert_right(executable, reference, inputs)
    for end in (0, -1):
        knobs = {knob: options[end] for knob, options in kernel.knob_options.items()}
        other = compile_with(fn, inputs, opreg.Target(), Options(choices=Choices(knobs)))
        taken = other.kernels[-1].knobs
        if any(taken[knob] != kernel.knobs[knob] for knob in knobs if knob.startswith("axis")):
            knobs = {knob: knobs[knob] for knob in knobs if knob in taken}  # other axes are tiled
        assert taken.items() >= knobs.items()
        assert_right(other, reference, inputs)


@pytest.mark.parametrize("name", ["transpose", "blur", "row max", "column sum", "softmax", "l1"])
def test_one_dynamic_kernel_handles_every_tail(name, rng):
    rule, fn, reference, shapes = CASES[name]
    specs = [Spec((f"rows{k}", "columns")) for k in range(len(shapes))]
    executable = opreg.compile(fn, *specs)
    assert (executable.kernels[-1].rule, executable.kernels[-1].notes) == (rule, ())
    for rows, columns in [(1, 1), (2, 7), (9, 8), (7, 33), (65, 31), (300, 65), (3, 4099)]:
        inputs = [rng.uniform(0, 1, (rows + k, columns)).astype("f") for k in range(len(shapes))]
        assert_right(executable, reference, inputs)


@pytest.mark.parametrize(
    ("cpu", "vector"),
    [("haswell", "ymm"), ("skylake-avx512", "zmm"), ("neoverse-n1", ".4s")],
)
@pytest.mark.parametrize("name", ["broadcast", "softmax", "matmul"])
def test_vector_width_comes_from_the_target(name, cpu, vector):
    _, fn, _, shapes = CASES[name]
    source = opreg.compile(fn, *map(Spec, shapes), target=opreg.Target("llvm", cpu=cpu)).source()
    assert vector in source
    assert "expf" not in source


def test_unknown_cpu_gets_a_suggestion():
    with pytest.raises(opreg.TargetError, match="did you mean 'haswell'"):
        opreg.compile(ops.relu, Spec((4,)), target=opreg.Target("llvm", cpu="haswel"))


def test_a_kernel_that_no_rule_fits_runs_and_says_why(monkeypatch, rng):
    monkeypatch.setattr("opreg.backends.cpu.backend.CpuBackend.rules", (scatter,))
    x = rng.standard_normal((29, 211), np.float32)
    executable = opreg.compile(blur, x)
    assert_right(executable, box, [x])
    assert "no rule fits" in executable.explain()
    assert "it is not a scatter" in executable.explain()


def test_a_call_of_the_c_library_is_reported():
    explained = opreg.compile(ops.erf, Spec((64,), "float64")).explain()
    assert "erf: one call of the C library" in explained


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_do_not_drift(axis):
    x = np.full((1 << 20, 8)[:: 1 - 2 * axis], 0.1, np.float32)
    np.testing.assert_allclose(ops.sum(x, axis=axis), x.sum(axis, np.float64), rtol=1e-6)


@opreg.register
def rows_or_zeros(x, index):
    def element(i, j):
        return dsl.where((index[i] >= 0) & (index[i] < x.shape[0]), x[index[i], j], 0)

    return dsl.compute((index.shape[0], x.shape[1]), element)


@pytest.mark.parametrize(
    ("fn", "specs"),
    [
        (ops.add, [Spec((100, 1024)), Spec((1024,))]),
        (ops.add, [Spec(("a", "b", "c")), Spec(("a", 1, "c"))]),
        (blur, [Spec((100, 1024))]),
        (rows_or_zeros, [Spec(("a", "b")), Spec(("c",), "int64")]),
    ],
)
def test_contiguous_rows_are_not_moved_lane_by_lane(fn, specs):
    source = opreg.compile(fn, *specs, target=opreg.Target("llvm", cpu="haswell")).source()
    assert "vextractps" not in source


def test_a_scan_with_several_states_takes_one_step_of_vectors_at_a_time():
    @opreg.register
    def decays(x, rate):
        step = lambda previous, t, d, s: previous * rate[d, s] + x[t, d]
        states, s = dsl.scan((*x.shape, 8), 0, lambda *_: 0, step), dsl.reduce_axis(8)
        return dsl.compute(x.shape, lambda t, d: dsl.sum(states[t, d, s] * rate[d, s], axis=s))

    target = opreg.Target(cpu="skylake-avx512")
    kernel = opreg.compile(decays, Spec((256, 2048)), Spec((2048, 8)), target=target).kernels[-1]
    assert kernel.knobs["columns"] == 16 * kernel.knobs["vectors"]
