"""The loops of a `Swept` mapping: a recurrence, whose kept steps lie as near as they fit."""

from __future__ import annotations

import functools
from collections.abc import Collection

from opreg import dtypes, ir
from opreg.backends import loop_passes, sweeps
from opreg.backends.cuda import grids
from opreg.backends.cuda.grids import Grid, Local, Shared, below, index, repeat, when
from opreg.backends.cuda.prefetch import prefetched
from opreg.backends.memory import Memory
from opreg.ir import Node, algebra, loops
from opreg.ir.loops import Barrier, Block, Buffer, Statement, Store
from opreg.ir.recurrence import Member
from opreg.ir.stages import Stage
from opreg.schedules.cuda.lanes import size, spread
from opreg.schedules.cuda.mappings import Swept
from opreg.schedules.cuda.recurrence import outermost_folds

_LOCAL_BYTES = 256
_SHARED_BYTES = 64 << 10
_TURNS = 4  # that a thread takes in each step with its loads all in flight

# Blocks draw their tiles in the order in which they start, so none waits for one that has not.
_TICKETS = """
#ifndef OPREG_EMULATED
#define draw_ticket(into, at, counters, k) WRITE(into, at) = atomicAdd(counters + k, 1ull)
__device__ void await_count(unsigned long long* counters, int k, unsigned long long count) {
  while (((volatile unsigned long long*)counters)[k] < count) __nanosleep(64);
  __threadfence();
}
#define count_done(counters, k) __threadfence(), atomicAdd(counters + k, 1ull)
#else
#define draw_ticket(into, at, counters, k) WRITE(into, at) = WRITE(counters, k)++
#define await_count(counters, k, count) READ(counters, READ(counters, k) < count ? -1 : k)
#define count_done(counters, k) WRITE(counters, k)++
#endif
"""


def lower(plan: Swept, memory: Memory, stored: Collection[Stage]) -> list[Grid]:
    """Return the launches that run `plan`."""
    if not plan.width:
        return _by_grid(plan, memory)
    return [_by_threads(plan, memory) if plan.width * plan.team == 1 else _by_blocks(plan, memory)]


def _members(plan: Swept) -> list[Member]:
    return [stage for stage in plan.stages if isinstance(stage, Member)]


def _fits(plan: Swept, copies: int, room: int) -> bool:
    """Say whether the steps that so many recurrences keep are known to fit in `room` bytes."""
    sweep = plan.sweep
    kept = sweep.depth * size((*sweep.steps[1:], *sweep.across)) * copies
    each = sum(dtypes.itemsize(state.dtype) for state in sweep.recurrence.states)
    return isinstance(kept, int) and kept * each <= room


def _in_order(plan: Swept, body: Block) -> Block:
    steps = plan.sweep.steps
    body = prefetched(steps[-1], body, plan.ahead, plan.threads) if steps else body
    for step in reversed(steps[:-1]):
        body = repeat(step, *body, kind="rolled")
    return body


def _by_threads(plan: Swept, memory: Memory) -> Grid:
    sweep, thread = plan.sweep, ir.axis(plan.threads)
    tile = ir.axis(grids.ceil_div(size(sweep.batch), plan.threads))
    own, near = index((tile, plan.threads), thread), _fits(plan, 1, _LOCAL_BYTES)
    # In memory, neighbouring threads keep their steps side by side.
    layout = (*sweep.steps, *sweep.across, *(() if near else sweep.batch))
    places = spread(own, sweep.batch)
    body = sweeps.point(sweep, _members(plan), memory, layout, Local if near else Buffer, places)
    for axis in sweep.across:
        body = repeat(axis, *body, kind="rolled")
    body = when(below(own, size(sweep.batch)), *_in_order(plan, body))
    return Grid(grids.over_blocks(tile, *body), (thread,))


def _by_blocks(plan: Swept, memory: Memory) -> Grid:
    sweep, thread = plan.sweep, ir.axis(plan.threads)
    slot = ir.axis(plan.threads // (plan.width * plan.team))
    number, member, column = algebra.unflatten(thread, (slot.extent, plan.team, plan.width))
    tile = ir.axis(grids.ceil_div(size(sweep.batch), int(slot.extent)))
    turn = ir.axis(grids.ceil_div(size(sweep.across), plan.width))
    which, own = index((tile, int(slot.extent)), number), index((turn, plan.width), column)
    inside = ir.all_of([below(which, size(sweep.batch)), below(own, size(sweep.across))])
    places = spread(which, sweep.batch) | spread(own, sweep.across) | {slot: number}
    layout, point = (
        (*sweep.steps, *sweep.across),
        functools.partial(sweeps.point, sweep, _members(plan), memory),
    )
    if _fits(plan, int(slot.extent), _SHARED_BYTES):
        first = sweep.batch[:1]
        body = point((*first, *layout), Shared, places, dict.fromkeys(first, slot))
    else:
        body = point((*sweep.batch, *layout), Buffer, places)
    shares: list[Statement] = []
    if plan.team > 1:
        exists, totals = ir.all_of([inside, memory.at(sweep.inside, places)]), {}
        for fold in outermost_folds(*loops.expressions(body)):
            total = Local("total", (1,), fold.dtype)
            shares += _share(fold, total, member, plan.team, exists)
            shares += grids.all_reduce(
                total, fold.data, thread, plan.threads, plan.team, plan.width
            )
            totals[fold] = ir.load(total, [ir.ZERO])
        # A point's own earlier steps are overwritten in place, and a shuffle orders no memory.
        shares += [Barrier()] * any(_all_read(fold, loops.written(body)) for fold in totals)
        body, inside = loops.rewrite(body, totals), ir.all_of([inside, below(member, 1)])
    few = isinstance(turn.extent, int) and turn.extent <= _TURNS
    work = (*shares, *when(inside, *body))
    # A team's partial results pass through shared memory, which its next turn uses again.
    work = repeat(turn, *work, *[Barrier()] * bool(shares), kind="unrolled" if few else "rolled")
    work += (Barrier(),) * (not shares)
    return Grid(grids.over_blocks(tile, *_in_order(plan, work)), (thread,))


def _all_read(fold: Node, buffers: Collection[Buffer]) -> bool:
    """Say whether the terms of `fold` all read one element of `buffers`."""
    loads = ir.find("load", fold)
    return any(n.data in buffers and n.args[1].axes.isdisjoint(fold.args[1:]) for n in loads)


def _share(fold: Node, total: Local, member: Node, team: int, exists: Node) -> Block:
    """Return the loops with which one `member` of a team reduces its part of the terms."""
    value, *outer, last = fold.args
    step = ir.axis(
        last.extent if last.extent == ir.UNBOUNDED else grids.ceil_div(last.extent, team)
    )
    place = index((step, team), member)
    term = ir.rewrite([value], algebra.simplified, {last: place})[0]
    body = when(
        ir.TRUE if last.extent == ir.UNBOUNDED else below(place, last.extent),
        Store(total, ir.ZERO, term, fold.data),
    )
    for axis in (step, *reversed(outer)):
        body = repeat(axis, *body, kind="serial")
    start = Store(total, ir.ZERO, ir.identity(fold.data, fold.dtype))
    return (start, *when(exists, *loop_passes.tighten(body)))


def _by_grid(plan: Swept, memory: Memory) -> list[Grid]:
    """A block takes one tile of one step, once all the tiles of earlier steps are done."""
    sweep, thread, turn = plan.sweep, ir.axis(plan.threads), ir.axis(2 * _TURNS)
    axes, length = (*sweep.batch, *sweep.across), plan.threads * 2 * _TURNS
    tiles = grids.ceil_div(size(axes), length)
    block, counters = ir.axis(size(sweep.steps) * tiles), Buffer("counters", (2,), "uint64")
    static = isinstance(block.extent, int)
    drawn = Shared("ticket", (1,), ir.INDEX, limits=(0, block.extent - 1 if static else 1 << 56))
    step, tile = algebra.unflatten(ir.load(drawn, [ir.ZERO]), (size(sweep.steps), tiles))
    own = index((tile, length), (turn, plan.threads), thread)
    places = spread(step, sweep.steps) | spread(own, axes)
    body = sweeps.point(sweep, _members(plan), memory, (*sweep.steps, *axes), Buffer, places)
    leader, finished = below(thread, 1), (counters, ir.ONE)
    draw = grids.call("draw_ticket", (drawn, ir.ZERO), (counters, ir.ZERO), definition=_TICKETS)
    wait = grids.call("await_count", finished, ir.apply("mul", step, algebra.from_extent(tiles)))
    work = (
        *when(leader, draw, wait),
        Barrier(),
        *repeat(turn, *when(below(own, size(axes)), *body)),
        Barrier(),
        *when(leader, grids.call("count_done", finished)),
    )
    both = ir.axis(2)
    return [
        Grid((Store(counters, both, ir.const(0, "uint64")),), (both,)),
        Grid(grids.over_blocks(block, *work), (thread,)),
    ]
