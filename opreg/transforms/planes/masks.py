"""Finds the conditions under which every term of a plane's sinks comes to nothing."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from opreg import dtypes, ir
from opreg.ir import Node, algebra
from opreg.ir.planes import Plane
from opreg.ir.stages import Stage, Table
from opreg.transforms.planes.coordinates import Sink


@attrs.frozen
class Mask:
    """Where any of `conditions` fails, the terms vanish if some values are as they usually are.

    Attributes:
        offsets: What is taken from `-inf`, or divides 0. A wholly masked row's `max` makes NaN.
            Each has the condition under which it does no such thing.
        factors: What multiplies 0.
    """

    conditions: tuple[Node, ...]
    offsets: Mapping[Node, Node]
    factors: frozenset[Node]

    @classmethod
    def of(cls, sinks: Sequence[Sink], plane: Plane, computed: Collection[Stage]) -> Mask:
        """Return the mask that `sinks` have in common. It reads nothing that is `computed`."""
        conditions, factors = [], set()
        offsets: dict[Node, Node] = {}
        for condition in dict.fromkeys(_candidates(sinks[0].term)):
            reads = {load.data for load in ir.find("load", condition)}
            if not reads.isdisjoint(computed) or not condition.axes <= set(plane.axes):
                continue
            folder = _Folder(condition)
            if all(folder.vanishes(sink) for sink in sinks):
                conditions.append(condition)
                offsets |= folder.offsets
                factors |= folder.factors

        def of_one_side(nodes: Iterable[Node]) -> list[Node]:
            found = (node for node in nodes if node.reads and node.axes <= set(plane.axes))
            return [node for node in found if not plane.spans(node)]

        tests = {node: offsets[node] for node in of_one_side(offsets)}
        return cls(tuple(conditions), tests, frozenset(of_one_side(factors)))

    def doubts(self, plane: Plane) -> tuple[bool, bool]:
        """Say whether there are offsets, and factors, that belong to the columns of `plane`."""
        offsets, factors = (
            any(plane.columns.meets(node.axes) for node in nodes)
            for nodes in (self.offsets, self.factors)
        )
        return offsets, factors


def _is_minus_infinity(node: Node) -> bool:
    return node.op == "const" and node.data == -math.inf


def _is_zero(node: Node) -> bool:
    return node.op == "const" and node.data == 0


def _opposites(condition: Node) -> list[Node]:
    """Return conditions that all hold wherever `condition` fails."""
    return ir.conjuncts(algebra.as_inequalities(ir.apply("not", condition)))


def _is_finite(load: Node) -> Node:
    lowest = ir.const(-math.inf, dtypes.computing(load.dtype))
    return ir.apply("not", ir.apply("eq", ir.cast(load, lowest.dtype), lowest))


def _is_float_load(node: Node) -> bool:
    return node.op == "load" and dtypes.is_float(node.dtype)


def _is_additive_mask(node: Node) -> bool:
    is_table = _is_float_load(node) and isinstance(node.data, Table)
    return is_table and bool(np.any(node.data.values == -math.inf))


def _candidates(term: Node) -> Iterator[Node]:
    for node in ir.postorder([term], lambda n: () if n.op == "load" else n.args):
        if node.op == "select":
            yield from ir.conjuncts(node.args[0])
            yield from _opposites(node.args[0])
        elif _is_additive_mask(node):
            yield _is_finite(node)


@attrs.define
class _Folder:
    """Folds terms as they are where `condition` fails, and notes what that takes for granted."""

    condition: Node
    offsets: dict[Node, Node] = attrs.Factory(dict)
    factors: set[Node] = attrs.Factory(set)

    def vanishes(self, sink: Sink) -> bool:
        known = {}
        for node in ir.walk(sink.term):
            if node.op == "select" and self.condition in ir.conjuncts(node.args[0]):
                known[node.args[0]] = ir.FALSE
            elif node.op == "select" and self.condition in _opposites(node.args[0]):
                known[node.args[0]] = ir.TRUE
            elif _is_float_load(node) and _is_finite(node) is self.condition:
                known[node] = ir.const(-math.inf, node.dtype)
        left = ir.rewrite([sink.term], self._folded, known)[0]
        nothing = ir.identity(sink.kind or "add", left.dtype)
        return left.op == "const" and left.data == nothing.data

    def _folded(self, node: Node) -> Node:
        if not node.args or not dtypes.is_float(node.dtype) or node.op == "load":
            return node
        op, a, b = node.op, node.args[0], node.args[-1]
        if op == "fence" and a.op == "const":
            return a
        if op == "fma":
            return self._folded(ir.apply("add", self._folded(ir.apply("mul", *node.args[:2])), b))
        if op == "select" and all(map(_is_zero, node.args[1:])):
            return b
        for constant, other in ((a, b), (b, a))[: 1 + (op in ("add", "mul"))]:
            absorbs = _is_minus_infinity if op in ("add", "sub") else _is_zero
            if op in ("add", "sub", "mul", "div") and absorbs(constant):
                if op in ("add", "mul"):
                    self.factors.add(other)
                else:
                    usual = ir.apply(
                        "lt", constant, other if op == "sub" else ir.apply("abs", other)
                    )
                    self.offsets[other] = ir.all_of([self.offsets.get(other, ir.TRUE), usual])
                return constant
        return node
