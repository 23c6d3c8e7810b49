"""The loops of a `Transposed` mapping."""

from __future__ import annotations

from collections.abc import Collection

from opreg import ir
from opreg.backends.cuda import grids, tiles
from opreg.backends.cuda.grids import Grid, Shared, below, index, repeat, when
from opreg.backends.memory import Memory
from opreg.ir import Node, algebra
from opreg.ir.loops import Barrier, Block, Statement, Store, Vector
from opreg.ir.stages import Stage
from opreg.schedules.cuda.lanes import size, spread
from opreg.schedules.cuda.mappings import Transposed

_ROTATIONS = 8  # packs in one row of banks


def lower(plan: Transposed, memory: Memory, stored: Collection[Stage]) -> list[Grid]:
    """Return the launch that runs `plan`."""
    (rows, columns), thread, width = plan.tile, ir.axis(plan.threads), plan.lanes
    others = [axis for axis in plan.stages[-1].axes if axis not in (plan.row, plan.column)]
    down = ir.axis(grids.ceil_div(plan.row.extent, rows))
    across = ir.axis(grids.ceil_div(plan.column.extent, columns))
    tile = ir.axis(size([*others, down, across]))
    step, lane = ir.axis(grids.ceil_div(rows * columns, plan.threads * width)), ir.axis(width)
    corner, first = spread(tile, [*others, down, across]), index((step, plan.threads), thread)
    pitch = columns if width > 1 else columns | 1
    # A warp reads no more of a column than its packs have different rotations.
    run = _ROTATIONS * width if width > 1 and rows % (_ROTATIONS * width) == 0 else rows
    staged = {n: Shared(f"{n.data.name}_tile", (rows * pitch,), n.dtype) for n in plan.loads}

    def slot(r: Node, c: Node) -> Node:
        """A column's elements lie in different banks: by an odd pitch, or as packs are rotated."""
        if width > 1:
            turn = algebra.unflatten(r, (rows // width, width))[0]
            c = algebra.unflatten(index(c, (turn, width)), (0, columns))[1]
        return index((r, pitch), c)

    def phase(filling: bool) -> Block:
        count = index((first, width), lane if width > 1 else 0)
        r, c = algebra.unflatten(count, (rows, columns))
        if filling:
            panel, c, r = algebra.unflatten(count, (rows // run, columns, run))
            r = index((panel, run), r)
        at = {
            plan.row: index((corner[down], rows), r),
            plan.column: index((corner[across], columns), c),
        }
        tests = [below(count, rows * columns), *[below(at[axis], axis.extent) for axis in at]]
        inside = ir.rewrite([ir.all_of(tests)], algebra.simplified, {lane: ir.ZERO})[0]
        body: tuple[Statement, ...]
        if filling:
            body = tuple(
                Store(staged[n], slot(r, c), memory.at(n, corner | at)) for n in plan.loads
            )
        else:
            at |= {load: ir.load(buffer, [slot(r, c)]) for load, buffer in staged.items()}
            body = tiles.pointwise(plan.stages, memory, stored, corner | at, {})
        return repeat(step, *when(inside, *([Vector(lane, body)] if width > 1 else body)))

    return [Grid(grids.over_blocks(tile, *phase(True), Barrier(), *phase(False)), (thread,))]
