"""Recurrences, reducers, networks and experts: each is shared between threads, and is right."""

import numpy as np
import pytest

import opreg
from opreg import Spec, dsl, ops


def launches(executable):
    return [launch for step in executable.program.steps for launch in step.launches]


@opreg.register
def resonator(x):
    def cell(y, i, t):
        earlier = lambda z, k: dsl.where(t >= k, z[i, t - k], 0)
        return x[i, t] + earlier(x, 1) + 0.5 * earlier(y, 1) - 0.25 * earlier(y, 2)

    return dsl.recurrence(x.shape, x.dtype, cell)


@pytest.mark.parametrize("length", [76, "t"])
def test_a_thread_reads_and_writes_its_sequence_in_packs(length, emulated, rng):
    x = rng.standard_normal((37, 76), "float32")
    padded, y = np.pad(x, [(0, 0), (2, 0)]), np.zeros((37, 78))
    for t in range(2, 78):
        y[:, t] = padded[:, t] + padded[:, t - 1] + y[:, t - 1] / 2 - y[:, t - 2] / 4
    executable = emulated(resonator, Spec([37, length], "float32"))
    np.testing.assert_allclose(executable(x), y[:, 2:], atol=1e-5)
    # One access for each element and read would be 3 * 76 for each of two warps.
    assert length == "t" or executable.kernels[0].cuda.traffic.requests < 2 * 76


@opreg.register
def diffused(u):
    def cell(v, t, b, i):
        beside = lambda k: v[t - 1, b, dsl.clip(i + k, 0, u.shape[1] - 1)]
        return dsl.where(t > 0, (beside(-1) + beside(1)) / 2, u[b, i])

    v = dsl.recurrence((11, *u.shape), u.dtype, cell)
    return dsl.compute(u.shape, lambda b, i: v[10, b, i])


@pytest.mark.parametrize(("shape", "blocks"), [((9, 5), 3), ((2, 1100), 2), ((1, 8200), 11 * 5)])
def test_a_step_is_shared_by_part_of_a_block_a_block_or_the_grid(shape, blocks, emulated, rng):
    u = expected = rng.standard_normal(shape, "float32")
    for _ in range(10):
        padded = np.pad(expected, [(0, 0), (1, 1)], "edge")
        expected = (padded[:, :-2] + padded[:, 2:]) / 2
    executable = emulated(diffused, u)
    np.testing.assert_array_equal(executable(u), expected)
    assert executable.program.steps[0].launches[-1].tiles[0] == blocks


def test_a_team_shares_a_reduction_inside_a_step(emulated, rng):
    @opreg.register
    def substitute(a, b):
        def cell(x, n, i):
            k = dsl.reduce_axis(i)
            return b[n, i] - dsl.sum(a[i, k] * x[n, k], axis=k)

        return dsl.recurrence(b.shape, b.dtype, cell)

    a, b = rng.standard_normal((150, 150)) / 20, rng.standard_normal((2, 150))
    executable = emulated(substitute, a, b)
    assert executable.kernels[0].knobs["team"] == 64
    expected = np.linalg.solve(np.tril(a, -1) + np.eye(150), b.T).T
    np.testing.assert_allclose(executable(a, b), expected, atol=1e-12)


def test_states_that_are_only_summed_are_never_stored(emulated, rng):
    @opreg.register
    def filtered(x, rates, mix):
        step = lambda previous, t, d, s: rates[s] * previous + x[t, d]
        states, s = dsl.scan((*x.shape, 8), 0, lambda *_: 0, step), dsl.reduce_axis(8)
        return dsl.compute(x.shape, lambda t, d: dsl.sum(states[t, d, s] * mix[t, s], axis=s) + 1)

    x, rates, mix = rng.standard_normal((21, 35)), rng.random(8), rng.standard_normal((21, 8))
    lags = np.subtract.outer(range(21), range(21))[..., None]
    expected = np.einsum("tus,ud,ts->td", np.where(lags >= 0, rates ** abs(lags), 0), x, mix) + 1
    executable = emulated(filtered, x, rates, mix)
    np.testing.assert_allclose(executable(x, rates, mix), expected, atol=1e-12)
    assert len(launches(executable)) == 1


def test_one_long_reducer_is_spread_over_many_threads(emulated, rng):
    @opreg.register
    def ends(x):
        k, merge = dsl.reduce_axis(x.size), lambda a, b: (a[0] + b[0], dsl.maximum(a[1], b[1]))
        return dsl.compute((), lambda: dsl.reduce(merge, (0, -99), (x[k], x[k]), k))

    x = rng.integers(-50, 50, 33001, "int32")
    executable = emulated(ends, x)
    assert list(executable(x)) == [x.sum(), x.max()]
    assert launches(executable)[0].tiles[0] * launches(executable)[0].block[0] == 1024


def test_a_transform_of_ones_own_runs_as_butterflies(emulated, rng):
    @opreg.register
    def hadamard(x):
        def cell(h, level, row, i):
            gap = 1 << dsl.maximum(level - 1, 0)
            own = dsl.where(i & gap != 0, -1, 1) * h[level - 1, row, i]
            return dsl.where(level > 0, own + h[level - 1, row, i ^ gap], x[row, i])

        h = dsl.recurrence((12, *x.shape), x.dtype, cell)
        return dsl.compute(x.shape, lambda row, i: h[11, row, i])

    x, i = rng.integers(-9, 9, (3, 2048)).astype("float32"), np.arange(2048, dtype="uint16")
    executable = emulated(hadamard, x, tile=1024)
    assert executable.kernels[0].rule == "butterflies"
    assert len(executable.program.steps[0].launches) == 2
    signs = np.where(np.bitwise_count(i[:, None] & i) % 2, np.float32(-1), np.float32(1))
    np.testing.assert_array_equal(executable(x), x @ signs)


def test_a_network_keeps_equals_in_order_and_nan_last(emulated, rng):
    x = rng.choice(np.array([-np.inf, -1, -0.0, 0, 2, np.inf, np.nan], "float32"), (37, 50))
    executable = emulated(ops.argsort, x)
    assert "butterflies" in [kernel.rule for kernel in executable.kernels]
    np.testing.assert_array_equal(executable(x), np.argsort(x, stable=True))


def test_an_experts_gradient_reads_only_its_own_rows(emulated, rng):
    @opreg.register
    def by_expert(x, g, expert):
        zeros = dsl.compute((4, x.shape[1], g.shape[1]), lambda *_: dsl.const(0, x.dtype))
        domain = (x.shape[0], x.shape[1], g.shape[1])
        place, term = lambda t, i, j: (expert[t], i, j), lambda t, i, j: x[t, i] * g[t, j]
        return dsl.scatter(zeros, domain, place, term)

    x, g = rng.integers(-3, 3, (2, 260, 32)).astype("float32")
    expert = rng.choice([0, 1, 3], 260)
    executable = emulated(by_expert, x, g, expert, splits=1)
    expected = [x[expert == e].T @ g[expert == e] for e in range(4)]
    np.testing.assert_array_equal(executable(x, g, expert), expected)
    (product,) = [kernel for kernel in executable.kernels if kernel.rule == "contraction"]
    assert product.cuda.traffic.bytes < 3 * (x.nbytes + g.nbytes)


def test_a_team_has_read_a_step_before_it_is_overwritten(emulated, rng):
    @opreg.register
    def least_three(x):
        k = dsl.reduce_axis(x.shape[1])

        def following(found, i, t):
            floor = dsl.where(t > 0, found[i, t - 1], -np.inf)
            return dsl.min(dsl.where(x[i, k] > floor, x[i, k], np.inf), axis=k)

        return dsl.recurrence((x.shape[0], 3), x.dtype, following)

    x = rng.standard_normal((5, 64), "float32")
    np.testing.assert_array_equal(emulated(least_three, x, team=8)(x), np.sort(x)[:, :3])
