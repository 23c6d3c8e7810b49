"""Float32 functions for a GPU, whose special function unit gives `2^x` and `1 / x` in one step.

Both instructions flush subnormal numbers, so a result is scaled down only by its last product.
"""

import math
from collections.abc import Callable

import numpy as np

from opreg import ir
from opreg.backends.maths import coefficients
from opreg.backends.maths.exponential import HEADROOM, LN2
from opreg.backends.maths.values import Term, fma, polynomial

_LOG2E = float(np.float32(1 / LN2))
_LOG2E_REST = 1 / LN2 - _LOG2E
_BINADES = 126  # on each side of 1, in which a power of two and its inverse are both normal


def _instruction(op: str, x: Term) -> Term:
    return Term(ir.apply(op, x.node, dtype=x.dtype))


def _split(x: Term) -> tuple[Term, Term]:
    """Return a normal `2^n`, and the `f` with `exp(x) = 2^n 2^f`, which is small if it can be."""
    share = _instruction("saturate", fma(x, _LOG2E / (2 * _BINADES), 0.5))
    shifted = fma(share, 2 * _BINADES, x.format.rounder + x.format.bias - _BINADES)
    f = fma(x, _LOG2E_REST, fma(x, _LOG2E, (x.format.rounder + x.format.bias) - shifted))
    return (shifted.bits << x.format.fraction_bits).view(x.dtype), f


def exp(x: Term) -> Term:
    scale, f = _split(x)
    return scale * _instruction("rough_exp2", f)


def sigmoid(x: Term) -> Term:
    small = exp(-abs(x))
    upper = _instruction("rough_inverse", small + 1)
    return upper.where(x < 0, upper * small)


def softplus(x: Term) -> Term:
    # With e = exp(-|x|), log(1 + e) is 2 atanh(w / 2) for w = e / (1 + e / 2).
    small = exp(-abs(x))
    w = fma(small * small, _instruction("rough_inverse", -2 - small), small)
    excess = w * w * polynomial(w * w, coefficients.SOFTPLUS[x.dtype])
    return x.apply("max", 0) + fma(w, excess, w)


def erfc(x: Term) -> Term:
    a = abs(x).apply("min", math.sqrt((x.format.bias + HEADROOM - 3) * LN2))
    # The exponential magnifies any rounding of a^2 log2(e), so one factor is kept in two parts.
    high = a * _LOG2E
    low = fma(a, _LOG2E_REST, fma(a, _LOG2E, -high))
    rounder = x.format.rounder + HEADROOM
    shifted = fma(high, -a, rounder)
    power = _instruction("rough_exp2", fma(low, -a, fma(high, -a, rounder - shifted)))
    lifted = (power.bits + (shifted.bits << x.format.fraction_bits)).view(x.dtype)
    u, one = a * _instruction("rough_inverse", a + 2), 2.0**HEADROOM
    rest = polynomial(u, [one * c for c in (1, *coefficients.ERFC[x.dtype])])
    tail = lifted * _instruction("rough_inverse", fma(a, one * math.sqrt(math.pi), rest))
    return tail.where(x < 0, 2 - tail)


EXPANSIONS: dict[str, Callable[[Term], Term]] = {
    function.__name__: function for function in (exp, sigmoid, softplus, erfc)
}
