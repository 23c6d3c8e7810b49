"""Cheaper maths for a plane whose results are rounded to a half type."""

from __future__ import annotations

import math

from opreg import ir
from opreg.backends.maths.values import Term
from opreg.ir import Node
from opreg.ir.planes import half_of

_LOG2E = 1 / math.log(2)
_MODEST = 2.0**30  # constants whose product neither overflows nor vanishes


def approximated(node: Node) -> Node:
    """A rule for `ir.rewrite`, whose results err by no more than rounding to a half does."""
    if node.dtype != "float32" or not node.args or node.op == "load":
        return node
    first = Term(node.args[0])
    if node.op in ("fence", "detach"):
        return first.node
    if node.op == "mul":
        return _product(*node.args)
    if half := half_of(node):
        rounded = node.args[0].args[0] if node.args[0].op == "cast" else node
        is_half = _is_halved(rounded) and half_of(rounded.args[0]) == half
        return rounded if is_half else node
    if node.op == "sub" and _is_halved(first.node):  # the product is exact, and so is fusing it
        return ir.apply("fma", *first.node.args, ir.apply("neg", node.args[1]))
    if node.op == "div" and node.args[1].axes < node.axes and first.node.op != "const":
        return _product(first.node, ir.apply("div", ir.const(1, node.dtype), node.args[1]))
    if node.op == "exp":
        return _power(first, _LOG2E).node
    if node.op == "sigmoid":
        return _inverse(_power(first, -_LOG2E) + 1).node
    if node.op == "tanh":
        return ir.apply("rough_tanh", first.node, dtype=node.dtype)
    return node


def peeled(score: Node) -> tuple[Node, float]:
    """Return `x` and a positive `c` whose product is `score`, so that their maxima are in step."""
    if score.op == "mul" and _is_modest(score.args[1]) and score.args[1].data > 0:
        return score.args[0], score.args[1].data
    if score.op == "select":
        for k in (1, 2):
            if score.args[3 - k] is ir.identity("max", score.dtype):
                inner, factor = peeled(score.args[k])
                return ir.rebuild(score, [*score.args[:k], inner, *score.args[k + 1 :]]), factor
    return score, 1.0


def _is_modest(node: Node) -> bool:
    return node.op == "const" and 1 / _MODEST < abs(node.data) < _MODEST


def _is_halved(node: Node) -> bool:
    """Say whether `node` is a value halved some number of times."""
    factor = node.args[1] if node.op == "mul" else node
    return (
        factor is not node
        and _is_modest(factor)
        and factor.data < 1
        and math.frexp(factor.data)[0] == 0.5
    )


def _product(a: Node, b: Node) -> Node:
    a, b = (b, a) if a.op == "const" else (a, b)
    if _is_modest(b) and a.op == "mul" and _is_modest(a.args[1]):
        a, b = a.args[0], ir.apply("mul", a.args[1], b)
    return ir.apply("mul", a, b)


def _power(x: Term, factor: float) -> Term:
    exponent = _product(x.node, ir.const(factor, x.dtype))
    return Term(ir.apply("rough_exp2", exponent, dtype=x.dtype))


def _inverse(x: Term) -> Term:
    return Term(ir.apply("rough_inverse", x.node, dtype=x.dtype))
