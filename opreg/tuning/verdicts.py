"""Whether a candidate's answer is right, and whether its lead over the default is real."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opreg import dtypes
from opreg.records.record import Record, Status
from opreg.runtime.arrays import Array

# Where code and buffers happen to lie moves a time by about this much, in every round alike.
_LEAST_NOISE = 0.03
_STANDARD_ERRORS = 3
_FEWEST_ROUNDS = 3
_EPSILON = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}
_CHUNK = 1 << 16
_TIPPED = 0.01
_NEAR_BOUND = 1.1


def is_at_bound(seconds: float | None, bound: float | None) -> bool:
    """Say whether a kernel is so near its bound that a search could gain little.

    One that is well under it shows that the model is wrong, and nothing about what is left.
    """
    return bool(seconds and bound and 1 / _NEAR_BOUND <= seconds / bound <= _NEAR_BOUND)


def disagreement(
    got: Array, expected: Array, depth: int, through: Collection[str] = ()
) -> str | None:
    """Describe the first difference that reordering `depth` additions does not explain.

    Args:
        through: For a whole function, the types of float that it computes in. Their rounding may
            move a result as the least precise would, or tip an integer over to the next.
    """
    got, expected = got.reshape(-1), expected.reshape(-1)
    if np.array_equal(got.view(np.uint8), expected.view(np.uint8)):
        return None
    dtype = dtypes.name_of(expected.dtype)
    tolerance = scale = 0.0
    if dtypes.is_float(dtype):
        coarsest = max([dtype, *through], key=_EPSILON.__getitem__)
        rounding = _EPSILON[dtypes.computing(coarsest)] * (64 + 8 * depth**0.5)
        tolerance = 2 * _EPSILON[coarsest] + rounding
        sizes = np.abs(expected[:: expected.size // _CHUNK + 1].astype(np.float64))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        scale = float(np.median(sizes)) if sizes.size else 0.0  # a sum may cancel to nearly 0
        scale = max(scale, float(sizes.mean())) if through and sizes.size else scale
    tips = bool(through) and dtypes.is_integer(dtype)
    for start in range(0, expected.size, _CHUNK):
        a, b = got[start : start + _CHUNK], expected[start : start + _CHUNK]
        if tolerance:
            with np.errstate(all="ignore"):
                a, b = a.astype(np.float64), b.astype(np.float64)
                same = np.isclose(a, b, tolerance, tolerance * scale, equal_nan=True)
        else:
            same = a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")
            if tips and np.count_nonzero(~same) <= _TIPPED * same.size:
                same |= np.maximum(a, b) - np.minimum(a, b) == 1
        if not same.all():
            at = int(np.argmin(same))
            return f"wrong answer: element {start + at} is {a[at]}, and should be {b[at]}"
    return None


def lead(default: Sequence[float], candidate: Sequence[float]) -> tuple[float, float]:
    """Return how many times as fast a candidate was in interleaved rounds, and the noise."""
    ratios = [math.log(a / b) for a, b in zip(default, candidate, strict=True)]
    middle = statistics.median(ratios)
    deviation = 1.48 * statistics.median(abs(ratio - middle) for ratio in ratios)
    error = 1.25 * deviation / math.sqrt(len(ratios))  # of a median
    return math.exp(middle), max(_LEAST_NOISE, math.expm1(_STANDARD_ERRORS * error))


def measured(blank: Record, status: Status, knobs: Mapping[str, Any], **more: Any) -> Record:
    """Return a record stamped with the time, whose figures are short enough to read."""
    more = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in more.items()}
    return attrs.evolve(blank, status=status, knobs=dict(knobs), time=round(time.time(), 3), **more)


def judged(
    blank: Record,
    default: Sequence[float],
    finalists: Sequence[tuple[Mapping[str, Any], Sequence[float]]],
) -> list[Record]:
    """Return the records of a final. The default wins unless another leads by more than the noise.

    `default` is empty if the default does not work.
    """
    usual = statistics.median(default) if default else None
    records, best, least = [], None, math.inf
    for position, (knobs, rounds) in enumerate(finalists):
        seconds, noise, clear = statistics.median(rounds), None, True
        if usual:
            gain, noise = lead(default, rounds)
            seconds, clear = usual / gain, gain > 1 + noise and len(rounds) >= _FEWEST_ROUNDS
        if clear and seconds < least:
            best, least = position, seconds
        times = {"seconds": seconds, "default_seconds": usual, "noise": noise}
        records.append(measured(blank, "finalist", knobs, **times))
    if best is not None:
        records[best] = attrs.evolve(records[best], status="winner")
    if usual:
        status: Status = "winner" if best is None else "finalist"
        records.append(measured(blank, status, {}, seconds=usual, default_seconds=usual))
    return records
