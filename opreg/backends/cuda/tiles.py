"""The loops of a transpose, whose tiles turn round in shared memory."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from opreg import ir
from opreg.backends.cuda import grids
from opreg.backends.cuda.grids import Grid, Shared, below, index, repeat, when
from opreg.backends.memory import Memory
from opreg.ir import Node, algebra
from opreg.ir.loops import Barrier, Block, Store
from opreg.ir.stages import Defined, Stage
from opreg.schedules.cuda.lanes import size, spread
from opreg.schedules.cuda.mappings import Transposed


def pointwise(
    members: Sequence[Defined],
    memory: Memory,
    stored: Collection[Stage],
    places: dict[Node, Node],
    held: dict[Stage, Node],
) -> Block:
    """Return the stores of stages that need only each other's element at one point."""
    held = dict(held)
    for stage in members:
        if stage not in held:
            held[stage] = memory.at(stage.body, places, held)
    return tuple(
        memory.store(stage, [places[axis] for axis in stage.axes], held[stage])
        for stage in members
        if stage in stored
    )


def lower_transposed(plan: Transposed, memory: Memory, stored: Collection[Stage]) -> list[Grid]:
    """Return the launch that runs `plan`."""
    (rows, columns), thread = plan.tile, ir.axis(plan.threads)
    others = [axis for axis in plan.stages[-1].axes if axis not in (plan.row, plan.column)]
    down = ir.axis(grids.ceil_div(plan.row.extent, rows))
    across = ir.axis(grids.ceil_div(plan.column.extent, columns))
    tile, step = ir.axis(size([*others, down, across])), ir.axis(-(-rows * columns // plan.threads))
    corner, count = spread(tile, [*others, down, across]), index((step, plan.threads), thread)
    pitch = rows | 1  # odd, so that a column's elements lie in different banks
    tiles = {n: Shared(f"{n.data.name}_tile", (pitch * columns,), n.dtype) for n in plan.loads}

    def element(r: Node, c: Node) -> tuple[dict[Node, Node], Node, Node]:
        at = {
            plan.row: index((corner[down], rows), r),
            plan.column: index((corner[across], columns), c),
        }
        inside = [below(count, rows * columns), *[below(at[axis], axis.extent) for axis in at]]
        return corner | at, ir.all_of(inside), index((c, pitch), r)

    places, inside, slot = element(*algebra.unflatten(count, (columns, rows))[::-1])
    fill = when(inside, *[Store(tiles[n], slot, memory.at(n, places)) for n in plan.loads])
    places, inside, slot = element(*algebra.unflatten(count, (rows, columns)))
    places |= {load: ir.load(buffer, [slot]) for load, buffer in tiles.items()}
    drain = when(inside, *pointwise(plan.stages, memory, stored, places, {}))
    body = (*repeat(step, *fill), Barrier(), *repeat(step, *drain))
    return [Grid(grids.over_blocks(tile, *body), (thread,))]
