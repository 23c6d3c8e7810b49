"""Which stages are computed again at each read, and that the results are the same."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opreg
from opreg import dsl, ops


def inlining(executable):
    return {d.stages[0]: d.value for d in executable.decisions if d.kind == "inline"}


@pytest.mark.parametrize(
    ("reach", "pins", "expected"),
    [(1, {}, "stored"), (300, {}, "inlined"), (300, {"inline:soft": "stored"}, "stored")],
)
def test_a_cheap_stage_is_repeated_if_it_would_wait_in_memory(reach, pins, expected, rng):
    @opreg.register
    def rise(x):
        soft = dsl.compute(x.shape, lambda i, j: x[i, j] * abs(x[i, j]) * 0.5 - 1, name="soft")
        shape = (x.shape[0] - reach, x.shape[1] - 1)
        return dsl.compute(shape, lambda i, j: soft[i + reach, j + 1] - soft[i, j])

    x = rng.integers(-9, 9, (1500, 400)).astype("float32")
    executable = opreg.compile(rise, x, decisions=pins)
    assert inlining(executable)["soft"] == expected
    soft = x * abs(x) / 2 - 1
    np.testing.assert_array_equal(executable(x), soft[reach:, 1:] - soft[:-reach, :-1])


@pytest.mark.parametrize(("count", "expected"), [(400, "stored"), (20, "inlined")])
def test_a_row_is_made_whole_before_a_table_picks_much_of_it(count, expected, rng):
    columns = rng.integers(0, 400, count)

    @opreg.register
    def picked(x):
        pair = lambda i, j: x[2 * i, j] + x[2 * i + 1, j]
        rows, table = dsl.compute((8, 400), pair, name="rows"), dsl.const(columns, "int32")
        return dsl.compute((8, count), lambda i, j: rows[i, table[j]])

    x = rng.standard_normal((16, 400), "float32")
    executable = opreg.compile(picked, x)
    assert inlining(executable)["rows"] == expected
    assert ("rows" in executable.kernels[0].stages) == (expected == "stored")
    np.testing.assert_array_equal(executable(x), (x[::2] + x[1::2])[:, columns])


def test_a_map_is_not_stored_for_a_resize_that_picks_rows_too(rng):
    a, b = rng.standard_normal((2, 1, 3, 72, 128), "float32")
    resize = ops.resize.bind(size=(54, 96), method="nearest")
    executable = opreg.compile(lambda a, b: resize(a + b), a, b)
    assert "stored" not in inlining(executable).values()
    np.testing.assert_array_equal(executable(a, b), resize(a + b))


def test_a_map_is_not_stored_for_a_sum_of_the_rows_that_a_table_picks(rng):
    order = rng.permutation(64)

    @opreg.register
    def picked(a, b):
        both = dsl.compute(a.shape, lambda i, j: a[i, j] * b[i, j], name="both")
        k, table = dsl.reduce_axis(a.shape[1]), dsl.const(order, "int32")
        return dsl.compute((64,), lambda i: dsl.sum(both[table[i], k], axis=k))

    a, b = rng.integers(-9, 9, (2, 64, 200)).astype("float32")
    executable = opreg.compile(picked, a, b)
    assert inlining(executable)["both"] == "inlined"
    np.testing.assert_array_equal(executable(a, b), (a * b).sum(1)[order])


@pytest.mark.parametrize(
    ("view", "side", "expected"),
    [
        ("plane", 3, "inlined"),
        ("plane", 5, "stored"),
        ("channel", 3, "stored"),
        ("table", 3, "stored"),
    ],
)
def test_products_are_stored_if_their_window_or_their_factors_are_dear(view, side, expected):
    @opreg.register
    def moments(x):
        table = dsl.const(np.arange(40) * 7 % 40, "int32")
        read = {
            "plane": lambda c, i, j: x[c, i, j],
            "channel": lambda c, i, j: x[i, j, c],
            "table": lambda c, i, j: x[c, i, table[j]],
        }[view]
        u, v = (dsl.compute((40, 40), lambda i, j, c=c: read(c, i, j)) for c in (0, 1))
        product = lambda p, q: dsl.compute((40, 40), lambda *at: p[at] * q[at], name="product")
        stages, window = [product(u, u), product(u, v), product(v, v)], list(np.ndindex(side, side))
        total = lambda i, j: sum(s[i + p, j + q] for s in stages for p, q in window)
        return dsl.compute((41 - side, 41 - side), total)

    decisions = opreg.compile(moments, opreg.Spec((40, 40, 40))).decisions
    assert [d.value for d in decisions if d.name.startswith("inline:product")] == [expected] * 3


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(("pairs", "expected"), [("aa ab bb", "inlined"), ("ab", "stored")])
def test_products_are_repeated_if_their_factors_are_fewer(pairs, expected, staged, rng):
    @opreg.register
    def moments(a, b):
        given = {"a": a, "b": b}
        product = lambda p, q: lambda i, j: given[p][i, j] * given[q][i, j]
        stages = [dsl.compute(a.shape, product(*pair), name=pair) for pair in pairs.split()]
        shape = (a.shape[0] - 2, a.shape[1] - 2)
        window = lambda s: lambda i, j: sum(s[i + p, j + q] for p, q in np.ndindex(3, 3))
        sums = [dsl.compute(shape, window(s)).__getitem__ for s in stages]
        sums = sums if staged else [lambda at, s=s: window(s)(*at) for s in stages]
        return dsl.compute(shape, lambda *at: sum(total(at) for total in sums))

    given = dict(zip("ab", rng.integers(-9, 9, (2, 30, 70)).astype("float32"), strict=True))
    executable = opreg.compile(moments, *given.values())
    assert {inlining(executable)[pair] for pair in pairs.split()} == {expected}
    want = sum(given[p] * given[q] for p, q in pairs.split())
    windows = sliding_window_view(want, (3, 3)).sum((2, 3))
    np.testing.assert_array_equal(executable(*given.values()), windows)
