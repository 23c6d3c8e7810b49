"""The loops of a `Butterflies` mapping: steps in registers, and exchanges between their phases."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from opreg import ir
from opreg.backends.cuda import grids
from opreg.backends.cuda.grids import Grid, Local, Shared, below, index, when
from opreg.backends.memory import Memory
from opreg.ir import Node, algebra
from opreg.ir.loops import Barrier, Buffer, Statement, Store, Together
from opreg.ir.recurrence import Member, Recurrence
from opreg.ir.stages import Stage
from opreg.schedules.cuda.butterflies import bitwise
from opreg.schedules.cuda.lanes import in_grains, size, spread
from opreg.schedules.cuda.mappings import Butterflies, Phase

_BANK_BITS = 4  # a tile has one element of padding after each 16


def lower(plan: Butterflies, memory: Memory, stored: Collection[Stage]) -> list[Grid]:
    """Return the launches that run `plan`. Between them, the states lie in memory."""
    stage = plan.stages[0]
    assert isinstance(stage, Recurrence)
    between = [Buffer(state.name, (size(plan.axes),), state.dtype) for state in stage.states]
    return [_Network(plan, stage, memory, between, *launch).grid() for launch in plan.launches]


def _bits(mask: int) -> list[int]:
    return [k for k in range(mask.bit_length()) if mask >> k & 1]


def _dealt(number: Node, weights: Sequence[int]) -> Node:
    """Return the sum of the `weights` of the bits of `number`. The last weighs all the rest."""
    starts = [k for k, weight in enumerate(weights) if not k or weight != 2 * weights[k - 1]]
    widths = [1 << end - start for start, end in zip(starts, starts[1:], strict=False)]
    fields = algebra.unflatten(number, (0, *reversed(widths)))
    return index(*[(field, weights[k]) for field, k in zip(reversed(fields), starts, strict=True)])


def _read_only_if(test: Node, node: Node) -> Node:
    if node.op != "load" or not grids.is_global(node.data):
        return node
    return ir.load(node.data, node.args[1:], ir.all_of([test, node.args[0]]))


class _Network:
    def __init__(
        self,
        plan: Butterflies,
        stage: Recurrence,
        memory: Memory,
        between: Sequence[Buffer],
        bits: int,
        phases: Sequence[Phase],
    ) -> None:
        self.plan, self.stage, self.memory, self.between = plan, stage, memory, between
        self.bits, self.phases, self.total = bits, phases, size(plan.axes)
        self.lanes = 1 << phases[0].bits.bit_count()
        self.thread = ir.axis((1 << bits.bit_count()) // self.lanes)
        top = bits.bit_length()
        self.tile = ir.axis(grids.ceil_div(self.total, 1 << top) * (1 << top - bits.bit_count()))
        self.corner = _dealt(self.tile, [1 << k for k in _bits((2 << top) - 1 - bits)])
        self.held = [Local(state.name, (self.lanes,), state.dtype) for state in stage.states]
        self.padded = {k: (1 << n) + (1 << n >> _BANK_BITS) for n, k in enumerate(_bits(bits))}
        room = sum(self.padded.values()) + 1
        self.shared, self.results = (
            [Shared(state.name, (room,), state.dtype, phase=phase) for state in stage.states]
            for phase in (1, 2)
        )

    def grid(self) -> Grid:
        return Grid(grids.over_blocks(self.tile, *self._statements()), (self.thread,))

    def _live(self, step: int) -> list[int]:
        """Return the positions of the states that are wanted before `step`."""
        if step == len(self.plan.bodies):
            return [m.position for m in self.plan.stages if isinstance(m, Member)]
        read = {load.data for load in ir.find("load", self.plan.bodies[step])}
        return [k for k, state in enumerate(self.stage.states) if state in read]

    def _places(self, phase: Phase, weight: Callable[[int], int]) -> list[Node]:
        """Return where each lane lies in the tile, given the `weight` of each bit."""
        own = _dealt(self.thread, list(map(weight, _bits(self.bits & ~phase.bits))))
        weights = list(map(weight, _bits(phase.bits)))
        return [index(own, sum(weights[k] for k in _bits(lane))) for lane in range(self.lanes)]

    def _positions(self, phase: Phase) -> list[Node]:
        return [index(self.corner, place) for place in self._places(phase, lambda k: 1 << k)]

    def _exists(self, position: Node) -> Node:
        return in_grains(below(position, self.total))

    def _statements(self) -> Iterator[Statement]:
        step, previous = self.phases[0].steps.start, self.phases[0]
        for k in self._live(step):
            for lane, at in enumerate(self._positions(previous)):
                yield Store(
                    self.held[k], ir.const(lane), ir.load(self.between[k], [at], self._exists(at))
                )
        for phase in self.phases:
            if phase.bits != previous.bits:
                done = step == len(self.plan.bodies)
                yield from [Barrier()] * done  # the results lie over the states
                arrays = self.results if done else self.shared
                yield from self._exchange(previous, phase, {k: arrays[k] for k in self._live(step)})
            yield from (self._step(number, phase) for number in phase.steps)
            step, previous = step + len(phase.steps), phase
        targets = {k: self.between[k] for k in self._live(step)}
        results = [(m.position, self.memory[m]) for m in self.plan.stages if isinstance(m, Member)]
        for k, buffer in results if step == len(self.plan.bodies) else targets.items():
            for lane, at in enumerate(self._positions(previous)):
                yield from when(
                    self._exists(at), Store(buffer, at, ir.load(self.held[k], [ir.const(lane)]))
                )

    def _exchange(self, old: Phase, new: Phase, live: dict[int, Shared]) -> Iterator[Statement]:
        """A thread writes just the places that it last read, so one barrier is enough."""
        before, after = (self._places(phase, self.padded.__getitem__) for phase in (old, new))
        for k in live:
            for lane, at in enumerate(before):
                yield Store(live[k], at, ir.load(self.held[k], [ir.const(lane)]))
        yield Barrier()
        for k in live:
            for lane, at in enumerate(after):
                yield Store(self.held[k], ir.const(lane), ir.load(live[k], [at]))

    def _step(self, number: int, phase: Phase) -> Together:
        live, axes, bits = self._live(number + 1), self.plan.axes, _bits(phase.bits)
        values = [self.plan.bodies[number].args[k] for k in live]
        found = {n: f for n in ir.walk(*values) if n.args and (f := bitwise(n, axes[-1]))}
        reads = [n for n in ir.find("load", *values) if n.data in self.stage.states]
        positions, stores = self._positions(phase), []
        for lane, position in enumerate(positions):
            own = sum(1 << bits[k] for k in _bits(lane))
            swaps = spread(position, axes)
            for node, (keep, flip) in found.items():
                rest = keep & ~phase.bits
                moving = ir.apply("and", positions[0], ir.const(rest)) if rest else ir.ZERO
                swaps[node] = ir.apply("xor", moving, ir.const(own & keep ^ flip))
            for read in reads:
                keep, flip = found.get(read.args[-1], (-1, 0))
                place = own & (keep | -int(axes[-1].extent)) ^ flip
                partner = ir.const(sum((place >> bit & 1) << k for k, bit in enumerate(bits)))
                held = ir.load(self.held[self.stage.states.index(read.data)], [partner])
                guard = self.memory.at(read.args[0], swaps)
                swaps[read] = ir.select(guard, held, ir.const(0, read.dtype))
            made = [self.memory.at(value, swaps) for value in values]
            made = ir.rewrite(made, functools.partial(_read_only_if, self._exists(position)))
            stores += [
                Store(self.held[k], ir.const(lane), y) for k, y in zip(live, made, strict=True)
            ]
        return Together(tuple(stores))
