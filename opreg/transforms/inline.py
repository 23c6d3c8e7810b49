"""Puts a stage's expression in place of its reads, wherever that repeats no real work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import attrs

from opreg import ir
from opreg.ir import algebra, stages
from opreg.ir.bounds import guarded, is_safe
from opreg.ir.rounding import multiply_add, reproducible
from opreg.ir.stages import Compute, Stage
from opreg.ir.tensor_loops import Opaque, depths
from opreg.transforms import recomputing
from opreg.transforms.decisions import Decisions

_LARGEST_CHAIN = 32  # nodes; small, since a joined chain is inlined whole or not at all
_STEPS = 16  # a guess at how often a loop would repeat what is inlined into it


def inline(
    outputs: Sequence[Stage], decisions: Decisions, spills: recomputing.Spills | None
) -> list[Stage]:
    """Return `outputs` over only the stages worth storing.

    There are `spills` for a processor that runs vectors along rows, and keeps rows in its cache.
    """
    outputs = _joined_chains(outputs, lambda stage: decisions.asks("inline", "stored", stage))
    chosen = functools.partial(recomputing.is_chosen, decisions=decisions, spills=spills)
    return _without(outputs, chosen)


def inline_again(outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
    """Inline what later passes have added or made cheap, but nothing that was stored on purpose."""
    stored = [d for d in decisions.made if (d.kind, d.value) == ("inline", "stored")]
    judged = {d.stages[0] for d in stored}
    held = {d.stages[0] for d in stored if d in decisions.departures}

    def pays(stage: Compute, users: Mapping[Stage, int]) -> bool:
        return stage.name not in held and recomputing.pays_now(stage, users, stage.name in judged)

    return _without(_joined_chains(outputs, lambda stage: stage.name in held), pays)


def inline_light_maps(outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
    """Repeat a few operations on one tensor, such as `x - mean`, where arithmetic is cheap."""
    return _without(outputs, functools.partial(recomputing.is_light, decisions=decisions))


def _without(
    outputs: Sequence[Stage], is_inlined: Callable[[Compute, Mapping[Stage, int]], bool]
) -> list[Stage]:
    """Inline the stages that pass a test, which is told how often each of their users runs."""
    order, kept = stages.in_order(outputs), set(outputs)
    current: dict[Stage, Stage] = {}  # each stored stage, with what has been inlined into it
    readers: dict[Stage, dict[Stage, None]] = {stage: {} for stage in order}
    depth = depths(order)
    # Consumers go first, so a producer is judged by how often it would finally be evaluated.
    for stage in reversed(order):
        users = {user: current[user] for user in readers[stage] if stage in current[user].sources}
        runs = {state: _STEPS ** (depth[user] - depth[stage]) for user, state in users.items()}
        free = isinstance(stage, Compute) and stage not in kept and _may_inline(stage, runs)
        if isinstance(stage, Compute) and free and is_inlined(stage, runs):
            for user, state in users.items():
                current[user] = _inlined(stage, state, repeated=len(users) > 1)
        else:
            current[stage], users = stage, {stage: stage}
        for source in stage.sources:
            readers[source].update(dict.fromkeys(users))
    moved: dict[Stage, Stage] = {}
    for stage in order:
        if stage in current:
            moved[stage] = current[stage].reading(moved)
    return [moved[output] for output in outputs]


def _joined_chains(outputs: Sequence[Stage], is_held: Callable[[Stage], bool]) -> list[Stage]:
    """Join runs of small elementwise stages that are each read once.

    Going from producer to consumer, this rebuilds only the consumer's own few nodes, where
    `_inlined` would rebuild all that has been put into it so far.
    """
    order, kept = stages.in_order(outputs), set(outputs)
    readers, depth = stages.readers(order), depths(order)
    moved: dict[Stage, Stage] = {}
    sizes: dict[Stage, int] = {}
    for stage in order:
        joined = stage.reading(moved)
        if isinstance(joined, Compute) and not joined.is_reduction:
            sizes[stage] = sum(node.reads for node in ir.walk(joined.body))
            for source in stage.sources:
                producer = moved[source]
                if not isinstance(producer, Compute) or producer.stored or source in kept:
                    continue
                if depth[source] != depth[stage] or is_held(source):
                    continue
                # One loop would run at each step of the other, and share its counter if both come
                # from one definition.
                if producer.has_inner_loops and joined.has_inner_loops:
                    continue
                size = sizes[stage] + sizes.get(source, _LARGEST_CHAIN)
                read = ir.load(producer, producer.axes)
                reads = [load for load in stage.loads if load.data is source]
                alone = len(readers[source]) == len(reads) == 1 and producer.axes == joined.axes
                if alone and reads[0].args == read.args and size <= _LARGEST_CHAIN:
                    owners = tuple(dict.fromkeys((*producer.owners, *joined.owners)))
                    body = _joined(joined.body, read, producer.body)
                    joined, sizes[stage] = attrs.evolve(joined, body=body, owners=owners), size - 1
        moved[stage] = joined
    return [moved[output] for output in outputs]


def _joined(body: ir.Node, read: ir.Node, value: ir.Node) -> ir.Node:
    """Put `value` for its only `read`. Nothing else sees it, so a product may go unrounded."""

    def rule(node: ir.Node) -> ir.Node:
        return algebra.simplified(multiply_add(node) if value in node.args else node)

    return ir.rewrite([body], rule, {read: value})[0]


def _may_inline(stage: Compute, users: Mapping[Stage, int]) -> bool:
    opaque = any(isinstance(user, Opaque) for user in users)
    return not (stage.is_reduction or stage.stored or stage.has_inner_loops or opaque)


def _inlined(stage: Compute, user: Stage, *, repeated: bool) -> Stage:
    reads = [load for load in user.loads if load.data is stage]
    body = reproducible(stage.body) if repeated or len(reads) > 1 else stage.body

    def expand(node: ir.Node) -> ir.Node:
        if node.op != "load" or node.data is not stage:
            return algebra.simplified(node)
        guard, *indices = node.args
        places = dict(zip(stage.axes, indices, strict=True))
        value = ir.rewrite([body], algebra.simplified, places)[0]
        if guard is ir.TRUE:
            return value
        return ir.select(
            guard, guarded(value, guard, every_load=not is_safe(node)), ir.const(0, node.dtype)
        )

    owners = tuple(dict.fromkeys((*stage.owners, *user.owners)))
    return attrs.evolve(user.rewritten(expand), owners=owners)
