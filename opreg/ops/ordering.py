"""Finds the order of integer keys along their last axis.

A key and its position are packed into one 64-bit word. No two words are equal, so any way of
ordering them is stable. Short runs are ordered by counting, and longer ones by merging those.
A GPU runs a bitonic network instead, if the length is static.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from opreg import dim, dsl, dtypes
from opreg.dim import Extent
from opreg.dsl import tracing
from opreg.dsl.expr import choose

_LONGEST = 1 << 30  # the positions that a word has room for
_COUNTED = 128  # the longest row that is ordered by counting alone
_RUN = 64  # the runs that a longer one is merged from
_PIECE = 16  # the outputs of a merge that share one search
_SELECTED, _SEARCHED = 16, 1024  # so few keys among so many are found one at a time
_CHUNK = 64  # the most keys that their least stands for, in a selection
_NETWORK = 1 << 24  # the longest row for a network, whose steps are written out
_AT_ONCE = 256  # so short a row a GPU sorts whole, sooner than it would select from it
_LAST = dtypes.limits("int64")[1]


def ordered(keys: dsl.Tensor) -> dsl.Tensor:
    """Return the positions of int32 or int64 `keys` from least to greatest, equals in order."""
    if keys.dtype == "int64":  # by the low half, and then stably by the high one
        half = lambda key: dsl.cast(key >> 32, "int32")
        low = ordered(_mapped(keys, lambda *i: half(keys[i] << 32) ^ -(1 << 31), "low"))
        high = ordered(_mapped(keys, lambda *i: half(picked(keys, i[:-1], low[i])), "high"))
        return _mapped(keys, lambda *i: picked(low, i[:-1], high[i]), "order")
    *rows, n = keys.shape
    dsl.require(n <= _LONGEST, f"an axis to sort has at most {_LONGEST} elements; got {n}")
    if _suits_a_network(n):
        return _by_network(keys)
    word = functools.partial(_word, keys)
    if isinstance(n, int) and n <= _COUNTED:
        return _counted(_mapped(keys, word, "words"))
    shape = (*rows, dsl.maximum((n + _RUN - 1) // _RUN, 1), _RUN)
    words = dsl.compute(shape, lambda *i: word(*i[:-2], i[-2] * _RUN + i[-1]), name="words")
    order = _counted(words)
    merged = _merged(_mapped(words, lambda *i: picked(words, i[:-1], order[i]), "runs"))
    return _mapped(keys, lambda *i: _position(merged(*i)), "order")


def least(keys: dsl.Tensor, k: Extent) -> dsl.Tensor:
    """Return the first `k` of `ordered(keys)`, and perhaps more.

    Cut the row into chunks: the `k` least keys lie in the `k` chunks whose own least come first.
    """
    *rows, n = keys.shape
    dsl.require(n <= _LONGEST, f"an axis to sort has at most {_LONGEST} elements; got {n}")
    if not isinstance(k, int):
        return ordered(keys)
    length = dim.estimate(n, 1 << 12)
    ratio = length // max(k, 1)
    if _suits_a_network(n):
        if n <= _AT_ONCE or (n <= 1 << 12 and dim.estimate(keys.size) <= 1 << 20):
            return ordered(keys)
    elif keys.dtype == "int32" and k <= _SELECTED and length <= _SEARCHED and ratio >= 8:
        return _selected(keys, k)
    if ratio < 4 or (isinstance(n, int) and n <= _COUNTED):
        return ordered(keys)
    # Near the square root, both searches are short. The least of under 32 fills vectors poorly.
    size = min(max(1 << ratio.bit_length() // 2, 32 if ratio >= 64 else 2), _CHUNK)
    within = dsl.reduce_axis(size)
    smallest = lambda *i: dsl.min(_padded(keys, i[:-1], i[-1] * size + within), within)
    minima = dsl.compute((*rows, dsl.maximum((n + size - 1) // size, k)), smallest, name="minima")
    found = least(minima, k)
    best = dsl.compute((*rows, k), lambda *i: found[i], name="best")
    order = ordered(best)  # back into the order of the row, which decides between equals
    chunks = _mapped(best, lambda *i: picked(best, i[:-1], order[i]), "chunks")

    def place(row: Any, p: Any) -> Any:
        return dsl.cast(dsl.maximum(picked(chunks, row, p // size), 0), "int") * size + p % size

    candidate = lambda *i: _padded(keys, i[:-1], place(i[:-1], i[-1]))
    chosen = least(dsl.compute((*rows, k * size), candidate, name="candidates"), k)
    return _mapped(best, lambda *i: dsl.cast(place(i[:-1], chosen[i]), "int32"), "least")


def inside(position: Any, extent: Extent) -> Any:
    """Return a position that is known to be within `extent`, in a form that proves it."""
    return dsl.clip(dsl.cast(position, "int"), 0, extent - 1)


def picked(x: dsl.Tensor, row: Any, position: Any) -> Any:
    """Return the element of a row at a position from data."""
    return x[(*row, inside(position, x.shape[-1]))]


def _mapped(like: dsl.Tensor, element: Callable[..., Any], name: str) -> dsl.Tensor:
    return dsl.compute(like.shape, element, name=name)


def _padded(keys: dsl.Tensor, row: Any, position: Any) -> Any:
    greatest = dtypes.limits(keys.dtype)[1]
    return dsl.where(position < keys.shape[-1], keys[(*row, position)], greatest)


def _word(keys: dsl.Tensor, *i: Any) -> Any:
    """Pack a key and its position. Read as a float64, the word is positive, normal and finite."""
    return (dsl.cast(_padded(keys, i[:-1], i[-1]), "int64") + (1 << 32)) * _LONGEST | i[-1]


def _position(word: Any) -> Any:
    return dsl.cast(word & (_LONGEST - 1), "int32")


def _suits_a_network(n: Extent) -> bool:
    return tracing.current().for_gpu and isinstance(n, int) and 1 < n <= _NETWORK


def _by_network(keys: dsl.Tensor) -> dsl.Tensor:
    """Order rows by Batcher's bitonic network: each step exchanges words that lie a `gap` apart."""
    *rows, n = keys.shape
    levels = (int(n) - 1).bit_length()
    steps = [
        (0, 0),
        *[(2 << level, 1 << k) for level in range(levels) for k in range(level, -1, -1)],
    ]
    runs, gaps = (dsl.const(list(column), "int64") for column in zip(*steps, strict=True))

    def element(made: Any, step: Any, *i: Any) -> Any:
        *row, here = i
        gap, last = gaps[step], (1 << levels) - 1
        low, high = (made[0][(step - 1, *row, p & last)] for p in (here & ~gap, here | gap))
        swapped = (high < low) ^ (here & runs[step] != 0)  # every other run descends
        exchanged = choose(swapped ^ (here & gap != 0), high, low)
        # As floats, words are compared by a unit that has nothing else to do.
        word = dsl.where(step > 0, exchanged, dsl.bitcast(_word(keys, *i), "float64"))
        return word, _position(dsl.bitcast(word, "int64"))

    _, order = dsl.recurrence(
        (len(steps), *rows, 1 << levels), ("float64", "int32"), element, name="network"
    )
    return _mapped(keys, lambda *i: order[(len(steps) - 1, *i)], "order")


def _selected(keys: dsl.Tensor, k: Extent) -> dsl.Tensor:
    """Find the first few of an order: each is the least word above the one before."""
    *rows, n = keys.shape
    words, j = _mapped(keys, functools.partial(_word, keys), "words"), dsl.reduce_axis(n)

    def following(found: dsl.Tensor, *i: Any) -> Any:
        *row, t = i
        floor = dsl.where(t > 0, found[(*row, t - 1)] + 1, 0)
        return dsl.min(dsl.where(words[(*row, j)] >= floor, words[(*row, j)], _LAST), j)

    found = dsl.recurrence((*rows, k), "int64", following, name="selected")
    return _mapped(found, lambda *i: _position(found[i]), "order")


def _counted(words: dsl.Tensor) -> dsl.Tensor:
    """Order short rows: a word's rank is the number that are less, and then ranks are inverted."""
    j = dsl.reduce_axis(words.shape[-1])
    rank = _mapped(words, lambda *i: dsl.sum(words[(*i[:-1], j)] < words[i], j, "int32"), "rank")
    narrow = lambda index: dsl.cast(index, "int32")
    source = lambda *i: dsl.where(rank[(*i[:-1], j)] == narrow(i[-1]), narrow(j), 0)
    return _mapped(words, lambda *i: dsl.sum(source(*i), j, "int32"), "order")


def _doublings(count: Extent) -> Extent:
    """Return `ceil(log2(count))`, or for a dynamic count the least of its tangents, within 1."""
    if isinstance(count, int):
        return (count - 1).bit_length()
    most = (_LONGEST // _RUN - 1).bit_length()
    tangents = [k + (count - 1) // 2**k for k in range(0, most, 4)]
    return functools.reduce(dim.minimum, [most, *tangents])


def _merged(runs: dsl.Tensor) -> Callable[..., Any]:
    """Merge sorted runs in pairs until one is left, and return the function that reads it.

    One binary search finds where a piece of the output starts in runs `a` and `b`. Element `t` of
    it is then the least, over the ways to take `t + 1` from their fronts, of the greatest taken.
    Words are compared as the positive floats with their bits, which is faster on x86.
    """
    *rows, count, _ = runs.shape
    length, passes = count * _RUN, _doublings(count)
    lesser, greater = lambda p, q: choose(p < q, p, q), lambda p, q: choose(p > q, p, q)

    def element(words: dsl.Tensor, step: Any, *i: Any) -> Any:
        *row, piece, t = i
        width, here = (_RUN // 2) << step, piece * _PIECE
        start = here & -2 * width
        middle, stop = dsl.minimum(start + width, length), dsl.minimum(start + 2 * width, length)
        read = lambda p: words[(step - 1, *row, *divmod(p, _PIECE))]
        bits = lambda p: dsl.bitcast(dsl.where((p >= 0) & (p < length), read(p), 0), "uint64")

        def halved(state: Any) -> Any:
            a, b, span = state
            # The sign of a difference, since a comparison would become an unpredictable branch.
            ahead = dsl.bitcast(bits(a + (span >> 1)) - bits(b - (span >> 1) - 1), "int64") >> 63
            taken = span + 1 >> 1 & ahead
            return a + taken, b - taken, span >> 1

        low = dsl.maximum(start, here + middle - stop)
        bracket = low, middle + here - low, dsl.minimum(here, middle) - low
        a, b, _ = dsl.while_loop(lambda state: state[2] > 0, halved, bracket, 32)
        a, b = dsl.clip(a, 0, length), dsl.clip(b, _PIECE, length)
        until = lambda p, lane, end: choose(lane < end - p, read(p + lane), math.inf)
        # Taking more than `t + 1` from `a` is no way at all, and its term is never the least.
        ways = [until(a, t, middle), until(b, t, stop)]
        for k in range(_PIECE - 1):
            front = read(choose(k < middle - a, a + k, length))
            ways.append(greater(front, until(b, t - 1 - k, stop)))
        while len(ways) > 1:
            ways = [*ways[2:], lesser(*ways[:2])]
        run, part = divmod(piece, _RUN // _PIECE)
        first = dsl.bitcast(runs[(*row, inside(run, count), part * _PIECE + t)], "float64")
        return choose(run < count, dsl.where(step > 0, ways[0], first), math.inf)

    # A spare piece of infinities at the end lets every read be of a whole vector.
    shape = (passes + 1, *rows, length // _PIECE + 1, _PIECE)
    merged = dsl.recurrence(shape, "float64", element, name="merged")
    return lambda *i: dsl.bitcast(merged[(passes, *i[:-1], *divmod(i[-1], _PIECE))], "int64")
