"""Puts a stage's expression in place of its reads, wherever that repeats no real work."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import attrs

from opreg import dim, dtypes, ir
from opreg.ir import algebra, cost, stages
from opreg.ir.bounds import guarded, is_safe
from opreg.ir.rounding import multiply_add, reproducible
from opreg.ir.stages import Compute, Defined, Scatter, Stage
from opreg.ir.tabulate import is_known
from opreg.ir.tensor_loops import Opaque, depths
from opreg.transforms import access
from opreg.transforms.decisions import SECOND_CACHE_BYTES, Decisions, computing, storing

_LARGEST_BODY = 320  # nodes; the cap keeps compile time linear in the length of a chain
_LARGEST_ASKED = 4 * _LARGEST_BODY  # for a decision that overrides the default
_GATHER = 8  # the cost of a read at a place that data picks
_LARGEST_CHAIN = 32  # nodes; small, since a joined chain is inlined whole or not at all
_CHEAP = 2  # arithmetic that costs less to repeat than to store
_CHEAP_REPEATS = 3.5
_LIGHT, _LIGHT_IN_ALL = 3, 32  # operations for each element: once, and over all its reads
_NARROWER = 1.4  # a margin for the CPUs whose vectors are shorter than the nominal ones
_STEPS = 16  # a guess at how often a loop would repeat what is inlined into it
_GUARDED_REPEATS = 50  # beyond this, padding is stored once rather than tested at every read


@attrs.define
class Spills:
    """Tells inlining what only fusion can know: which stored stages will leave the cache.

    Attributes:
        cheap: The names of the stages that are worth storing only in a tile or a window of rows.
        found: Those of them that an earlier attempt left waiting for a later kernel.
    """

    cheap: set[str] = attrs.Factory(set)
    found: set[str] = attrs.Factory(set)

    def learn(self, waiting: Collection[Stage], decisions: Decisions) -> bool:
        """Take note of `waiting`, and say whether to start again. That is asked for only once.

        A stage that any pin or record is about stays, or their decision would vanish with it.
        """
        if self.found:
            return False
        settled = {d.stages[0] for d in decisions.made if d.source != "default"}
        self.found = self.cheap.intersection(stage.name for stage in waiting) - settled
        return bool(self.found)


def inline(outputs: Sequence[Stage], decisions: Decisions, spills: Spills) -> list[Stage]:
    """Return `outputs` over only the stages worth storing."""
    outputs = _joined_chains(outputs, lambda stage: decisions.asks("inline", "stored", stage))
    return _without(outputs, lambda stage, users: _is_chosen(stage, users, decisions, spills))


def inline_again(outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
    """Inline what later passes have added or made cheap, but nothing that was stored on purpose."""
    held = {d.stages[0] for d in decisions.departures if (d.kind, d.value) == ("inline", "stored")}

    def pays(stage: Compute, users: Mapping[Stage, int]) -> bool:
        size, evaluations = _measured(stage, users)
        return stage.name not in held and _pays(stage, size, evaluations)

    return _without(_joined_chains(outputs, lambda stage: stage.name in held), pays)


def inline_light_maps(outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
    """Repeat a few operations on one tensor, such as `x - mean`, where arithmetic is cheap."""

    def pays(stage: Compute, users: Mapping[Stage, int]) -> bool:
        (size, evaluations), count = _measured(stage, users), dim.estimate(stage.size)
        large = [load for load in stage.loads if dim.estimate(load.data.size) * 8 > count]
        if len(large) != 1 or dim.estimate(large[0].data.nbytes) > dim.estimate(stage.nbytes):
            return False
        work, place = cost.arithmetic(stage.body), algebra.flatten(stage.axes, stage.shape)
        light = 0 < work <= _LIGHT and work * evaluations <= _LIGHT_IN_ALL * count
        plain = all(type(user) is Compute and not access.is_contraction(user) for user in users)
        if not (light and plain and size <= _LARGEST_BODY and access.position(large[0]) is place):
            return False
        options, why = ("inlined", "stored"), "its source is no larger than itself"
        return decisions.choose("repeat", stage, options, "inlined", why, beside=users) == "inlined"

    return _without(outputs, pays)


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


def _is_chosen(
    stage: Compute, users: Mapping[Stage, int], decisions: Decisions, spills: Spills
) -> bool:
    size, evaluations = _measured(stage, users)
    if size > _LARGEST_ASKED:
        return False
    pays, count = _pays(stage, size, evaluations), max(dim.estimate(stage.size), 1)
    work = _work(stage)
    plain = _is_constant(stage) or (stage.body.op == "load" and evaluations <= count)
    if pays and plain and not decisions.asks("inline", "stored", stage):
        return True  # it is too obvious to list
    each, nbytes = work + len(stage.loads), dim.estimate(stage.nbytes)
    stored = computing(count * (each + 1) + evaluations) + storing(nbytes)
    why = f"{work} operation{'s' * (work != 1)}, needed {evaluations / count:.3g}x"
    options, costs = ("inlined", "stored"), (computing(evaluations * each), stored)
    if (
        not pays
        and nbytes > SECOND_CACHE_BYTES
        and size <= _LARGEST_BODY
        and _streams(stage, users)
    ):
        # Each reader after the first would fetch the sources, and not the stage.
        again = (len(users) - 1) * (storing(_source_bytes(stage)) - storing(nbytes)) / 2
        if _NARROWER * costs[0] + again < stored:
            spills.cheap.add(stage.name)
            pays = stage.name in spills.found
            why += ", and it would wait in memory for a later kernel" * pays
    default = options[not pays]
    chosen = decisions.choose("inline", stage, options, default, why, costs=costs, beside=users)
    return chosen == "inlined"


def _streams(stage: Compute, users: Collection[Stage]) -> bool:
    """Say whether `users` could repeat `stage` in whole vectors, from what is stored anyway."""
    last = [axis for axis in stage.axes if axis.extent != 1][-1]
    along_rows = all(last not in i.axes for load in stage.loads for i in load.args[1:-1])
    plain = all(type(user) is Compute and not access.is_contraction(user) for user in users)
    return along_rows and plain and _is_from_memory(stage)


def _is_from_memory(stage: Compute) -> bool:
    return all(not isinstance(s, Compute) or s.is_reduction for s in stage.sources)


def _source_bytes(stage: Compute) -> int:
    """Estimate how much of its sources `stage` reads."""
    read = sum(stages.count(load.axes) * dtypes.itemsize(load.dtype) for load in stage.loads)
    return min(sum(dim.estimate(source.nbytes) for source in stage.sources), read)


def _work(stage: Compute) -> int:
    """Return the cost of an element, with the moves that cannot be made a vector at a time.

    Those are a look-up for each element, and a choice between reads that alternates along a row.
    """
    last = [axis for axis in stage.axes if axis.extent != 1][-1:]
    varies = lambda node: not node.axes.isdisjoint(last)
    picks = [[i for i in load.args[1:] if i.reads and varies(i)] for load in stage.loads]
    gathers = [indices for indices in picks if not all(map(is_known, indices))]
    blends = [
        node
        for node in ir.find("select", stage.body)
        if all(arg.reads for arg in node.args[1:])
        and any(map(varies, ir.find("mod", node.args[0])))
    ]
    indices = [index for indices in gathers for index in indices]
    return cost.arithmetic(stage.body, *indices) + _GATHER * len(gathers) + 2 * len(blends)


def _is_constant(stage: Compute) -> bool:
    return not stage.loads and not stage.body.axes and not stage.body.args


def _measured(stage: Compute, users: Mapping[Stage, int]) -> tuple[int, int]:
    """Return the nodes of the largest body that inlining would make, and the evaluations in all."""
    nodes = list(ir.walk(stage.body))
    small_view = stage.body.op == "load" and len(nodes) <= 8 + len(stage.axes) * 4
    largest = evaluations = 0
    for user, runs in users.items():
        assert isinstance(user, Defined)
        reads = [load for load in user.loads if load.data is stage]
        if not small_view and not _is_constant(stage):
            size = sum(1 for _ in ir.walk(*user.expressions))
            largest = max(largest, size + len(reads) * (sum(n.reads for n in nodes) - 8))
        evaluations += runs * sum(_evaluations(load, user) for load in reads)
    return largest, evaluations


def _pays(stage: Compute, size: int, evaluations: int) -> bool:
    if _is_constant(stage) or size > _LARGEST_BODY:
        return _is_constant(stage)
    nodes, repeats = list(ir.walk(stage.body)), evaluations / max(dim.estimate(stage.size), 1)
    work = _work(stage)
    if repeats <= 1.25:
        return True
    if not stage.loads:
        return work == 0 and not any(n.op in ("floordiv", "mod") for n in nodes)
    if work == 0 and stage.shape:
        plain = not any(n.op in ("select", "checked", "min", "max") for n in nodes)
        return (plain and len(stage.loads) == 1) or repeats <= _GUARDED_REPEATS
    cheap = work <= _CHEAP and repeats <= _CHEAP_REPEATS
    return bool(stage.shape) and cheap and _is_from_memory(stage)


def _evaluations(load: ir.Node, user: Defined) -> int:
    if folded := load.axes.difference(user.axes, user.inner_axes):
        return stages.work(user) * dim.estimate(math.prod(axis.extent for axis in folded))
    if isinstance(user, Scatter):
        axes = user.domain if load.axes & set(user.domain) else user.axes
        return dim.estimate(math.prod(axis.extent for axis in axes))
    return stages.work(user)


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
