"""Turns a plane's mask into the columns that a panel must visit, and those that need no test."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from opreg import ir
from opreg.backends.cpu.planes.staging import Panel, Places
from opreg.backends.cpu.planes.statements import (
    Body,
    add,
    below,
    least,
    most,
    node,
    read,
    scratch,
    serial,
    update,
    vectorised,
    when,
)
from opreg.ir import Node, algebra
from opreg.ir.loops import Block, Buffer, Loop, Statement, Store
from opreg.ir.runs import Runs, holding

_NO, _YES = ir.const(0, "int32"), ir.const(1, "int32")


class Bounds:
    """What the mask leaves of the columns, for one panel.

    A condition that is linear in the column gives each row a run of them. Any other is evaluated,
    and marks the columns in which it holds for some row.

    Attributes:
        start, stop: Outside these every row is masked.
    """

    def __init__(self, panel: Panel) -> None:
        self.panel, plane = panel, panel.plane
        self.extent = extent = plane.columns.extent
        self._runs = Runs.of(plane, plane.columns)
        self._others = self._runs.others
        limits = (0, min(algebra.interval(node(extent))[1], ir.UNBOUNDED))
        self._low, self._high, self._from, self._to = (
            scratch(name, 1, ir.INDEX, limits) for name in ("start", "stop", "full", "until")
        )
        self._empty = scratch("empty", 1, "int32")
        self._live = scratch("live", extent, "int32")
        self.start = read(self._low) if plane.mask else ir.ZERO
        self.stop = read(self._high) if plane.mask else node(extent)

    def versioned(
        self, first: Node, count: Node, roots: Sequence[Node], body: Callable[[Places], Block]
    ) -> Block:
        """Return `body` for some columns; and if `roots` have tests, again for a full tile."""
        known = holding(self._runs.settled)
        if ir.rewrite(roots, replace=known) == list(roots):
            return body({})
        ends = (read(self._from), first), (add(first, count), read(self._to))
        full = ir.all_of(ir.apply("le", *pair) for pair in ends)
        return (*when(full, body(known)), *when(ir.apply("not", full), body({})))

    def unless_masked(self, start: Node, stop: Node, body: Iterable[Statement]) -> Block:
        """Return `body`, run only if the tile of these columns has anything in it."""
        if not self._others:
            return tuple(body)
        found = scratch("found", 1, "int32")
        search = lambda j: [Store(found, ir.ZERO, read(self._live, j), "max")]
        scan = vectorised(stop, self.panel.plan.native, search, start)
        return Store(found, ir.ZERO, _NO), scan, *when(_is_set(found), body)

    def statements(self) -> Block:
        """Return what works out the bounds."""
        plane, extent = self.panel.plane, node(self.extent)
        if not plane.mask:
            return ()
        cells = {self._low: extent, self._high: ir.ZERO, self._from: ir.ZERO, self._to: extent}
        block: list[Statement] = [Store(b, ir.ZERO, x) for b, x in cells.items()]
        block += [Store(self._empty, ir.ZERO, _NO), serial(self.panel.count, self._with_run)]
        if self._others:
            block += self._marked()
        if plane.guarded:  # what a wholly masked row comes to is left to the plain maths
            whole = Store(self._low, ir.ZERO, ir.ZERO), Store(self._high, ir.ZERO, extent)
            live = vectorised(
                extent, self.panel.plan.native, lambda j: [Store(self._live, j, _YES)]
            )
            block += when(_is_set(self._empty), [*whole, *[live] * bool(self._others)])
        return tuple(block)

    def _run(self, r: Node) -> tuple[Node, Node]:
        """Return where the linear conditions hold in row `r`."""
        places = self.panel.row(r, exists=True)
        return self._runs.at(lambda end: self.panel.memory.at(end, places))

    def _with_run(self, r: Node) -> Iterable[Statement]:
        start, stop = self._run(r)
        some = below(start, stop)
        yield update(self._low, 0, "min", ir.select(some, start, node(self.extent)))
        yield update(self._high, 0, "max", ir.select(some, stop, ir.ZERO))
        yield update(self._from, 0, "max", start)
        yield update(self._to, 0, "min", stop)
        yield update(self._empty, 0, "max", ir.select(some, _NO, _YES))

    def _holds(self, r: Node, j: Node) -> Node:
        places = self.panel.row(r, exists=True) | self.panel.plane.columns.at(j)
        return ir.select(self.panel.memory.at(ir.all_of(self._others), places), _YES, _NO)

    def _marked(self) -> Iterable[Statement]:
        """Mark the live columns, draw the bounds in to them, and look for a row that has none."""
        plane, live = self.panel.plane, self._live
        by_row = plane.rows.meets(ir.all_of(self._others).axes)
        yield self._columns(lambda j: [Store(live, j, _NO)])
        mark = lambda r: [self._columns(lambda j: [update(live, j, "max", self._holds(r, j))])]
        yield serial(self.panel.count if by_row else 1, mark)
        yield from self._drawn_in(self._low, "min", node(self.extent), 0)
        yield from self._drawn_in(self._high, "max", ir.ZERO, 1)
        if plane.guarded:
            yield serial(self.panel.count, self._with_search)

    def _columns(self, body: Body, run: tuple[Node, Node] | None = None) -> Statement:
        """Return a vector loop over the columns that are within the bounds, and in `run`."""
        axis, start, stop = ir.axis(self.extent), self.start, self.stop
        if run:
            start, stop = most(run[0], start), least(run[1], stop)
        return Loop(axis, start, stop, tuple(body(axis)), "vector", 2 * self.panel.plan.native)

    def _drawn_in(self, bound: Buffer, kind: str, nothing: Node, past: int) -> Iterable[Statement]:
        edge = scratch("edge", 1, ir.INDEX, bound.limits)
        place = lambda j: ir.select(_is_set(self._live, j), add(j, past), nothing)
        yield Store(edge, ir.ZERO, nothing)
        yield self._columns(lambda j: [Store(edge, ir.ZERO, place(j), kind)])
        yield Store(bound, ir.ZERO, read(edge))

    def _with_search(self, r: Node) -> Iterable[Statement]:
        found = scratch("found", 1, "int32")
        yield Store(found, ir.ZERO, _NO)
        yield self._columns(
            lambda j: [Store(found, ir.ZERO, self._holds(r, j), "max")], self._run(r)
        )
        yield update(self._empty, 0, "max", ir.select(_is_set(found), _NO, _YES))


def _is_set(flags: Buffer, index: Node = ir.ZERO) -> Node:
    return ir.apply("lt", _NO, read(flags, index))
