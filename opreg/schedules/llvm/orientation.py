"""Transposes tensors, so that the axis best run in vectors is the contiguous one.

A definition's order of axes suits its caller. Some classes of stage gain more from another order
than the copies cost: gathers at places from data, scans of a small state, long reductions, and
filters with a weight for each channel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import attrs

from opreg import dim, ir
from opreg.ir import UNBOUNDED, Node, algebra, stages
from opreg.ir.rounding import combined
from opreg.ir.stages import Compute, Defined, Scan, Scatter, Stage
from opreg.ir.tabulate import is_known
from opreg.schedules.machine import Cpu
from opreg.transforms import access
from opreg.transforms.decisions import Decisions

T = TypeVar("T")
D = TypeVar("D", bound=Defined)

_RAGGED_STEPS = 2  # a guess at the length of a loop that data decides
_LEAST_GATHERS = 3  # for each element that has to be transposed
_SMALL_CELL = 256  # positions after the channels that one tile can take whole
_LEAST_REUSE = 16
_LEAST_GROWTH = 4
_MOST_FIELDS = 8
_MOST_SHUFFLED = 2  # a stride that costs less to shuffle than to copy away


def orient(outputs: Sequence[Stage], machine: Cpu, decisions: Decisions) -> list[Stage]:
    """Return `outputs`, computed through tensors whose axes are in a faster order."""
    transposer = _Transposer(machine.lanes("float32"))

    def step(stage: Stage) -> Stage:
        turned, options = transposer.visit(stage), ("transposed", "as written")
        if turned is stage:
            return stage
        why = "its vectors would cut across memory"
        chosen = decisions.choose("orient", stage, options, "transposed", why)
        return turned if chosen == "transposed" else stage

    return stages.transform(outputs, step)


def _to_end(items: Sequence[T], position: int) -> tuple[T, ...]:
    return (*items[:position], *items[position + 1 :], items[position])


def _loops(stage: Defined) -> tuple[Node, ...]:
    return stage.domain if isinstance(stage, Scatter) else (*stage.axes, *stage.inner_axes)


def _points(axes: Sequence[Node]) -> int:
    return math.prod(
        _RAGGED_STEPS if a.extent == UNBOUNDED else dim.estimate(a.extent) for a in axes
    )


def _size(load: Node) -> int:
    return dim.estimate(load.data.size)


@attrs.define
class _Transposer:
    """`transposed[stage, d]` is `stage` with its dimension `d` moved to the end."""

    lanes: int
    transposed: dict[tuple[Stage, int], Stage] = attrs.Factory(dict)
    states: dict[Stage, int] = attrs.Factory(dict)  # transposed scans, and the dimension moved

    def visit(self, stage: Stage) -> Stage:
        if not isinstance(stage, Compute | Scan | Scatter) or access.is_contraction(stage):
            return stage
        if isinstance(stage, Scan):
            return self._scan(stage)
        if (channel := self._channel(stage)) is not None:
            return self._gather(stage, channel)
        for load in stage.loads:
            if load.data in self.states and (axis := load.args[1 + self.states[load.data]]).axes:
                return self._reading_along(stage, axis)
        return self._filters(self._reduction(stage)) if isinstance(stage, Compute) else stage

    def _filters(self, stage: Compute) -> Compute:
        """Transpose a small operand whose reads cut across the channels, as a filter's do."""
        largest, axis = max(stage.loads, key=_size, default=None), (None, *stage.axes)[-1]
        if largest is None or axis is None or dim.estimate(axis.extent) < self.lanes // 2:
            return stage
        if access.stride(access.position(largest), axis) != 1:
            return stage
        copies = {}
        for load in stage.loads:
            using = [d for d, index in enumerate(load.args[1:]) if axis in index.axes]
            step = access.stride(access.position(load), axis)
            small = _size(load) * _LEAST_REUSE <= stages.work(stage) * len(stage.loads) / 2
            apart = isinstance(step, int) and step > _MOST_SHUFFLED and len(using) == 1
            if small and apart and access.stride(load.args[1 + using[0]], axis) == 1:
                copies[load] = self._transposed_read(stage, load, using[0])
        return stage.rewritten(replace=copies)

    def _reading_along(self, stage: D, axis: Node) -> D:
        """Return `stage` reading copies, where its operands do not lie along `axis`."""

        def transpose(node: Node) -> Node:
            d = access.dimension_of(node.args[1:], axis) if node.op == "load" else None
            if d is None or access.stride(access.position(node), axis) == 1:
                return node
            if isinstance(stage, Scatter) and node.axes <= set(stage.axes):
                return node
            return self._transposed_read(stage, node, d)

        return stage.rewritten(transpose)

    def _transposed_read(self, stage: Stage, load: Node, d: int) -> Node:
        source = load.data
        if (source, d) not in self.transposed:
            axes = [ir.axis(extent) for extent in source.shape]
            self.transposed[source, d] = Compute.of(
                f"{source.name}_transposed",
                _to_end(axes, d),
                ir.load(source, axes),
                owners=stage.owners,
                stored=True,
            )
        return ir.load(self.transposed[source, d], _to_end(load.args[1:], d), load.args[0])

    def _view(self, stage: Defined, transposed: Stage, d: int) -> Compute:
        """Return a stage like `stage` that only reads `transposed`."""
        body = ir.load(transposed, _to_end(stage.axes, d))
        view = Compute.of(stage.name, stage.axes, body, owners=stage.owners)
        self.transposed[view, d] = transposed
        return view

    def _channel(self, stage: Defined) -> Node | None:
        """Find an axis along which all of the places that data picks stay the same."""
        places = [(load.data, load.args[1:]) for load in stage.loads]
        tests = [node.args[0] for node in ir.find("select", *stage.expressions)]
        if isinstance(stage, Scatter):
            places, tests = [*places, (stage, stage.index)], [*tests, stage.guard]
        picked = [(tensor, at) for tensor, at in places if at and _is_from_data(at[-1])]
        moved = sum(dim.estimate(tensor.size) for tensor in {stage, *[t for t, _ in picked]})
        # A lane-by-lane update costs about as much as several gathers.
        cost = len(picked) * (_LEAST_GATHERS * 2 if isinstance(stage, Scatter) else 2)
        if cost * _points(_loops(stage)) < _LEAST_GATHERS * moved:
            return None
        options = [
            axis
            for axis in _loops(stage)
            if axis.extent != UNBOUNDED
            and dim.estimate(axis.extent) >= 2 * self.lanes
            and all(access.dimension_of(at, axis) is not None for _, at in picked)
            and not any(axis in test.axes for test in tests)
        ]
        return max(options, key=lambda axis: dim.estimate(axis.extent), default=None)

    def _gather(self, stage: Defined, channel: Node) -> Stage:
        """Work out each place once, and move all of its channels as vectors."""
        stage = self._reading_along(stage, channel)
        if isinstance(stage, Scatter):
            return self._scatter(stage, channel)
        if channel not in stage.axes or channel is stage.axes[-1]:
            return stage
        d = stage.axes.index(channel)
        before, after, shape = stage.axes[:d], stage.axes[d + 1 :], stage.shape[d + 1 :]
        name, body = f"{stage.name}_transposed", stage.body
        if dim.estimate(math.prod(shape), _SMALL_CELL + 1) > _SMALL_CELL or 0 in shape:
            transposed = Compute.of(
                name, _to_end(stage.axes, d), body, owners=stage.owners, stored=True
            )
            return self._view(stage, transposed, d)
        # With the few positions of a cell as one axis, a tile is transposed back in one long run.
        cell = ir.axis(math.prod(shape))
        body = ir.substitute(body, dict(zip(after, algebra.unflatten(cell, shape), strict=True)))
        transposed = Compute.of(
            name, (*before, cell, channel), body, owners=stage.owners, stored=True
        )
        body = ir.load(transposed, (*before, algebra.flatten(after, shape), channel))
        return Compute.of(stage.name, stage.axes, body, owners=stage.owners)

    def _scatter(self, stage: Scatter, channel: Node) -> Stage:
        d = access.dimension_of(stage.index, channel)
        if d is None:
            return stage
        base = Compute.of(stage.name, stage.axes, stage.body, owners=stage.owners)
        transposed = attrs.evolve(
            stage,
            shape=_to_end(stage.shape, d),
            axes=_to_end(stage.axes, d),
            body=self._reading_along(base, stage.axes[d]).body,
            index=_to_end(stage.index, d),
            domain=_to_end(stage.domain, stage.domain.index(channel)),
        )
        return self._view(stage, transposed, d)

    def _scan(self, stage: Scan) -> Stage:
        """Where each input drives a few values of state, run vectors along the inputs."""
        largest = max(stage.loads, key=_size, default=None)
        if largest is None or dim.estimate(stage.size) < _LEAST_GROWTH * _size(largest):
            return stage
        for d, axis in enumerate(stage.axes):
            contiguous = access.stride(access.position(largest), axis) == 1
            if contiguous and d != stage.along and dim.estimate(axis.extent) >= 4 * self.lanes:
                axes = _to_end(stage.axes, d)
                transposed = attrs.evolve(
                    self._reading_along(stage, axis),
                    shape=_to_end(stage.shape, d),
                    axes=axes,
                    along=axes.index(stage.axes[stage.along]),
                    carried=True,
                )
                view = self._view(stage, transposed, d)
                self.states[view] = d
                return view
        return stage

    def _reduction(self, stage: Compute) -> Compute:
        """Follow the largest operand, and rearrange a small one that every result reads."""
        largest = max(stage.loads, key=_size, default=None)
        if (
            largest is None
            or len(stage.inner_axes) < 2
            or access.is_ragged(stage)
            or stage.has_inner_loops
        ):
            return stage
        place = access.position(largest)
        along = [axis for axis in stage.inner_axes[:-1] if access.stride(place, axis) == 1]
        if len(along) != 1 or dim.estimate(along[0].extent) < self.lanes:
            return stage
        if access.stride(place, stage.inner_axes[-1]) == 1:
            return stage
        inner = _to_end(stage.inner_axes, stage.inner_axes.index(along[0]))
        copies = {}
        for load in stage.loads:
            axes = [axis for axis in (*stage.axes, *inner) if axis in load.axes]
            reused = _points(axes) * _LEAST_REUSE <= stages.work(stage)
            plain = load.args[0] is ir.TRUE and not any(index.reads for index in load.args[1:])
            step = access.stride(access.position(load), inner[-1])
            if reused and plain and _points(axes) <= _size(load) and step not in (0, 1):
                name = f"{load.data.name}_transposed"
                copy = Compute.of(name, axes, load, owners=stage.owners, stored=True)
                copies[load] = ir.load(copy, axes)
        kind, value, last = stage.body.data, ir.substitute(stage.value, copies), inner[-2]
        if isinstance(last.extent, int) and last.extent <= _MOST_FIELDS:
            # These terms share a read, as the fields of a packed word do, so write them out.
            places = [{last: ir.const(k)} for k in range(last.extent)]
            terms = [ir.rewrite([value], algebra.simplified, place)[0] for place in places]
            value = combined(kind, terms)
            inner = (*inner[:-2], inner[-1])
        return attrs.evolve(stage, body=ir.reduce(kind, value, inner))


def _is_from_data(index: Node) -> bool:
    return index.reads and not is_known(index)
