"""Finds where the reads of a loop meet edges, so that the rest of it can run without tests."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import attrs
import numpy as np

from opreg import ir
from opreg.ir import Node, algebra, loops
from opreg.ir.loops import Block, If, Loop, Statement, While
from opreg.ir.runs import bounds_of, extreme
from opreg.ir.tabulate import is_known, tabulate
from opreg.transforms import piecewise

_MOST_POINTS = 1 << 18
_MOST_CHANGES = 4  # a test that changes more often is a pattern, and no edge


def _inner_axes(loop: Loop) -> set[Node]:
    roots = loops.expressions(loop.body)
    inner = {s.axis for s in loops.statements(loop.body) if isinstance(s, Loop | While)}
    return inner | set(ir.find("axis", *roots)).difference(*[root.axes for root in roots])


def _of_accesses(loop: Loop) -> tuple[list[Node], list[Node]]:
    """Return the tests that guard the loop's moving reads, and the parts of their indices."""
    loads = [n for n in ir.find("load", *loops.expressions(loop.body)) if loop.axis in n.axes]
    tests = [part for load in loads for part in ir.conjuncts(load.args[0])]
    indices = [index for load in loads for index in load.args[1:]]
    parts = ir.postorder(indices, lambda n: () if n.op == "load" else n.args)
    return list(dict.fromkeys(tests)), [part for part in parts if loop.axis in part.axes]


def row_tests(loop: Loop) -> list[Node]:
    """Return the guards of the loop's reads that are the same at all of its steps."""
    own, tests = {loop.axis, *_inner_axes(loop)}, _of_accesses(loop)[0]
    fixed = [test for test in tests if not test.reads and not test.axes & own]
    return [test for test in fixed if ir.apply("not", test) not in fixed]


def cuts(loop: Loop) -> list[int] | None:
    """Return the steps at which a loop goes from piece to piece, if they are known already."""
    if not loop.start.op == loop.stop.op == "const" or loop.start.data < 0:
        return None
    own = {loop.axis, *_inner_axes(loop)}
    tests, parts = _of_accesses(loop)
    needed = set(ir.walk(*tests)).union(parts)
    step = ir.axis(max(loop.stop.data, 0))
    found: set[int] = set()
    for node in ir.walk(*loops.expressions(loop.body)):
        if loop.axis not in node.axes or (test := piecewise.switch(node)) is None:
            continue
        axes = [*sorted(test.axes - {loop.axis}, key=lambda axis: axis.order), step]
        test, local = ir.substitute(test, {loop.axis: step}), test.axes <= own
        if not local or not is_known(test) or math.prod(a.extent for a in axes) > _MOST_POINTS:
            if node in needed:
                return None
            continue
        values = tabulate(test, axes)
        changes = values[..., 1:] != values[..., :-1]
        if changes.sum(-1).max(initial=0) <= _MOST_CHANGES:
            found.update((np.nonzero(changes)[-1] + 1).tolist())
    return sorted(found)


def interior(loop: Loop) -> tuple[dict[Node, Node], list[Node], list[Node]]:
    """Find the run of the loop on which no read meets an edge, and what is known inside it."""
    inner = _inner_axes(loop)
    tests, parts = _of_accesses(loop)
    rows = row_tests(loop)
    wanted = [(test, test, ir.TRUE) for test in tests if ir.apply("not", test) not in tests]
    wanted += [piece for part in parts if part not in tests for piece in _middle_piece(part, loop)]
    known: dict[Node, Node] = {}
    starts: list[Node] = []
    stops: list[Node] = []
    for node, condition, value in sorted(wanted, key=lambda piece: piece[0].order):
        if condition.reads:
            continue
        settled = ir.rewrite([condition], algebra.simplified, known)[0]
        if condition in rows:
            stops.append(ir.select(condition, loop.stop, loop.start))
        elif ends := _bounds_throughout(settled, loop.axis, inner):
            starts, stops = starts + ends[0], stops + ends[1]
        elif settled is not ir.TRUE:
            continue
        known[node] = ir.rewrite([value], algebra.simplified, known)[0]
    return known, starts, stops


def _middle_piece(node: Node, loop: Loop) -> Iterator[tuple[Node, Node, Node]]:
    """Yield `node`, the condition for the piece of it in the loop's middle, and that piece."""
    if node.op in ("min", "max") and node.dtype == ir.INDEX:
        moving, fixed = sorted(node.args, key=lambda arg: loop.axis not in arg.axes)
        if loop.axis not in fixed.axes:  # a clamp
            ordered = (moving, fixed) if node.op == "min" else (fixed, moving)
            yield node, ir.apply("le", *ordered), moving
            return
    if (test := piecewise.switch(node)) is None:
        return
    middle = ir.apply("floordiv", ir.apply("add", loop.start, loop.stop), ir.const(2))
    usual = piecewise.typical(test, {loop.axis: piecewise.typical(middle)})
    if usual.op != "const":
        return
    first, last = node.args[0], node.args[-1]
    if node.op in ("floordiv", "mod"):
        rest = algebra.simplify(ir.apply("sub", first, ir.apply("mul", usual, last)))
        inside = ir.all_of([ir.apply("le", ir.ZERO, rest), ir.apply("lt", rest, last)])
        if node.op == "mod":
            yield node, inside, rest
        return
    holds = test if usual.data else ir.apply("not", test)
    if node.op == "abs":
        yield node, holds, first if usual.data else ir.apply("sub", ir.ZERO, first)
    elif node.op in ("min", "max"):
        yield node, holds, first if usual.data == (node.op == "min") else last
    elif node.op != "eq":
        yield node, holds, usual


def _bounds_throughout(
    condition: Node, axis: Node, inner: set[Node]
) -> tuple[list[Node], list[Node]] | None:
    """Like `bounds_of`, for a condition that must hold at each step of the loops inside."""
    starts: list[Node] = []
    stops: list[Node] = []
    for part in ir.conjuncts(condition):
        margins = algebra.margins(part)
        if part.axes & inner and len(margins) == 1:
            worst = functools.reduce(_at_worst, part.axes & inner, margins[0])
            part = ir.apply("le", ir.ZERO, algebra.from_form(worst))
        if part.axes & inner or not (ends := bounds_of(part, axis)):
            return None
        starts, stops = starts + ends[0], stops + ends[1]
    return starts, stops


def _at_worst(margin: algebra.Form, axis: Node) -> algebra.Form:
    parts = algebra.linear(margin, axis)
    if parts is None or not parts[0].is_constant or not isinstance(axis.extent, int):
        return margin
    if axis.extent > _MOST_POINTS:
        return margin
    return parts[1] + min(parts[0].offset * (axis.extent - 1), 0)


def peeled(loop: Statement) -> Block:
    """Split a serial loop into its edges, and an interior that has no tests of them."""
    if not isinstance(loop, Loop) or loop.kind != "serial":
        return (loop,)
    known, starts, stops = interior(loop)
    if not known:
        return (loop,)
    low = extreme("min", extreme("max", loop.start, starts), [loop.stop])
    high = extreme("max", extreme("min", loop.stop, stops), [low])
    middle = attrs.evolve(loop, start=low, stop=high, body=loops.rewrite(loop.body, known))
    side = ir.axis(2)  # one copy of the edge code serves both ends
    first = ir.apply("eq", side, ir.ZERO)
    start, stop = ir.select(first, loop.start, high), ir.select(first, low, loop.stop)
    edge = attrs.evolve(loop, start=start, stop=stop)
    return (Loop(side, ir.ZERO, ir.const(2), (edge, If(first, (middle,)))),)
