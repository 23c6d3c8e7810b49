"""Recurrences that no example has."""

import opreg
from opreg import dsl


@opreg.register(name="gpu_gated_sum")
def gated_sum(x, gate):
    return dsl.scan(x.shape, 1, lambda *_: 0, lambda previous, *i: gate[i] * previous + x[i])


@opreg.register(name="gpu_viterbi")
def viterbi(emitted, moves):
    steps, batch, states = emitted.shape
    k = dsl.reduce_axis(states)

    def cell(best, t, b, s):
        arrived = dsl.max(best[t - 1, b, k] + moves[k, s], axis=k)
        return emitted[t, b, s] + dsl.where(t > 0, arrived, 0)

    best = dsl.recurrence(emitted.shape, emitted.dtype, cell)
    return dsl.compute((batch, states), lambda b, s: best[steps - 1, b, s])
