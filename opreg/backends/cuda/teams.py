"""The loops of a `Teams` mapping: maps, reductions and normalisations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from opreg import dim, ir
from opreg.backends import loop_passes
from opreg.backends.cuda import grids
from opreg.backends.cuda.grids import Grid, Local, below, index, repeat, when
from opreg.backends.memory import Memory
from opreg.ir import Node, algebra, loops, widened
from opreg.ir.loops import Barrier, Block, Loop, Statement, Store, Vector
from opreg.ir.stages import Compute, Defined, Stage
from opreg.schedules.cuda.lanes import divides, size, spread
from opreg.schedules.cuda.mappings import Teams
from opreg.schedules.cuda.teams import is_reduction
from opreg.transforms import access

_LONGEST_SUM = 512  # a thread that adds up more float32 values than this does so in float64


def lower(teams: Teams, memory: Memory, stored: Collection[Stage]) -> list[Grid]:
    """Return the launch that runs `teams`, and writes the stages in `stored` to memory."""
    thread, columns = ir.axis(teams.threads), teams.threads // teams.team
    if teams.along_rows:
        column, member = algebra.unflatten(thread, (columns, teams.team))
    else:
        member, column = algebra.unflatten(thread, (teams.team, columns))
    if teams.rounds is not None:
        return [_in_rounds(teams, memory, stored, thread, column, member)]
    points, width = size(teams.shared), 1 if teams.along_rows else teams.lanes
    copies, pitch = teams.copies, teams.pitch or width
    rounds = grids.ceil_div(points, pitch * copies)
    span = points if columns * width % pitch == 0 else rounds * pitch * copies
    tile = ir.axis(grids.ceil_div(span, columns * width * copies))
    outer, inner = algebra.unflatten(index((tile, columns), column), (rounds, pitch // width))
    first = index((outer, pitch * copies), (inner, width))

    def offset(lane: Node) -> Node:
        copy, within = algebra.unflatten(lane, (copies, width))
        return index((copy, pitch), within) if copies > 1 else lane

    def run(point: Callable[[Node], Node], active: Node, lanes: int) -> Block:
        return tuple(_Team(teams, memory, stored, thread, member, point, active, lanes).run())

    lanes, own = teams.lanes * copies, lambda lane: index(first, offset(lane))
    if divides(pitch * copies, points):
        body = run(own, below(first, points), lanes)
    else:
        whole, rest = below(own(ir.const(lanes - 1)), points), ir.axis(lanes)
        tail = when(below(own(rest), points), *run(lambda _: own(rest), ir.TRUE, 1))
        body = when(whole, *run(own, ir.TRUE, lanes))
        body += when(ir.apply("not", whole), *repeat(rest, *tail, kind="rolled"))
    return [Grid(grids.over_blocks(tile, *body), (thread,))]


def _in_rounds(
    teams: Teams,
    memory: Memory,
    stored: Collection[Stage],
    thread: Node,
    column: Node,
    member: Node,
) -> Grid:
    assert teams.rounds is not None and teams.along_rows
    partials, columns = (
        [m for m in teams.stages if m not in teams.work],
        teams.threads // teams.team,
    )
    count = int(partials[0].shape[0])
    tile = ir.axis(count // columns)
    number = index((tile, columns), column)
    point = index((teams.rounds, count), number)
    team = _Team(
        teams,
        memory,
        stored,
        thread,
        member,
        lambda _: point,
        below(point, size(teams.shared)),
        teams.lanes,
    )
    start = [statement for partial in partials for statement in team.start_totals(partial)]
    body = tuple(team.run())
    # With a second barrier in a round, nothing is written again while it may still be read.
    body += (Barrier(),) * (sum(isinstance(s, Barrier) for s in loops.statements(body)) == 1)
    end = [statement for partial in partials for statement in team.write_totals(partial, number)]
    rounds = repeat(teams.rounds, *body, kind="rolled")
    return Grid(grids.over_blocks(tile, *start, *rounds, *end), (thread,), teams.resident)


class _Team:
    """Writes the stages for one thread: `member` of the team for its lanes' points, if `active`."""

    def __init__(
        self,
        teams: Teams,
        memory: Memory,
        stored: Collection[Stage],
        thread: Node,
        member: Node,
        point: Callable[[Node], Node],
        active: Node,
        lanes: int,
    ) -> None:
        self.teams, self.memory, self.stored = teams, memory, stored
        self.thread, self.member, self.active, self.lanes = thread, member, active, lanes
        self.lane = ir.axis(lanes) if lanes > 1 else ir.ZERO
        # The lanes run along either the points or the work, never both.
        self.across, self.along = (ir.ZERO, self.lane) if teams.along_rows else (self.lane, ir.ZERO)
        self.places = spread(point(self.across), teams.shared)
        self.scalars: dict[Stage, Node] = {}
        self.rows: dict[Stage, Local] = {}
        self.totals: dict[Stage, tuple[Local, str]] = {}  # for a term, with how it is combined

    def run(self) -> Iterator[Statement]:
        def is_scalar(stage: Defined) -> bool:
            return set(stage.axes) <= set(self.teams.shared) and not self.teams.work[stage]

        for scalar, members in itertools.groupby(self.teams.work, is_scalar):
            if scalar:
                yield from self._scalars(list(members))
            else:
                yield from itertools.chain.from_iterable(map(self._stage, members))

    def start_totals(self, partial: Defined) -> Block:
        (term,), kind = partial.sources, partial.body.data
        assert isinstance(term, Defined)
        self._enter(term)
        total = Local(partial.name, (self.step.extent * self.lanes,), partial.dtype)
        self.totals[term], slot = (total, kind), ir.axis(total.size)
        return repeat(slot, Store(total, slot, ir.identity(kind, total.dtype)))

    def write_totals(self, partial: Defined, number: Node) -> Block:
        (term,) = partial.sources
        assert isinstance(term, Defined)
        self._enter(term)
        total = ir.load(self.totals[term][0], [index((self.step, self.lanes), self.lane)])
        store = self.memory.store(partial, [number, self.here[term.axes[-1]]], total)
        return repeat(self.step, *when(below(self.start, term.shape[-1]), *self._vector(store)))

    def _enter(self, stage: Defined) -> None:
        """Work out which part of the work of `stage` this thread has at each step."""
        work = self.teams.work[stage]
        depth = self.lanes if self.teams.along_rows else 1
        self.spare = depth - 1 if self.teams.skewed and work else 0
        self.step = ir.axis(grids.ceil_div(size(work) + self.spare, self.teams.team * depth))
        # The elements of the row before it that lie in the row's first pack.
        self.skew = ir.ZERO
        if self.spare:
            shape = (*[axis.extent for axis in self.teams.shared], size(work))
            first = algebra.flatten([*self.places.values(), ir.ZERO], shape)
            self.skew = index(first, (ir.apply("floordiv", first, ir.const(depth)), -depth))
        self.start = index(
            (self.step, self.teams.team * depth), (self.member, depth), (self.skew, -1)
        )
        self.inside = ir.all_of([self.active, below(self.start, size(work)) if work else ir.TRUE])
        self.length = size(work)
        self.here = self.places | spread(index(self.start, self.along), work)
        self.packed = self.lanes > 1 and (bool(work) or not self.teams.along_rows)

    def _stage(self, stage: Defined) -> Block:
        self._enter(stage)
        if set(stage.axes) <= set(self.teams.shared):
            return self._reduced(stage)
        body = self._each_step(stage, *self._element(stage))
        read_back = stage not in self.rows and any(stage in m.sources for m in self.teams.work)
        return body + (Barrier(),) * (read_back and self.teams.team > 1)

    def _at(self, node: Node) -> Node:
        slot = index((self.step, self.lanes), self.lane)
        held = self.scalars | {stage: ir.load(row, [slot]) for stage, row in self.rows.items()}
        return self.memory.at(node, self.here, held)

    def _vector(self, *stores: Statement) -> Block:
        if not self.packed or not stores:
            return stores
        if not self.spare:
            return (Vector(self.lane, stores),)

        def within(first: Node, last: Node) -> Node:
            return ir.all_of([ir.apply("le", ir.ZERO, first), below(last, self.length)])

        whole, own = within(self.start, index(self.start, self.spare)), index(self.start, self.lane)
        ends = repeat(self.lane, *when(within(own, own), *stores))
        return (*when(whole, Vector(self.lane, stores)), *when(ir.apply("not", whole), *ends))

    def _each_step(self, stage: Defined, *body: Statement) -> Block:
        work = self.teams.work[stage]
        held = stage in self.totals or self.rows.keys() & {stage, *stage.sources}
        if not work or self.step.extent == 1 or held:
            return repeat(self.step, *when(self.inside, *body))
        # With a bound rather than a test, the loads of several steps can be in flight at once.
        depth = self.lanes if self.teams.along_rows else 1
        stride = self.teams.team * depth
        left = index(algebra.from_extent(size(work)), self.skew, (self.member, -depth), stride - 1)
        stop = algebra.simplified(ir.apply("floordiv", left, ir.const(stride)))
        return when(self.active, Loop(self.step, ir.ZERO, stop, body))

    def _write(self, stage: Defined, value: Node) -> Store:
        return self.memory.store(stage, [self.here[axis] for axis in stage.axes], value)

    def _accumulator(self, stage: Defined, steps: dim.Extent, slots: int) -> Local:
        long = isinstance(steps, dim.Dim) or steps > _LONGEST_SUM
        drifts = long and stage.dtype == "float32" and stage.body.data == "add"
        return Local(stage.name, (slots,), "float64" if drifts else stage.dtype)

    def _value(self, stage: Defined, lane: Node) -> tuple[Block, Node]:
        """Return the statements with which a thread computes an element alone, and its value."""
        if not isinstance(stage, Compute) or not stage.is_reduction:
            return (), self._at(stage.body)
        kind, total = stage.body.data, self._accumulator(stage, size(stage.inner_axes), self.lanes)
        body = self._vector(Store(total, lane, widened(self._at(stage.value), total.dtype), kind))
        for axis in reversed(stage.inner_axes):
            body = repeat(axis, *body, kind="serial")
        if access.is_ragged(stage):
            body = loop_passes.tighten(body)
        start = self._vector(Store(total, lane, ir.identity(kind, total.dtype)))
        return start + body, ir.cast(ir.load(total, [lane]), stage.dtype)

    def _scalars(self, members: Sequence[Defined]) -> Block:
        """Every member computes the point's values for itself, with all reads before any write."""
        self._enter(members[0])
        body: Block = ()
        stores: list[Store] = []
        kept: dict[Stage, Node] = {}
        for stage in members:
            before, value = self._value(stage, self.across)
            if before:
                body, stores = body + self._vector(*stores) + before, []
                self.scalars |= kept
            own = Local(stage.name, (self.lanes,), stage.dtype)
            self.scalars[stage], kept[stage] = value, ir.load(own, [self.across])
            stores.append(Store(own, self.across, value))
        written = [self._write(m, self.scalars[m]) for m in members if m in self.stored]
        self.scalars |= kept
        if self.teams.team == 1:  # in the same vector, where two halves are rounded at once
            return when(self.active, *body, *self._vector(*stores, *written))
        published = [part for stage in members for part in self._publish(stage)]
        return (*when(self.active, *body, *self._vector(*stores)), *published)

    def _publish(self, stage: Defined) -> Block:
        if stage not in self.stored:
            return ()
        leader = ir.all_of([self.active, below(self.member, 1)])
        return when(leader, *self._vector(self._write(stage, self.scalars[stage])))

    def _reduced(self, stage: Defined) -> Block:
        assert isinstance(stage, Compute) and is_reduction(stage)
        teams, kind = self.teams, stage.body.data
        slots = 1 if teams.along_rows else self.lanes
        total = self._accumulator(stage, self.step.extent * self.lanes // slots, slots)
        slot = ir.axis(slots)
        update = Store(total, self.across, ir.cast(self._at(stage.value), total.dtype), kind)
        stride = 1 if teams.along_rows else teams.threads // teams.team
        body = (
            *repeat(slot, Store(total, slot, ir.identity(kind, total.dtype))),
            *self._each_step(stage, *self._vector(update)),
            *grids.all_reduce(total, kind, self.thread, teams.threads, teams.team, stride),
        )
        self.scalars[stage] = ir.cast(ir.load(total, [self.across]), stage.dtype)
        self.packed = self.packed and not teams.along_rows
        return body + self._publish(stage)

    def _element(self, stage: Defined) -> Block:
        before, value = self._value(stage, self.lane)
        slot = index((self.step, self.lanes), self.lane)
        if stage in self.totals:
            total, kind = self.totals[stage]
            return self._vector(Store(total, slot, value, kind))
        if stage not in self.teams.registers:
            return before + self._vector(self._write(stage, value))
        row = self.rows[stage] = Local(stage.name, (self.step.extent * self.lanes,), stage.dtype)
        written = [self._write(stage, value)] if stage in self.stored else []
        return before + self._vector(Store(row, slot, value), *written)
