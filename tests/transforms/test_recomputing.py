"""Which stages are computed again at each read, and that the results are the same."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opreg
from opreg import dsl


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


@pytest.mark.parametrize(("pairs", "expected"), [("aa ab bb", "inlined"), ("ab", "stored")])
def test_products_are_repeated_if_their_factors_are_fewer(pairs, expected, rng):
    @opreg.register
    def moments(a, b):
        given = {"a": a, "b": b}
        product = lambda p, q: lambda i, j: given[p][i, j] * given[q][i, j]
        stages = [dsl.compute(a.shape, product(*pair), name=pair) for pair in pairs.split()]
        total = lambda i, j: sum(s[i + p, j + q] for s in stages for p, q in np.ndindex(3, 3))
        return dsl.compute((a.shape[0] - 2, a.shape[1] - 2), total)

    given = dict(zip("ab", rng.integers(-9, 9, (2, 30, 70)).astype("float32"), strict=True))
    executable = opreg.compile(moments, *given.values())
    assert inlining(executable) == dict.fromkeys(pairs.split(), expected)
    want = sum(given[p] * given[q] for p, q in pairs.split())
    windows = sliding_window_view(want, (3, 3)).sum((2, 3))
    np.testing.assert_array_equal(executable(*given.values()), windows)
