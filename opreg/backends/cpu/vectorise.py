"""Turns each vector loop into whole vectors, a tail, and for a stencil, its edges.

Where the edges are at known steps, each gets a vector of its own, in which clamps and guards are
constant shuffles. Otherwise the interior is found as the kernel runs, and plain code does the rest.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import attrs

from opreg import dtypes, ir
from opreg.backends import edges
from opreg.backends.cpu import streaming
from opreg.dsl.expr import Expr
from opreg.ir import Node, algebra, loops
from opreg.ir.loops import Block, Buffer, If, Loop, Running, Statement, Store, Vector, While
from opreg.ir.runs import extreme
from opreg.schedules.machine import Cpu
from opreg.transforms import access, piecewise

_MOST_PIECES = 12
_NARROW_EDGE = 32  # steps, which cost less one by one than as a gather of every lane


def vectorise(block: Block, machine: Cpu, aliased: Collection[Buffer], notes: list[str]) -> Block:
    """Replace the vector loops of `block`. An output may be written over the inputs `aliased`."""

    def step(statement: Statement) -> Sequence[Statement]:
        if not isinstance(statement, Loop) or statement.kind != "vector":
            return [statement]
        if obstacle := _obstacle(statement):
            notes.append(f"a loop marked as a vector runs one element at a time: {obstacle}")
        starts = [
            Store(running.carry, ir.const(k), running.neutral)
            for running in _running(statement)
            for k in range(int(running.carry.size))
        ]
        if obstacle or statement.lanes == 1:
            return [*starts, attrs.evolve(statement, kind="serial")]
        return [*starts, *_vectorised(statement, machine, aliased)]

    return loops.transform(block, step)


def _obstacle(loop: Loop) -> str | None:
    inside = list(loops.statements(loop.body))
    stores = [s for s in inside if isinstance(s, Store)]
    if any(isinstance(s, Vector) for s in inside):
        return "it holds another vector loop"
    if any(isinstance(s, While) for s in inside):
        return "it holds a loop that runs one element at a time"
    if any(isinstance(s, Loop) and loop.axis in s.start.axes | s.stop.axes for s in inside):
        return "the length of a loop inside it differs between lanes"
    read = {load.data for load in ir.find("load", *loops.expressions(loop.body))}
    shared = [store for store in stores if loop.axis not in store.index.axes]
    if len(stores) > 1 and any(store.combine or store.buffer in read for store in shared):
        return "its lanes would share a temporary"
    return None


def _index(node: Node) -> Expr:
    return Expr(node, "int")


def _vectorised(loop: Loop, machine: Cpu, aliased: Collection[Buffer]) -> list[Statement]:
    lanes, native = loop.lanes, min(machine.lanes("float32"), loop.lanes)
    longest = algebra.interval((_index(loop.stop) - _index(loop.start)).node)[1]
    if loop.start.op == loop.stop.op == "const" and longest < lanes:
        lanes = _piece(max(longest, 1), native)
    while lanes > max(longest, native):
        lanes //= 2
    repeatable = _is_repeatable(loop, aliased)
    before, body, after = _with_accumulators(loop, lanes)
    loop = attrs.evolve(
        loop, body=body, lanes=lanes, stream=loop.stream if lanes == loop.lanes else None
    )
    unit = min(max(native, machine.vector_bytes // _widest(loop)), lanes)
    splitter = _Splitter(machine, native, unit, repeatable)
    if not (tests := edges.row_tests(loop)):
        return [*before, *splitter.split(loop), *after]
    inside = attrs.evolve(loop, body=loops.rewrite(body, dict.fromkeys(tests, ir.TRUE)))
    if splitter.can_mask(loop):
        border = _ragged(loop, _index(loop.start), _index(loop.stop), unit)
    else:
        border = splitter.split(attrs.evolve(loop, lanes=unit, stream=None))
    test = ir.all_of(tests)
    rows = If(test, tuple(splitter.split(inside))), If(ir.apply("not", test), tuple(border))
    return [*before, *rows, *after]


def _accesses(loop: Loop) -> list[tuple[Buffer, Node]]:
    """Return the buffer and the index of each load and store that moves with the loop."""
    found = [(n.data, n.args[1]) for n in ir.find("load", *loops.expressions(loop.body))]
    found += [(s.buffer, s.index) for s in loops.statements(loop.body) if isinstance(s, Store)]
    return [(buffer, index) for buffer, index in found if loop.axis in index.axes]


def _running(loop: Loop) -> list[Running]:
    return [s.running for s in loops.statements(loop.body) if isinstance(s, Store) and s.running]


def _gathers(loop: Loop) -> bool:
    parts = [part for _, index in _accesses(loop) for part in algebra.address_form(index).atoms()]
    return any(part.reads and loop.axis in part.axes for part in parts)


def _widest(loop: Loop) -> int:
    """Return the bytes of the widest value that differs between lanes, other than a position."""
    stores = [s for s in loops.statements(loop.body) if isinstance(s, Store)]
    nodes = ir.postorder([s.value for s in stores], lambda n: () if n.op == "load" else n.args)
    types = [n.dtype for n in nodes if loop.axis in n.axes and n.reads and n.dtype != ir.TUPLE]
    return max(map(dtypes.itemsize, [*types, *[s.buffer.dtype for s in stores]]), default=4)


def _is_repeatable(loop: Loop, aliased: Collection[Buffer]) -> bool:
    """Say whether a step may run twice, so that the last vector can overlap the one before."""
    stores = [s for s in loops.statements(loop.body) if isinstance(s, Store)]
    read = {load.data for load in ir.find("load", *loops.expressions(loop.body))}
    started = {(s.buffer, s.index) for s in loop.body if isinstance(s, Store) and not s.combine}
    if _running(loop) or not read.isdisjoint([*aliased, *loops.written(loop.body)]):
        return False
    return all(
        loop.axis in s.index.axes and not s.index.reads and (s.buffer, s.index) in started
        for s in stores
    )


@attrs.frozen
class _Splitter:
    """Cuts up one loop. A register holds `native` floats, or `unit` of the loop's own values."""

    machine: Cpu
    native: int
    unit: int
    repeatable: bool

    def split(self, loop: Loop) -> list[Statement]:
        cuts = edges.cuts(loop)
        pieces = None if cuts is None else self._pieces(loop, cuts)
        if pieces is None:
            return self._around_interior(loop)
        runs = [(_index(ir.const(at)), _index(ir.const(n)), lanes) for at, n, lanes in pieces]
        return [part for run in runs for part in _whole(loop, *run)]

    def can_mask(self, loop: Loop) -> bool:
        """Say whether each access of a masked vector is one instruction."""
        narrowest = 1 if "avx512bw" in self.machine.features else 4
        return all(
            access.stride(index, loop.axis) == 1 and dtypes.itemsize(buffer.dtype) >= narrowest
            for buffer, index in _accesses(loop)
        )

    def _pieces(self, loop: Loop, cuts: Sequence[int]) -> list[tuple[int, int, int]] | None:
        """Return the start, the number and the lanes of runs of vectors that cover the loop."""
        start, stop = int(loop.start.data), int(loop.stop.data)
        overlaps = self.repeatable and stop - start >= self.unit
        overlaps &= bool(cuts) or self.unit > self.native or not self.can_mask(loop)
        pieces: list[tuple[int, int, int]] = []
        at = start
        while at < stop and len(pieces) <= _MOST_PIECES:
            room = min(cut for cut in (*cuts, stop) if cut > at) - at
            if room >= self.unit:
                lanes = loop.lanes if room >= loop.lanes else _piece(room, self.unit)
                lanes = self.unit if cuts and lanes < loop.lanes else lanes
                pieces.append((at, room // lanes, lanes))
            elif overlaps or stop - at >= self.unit:
                pieces.append((min(at, stop - self.unit), 1, self.unit))
            else:
                pieces.append((at, 1, _piece(stop - at, self.native)))
            at += pieces[-1][1] * pieces[-1][2]
        return pieces if at >= stop else None

    def _around_interior(self, loop: Loop) -> list[Statement]:
        known, starts, stops = edges.interior(loop)
        rows = set(edges.row_tests(loop))  # in a border row, these stay as they are
        known = {node: value for node, value in known.items() if node not in rows}
        stops = [stop for stop in stops if stop.op != "select" or stop.args[0] not in rows]
        fast = attrs.evolve(loop, body=loops.rewrite(loop.body, known))
        start, stop, period = _index(loop.start), _index(loop.stop), _period(fast)
        first = (_index(extreme("max", loop.start, starts)) + (period - 1)) // period * period
        low = _index(extreme("min", first.node, [loop.stop]))
        high = _index(extreme("min", loop.stop, stops))
        step = math.lcm(loop.lanes, period)
        count = _index(extreme("max", ((high - first) // step).node, [ir.ZERO]))
        parts = _whole(fast, first, count * (step // loop.lanes), loop.lanes)
        done = low + count * step
        narrow = all(
            algebra.never_negative(-algebra.form(gap.node) + _NARROW_EDGE)
            for gap in (first - start, stop - high)
        )
        one_by_one = narrow and bool(parts) and not self.can_mask(loop) and not _gathers(fast)
        one_by_one |= bool(_running(loop)) and low.node is not loop.start  # a mask loses the carry
        if one_by_one and self.repeatable:
            parts, done = self._overlapped(fast, first, high, count * step, parts)
            done = _index(extreme("min", done.node, [loop.stop]))

        def rest(start: Expr, stop: Expr) -> list[Statement]:
            if not one_by_one:
                return _ragged(loop, start, stop, self.unit if self.can_mask(loop) else self.native)
            body = _in_own_lanes(loop.body, ir.ZERO)
            return [Loop(loop.axis, start.node, stop.node, body)]

        if low.node is loop.start:
            return [*parts, *rest(done, stop)]
        side = ir.axis(2)  # one copy of the edge code serves both ends
        left = ir.apply("eq", side, ir.ZERO)
        ends = [_index(ir.select(left, a.node, b.node)) for a, b in ((start, done), (low, stop))]
        return [Loop(side, ir.ZERO, ir.const(2), (*rest(*ends), If(left, tuple(parts))))]

    def _overlapped(
        self, loop: Loop, first: Expr, high: Expr, covered: Expr, parts: list[Statement]
    ) -> tuple[list[Statement], Expr]:
        """Finish an interior with single vectors, the last moved back. Say how far they get."""
        period = _period(loop)
        step = math.lcm(self.unit, period)
        length = (high - first) // period * period
        fits = (length >= step).node
        count = (length - covered + (step - 1)) // step
        number = _index(loops.loop_axis(count.node))
        cycles = ir.apply(
            "min", ((covered + number * step) // period).node, ((length - step) // period).node
        )
        at = first + _index(cycles) * period
        body = _whole(loop, at, _index(ir.const(step // self.unit)), self.unit)
        tail = If(fits, (Loop(number.node, ir.ZERO, count.node, tuple(body)),))
        return [*parts, tail], first + _index(ir.select(fits, length.node, ir.ZERO))


def _piece(count: int, native: int) -> int:
    """Return how many of `count` lanes to take at once. LLVM is slow on other wide vectors."""
    return count if count <= native else 1 << count.bit_length() - 1


def _period(loop: Loop) -> int:
    """Return after how many steps the divisions in the loop repeat, if that is soon."""
    period = _cycle(loop.body, {loop.axis})
    return period if period // math.gcd(period, loop.lanes) <= piecewise.MOST_PHASES else 1


def _cycle(block: Sequence[Statement], axes: set[Node]) -> int:
    nodes = [node for node in ir.walk(*loops.expressions(block)) if node.axes >= axes]
    depths = dict.fromkeys(nodes, 1)
    for node in nodes:  # `j // 3 % 2` repeats after 6
        own, inner = piecewise.period(node), math.lcm(*[depths.get(a, 1) for a in node.args])
        depths[node] = inner if own > 1 and node.args[0].op == "mod" else own * inner
    return math.lcm(*depths.values())


def _whole(loop: Loop, start: Expr, count: Expr, lanes: int) -> list[Statement]:
    """Return `count` whole vectors from `start`, in groups over which their shuffles repeat."""
    parts = _run(loop, start, count, lanes)
    if not parts or not isinstance(steps := parts[0], Loop) or count.node is ir.ONE:
        return parts
    lane = [s.lane for s in steps.body if isinstance(s, Vector)]
    period = _cycle(steps.body, {steps.axis, *lane})
    phases = period // math.gcd(period, lanes)
    groups, left = count // phases, (count % phases).node
    if 1 < phases <= piecewise.MOST_PHASES and left.op == "const" and groups.node is not ir.ZERO:
        step, one = loops.loop_axis(groups.node), _index(ir.ONE)
        group = [start + (_index(step) * phases + k) * lanes for k in range(phases)]
        body = tuple(part for at in group for part in _run(loop, at, one, lanes))
        last = [start + (groups * phases + k) * lanes for k in range(left.data)]
        rest = [part for at in last for part in _run(loop, at, one, lanes)]
        return [Loop(step, ir.ZERO, groups.node, body, prefetch=loop.prefetch), *rest]
    # A stream starts wherever a line does, which would put a pattern of lanes out of step.
    if loop.stream is not None and lanes == loop.lanes and _cycle(steps.body, {*lane}) == 1:
        return [streaming.streamed(loop, start, count)]
    return parts


def _run(
    loop: Loop, start: Expr, count: Expr, lanes: int, stop: Expr | None = None
) -> list[Statement]:
    """Return `count` vectors of `lanes` from `start`, masked where they would pass `stop`."""
    if lanes <= 0 or algebra.interval(count.node)[1] <= 0:
        return []
    step = ir.ZERO if count.node is ir.ONE else loops.loop_axis(count.node)
    lane = ir.axis(lanes) if lanes > 1 else ir.ZERO
    base = start + _index(step) * lanes
    body = loops.rewrite(loop.body, {loop.axis: (base + _index(lane)).node})
    if lanes > 1:
        body = (Vector(lane, body, None if stop is None else (stop - base).node),)
    body = _in_own_lanes(body, lane)
    if step is ir.ZERO:
        return list(body)
    return [Loop(step, ir.ZERO, count.node, body, prefetch=loop.prefetch if stop is None else 0)]


def _ragged(loop: Loop, start: Expr, stop: Expr, lanes: int) -> list[Statement]:
    return _run(loop, start, (stop - start + (lanes - 1)) // lanes, lanes, stop)


_LANE = ir.leaf("operand", ir.INDEX, "lane")  # an accumulator's index, until the lanes exist


def _in_own_lanes(block: Block, lane: Node) -> Block:
    def step(statement: Statement) -> Sequence[Statement]:
        if isinstance(statement, Store) and statement.index is _LANE:
            return [attrs.evolve(statement, index=lane)]
        return [statement]

    return loops.transform(block, step)


def _with_accumulators(loop: Loop, lanes: int) -> tuple[list[Statement], Block, list[Statement]]:
    """Give each lane its own partial result, where the loop reduces into one place."""
    inside = list(loops.statements(loop.body))
    axes = {loop.axis, *[s.axis for s in inside if isinstance(s, Loop)]}
    store = next((s for s in inside if isinstance(s, Store) and not axes & s.index.axes), None)
    # A scatter's place may be valid only under its guard, so it is left inside.
    if store is None or store.combine is None or store.index.reads or lanes == 1:
        return [], loop.body, []
    partial = Buffer("partial", (lanes,), store.buffer.dtype, private=True)
    lane = ir.axis(lanes)
    fill = Store(partial, lane, ir.identity(store.combine, partial.dtype))
    total = attrs.evolve(store, value=ir.reduce(store.combine, ir.load(partial, [lane]), [lane]))
    into = attrs.evolve(store, buffer=partial, index=_LANE)
    body = loops.transform(loop.body, lambda s: [into if s is store else s])
    tests = [p for s in inside if isinstance(s, If) for p in ir.conjuncts(s.condition)]
    outer = ir.all_of(test for test in tests if not test.axes & axes and not test.reads)
    return [Vector(lane, (fill,))], body, [total if outer is ir.TRUE else If(outer, (total,))]
