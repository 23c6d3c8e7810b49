"""Brings a panel what it reads: tiles in shared memory, and a value for each row or column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from opreg import dtypes, ir
from opreg.backends.cuda import staging
from opreg.backends.cuda.grids import Local, Shared, below, ceil_div, index, repeat, when
from opreg.backends.cuda.planes.bounds import Position, TileBounds
from opreg.backends.cuda.planes.panel import BlockPanel, Places, assign
from opreg.backends.cuda.staging import Tile
from opreg.ir import Node, algebra
from opreg.ir.loops import Block, Statement, Store
from opreg.ir.planes import Span
from opreg.schedules.cuda.operands import Matrix
from opreg.schedules.cuda.planes.operands import Contracted


class Tiles:
    """The contractions' operands. Those of the rows stay, and those of the columns pass through."""

    def __init__(self, panel: BlockPanel, bounds: TileBounds) -> None:
        self.panel, self.plan, self.bounds = panel, panel.plan, bounds
        self._rows: dict[object, tuple[Tile, Matrix]] = {}
        self._columns: dict[object, tuple[Tile, Matrix]] = {}
        # Sinks come first, since only their operands must be zero outside the bounds.
        for each in sorted(self.plan.contractions.values(), key=lambda each: not each.is_sink):
            for operand in each.right:
                self._add(self._columns, each, operand, self.plan.along, self.plan.columns)
            for operand in () if each.is_sink else each.left:
                self._add(self._rows, each, operand, panel.plane.rows, self.plan.rows)

    def _key(self, each: Contracted, operand: Node) -> object:
        return each.key(operand), self.plan.padded(each)

    def _add(
        self,
        tiles: dict[object, tuple[Tile, Matrix]],
        each: Contracted,
        operand: Node,
        side: Span,
        size: int,
    ) -> None:
        if (key := self._key(each, operand)) in tiles:
            return
        matrix = Matrix.of(operand, side.axes, each.along.axes, each.staged_type(operand))
        if each.is_sink:  # a weight of zero would not hide a NaN in the unused part of a cache
            kept = ir.select(
                self.bounds.keeps(matrix.side), matrix.value, ir.const(0, matrix.dtype)
            )
            matrix = attrs.evolve(matrix, value=kept)
        along_depth = matrix.tiles_along_depth(tensor_cores=bool(each.half)) or size % 16 != 0
        steps = self.plan.steps if tiles is self._columns else 1
        shape = size, self.plan.padded(each)
        tiles[key] = Tile("operand", matrix.dtype, *shape, along_depth, steps), matrix

    def left(self, each: Contracted, operand: Node) -> Tile:
        return self._rows[self._key(each, operand)][0]

    def right(self, each: Contracted, operand: Node) -> Tile:
        """Return the tile whose depth is what `each` reduces."""
        tile = self._columns[self._key(each, operand)][0]
        return tile.turned() if each.is_sink else tile

    def of_rows(self) -> Iterator[Statement]:
        panel = self.panel
        for tile, matrix in self._rows.values():
            corner = panel.first, ir.ZERO
            yield from staging.fill(
                tile, ir.ZERO, matrix, corner, panel.batch, panel.memory, panel.thread
            )

    def of_columns(self, at: Position, step: Node) -> Iterator[Statement]:
        panel = self.panel
        others = panel.batch | self.plan.outer.at(at.outer)
        for tile, matrix in self._columns.values():
            corner = at.first, ir.ZERO
            yield from staging.fill(tile, step, matrix, corner, others, panel.memory, panel.thread)


class Lines:
    """The parts of `roots` that read memory and that only the row decides, or only the column.

    A column's value is worked out by one thread, and waits in shared memory.
    """

    def __init__(self, panel: BlockPanel, roots: Sequence[Node]) -> None:
        self.panel, self.plan = panel, panel.plan
        plane, members = panel.plane, self.plan.stages

        def is_line(node: Node) -> bool:
            if not node.reads or (plane.rows.meets(node.axes) and plane.columns.meets(node.axes)):
                return False
            inner = list(ir.walk(node))
            return not any(
                n.op == "operand" or (n.op == "load" and n.data in members) for n in inner
            )

        def is_leaf(node: Node) -> bool:
            # The mask's tests stay in view, to be taken out of full tiles.
            return is_line(node) and not any(n in plane.mask for n in ir.walk(node))

        nodes = ir.postorder(roots, lambda n: () if is_leaf(n) else n.args)
        leaves = list(filter(is_leaf, nodes))
        self._rows = {
            n: panel.per_row("row", _narrowest(n))
            for n in leaves
            if not plane.columns.meets(n.axes)
        }
        size = self.plan.steps * self.plan.columns
        self._columns = {
            n: Shared("column", (size,), _narrowest(n)) for n in leaves if n not in self._rows
        }
        self._turn = ir.axis(ceil_div(self.plan.columns, self.plan.threads))
        self._offset = index((self._turn, self.plan.threads), panel.thread)
        outermost = ir.postorder(self._columns, lambda n: () if n.op == "load" else n.args)
        self._fetched = {
            n: ir.load(Local("fetched", (self._turn.extent,), n.dtype), [self._turn])
            for n in outermost
            if n.op == "load"
        }

    def of_rows(self) -> Block:
        panel = self.panel
        value = lambda node: panel.memory.at(node, panel.places)
        return panel.each_row(
            *[assign(read, ir.cast(value(n), read.dtype)) for n, read in self._rows.items()]
        )

    def fetch(self, at: Position) -> Block:
        """Start the reads for a tile's columns. Nothing waits for them until `publish`."""
        places = self.panel.batch | at.column(self._offset)
        value = lambda node: self.panel.memory.at(node, places)
        return self._by_column([assign(read, value(n)) for n, read in self._fetched.items()])

    def publish(self, at: Position, step: Node) -> Block:
        places = self.panel.batch | at.column(self._offset) | self._fetched
        slot = index((step, self.plan.columns), self._offset)
        value = lambda node: self.panel.memory.at(node, places)
        return self._by_column(
            [Store(to, slot, ir.cast(value(n), to.dtype)) for n, to in self._columns.items()]
        )

    def _by_column(self, stores: Sequence[Statement]) -> Block:
        return repeat(self._turn, *when(below(self._offset, self.plan.columns), *stores))

    def places(self, step: Node, offset: Node) -> Places:
        """Return the values for the thread's row, and for the column at `offset`."""
        slot = index((step, self.plan.columns), offset)
        reads = self._rows | {n: ir.load(buffer, [slot]) for n, buffer in self._columns.items()}
        return {n: ir.cast(read, n.dtype) for n, read in reads.items()}


def _narrowest(value: Node) -> str:
    if value.dtype != ir.INDEX:
        return value.dtype
    (low, high), (least, most) = algebra.interval(value), dtypes.limits("int32")
    return "int32" if least <= low and high <= most else value.dtype
