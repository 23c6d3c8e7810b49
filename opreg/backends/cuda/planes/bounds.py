"""Turns a plane's mask into the tiles that a panel must visit, and those that need no test.

A condition that is linear in the column gives each row a run of them. For any others, an earlier
launch surveys each tile once, whatever the number of heads that share the mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import attrs

from opreg import ir
from opreg.backends.cuda import grids
from opreg.backends.cuda.grids import Grid, Local, Shared, below, ceil_div, index, let, repeat, when
from opreg.backends.cuda.planes.panel import BlockPanel, Places, clamped
from opreg.backends.memory import Memory
from opreg.dim import Extent
from opreg.ir import Node, algebra
from opreg.ir.loops import Barrier, Block, Buffer, Statement, Store
from opreg.ir.planes import Span
from opreg.ir.runs import Runs, holding
from opreg.runtime.cuda.launch import WARP
from opreg.schedules.cuda.planes.panels import PanelMapping

_EMPTY, _MIXED, _FULL = (ir.const(k, "int32") for k in (0, 3, 1))  # bit 0: holds; bit 1: fails
_SURVEYORS = 256
_IN_FLIGHT = 32  # reads of one thread


def _op(op: str, *operands: Node | int) -> Node:
    nodes = [x if isinstance(x, Node) else ir.const(x) for x in operands]
    return functools.reduce(lambda a, b: algebra.simplified(ir.apply(op, a, b)), nodes)


@attrs.frozen
class Position:
    """Tile `number` along the columns, at the place `outer` of their other axes."""

    plan: PanelMapping
    outer: Node
    number: Node

    @property
    def first(self) -> Node:
        return index((self.number, self.plan.columns))

    def has(self, offset: Node) -> Node:
        return below(index(self.first, offset), self.plan.along.extent)

    def column(self, offset: Node, *, exists: bool = False) -> Places:
        """Return the axes of a column of the tile. Those past the end repeat the last."""
        place = index(self.first, offset)
        place = place if exists else clamped(place, self.plan.along.extent)
        return self.plan.outer.at(self.outer) | self.plan.along.at(place)


class MaskSurvey:
    """For each tile, whether the conditions that give no runs hold in it, fail in it, or both."""

    def __init__(self, plan: PanelMapping, conditions: tuple[Node, ...]) -> None:
        self.plan, self.test = plan, ir.all_of(conditions)
        plane, axes = plan.plane, self.test.axes
        self.batch = Span(tuple(axis for axis in plane.batch if axis in axes))
        panels = ceil_div(plane.rows.extent, plan.rows) if plane.rows.meets(axes) else 1
        outer = plan.outer.extent if plan.outer.meets(axes) else 1
        self.shape = self.batch.extent, panels, outer, ceil_div(plan.along.extent, plan.columns)
        self.flags = Buffer("survey", (Span(tuple(map(ir.axis, self.shape))).extent,), "int32")

    def of(self, panel: BlockPanel, at: Position) -> Node:
        batch = algebra.flatten(
            [panel.batch[axis] for axis in self.batch.axes],
            tuple(a.extent for a in self.batch.axes),
        )
        place = batch, _op("floordiv", panel.first, self.plan.rows), at.outer, at.number
        own = [ir.ZERO if n == 1 else k for k, n in zip(place, self.shape, strict=True)]
        return ir.load(self.flags, [algebra.flatten(own, self.shape)])

    def grid(self, memory: Memory) -> Grid:
        plan, plane = self.plan, self.plan.plane
        height = plan.rows if plane.rows.meets(self.test.axes) else 1
        threads = max(min(_SURVEYORS, height * plan.columns), WARP)
        block, thread = ir.axis(self.flags.size), ir.axis(threads)
        batch, panel, outer, number = algebra.unflatten(block, self.shape)
        turn = ir.axis(ceil_div(height * plan.columns, threads))
        element = clamped(index((turn, threads), thread), height * plan.columns)
        row, column = algebra.unflatten(element, (height, plan.columns))
        row = clamped(index((panel, plan.rows), row), plane.rows.extent)
        places = (
            self.batch.at(batch) | plane.rows.at(row) | Position(plan, outer, number).column(column)
        )
        holds, seen = memory.at(self.test, places), Local("seen", (2,), "int32")
        bits = [(ir.ZERO, holds), (ir.ONE, ir.apply("not", holds))]
        note = [Store(seen, k, ir.cast(bit, "int32"), "max") for k, bit in bits]
        some, lacking = (ir.load(seen, [k]) for k, _ in bits)
        flag = ir.apply("mul", some, ir.apply("add", some, ir.apply("add", lacking, lacking)))
        body = (
            *[Store(seen, k, _EMPTY) for k, _ in bits],
            *repeat(turn, *note, kind="serial"),
            *grids.all_reduce(seen, "max", thread, threads, threads, 1),
            *when(below(thread, 1), Store(self.flags, block, flag)),
        )
        return Grid(grids.over_blocks(block, *body), (thread,))


class TileBounds:
    """What the mask leaves of the columns, for one panel.

    Attributes:
        start, stop: Outside these every row is masked.
        count: The tiles between them, of which there are at `most` so many.
    """

    def __init__(self, panel: BlockPanel) -> None:
        self.panel, self.plan = panel, panel.plan
        plan, extent = self.plan, self.plan.along.extent
        self.runs = runs = Runs.of(plan.plane, plan.along)
        self.survey = MaskSurvey(plan, runs.others) if runs.others else None
        free = lambda used, otherwise: ir.axis(extent + 1) if used else otherwise
        self.start = free(runs.starts or runs.others, ir.ZERO)
        self.stop = free(runs.stops or runs.others, runs.extent)
        self._from, self._until = free(runs.starts, ir.ZERO), free(runs.stops, runs.extent)
        self._doubt = ir.axis(2) if plan.plane.provisos else ir.ZERO
        self._tiles = ceil_div(extent, plan.columns)
        self.most = self._tiles * plan.outer.extent
        self._first = _op("floordiv", self.start, plan.columns)
        past = _op("floordiv", index(self.stop, plan.columns - 1), plan.columns)
        self._along = _op("max", _op("sub", past, self._first), 0)
        self.count = _op("mul", self._along, algebra.from_extent(plan.outer.extent))

    def visit(self, turn: Node, body: Callable[[Position], Block]) -> Block:
        """Return `body` for one of the `count` tiles, unless it is empty."""
        plan = self.plan
        outer, along = ir.ZERO, turn
        if plan.outer.axes:
            outer, along = (_op(op, turn, _op("max", self._along, 1)) for op in ("floordiv", "mod"))
        at = Position(plan, ir.axis(plan.outer.extent), ir.axis(self._tiles))
        is_live = ir.apply("not", ir.apply("eq", self._flag(at), _EMPTY))
        inner = let(at.number, index(self._first, along), *when(is_live, *body(at)))
        return let(at.outer, outer, *inner)

    def _flag(self, at: Position) -> Node:
        if self.survey is None:
            return _FULL
        return ir.select(_op("lt", 0, self._doubt), _MIXED, self.survey.of(self.panel, at))

    def keeps(self, column: Node) -> Node:
        """Return whether a column is within the bounds, and so may be read."""
        return ir.all_of([_op("le", self.start, column), _op("lt", column, self.stop)])

    def versioned(self, at: Position, body: Callable[[Places, Node], Block], tested: bool) -> Block:
        """Return `body` of what is known, and of whether the thread's column exists.

        If its terms are `tested` by the mask, or the tile may be cut short, it is there twice.
        """
        has = at.has(self.panel.tile.column(*self.panel.axes[2:]))
        end = index(at.first, self.plan.columns)
        tests = [_op("le", end, self.runs.extent)]
        if tested:
            tests += [_op("le", self._from, at.first), _op("le", end, self._until)]
            tests.append(ir.apply("eq", self._flag(at), _FULL))
        full, known = ir.all_of(tests), holding(self.plan.plane.mask) if tested else {}
        return (*when(full, *body(known, ir.TRUE)), *when(ir.apply("not", full), *body({}, has)))

    def around(self, *body: Statement) -> Block:
        """Return `body`, after the block has worked out the bounds together."""
        if not self.plan.plane.mask:
            return body
        found = list(self._findings())
        threads, warps = self.plan.threads, self.plan.warps
        small = isinstance(extent := self.plan.along.extent, int) and extent < 1 << 30
        own = Local("bounds", (len(found),), "int32" if small else ir.INDEX)
        each, shared = ir.axis(len(found)), Shared("bounds", (warps * len(found),), own.dtype)
        warp, lane = algebra.unflatten(self.panel.thread, (warps, WARP))
        block = list(repeat(each, Store(own, each, ir.const(0, own.dtype))))
        greatest: dict[str, Node] = {}
        for k, (name, count, value) in enumerate(found):
            turn = ir.axis(ceil_div(count, threads))
            item = clamped(index((turn, threads), self.panel.thread), count)
            update = Store(own, ir.const(k), ir.cast(value(item), own.dtype), "max")
            few = isinstance(turn.extent, int) and turn.extent <= _IN_FLIGHT
            block += repeat(turn, update, kind="unrolled" if few else "serial")
            reads = [ir.load(shared, [ir.const(w * len(found) + k)]) for w in range(warps)]
            greatest[name] = ir.cast(
                functools.reduce(functools.partial(ir.apply, "max"), reads), ir.INDEX
            )
        block += grids.all_reduce(own, "max", self.panel.thread, threads, WARP, 1)
        publish = Store(shared, index((warp, len(found)), each), ir.load(own, [each]))
        block += [*when(below(lane, 1), *repeat(each, publish)), Barrier()]
        for axis, bound in self._settled(greatest):
            body = let(axis, bound, *body) if axis.op == "axis" else body
        return (*block, *body)

    def _findings(self) -> Iterator[tuple[str, Extent, Callable[[Node], Node]]]:
        """Yield values whose maxima over some items, and 0, give the bounds.

        So a start is counted back from the end.
        """
        panel, plan, runs, plane = self.panel, self.plan, self.runs, self.plan.plane
        back = lambda place: _op("sub", runs.extent, place)
        run = lambda r: runs.at(lambda end: panel.memory.at(end, panel.row(r)))
        if_any = lambda r, value: ir.select(_op("lt", *run(r)), value, ir.ZERO)
        if runs.starts:
            yield "start", plan.rows, lambda r: if_any(r, back(run(r)[0]))
            yield "from", plan.rows, lambda r: run(r)[0]
        if runs.stops:
            yield "stop", plan.rows, lambda r: if_any(r, run(r)[1])
            yield "until", plan.rows, lambda r: back(run(r)[1])
        if survey := self.survey:

            def if_live(k: Node, value: Callable[[Node], Node]) -> Node:
                at = Position(plan, *algebra.unflatten(k, survey.shape[2:]))
                return ir.select(
                    ir.apply("eq", survey.of(panel, at), _EMPTY), ir.ZERO, value(at.first)
                )

            count = survey.shape[2] * survey.shape[3]
            yield "first", count, lambda k: if_live(k, back)
            yield "last", count, lambda k: if_live(k, lambda first: index(first, plan.columns))
        for side, count, places in (
            (False, plan.rows, panel.row),
            (True, plane.columns.extent, lambda j: panel.batch | plane.columns.at(j)),
        ):
            test = ir.all_of(p for p in plane.provisos if plane.columns.meets(p.axes) == side)
            if test is not ir.TRUE:
                fails = functools.partial(self._fails, test, places)
                yield "column" if side else "row", count, fails

    def _fails(self, test: Node, places: Callable[[Node], Places], item: Node) -> Node:
        return ir.select(self.panel.memory.at(test, places(item)), ir.ZERO, ir.ONE)

    def _settled(self, greatest: dict[str, Node]) -> list[tuple[Node, Node]]:
        """Return the value of each bound, innermost first. In doubt, nothing is skipped."""
        extent, sure = self.runs.extent, _op("lt", self._doubt, 1)
        least = lambda *names: _op("min", extent, *[greatest[n] for n in names if n in greatest])
        return [
            (self.start, ir.select(sure, _op("sub", extent, least("start", "first")), ir.ZERO)),
            (self.stop, ir.select(sure, least("stop", "last"), extent)),
            (self._from, greatest.get("from", ir.ZERO)),
            (self._until, _op("sub", extent, greatest.get("until", ir.ZERO))),
            (self._doubt, _op("max", *[greatest.get(n, ir.ZERO) for n in ("row", "column")])),
        ]
