"""Online softmax: a sum of weights `exp(s - max(s))` can share the pass that finds the `max`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import attrs

from opreg import ir
from opreg.ir import Node
from opreg.ir.planes import Plane, half_of
from opreg.transforms.planes.coordinates import Sink

_SUM = "sum"


@attrs.frozen
class Weighted:
    """A sum of `term`, which has one weight as a factor, and then what its row does to that.

    Attributes:
        finish: An expression with a hole for the sum, if the result is not just that.
    """

    term: Node
    finish: Node | None = None

    def then(self, node: Node, position: int) -> Weighted:
        """Return it with the operation of `node` done to the sum, which is that operand."""
        total = self.finish or ir.leaf("operand", node.dtype, _SUM)
        args = [total if k == position else arg for k, arg in enumerate(node.args)]
        return Weighted(self.term, ir.rebuild(node, args))

    def finished(self, total: Node) -> Node:
        hole = ir.leaf("operand", total.dtype, _SUM)
        return ir.substitute(self.finish or hole, {hole: total})


def _bare(node: Node) -> Node:
    while node.op in ("detach", "fence"):
        node = node.args[0]
    return node


def _unfenced(node: Node) -> Node:
    return ir.rewrite([node], lambda n: n.args[0] if n.op == "fence" else n)[0]


def score_and_peak(node: Node) -> tuple[Node, Node] | None:
    """Return `s` and `m`, if `node` is `exp(s - m)`."""
    exponent = _bare(node.args[0]) if node.op == "exp" else node
    if node.op != "exp" or exponent.op != "sub":
        return None
    return exponent.args[0], _bare(exponent.args[1])


def is_peak(sink: Sink, sinks: Iterable[Sink]) -> bool:
    """Say whether `sink` is the `max` in some weight `exp(s - max(s))`."""
    pairs = map(score_and_peak, ir.walk(*[other.term for other in sinks]))
    return any(pair[1] is sink.read for pair in pairs if pair)


def weighted(sink: Sink, running: Mapping[Node, Sink], plane: Plane) -> Weighted | None:
    """Return `sink` as a sum that can be rescaled, given the reads of its pass's other sinks."""

    by_row = {*plane.batch, *plane.rows.axes}

    def is_settled(node: Node) -> bool:
        return not any(load in running for load in ir.find("load", node))

    def is_weight(node: Node) -> bool:
        if (pair := score_and_peak(node)) is None:
            return False
        score, peak = pair[0], running.get(pair[1])
        return bool(peak and peak.kind == "max" and _unfenced(peak.term) is _unfenced(score)) and (
            is_settled(score)
        )

    def split(node: Node) -> Weighted | None:
        if is_weight(node):
            return Weighted(node)
        half = half_of(node) if plane.coarse else None
        if half and node.args[0].op == "cast" and (inner := split(node.args[0].args[0])):
            # Rounded before its row's scale, it errs by as much, provided that it stays in range.
            rounded = ir.cast(ir.cast(inner.term, half), node.dtype)
            in_range = half == "bfloat16" or is_weight(inner.term)
            return Weighted(rounded, inner.finish) if in_range else None
        if node.op == "select" and node.args[0].axes <= by_row:
            for k in (1, 2):
                if node.args[3 - k] is ir.const(0, node.dtype) and (inner := split(node.args[k])):
                    return inner.then(node, k)
        if node.op not in ("mul", "div"):
            return None
        for k in range(1 + (node.op == "mul")):
            inner, other = split(node.args[k]), node.args[1 - k]
            if inner and is_settled(other):
                args = (inner.term, other) if k == 0 else (other, inner.term)
                return Weighted(ir.apply(node.op, *args), inner.finish)
            if inner and other.axes <= by_row:
                return inner.then(node, k)
        return None

    if is_settled(sink.term):
        return Weighted(sink.term)
    is_row_sum = sink.kind == "add" and not plane.columns.meets(sink.kept)
    return split(sink.term) if is_row_sum else None
