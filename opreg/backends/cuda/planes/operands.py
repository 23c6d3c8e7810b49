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
from opreg.schedules.cuda.operands import Matrix
from opreg.schedules.cuda.planes.operands import Contracted

_OPERANDS = 1  # a phase of shared memory


class Tiles:
    """The contractions' operands. Those of the rows stay, and those of the columns pass through."""

    def __init__(self, panel: BlockPanel, bounds: TileBounds) -> None:
        self.panel, self.plan, self.bounds = panel, panel.plan, bounds
        self._rows: dict[object, tuple[Tile, Matrix]] = {}
        self._columns: dict[object, tuple[Tile, Matrix]] = {}
        plan = self.plan
        # Sinks come first, since only their operands must be zero outside the bounds.
        for each in sorted(plan.contractions.values(), key=lambda each: not each.is_sink):
            for operand in each.right:
                matrix = plan.streamed[each.key(operand)]
                if each.is_sink:  # a weight of 0 would not hide a NaN in the unused part of a cache
                    zero = ir.const(0, matrix.dtype)
                    kept = ir.select(bounds.keeps(matrix.side), matrix.value, zero)
                    matrix = attrs.evolve(matrix, value=kept)
                tile = _tile(matrix, plan.columns, plan.padded(each), plan.steps, bool(each.half))
                self._columns.setdefault(self._key(each, operand), (tile, matrix))
            for operand in () if each.is_sink else each.left:
                axes = panel.plane.rows.axes, each.along.axes
                matrix = Matrix.of(operand, *axes, each.staged_type(operand))
                tile = _tile(matrix, plan.rows, plan.padded(each), 1, bool(each.half))
                self._rows.setdefault(self._key(each, operand), (tile, matrix))
        self.spanning = {
            load: _tile(matrix, plan.rows, plan.columns, plan.steps, False)
            for load, matrix in plan.spanning.items()
        }

    def _key(self, each: Contracted, operand: Node) -> object:
        return each.key(operand), self.plan.padded(each)

    def left(self, each: Contracted, operand: Node) -> Tile:
        return self._rows[self._key(each, operand)][0]

    def right(self, each: Contracted, operand: Node) -> Tile:
        """Return the tile whose depth is what `each` reduces."""
        tile = self._columns[self._key(each, operand)][0]
        return tile.turned() if each.is_sink else tile

    def of_rows(self) -> Iterator[Statement]:
        for tile, matrix in self._rows.values():
            yield from self._fill(tile, ir.ZERO, matrix, (self.panel.first, ir.ZERO), {})

    def of_columns(self, at: Position, step: Node) -> Iterator[Statement]:
        outer = self.plan.outer.at(at.outer)
        for tile, matrix in self._columns.values():
            yield from self._fill(tile, step, matrix, (at.first, ir.ZERO), outer)
        for load, tile in self.spanning.items():
            yield from self._fill(
                tile, step, self.plan.spanning[load], (self.panel.first, at.first), outer
            )

    def _fill(
        self, tile: Tile, step: Node, matrix: Matrix, corner: tuple[Node, Node], outer: Places
    ) -> Block:
        panel = self.panel
        return staging.fill(
            tile, step, matrix, corner, panel.batch | outer, panel.memory, panel.thread
        )


def _tile(matrix: Matrix, side: int, depth: int, steps: int, tensor_cores: bool) -> Tile:
    along_depth = matrix.tiles_along_depth(tensor_cores=tensor_cores) or side % 16 != 0
    return Tile("operand", matrix.dtype, side, depth, along_depth, steps, _OPERANDS)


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
