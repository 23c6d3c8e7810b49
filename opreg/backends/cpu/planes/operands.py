"""Where a tile finds each of its operands: in a buffer of its own, of its panel's, or in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

import attrs

from opreg import dtypes, ir
from opreg.backends.cpu.planes.staging import Kept, Panel, Places, runs_along
from opreg.backends.cpu.planes.statements import add, mul, serial, vectorised
from opreg.backends.cpu.planes.steps import Itinerary
from opreg.ir import Node
from opreg.ir.loops import Block, Prefetch, Statement
from opreg.ir.planes import Plane, Span
from opreg.ir.stages import Compute, Stage

# A value at a column of the tile, a step of a depth or a width, and a row of the panel.
Reader: TypeAlias = Callable[[Node, Node, Node], Node]
Found: TypeAlias = tuple[Reader, Block]  # and what the tile must do first

_LINE, _MOST_LINES = 64, 32


@attrs.frozen
class ColumnTile:
    """The `count` columns from `first`. `offset` is how many the panel has visited before."""

    plane: Plane
    first: Node
    count: Node
    offset: Node

    def column(self, j: Node) -> Places:
        return self.plane.columns.at(add(self.first, j))


class TileOperands:
    """The buffers of one panel.

    Attributes:
        before: The staging that the current pass needs to have done for the panel.
        shifts: For the read of each running max, itself but finite.
    """

    def __init__(self, panel: Panel, itinerary: Itinerary, members: Collection[Stage]) -> None:
        self.panel, self.plane, self.plan = panel, panel.plane, panel.plan
        self.itinerary, self.members = itinerary, members
        self.before: list[Statement] = []
        self.shifts: dict[Node, Kept] = {}
        self._kept: dict[Node, Kept] = {}
        self._of_panel: dict[object, Kept] = {}
        self._of_tile: dict[Node, Reader] = {}

    def begin_pass(self) -> None:
        self.before, self._of_tile = [], {}

    def allocate(self, value: Node, step: int | None = None) -> None:
        """Find a buffer for `value`, if possible that of another which `step` is last to read."""
        lasts = self.itinerary.outlasts_tile(value)
        spare = self.plan.height + self.plan.native  # for a register tile or a square at the end
        columns = self.plane.columns.extent + spare if lasts else self.plan.columns
        held = self.panel.lanes_of(value, columns)
        for other, old in list(self._kept.items()):
            same = (self.itinerary.outlasts_tile(other), old.dtype) == (lasts, held.dtype)
            if same and dtypes.is_float(old.dtype) and self.itinerary.lives[other][1] == step:
                held = self._kept.pop(other)
                break
        self._kept[value] = held

    def kept(self, value: Node, tile: ColumnTile) -> Kept:
        """Return the buffer of `value`, counted from the start of `tile`."""
        held = self._kept[value]
        if not self.itinerary.outlasts_tile(value):
            return held
        return attrs.evolve(held, place=lambda k, r: held.place(add(tile.offset, k), r))

    def leaves(self, roots: Sequence[Node]) -> list[Node]:
        """Return the parts of `roots` that a loop over a tile's columns reads from a buffer."""

        def is_leaf(node: Node) -> bool:
            if node in self._kept or node in self.shifts:
                return True
            loads, by_row = ir.find("load", node), self.plane.rows.meets(node.axes)
            if any(load in self.shifts for load in loads):
                return False
            if not self.plane.columns.meets(node.axes):
                return by_row or any(load in self.panel.rows for load in loads)
            return node.op == "load" and by_row and all(n.data not in self.members for n in loads)

        return list(filter(is_leaf, ir.postorder(roots, lambda n: () if is_leaf(n) else n.args)))

    def of_map(self, value: Node, tile: ColumnTile) -> Found:
        """Return one of `leaves`, with the rows in lanes."""
        panel = self.panel
        if value in self._kept:
            kept = self.kept(value, tile)
            return lambda j, k, r: kept.at(j, r), ()
        if self.plane.columns.meets(value.axes):
            held = panel.lanes_of(value, self.plan.columns)
            staging = panel.into_lanes(held, value, tile.count, tile.column, self.plan.columns)
            return lambda j, k, r: held.at(j, r), staging
        row = self.shifts.get(value) or panel.rows.get(value) or self._of_panel.get(value)
        if row is None:
            row = self._of_panel[value] = panel.lanes_of(value)
            self.before += panel.by_row(row, value)
        return lambda j, k, r: row.at(0, r), ()

    def across_rows(self, value: Node, along: Span, tile: ColumnTile) -> Found:
        """Return an operand of a contraction whose lanes are the rows."""
        if value in self._kept:
            return self.of_map(value, tile)
        if self.plane.columns.meets(value.axes):
            is_plain = value.op == "load" and value.args[0] is ir.TRUE
            return (
                self.in_place(value, along, tile) if is_plain else self._staged(value, along, tile)
            )
        if (value, along) not in self._of_panel:
            self._of_panel[value, along] = held = self.panel.lanes_of(value, along.extent)
            self.before += self.panel.into_lanes(held, value, along.extent, along.at)
        return lambda j, k, r: self._of_panel[value, along].at(k, r), ()

    def in_place(self, value: Node, along: Span, tile: ColumnTile) -> Found:
        return lambda j, k, r: self.panel.memory.at(value, tile.column(j) | along.at(k)), ()

    def fetched(self, stage: Compute, tile: ColumnTile, j: Node) -> Iterator[Statement]:
        """Ask for the run of memory that a contraction reads for column `j`."""
        plane, along = self.plane, self.plane.beyond((*stage.axes, *stage.inner_axes))
        for load in stage.loads if isinstance(along.extent, int) else ():
            by_column = plane.columns.meets(load.axes) and not plane.rows.meets(load.axes)
            is_input = (
                load.data not in self.members
                and not load.args[-1].reads
                and not ir.find("checked", load)
            )
            if is_input and by_column and runs_along(load, along):
                start = self.panel.memory.at(load.args[1], tile.column(j) | along.at(ir.ZERO))
                line = _LINE // dtypes.itemsize(load.dtype)
                for k in range(0, int(along.extent), line)[:_MOST_LINES]:
                    yield Prefetch(self.panel.memory[load.data], add(start, k), level=2)

    def _staged(self, value: Node, along: Span, tile: ColumnTile) -> Found:
        """Return a columns' operand worked out once for the tile, such as a widened half."""
        if value in self._of_tile:
            return self._of_tile[value], ()
        size, element = self.plan.columns, self.in_place(value, along, tile)[0]
        if runs_along(value, self.plane.columns):
            held = Kept.of(value, along.extent * size, lambda j, k: add(mul(k, size), j))
            put = lambda j, k: [held.store(j, k, element(j, k, ir.ZERO))]
            fill = lambda k: [vectorised(tile.count, self.plan.native, lambda j: put(j, k))]
            staging: Block = (serial(along.extent, fill),)
        else:
            held, staging = self.panel.side_by_side(value, tile.count, size, along, tile.column, 1)
        self._of_tile[value] = lambda j, k, r: held.at(j, k)
        return self._of_tile[value], staging

    def along(self, value: Node, span: Span, lanes: int, tile: ColumnTile) -> Found:
        """Return an operand of a contraction whose `lanes` run along `span`."""
        panel = self.panel
        if value in self._kept:
            return self.of_map(value, tile)
        if self.plane.columns.meets(value.axes):
            if span.extent % lanes == 0 and runs_along(value, span):
                return self.in_place(value, span, tile)
            size = self.plan.columns
            held, staging = panel.side_by_side(value, tile.count, size, span, tile.column, lanes)
            return lambda j, k, r: held.at(j, k), staging
        if (key := (value, span, lanes)) not in self._of_panel:
            row = lambda r: panel.row(r, exists=True)
            self._of_panel[key], staging = panel.side_by_side(
                value, panel.count, self.plan.lanes, span, row, lanes
            )
            self.before += staging
        return lambda j, k, r: self._of_panel[key].at(r, k), ()
