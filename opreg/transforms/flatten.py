"""Opens up a graph's calls into one graph of stages, in which equal stages are one."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from opreg import ir
from opreg.dim import Requirement
from opreg.graph.loops import LoopDefinition
from opreg.graph.tracing import Graph
from opreg.graph.value import CallNode, Value
from opreg.ir import algebra, stages, tensor_loops
from opreg.ir.stages import Compute, Defined, Input, Scatter, Stage
from opreg.ir.tensor_loops import LoopInput, LoopResult, Opaque, TensorLoop, tokens
from opreg.registry.call import Call
from opreg.target import Target
from opreg.transforms.loop_motion import RunningSums, hoist_products

_MEANING = attrs.filters.exclude("name", "owners")


@attrs.frozen(eq=False, repr=False)
class HandScheduled(Opaque):
    """Output `index` of a call whose operator has its own schedule, and so stays whole."""

    call: Call
    index: int


def renumbered(stage: Defined, numbers: dict[ir.Node, ir.Node] | None = None) -> Defined:
    """Return `stage` with its axes replaced as `numbers` says, or numbered from 0."""
    if numbers is None:
        axes = (*stage.axes, *stage.inner_axes)
        numbers = {axis: ir.numbered_axis(k, axis.extent) for k, axis in enumerate(axes)}
    changes: dict[str, Any] = {"axes": tuple(numbers[axis] for axis in stage.axes)}
    if isinstance(stage, Scatter):
        changes["domain"] = tuple(numbers[axis] for axis in stage.domain)
    expressions = ir.rewrite(stage.expressions, algebra.simplified, numbers)
    return stage.with_expressions(expressions, **changes)


def flatten(
    graph: Graph, target: Target, declined: Collection[object] | None
) -> tuple[list[Stage], list[Requirement]]:
    """Return a stage for each output of `graph`, and what a call must satisfy.

    The calls in `declined`, or with None all calls, are opened up even if they have a schedule.
    """
    opener = _Opener(target, declined)
    outputs = opener.graph(graph, [], 0)
    return tensor_loops.pruned(outputs), list(opener.requirements)


@attrs.define
class _Opener:
    target: Target
    declined: Collection[object] | None
    known: dict[Any, Stage] = attrs.Factory(dict)
    requirements: dict[Requirement, None] = attrs.Factory(dict)
    names: collections.Counter[str] = attrs.Factory(collections.Counter)

    def graph(self, graph: Graph, inputs: Sequence[Stage], depth: int) -> list[Stage]:
        """Open a graph that lies in `depth` loops, with `inputs` if any in place of its own."""
        results: dict[object, list[Stage]] = {
            value.source: [stage] for value, stage in zip(graph.inputs, inputs, strict=False)
        }

        def stage_of(value: Value) -> Stage:
            if isinstance(value.source, CallNode) or value.source in results:
                return results[value.source][value.index]
            return value.source

        for node in graph.nodes:
            operands = [stage_of(value) for value in node.inputs if value is not None]
            results[node] = self._call(node.call, operands, depth)
        return list(map(stage_of, graph.outputs))

    def _call(self, call: Call, operands: Sequence[Stage], depth: int) -> list[Stage]:
        definition = call.definition
        self.requirements.update(dict.fromkeys(definition.requirements))
        if isinstance(definition, LoopDefinition):
            return self._loop(definition, operands, depth + 1)
        scheduled = f"schedule:{self.target.kind}" in call.op.hooks
        if scheduled and self.declined is not None and call not in self.declined:
            more: Any = {"operands": tokens(operands), "owners": (call.op.name,)}
            return [
                HandScheduled(o.name, o.shape, o.dtype, call, k, **more)
                for k, o in enumerate(definition.outputs)
            ]
        moved: dict[Stage, Stage] = dict(
            zip(filter(None, definition.inputs), operands, strict=True)
        )
        for stage in stages.in_order(definition.outputs):
            if not isinstance(stage, Input):
                moved[stage] = self._shared(stage.reading(moved))
        return [moved[output] for output in definition.outputs]

    def _shared(self, stage: Stage) -> Stage:
        if not isinstance(stage, Defined):
            return stage
        stage = renumbered(stage)
        meaning = attrs.astuple(stage, recurse=False, filter=_MEANING)
        if meaning not in self.known:
            # Decisions go by these names, which must not depend on what becomes of other stages.
            self.names[stage.name] += 1
            count = self.names[stage.name]
            name = f"{stage.name}.{count}"
            self.known[meaning] = stage if count == 1 else attrs.evolve(stage, name=name)
        return self.known[meaning]

    def _loop(self, loop: LoopDefinition, operands: Sequence[Stage], depth: int) -> list[Stage]:
        body, count, name = loop.body, loop.count, loop.body.name
        if count == 0:
            return [*operands[: loop.carries], *map(_empty, loop.outputs[loop.carries :])]
        own = [
            LoopInput(x.source.name, x.shape, x.source.dtype, depth)
            for x in body.inputs[: loop.carries + loop.slices]
            if isinstance(x.source, Input)
        ]
        made = self.graph(body, [*own, *operands[len(own) :]], depth)
        xs = dict(zip(own[loop.carries :], operands[loop.carries :], strict=False))
        made = made if count is None else hoist_products(made, xs, depth, count)
        carries, ys = own[: loop.carries], made[loop.carries :]
        inits, nexts = (dict(zip(carries, parts, strict=False)) for parts in (operands, made))
        roles: dict[str, Any] = {"init": inits, "next": nexts, "xs": xs}
        numbers: dict[Stage, int] = {}
        sums = None
        if count is None:
            roles |= {"test": {None: ys.pop()}, "limit": {None: operands[-1]}}
        else:
            sums = RunningSums(depth, count, nexts, xs, ys[: len(ys) - len(carries)])
            numbers = {y: k for k, y in enumerate(dict.fromkeys([*ys, *sums.stacked]))}
            roles["y"] = {k: y for y, k in numbers.items()}
        ports = tuple((role, key) for role in roles for key in roles[role])
        taken = tokens(roles[role][key] for role, key in ports)
        whole = TensorLoop(name, (), "bool", depth, count, loop.reverse, ports, operands=taken)
        more: Any = {"operands": tokens([whole]), "owners": (name,)}
        steps: Any = count
        stacks = {
            y: LoopResult(name, (steps, *y.shape), y.dtype, k, **more) for y, k in numbers.items()
        }
        last: list[Stage] = [
            sums.last(carry, inits[carry], stacks.__getitem__)
            if sums and carry in sums.terms
            else LoopResult(name, carry.shape, carry.dtype, carry, **more)
            for carry in carries
        ]
        return [*last, *[stacks[y] for y in ys]]


def _empty(like: Stage) -> Stage:
    return Compute.of(like.name, map(ir.axis, like.shape), ir.const(0, like.dtype))
