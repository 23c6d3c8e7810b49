"""The loops of a `Windowed` mapping: a block makes some rows of the source, and resamples those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from opreg import ir
from opreg.backends.cuda import grids
from opreg.backends.cuda.grids import Grid, Shared, below, index, repeat, when
from opreg.backends.memory import Memory
from opreg.ir import Node, algebra
from opreg.ir.loops import Barrier, Block, Buffer, Store, Vector
from opreg.ir.stages import Stage
from opreg.schedules.cuda.lanes import size, spread, widest
from opreg.schedules.cuda.mappings import Windowed
from opreg.schedules.cuda.teams import power_of_two
from opreg.transforms import access

_MOST_UNROLLED = 8


def lower(plan: Windowed, memory: Memory, stored: Collection[Stage]) -> list[Grid]:
    """Return the launch that runs `plan`. A thread keeps to a column, and goes down the rows."""
    (source, result), thread, depth = plan.stages, ir.axis(plan.threads), len(plan.shared)
    columns, points = result.axes[depth:], size(plan.shared)
    tile = ir.axis(grids.ceil_div(points, plan.rows))
    window = Shared(source.name, (plan.rows * size(source.axes[depth:]),), source.dtype)
    fill = _fill(plan, memory, window, tile, thread)
    turn, down = ir.axis(grids.ceil_div(size(columns), plan.threads)), ir.axis(plan.rows)
    point, column = index((tile, plan.rows), down), index((turn, plan.threads), thread)
    places = spread(point, plan.shared) | spread(column, columns)

    def staged(node: Node) -> Node:
        if node.op != "load" or node.data is not source:
            return node
        place = algebra.flatten([down, *node.args[1 + depth :]], (plan.rows, *source.shape[depth:]))
        return ir.load(window, [place], node.args[0])

    value = memory.at(ir.rewrite([result.body], staged)[0], places)
    store = memory.store(result, [places[axis] for axis in result.axes], value)
    rows = repeat(down, *when(below(point, points), store))
    work = repeat(turn, *when(below(column, size(columns)), *rows), kind="serial")
    return [Grid(grids.over_blocks(tile, *fill, Barrier(), *work), (thread,))]


def _fill(plan: Windowed, memory: Memory, window: Shared, tile: Node, thread: Node) -> Block:
    """Return the loops that make the source. A thread keeps to a row, and reads its tables once."""
    source = plan.stages[0]
    taps = source.axes[len(plan.shared) :]
    length = int(size(taps))
    across = min(power_of_two(length / plan.lanes), plan.threads)
    step = ir.axis(grids.ceil_div(plan.rows * across, plan.threads))
    row, member = algebra.unflatten(index((step, plan.threads), thread), (0, across))
    point = index((tile, plan.rows), row)
    places = spread(point, plan.shared)

    def along_rows(count: int, body: Callable[[Node], Block]) -> Block:
        turn = ir.axis(grids.ceil_div(count, across))
        pack = index((turn, across), member)
        kinds = [
            "unrolled" if n <= _MOST_UNROLLED else "serial"
            for n in (turn.extent, step.extent * turn.extent)
        ]
        turns = repeat(turn, *when(below(pack, count), *body(pack)), kind=kinds[0])
        inside = ir.all_of([below(row, plan.rows), below(point, size(plan.shared))])
        return repeat(step, *when(inside, *turns), kind=kinds[1])

    copies: Block = ()
    origins: dict[Node, tuple[Shared, Node]] = {}
    for load in plan.copied:
        buffer, width = memory[load.data], widest([load.dtype])
        first = memory.at(access.position(load), places | dict.fromkeys(taps, ir.ZERO))
        start, skew = algebra.unflatten(first, (0, width))
        packs = (length + 2 * width - 2) // width
        raw = Shared(buffer.name, (plan.rows * packs * width,), load.dtype)
        origins[load] = raw, index((row, packs * width), skew)
        copy = functools.partial(_copy, buffer, start, raw, index((row, packs)))
        copies += along_rows(packs, copy)

    def make(pack: Node) -> Block:
        lane = ir.axis(plan.lanes)
        along = index((pack, plan.lanes), lane)
        near = {n: ir.load(raw, [index(origin, along)]) for n, (raw, origin) in origins.items()}
        value = memory.at(source.body, places | spread(along, taps) | near)
        return (Vector(lane, (Store(window, index((row, length), along), value),)),)

    return (*copies, *[Barrier()] * bool(copies), *along_rows(length // plan.lanes, make))


def _copy(source: Buffer, start: Node, target: Shared, origin: Node, pack: Node) -> Block:
    """Return the copy of one pack, or of as much of it as lies inside `source`."""
    lane = ir.axis(width := widest([source.dtype]))
    first = index((start, width), (pack, width))
    value = ir.load(source, [index(first, lane)])
    store = Store(target, index((origin, width), (pack, width), lane), value)
    whole = below(index(first, width - 1), source.size)
    rest = repeat(lane, *when(below(index(first, lane), source.size), store), kind="rolled")
    return (*when(whole, Vector(lane, (store,))), *when(ir.apply("not", whole), *rest))
