"""Passes over loops: tests become loop bounds, and marked loops are written out."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import attrs

from opreg import ir
from opreg.errors import ScheduleError
from opreg.ir import Node, algebra, loops
from opreg.ir.bounds import guarded
from opreg.ir.loops import Block, If, Loop, Statement, Store
from opreg.ir.runs import bounds_of, extreme

MOST_UNROLLED = 256
_ENDLESS = 1 << 36


def tighten(block: Block) -> Block:
    """Shorten each loop to the iterations that pass its test: a split's tail, a ragged extent."""
    kinds = {s.axis: s.kind for s in loops.statements(block) if isinstance(s, Loop)}
    return loops.transform(block, functools.partial(_tightened, kinds=kinds))


def _common_test(loop: Loop) -> If | None:
    """Return the body of `loop` as one test, if all of its statements have one."""
    tests = [statement for statement in loop.body if isinstance(statement, If)]
    if len(tests) < len(loop.body) or len(tests) > 1 and loop.kind != "vector":
        return None
    if len(tests) == 1:
        return tests[0]
    parts = [ir.conjuncts(test.condition) for test in tests]
    common = [p for p in parts[0] if not p.reads and all(p in others for others in parts)]
    body = loops.rewrite(loop.body, dict.fromkeys(common, ir.TRUE))
    return If(ir.all_of(common), body) if common else None


def _tightened(statement: Statement, kinds: Mapping[Node, str]) -> Sequence[Statement]:
    if isinstance(statement, Store):
        return [_conditional(statement, kinds)]
    if isinstance(statement, If):
        return [_joined(statement)]
    if not isinstance(statement, Loop) or (test := _common_test(statement)) is None:
        return [statement]
    axis = statement.axis
    outside, inside = [], []
    starts: list[Node] = []
    stops: list[Node] = []
    for part in ir.conjuncts(test.condition):
        ends = bounds_of(part, axis) if statement.kind in ("serial", "vector") else None
        if axis not in part.axes and statement.kind not in ("parallel", "lockstep"):
            outside.append(part)
        elif ends is None:
            inside.append(part)
        else:
            starts, stops = starts + ends[0], stops + ends[1]
    body = loops.rewrite(test.body, dict.fromkeys(ir.conjuncts(test.condition), ir.TRUE))
    loop = attrs.evolve(
        statement,
        start=extreme("max", statement.start, starts),
        stop=extreme("min", statement.stop, stops),
        body=(If(ir.all_of(inside), body),) if inside else body,
    )
    return [If(ir.all_of(outside), (loop,)) if outside else loop]


def _conditional(store: Store, kinds: Mapping[Node, str]) -> Statement:
    """Folding in a reduction's neutral value does nothing, so skip it."""
    value = store.value
    while store.combine and value.op == "select":
        if value.args[2] is not ir.identity(store.combine, value.dtype):
            break
        parts = ir.conjuncts(value.args[0])
        limits = [p for p in parts if algebra.margins(p) and _limits_loop(p, store, kinds)]
        if not limits:
            break
        known = dict.fromkeys(limits, ir.TRUE)
        inner = _conditional(attrs.evolve(store, value=ir.substitute(value, known)), kinds)
        return _joined(If(ir.all_of(limits), (inner,)))
    return store


def _limits_loop(condition: Node, store: Store, kinds: Mapping[Node, str]) -> bool:
    if {"vector", "unrolled"} <= {kinds.get(axis) for axis in condition.axes}:
        return False  # the edge of a window, which the vectors take care of
    return any(bounds_of(condition, axis) for axis in condition.axes - store.index.axes)


def _joined(outer: If) -> If:
    inner = outer.body[0]
    if len(outer.body) > 1 or not isinstance(inner, If):
        return outer
    # The inner test will run even where the outer fails, so its reads take the outer as a guard.
    condition = inner.condition
    reads = frozenset().union(*[load.axes for load in ir.find("load", condition)])
    needed = ir.all_of(part for part in ir.conjuncts(outer.condition) if part.axes & reads)
    return If(ir.all_of([outer.condition, guarded(condition, needed, every_load=True)]), inner.body)


def separate_whole_tiles(block: Block) -> Block:
    """Where a split may cut an unrolled loop short, test once and run a version without tests."""

    def step(statement: Statement) -> Sequence[Statement]:
        if not isinstance(statement, Loop) or statement.kind != "vector" or len(statement.body) > 1:
            return [statement]
        inner = statement.body[0]
        if not isinstance(inner, Loop) or inner.kind != "unrolled" or len(inner.body) > 1:
            return [statement]
        test = inner.body[0]
        if (
            not isinstance(test, If)
            or statement.axis in test.condition.axes
            or test.condition.reads
        ):
            return [statement]
        short = tighten((attrs.evolve(inner, kind="serial"),))[0]
        if not isinstance(short, Loop) or isinstance(short.body[0], If):
            return [statement]
        ends = [(short.start, inner.start), (short.stop, inner.stop)]
        whole = ir.all_of(algebra.simplified(ir.apply("eq", *pair)) for pair in ends)
        full = attrs.evolve(statement, body=(attrs.evolve(inner, body=test.body),))
        part = attrs.evolve(short, body=(attrs.evolve(statement, body=short.body),))
        return [If(whole, (full,)), If(ir.apply("not", whole), (part,))]

    return loops.transform(block, step)


def unroll(block: Block) -> Block:
    """Write out the loops marked as unrolled, and those of one iteration."""

    def step(statement: Statement) -> Sequence[Statement]:
        if not isinstance(statement, Loop):
            return [statement]
        start, stop = statement.start, statement.stop
        if start.op == stop.op == "const" and statement.kind != "parallel":
            most = MOST_UNROLLED if statement.kind == "unrolled" else 1
            if stop.data - start.data <= most:
                copies = [{statement.axis: ir.const(k)} for k in range(start.data, stop.data)]
                return [part for copy in copies for part in loops.rewrite(statement.body, copy)]
        if (
            stop.op == "const"
            and stop.data > _ENDLESS
            and statement.axis not in _indexing(statement)
        ):
            raise ScheduleError(
                "a loop whose extent comes from data must lie inside the loops that decide it"
            )
        return [
            attrs.evolve(statement, kind="serial") if statement.kind == "unrolled" else statement
        ]

    return loops.transform(block, step)


def _indexing(loop: Loop) -> frozenset[Node]:
    stores = [s for s in loops.statements(loop.body) if isinstance(s, Store)]
    return frozenset().union(*[store.index.axes for store in stores])
