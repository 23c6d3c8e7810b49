"""The loops of a `Scanned` mapping."""

from __future__ import annotations

from collections.abc import Collection

from opreg import ir
from opreg.backends.cuda import grids, tiles
from opreg.backends.cuda.grids import Grid, Local, Shared, below, index, repeat, when
from opreg.backends.cuda.prefetch import prefetched
from opreg.backends.memory import Memory
from opreg.ir import Node, algebra
from opreg.ir.bounds import guarded
from opreg.ir.loops import Barrier, Block, Statement, Store, Vector
from opreg.ir.stages import Compute, Stage
from opreg.runtime.cuda.launch import WARP
from opreg.schedules.cuda import lanes
from opreg.schedules.cuda.lanes import size, spread
from opreg.schedules.cuda.mappings import Scanned
from opreg.schedules.cuda.scans import running_term


def lower(plan: Scanned, memory: Memory, stored: Collection[Stage]) -> list[Grid]:
    """Return the launch that runs `plan`."""
    scan = _Scan(plan, memory, stored)
    body = scan.alone() if plan.team == 1 else scan.together()
    return [Grid(grids.over_blocks(scan.tile, *body), (scan.thread,))]


class _Scan:
    def __init__(self, plan: Scanned, memory: Memory, stored: Collection[Stage]) -> None:
        self.plan, self.scan, self.memory, self.stored = plan, plan.scan, memory, stored
        self.along = self.scan.axes[self.scan.along]
        others = [axis for axis in self.scan.axes if axis is not self.along]
        self.thread, columns = ir.axis(plan.threads), plan.threads // plan.team
        self.lane = ir.axis(plan.lanes) if plan.lanes > 1 else ir.ZERO
        width, across = (plan.lanes, self.lane) if plan.team == 1 else (1, ir.ZERO)
        self.tile = ir.axis(grids.ceil_div(size(others), columns * width))
        column, self.member = algebra.unflatten(self.thread, (columns, plan.team))
        first = index((self.tile, columns * width), (column, width))
        self.active = ir.all_of([below(first, size(others)), below(ir.ZERO, self.along.extent)])
        self.sequence = spread(index(first, across), others)

    def _places(self, count: Node) -> dict[Node, Node]:
        """Return the scan's axes after `count` steps."""
        last = algebra.from_extent(self.along.extent - 1)
        return self.sequence | {
            self.along: index(last, (count, -1)) if self.scan.reverse else count
        }

    def _start(self) -> Node:
        return self.memory.at(ir.cast(self.scan.init, self.scan.accumulator), self._places(ir.ZERO))

    def _loop(self, step: Node, body: Block) -> Block:
        return prefetched(step, body, self.plan.ahead, self.plan.threads)

    def _lanes(self, *stores: Statement) -> Block:
        return (Vector(self.lane, stores),) if self.plan.lanes > 1 and stores else stores

    def _written(self, count: Node, value: Node, inside: Node) -> Block:
        """Return the stores of one element and of its epilogue, for each lane that is `inside`."""
        plan, places = self.plan, self._places(count)
        *indices, exists = ir.rewrite(
            [*plan.places.values(), plan.exists], algebra.simplified, places
        )
        held: dict[Stage, Node] = {self.scan: ir.cast(value, self.scan.dtype)}
        own = tiles.pointwise([self.scan], self.memory, self.stored, places, held)
        places = dict(zip(plan.places, indices, strict=True))
        later = tiles.pointwise(plan.epilogue, self.memory, self.stored, places, held)
        groups = {inside: own}
        both = ir.all_of([inside, exists])
        groups[both] = groups.get(both, ()) + later
        return tuple(part for test, stores in groups.items() for part in self._if(test, stores))

    def _if(self, test: Node, stores: Block) -> Block:
        numbers = map(ir.const, range(self.plan.lanes))
        tests = (
            {ir.rewrite([test], lanes.in_grains, {self.lane: k})[0] for k in numbers}
            if self.lane in test.axes
            else {test}
        )
        if len(tests) == 1:
            return when(tests.pop(), *self._lanes(*stores))
        return repeat(self.lane, *when(test, *stores))

    def alone(self) -> Block:
        running = Local(self.scan.name, (self.plan.lanes,), self.scan.accumulator)
        previous, count = ir.load(running, [self.lane]), ir.axis(self.along.extent)
        value = self.memory.at(self.scan.step(previous), self._places(count))
        step = self._lanes(Store(running, self.lane, value))
        start = self._lanes(Store(running, self.lane, self._start()))
        if self.plan.reduces:  # every thread takes part in the shuffles
            body = (*when(self.active, *step), *self._reduced(count, previous))
            return (*when(self.active, *start), *self._loop(count, body))
        step += self._written(count, previous, ir.TRUE)
        return when(self.active, *start, *self._loop(count, step))

    def _reduced(self, count: Node, value: Node) -> Block:
        """Return one step's reduction over the states, which neighbouring threads hold."""
        plan, here, reduction = self.plan, self._places(count), self.plan.epilogue[0]
        assert isinstance(reduction, Compute)
        kind, team = reduction.body.data, int(self.scan.shape[-1]) // plan.lanes
        places = {axis: here[own] for axis, own in plan.places.items()}
        held: dict[Stage, Node] = {self.scan: ir.cast(value, self.scan.dtype)}
        total = Local(reduction.name, (1,), reduction.dtype)
        add = Store(total, ir.ZERO, self.memory.at(reduction.value, places, held), kind)
        own = tiles.pointwise([self.scan], self.memory, self.stored, here, held)
        places = dict(
            zip(
                places,
                ir.rewrite(places.values(), algebra.simplified, {self.lane: ir.ZERO}),
                strict=True,
            )
        )
        held = {reduction: ir.load(total, [ir.ZERO])}
        later = tiles.pointwise(plan.epilogue, self.memory, self.stored, places, held)
        leader = below(algebra.unflatten(self.thread, (0, team))[1], 1)
        return (
            Store(total, ir.ZERO, ir.identity(kind, total.dtype)),
            *when(self.active, *self._lanes(add, *own)),
            *grids.all_reduce(total, kind, self.thread, plan.threads, team, 1),
            *when(ir.all_of([self.active, leader]), *later),
        )

    def together(self) -> Block:
        """Each thread scans its lanes, each warp their totals by doubling, and then the warps."""
        running, dtype = running_term(self.scan), self.scan.accumulator
        assert running is not None
        (kind, term), team, width = running, self.plan.team, self.plan.lanes
        neutral, span = ir.identity(kind, dtype), min(team, WARP)
        step, later = ir.axis(grids.ceil_div(self.along.extent, team * width)), ir.axis(width - 1)
        count = index((step, team * width), (self.member, width), self.lane)
        inside = ir.all_of([self.active, below(count, self.along.extent)])
        term = guarded(
            self.memory.at(ir.cast(term, dtype), self._places(count)), inside, every_load=True
        )
        own, cells = Local(self.scan.name, (width,), dtype), Local(self.scan.name, (4,), dtype)
        carry, mine, other, before = map(ir.const, range(4))
        cell = lambda slot: ir.load(cells, [slot])
        warp, position = algebra.unflatten(self.thread, (self.plan.threads // span, span))

        def take(source: Node, distance: int, into: Node) -> Block:
            moved = grids.shuffle("shuffle_from", cell(source), index(self.thread, -distance))
            reaches = ir.apply("le", ir.const(distance), position)
            return (
                Store(cells, other, moved),
                *when(reaches, Store(cells, into, cell(other), kind)),
            )

        body: list[Statement] = [
            *self._lanes(Store(own, self.lane, ir.select(inside, term, neutral))),
            *repeat(later, Store(own, index(later, 1), ir.load(own, [later]), kind)),
            Store(cells, mine, ir.load(own, [ir.const(width - 1)])),
            Store(cells, before, cell(carry)),
        ]
        for k in range(span.bit_length() - 1):
            body += take(mine, 1 << k, mine)
        if team <= WARP:
            total = grids.shuffle("shuffle_from", cell(mine), index((warp, span), span - 1))
            body.append(Store(cells, carry, total, kind))
        else:
            totals = Shared(f"{self.scan.name}_totals", (self.plan.threads // WARP,), dtype)
            group, rank = algebra.unflatten(warp, (self.plan.threads // team, team // WARP))
            each = ir.axis(team // WARP)
            total = ir.load(totals, [index((group, team // WARP), each)])
            earlier = when(ir.apply("lt", each, rank), Store(cells, before, total, kind))
            body += when(
                ir.apply("eq", position, ir.const(WARP - 1)), Store(totals, warp, cell(mine))
            )
            body += [
                Barrier(),
                *repeat(each, *earlier, Store(cells, carry, total, kind)),
                Barrier(),
            ]
        body += take(mine, 1, before)
        body += self._written(
            count, ir.apply(kind, cell(before), ir.load(own, [self.lane])), inside
        )
        start = when(self.active, Store(cells, carry, self._start()))
        return (Store(cells, carry, neutral), *start, *self._loop(step, tuple(body)))
