"""The loops of a contraction: a pipeline of operand tiles, and an epilogue over the results."""

from __future__ import annotations

from collections.abc import Collection

from opreg import dim, ir
from opreg.backends.cuda import grids, staging
from opreg.backends.cuda.grids import Grid, Local, Shared, below, index, repeat, when
from opreg.backends.cuda.matrices import Fragments
from opreg.backends.cuda.staging import Tile
from opreg.backends.cuda.tiles import pointwise
from opreg.backends.memory import Memory
from opreg.ir import Node, algebra, runs
from opreg.ir.loops import Barrier, Block, Statement, Store, Vector
from opreg.ir.stages import Stage
from opreg.schedules.cuda import lanes
from opreg.schedules.cuda.lanes import size, spread
from opreg.schedules.cuda.mappings import RESULT_PADDING, SQUARE, Contraction, Side, StagedOperand
from opreg.transforms import access

_BAND = 8  # tiles of rows that run side by side, so that both operands' stay in the cache
_OPERANDS, _RESULTS = 1, 2  # the phases of shared memory


def lower(plan: Contraction, memory: Memory, stored: Collection[Stage]) -> list[Grid]:
    """Return the launch that runs `plan`."""
    return [_Contraction(plan, memory, stored).grid()]


class _Contraction:
    def __init__(self, plan: Contraction, memory: Memory, stored: Collection[Stage]) -> None:
        self.plan, self.memory, self.stored = plan, memory, stored
        self.stage, self.sides = plan.reduction, (plan.rows, plan.columns)
        self.thread = ir.axis(plan.threads)
        down, across = (grids.ceil_div(size(side.axes), side.tile) for side in self.sides)
        band = _BAND if min(dim.estimate(n, 1) for n in (down, across)) > _BAND else 1
        bands, within, column = ir.axis(grids.ceil_div(down, band)), ir.axis(band), ir.axis(across)
        batch = [a for a in plan.result.axes if a not in plan.rows.axes + plan.columns.axes]
        self.tile = ir.axis(size([*batch, bands, column, within]))
        self.batch = spread(self.tile, [*batch, bands, column, within])
        row = index((self.batch[bands], band), self.batch[within])
        self.exists = below(row, down) if band > 1 else ir.TRUE
        self.corner = {
            side: index((number, side.tile))
            for side, number in zip(self.sides, (row, self.batch[column]), strict=True)
        }
        self.depth = size(plan.inner_axes)
        share = self.depth if plan.partial is None else size(plan.partial.inner_axes)
        self.slice = ir.axis(grids.ceil_div(share, plan.depth))
        self.start = index((self.slice, plan.depth))
        if plan.partial is not None:
            self.start = index(self.start, (self.batch[plan.partial.axes[0]], int(share)))
        self.step = staging.step_of(self.slice, plan.steps)
        self.tiles = {
            operand: Tile(
                *("operand", operand.matrix.dtype, side.tile, plan.depth, operand.along_depth),
                steps=plan.steps,
                phase=_OPERANDS,
                swizzled=bool(plan.warps) or operand.along_depth,
            )
            for side in self.sides
            for operand in side.operands
        }
        self.pitch = plan.columns.tile + RESULT_PADDING
        room = (plan.rows.tile * self.pitch,)
        self.results = Shared(f"{self.stage.name}_tile", room, self.stage.dtype, phase=_RESULTS)

    def grid(self) -> Grid:
        plan = self.plan
        begin, uses, finish, spill = self._on_tensor_cores() if plan.warps else self._in_registers()
        fills = tuple(s for side in self.sides for x in side.operands for s in self._fill(side, x))
        lag = int(plan.warpgroups and plan.steps > 2)
        loop = staging.pipeline(
            *(self.slice, *self._unmasked_slices(), plan.steps),
            *(fills, uses if lag else uses + finish),
            warpgroups=plan.warpgroups,
            lag=lag,
        )
        body = (*begin, *loop, *finish, Barrier(), *spill, Barrier(), *self._epilogue())
        blocks = grids.over_blocks(self.tile, *when(self.exists, *body))
        return Grid(blocks, (self.thread,), plan.resident)

    def _unmasked_slices(self) -> tuple[Node, Node]:
        """Return the run of the slices outside which a mask leaves this block no term."""
        (depth, *others), length = self.plan.inner_axes, self.plan.depth
        first, last = ir.ZERO, algebra.from_extent(self.slice.extent)
        origin = ir.rewrite([self.start], algebra.simplified, {self.slice: ir.ZERO})[0]

        def slices(edge: Node, spare: int) -> Node:
            edge = runs.extreme("max", self.memory.at(edge, self.batch), [origin])
            edge = runs.extreme("min", edge, [index(origin, (last, length))])
            return algebra.unflatten(index(edge, (origin, -1), spare), (0, length))[0]

        starts: list[Node] = []
        stops: list[Node] = []
        for test in () if others else ir.conjuncts(access.masked_term(self.stage)[0]):
            if test.axes <= {depth, *self.batch} and (ends := runs.bounds_of(test, depth)):
                starts += [slices(edge, 0) for edge in ends[0]]
                stops += [slices(edge, length - 1) for edge in ends[1]]
        return runs.extreme("max", first, starts), runs.extreme("min", last, stops)

    def _fill(self, side: Side, operand: StagedOperand) -> Block:
        tile, corner = self.tiles[operand], (self.corner[side], self.start)
        return staging.fill(
            tile, self.step, operand.matrix, corner, self.batch, self.memory, self.thread
        )

    def _places(self, side: Side, offset: Node) -> dict[Node, Node]:
        return spread(index(self.corner[side], offset), side.axes)

    def _epilogue(self) -> Block:
        """Threads take the tile's results in the order of memory, whichever of them made each."""
        rows, columns = self.sides
        count = size(columns.axes)
        width = min(lanes.widest([self.stage.dtype]), 4)
        width = width if lanes.divides(width, count) else 1
        packs = rows.tile * columns.tile // width
        turn, lane = ir.axis(-(-packs // self.plan.threads)), ir.axis(width)
        number = index((turn, self.plan.threads), self.thread)
        row, pack = algebra.unflatten(number, (rows.tile, columns.tile // width))
        column = index((pack, width), lane)
        total = ir.load(self.results, [index((row, self.pitch), column)])
        places = self.batch | self._places(rows, row) | self._places(columns, column)
        stores = pointwise(
            self.plan.stages, self.memory, self.stored, places, {self.plan.result: total}
        )
        inside = [
            below(number, packs),
            below(index(self.corner[rows], row), size(rows.axes)),
            below(index(self.corner[columns], (pack, width)), count),
        ]
        return repeat(turn, *when(ir.all_of(inside), Vector(lane, stores)), kind="serial")

    def _on_tensor_cores(self) -> tuple[Block, Block, Block, Block]:
        plan, stage = self.plan, self.stage
        shape = plan.rows.tile, plan.columns.tile
        totals = Fragments(
            stage.name, stage.dtype, *shape, self.thread, plan.warps[0], plan.warpgroups
        )
        left, right = ((self.tiles[side.operands[0]], self.step) for side in self.sides)
        strip, lower, piece, lane = axes = totals.axes()
        place = index((totals.row(strip, lower), self.pitch), totals.column(piece, lane))
        store = Store(self.results, place, ir.load(totals.values, [totals.slot(*axes)]))
        spill = grids.nest(axes[:3], Vector(lane, (store,)))
        return totals.cleared(), totals.add_product(left, right), totals.finished(), spill

    def _in_registers(self) -> tuple[Block, Block, Block, Block]:
        """A thread has some rows by some columns, and reads its operands a pack at a time."""
        plan, stage = self.plan, self.stage
        deep = min([4, *[tile.pack for tile in self.tiles.values() if tile.along_depth]])
        pack, k = ir.axis(plan.depth // deep), ir.axis(deep)
        depth = index((pack, deep), k)
        places = self.batch | spread(index(self.start, depth), plan.inner_axes)
        fetch: list[Statement] = []
        axes: list[Node] = []
        offsets = []
        for side, own in zip(self.sides, self._square(), strict=True):
            tiles, count = [self.tiles[x] for x in side.operands], side.tile // SQUARE
            width = min([count, 4, *[1 if tile.along_depth else tile.pack for tile in tiles]])
            run, lane = ir.axis(count // width), ir.axis(width)
            offset = index((run, SQUARE * width), (own, width), lane)
            slot = index((run, width * deep), (lane, deep), k)
            for operand, tile in zip(side.operands, tiles, strict=True):
                local = Local("fragment", (count * deep,), tile.dtype)
                store = Store(local, slot, tile.element(self.step, offset, depth))
                outer, inner = (lane, k) if tile.along_depth else (k, lane)
                fetch += grids.nest((run, outer), Vector(inner, (store,)))
                places[operand.node] = ir.load(local, [slot])
            places |= self._places(side, offset)
            axes += [run, lane]
            offsets.append(offset)
        totals = Local(stage.name, (size(axes),), stage.dtype)
        slot, each = algebra.flatten(axes, tuple(a.extent for a in axes)), ir.axis(totals.size)
        update = Store(totals, slot, self.memory.at(plan.term, places), stage.body.data)
        real = ir.TRUE if plan.is_product else below(index(self.start, depth), self.depth)
        updates = repeat(k, *when(real, *grids.nest(axes, update)))
        place = index((offsets[0], self.pitch), offsets[1])
        store = Store(self.results, place, ir.load(totals, [slot]))
        return (
            repeat(each, Store(totals, each, ir.identity(stage.body.data, stage.dtype))),
            repeat(pack, *fetch, *updates, kind="unrolled" if plan.is_product else "rolled"),
            (),
            grids.nest(axes[:3], Vector(axes[3], (store,))),
        )

    def _square(self) -> tuple[Node, Node]:
        """Return a thread's row and column. Shared memory is twice as quick for lanes in 2 x 2s."""
        r2, c2, r1, c1, r0, c0 = algebra.unflatten(self.thread, (4, 2, 2, 4, 2, 2))
        return index((r2, 4), (r1, 2), r0), index((c2, 8), (c1, 2), c0)
