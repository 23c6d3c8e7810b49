"""Chooses what a forward pass saves for a backward pass that runs as a program of its own.

A residual is a stage that costs more in multiply-adds to compute again than in traffic to keep:
the result of a deep contraction, or the statistics of a plane's rows. It becomes one more output of
the graph, which `backward` then reads like any other.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import attrs
import optree

from opreg import dim, ir
from opreg.errors import DefinitionError
from opreg.graph import tracing
from opreg.graph.derived import derived_call
from opreg.graph.tracing import Graph, replayed, swaps
from opreg.graph.value import CallNode, Value
from opreg.ir import stages
from opreg.ir.definition import Definition
from opreg.ir.planes import InOrder
from opreg.ir.stages import Compute, Stage
from opreg.registry.call import Call
from opreg.spec import Spec
from opreg.target import Target
from opreg.transforms import access
from opreg.transforms.backward import backward
from opreg.transforms.decisions import Decisions
from opreg.transforms.flatten import flatten
from opreg.transforms.planes import costs
from opreg.transforms.planes.regions import is_product

# The number of a call, and of a stage in its definition; or of an output, from -1 down.
Place = tuple[int, int]

_MOVES = 8  # a saved element is written to fresh memory and read back, and splits a fused kernel
_OVERHEAD = 1 << 20  # multiply-adds that take as long as one more tensor does in a framework


@attrs.frozen
class Saving:
    """The `residuals` of a graph of `calls`. The products `in_order` are computed again."""

    calls: tuple[str, ...]
    residuals: tuple[Place, ...] = ()
    in_order: tuple[Place, ...] = ()

    def applied(self, graph: Graph, target: Target) -> Graph:
        """Return `graph` with flat outputs, and the residuals after its own."""
        if _names(graph) != self.calls:
            raise DefinitionError(f"{graph.name}: its calls depend on a size that was made dynamic")
        moved: dict[object, CallNode] = {}
        extra: list[Value] = []

        def current(value: Value) -> Value:
            return Value(value.spec, moved.get(value.source, value.source), value.index, trace)

        with tracing.recording(target) as trace:
            for number, node in enumerate(graph.nodes):
                own, pinned = (
                    [k for n, k in places if n == number]
                    for places in (self.residuals, self.in_order)
                )
                call = _widened(node.call, [k for k in own if k >= 0], pinned)
                moved[node] = CallNode(
                    call, tuple(x if x is None else current(x) for x in node.inputs)
                )
                results = tracing.results_of(moved[node])
                added = iter(results[len(node.call.outputs) :])
                extra += [next(added) if k >= 0 else results[~k] for k in own]
            outputs = (*map(current, graph.outputs), *extra)
        structure = optree.treespec_tuple([optree.treespec_leaf()] * len(outputs))
        return Graph(graph.name, graph.inputs, outputs, structure, len(extra))


def _names(graph: Graph) -> tuple[str, ...]:
    return tuple(f"{node.call.op.name} {len(_inner(node.call))}" for node in graph.nodes)


def _inner(call: Call) -> list[Compute]:
    """Return the reductions of a call that can be given more outputs."""
    hooked = any(hook == "gradient" or hook.startswith("schedule:") for hook in call.op.hooks)
    laid_out = any(call.layouts) or any(spec.layout for spec in call.outputs)
    if hooked or laid_out or type(call.definition) is not Definition:
        return []
    members = stages.in_order(call.definition.outputs)
    return [stage for stage in members if isinstance(stage, Compute) and stage.is_reduction]


def _widened(call: Call, saved: Sequence[int], pinned: Sequence[int]) -> Call:
    if not saved and not pinned:
        return call
    inner, definition = _inner(call), call.definition
    moved: dict[Stage, Stage] = {}
    for stage in stages.in_order(definition.outputs):
        moved[stage] = stage.reading(moved)
        if any(stage is inner[k] for k in pinned):
            moved[stage] = InOrder(**attrs.asdict(moved[stage], recurse=False))
    added = tuple(Spec(inner[k].shape, inner[k].dtype) for k in saved)
    outputs = tuple(moved[stage] for stage in (*definition.outputs, *[inner[k] for k in saved]))
    wider = attrs.evolve(
        definition, outputs=outputs, specs=definition.specs + added, returns_tuple=True
    )
    return derived_call(call.op.name, wider, call.inputs, call.outputs + added)


def plan_saving(
    forward: Graph,
    target: Target,
    wanted: Sequence[int],
    given: Sequence[int],
    decisions: Decisions,
) -> Saving:
    """Return what to save for the gradients of the inputs `wanted`, from the outputs `given`."""
    names, count = _names(forward), len(forward.inputs)
    opened = stages.in_order(flatten(forward, target, None)[0])
    if sum(map(_multiply_adds, opened)) < _OVERHEAD:
        return Saving(names)
    places: list[Place] = []
    for number, node in enumerate(forward.nodes):
        places += [(number, ~k) for k in range(len(node.call.outputs))]
        places += [(number, k) for k in range(len(_inner(node.call)))]
    everything = Saving(names, tuple(places)).applied(forward, target)
    # With nothing saved, the gradients read the very stages that the forward pass has.
    graph = backward(forward, target, range(count), wanted, given)
    with tracing.recording(target):
        values = replayed(everything.outputs, swaps(forward.inputs, graph.inputs[:count]))
    flat = flatten(attrs.evolve(graph, outputs=(*values, *graph.outputs)), target, None)[0]
    results, gradients = flat[: len(forward.outputs)], flat[len(values) :]
    homes: dict[Stage, list[Place]] = {}
    for place, stage in zip(places, flat[len(results) : len(values)], strict=True):
        homes.setdefault(stage, []).append(place)
    dear = _dear(stages.in_order(results), homes, results)
    kept: dict[Stage, None] = {}

    def sources(stage: Stage) -> list[Stage]:
        if stage in dear and stage not in results:
            options, why = ("saved", "recomputed"), f"{dear[stage]:,} multiply-adds an element"
            if decisions.choose("residual", stage, options, "saved", why) == "saved":
                kept[stage] = None
        elif stage in homes and stage not in results and _multiply_adds(stage):
            options, why = ("saved", "recomputed"), "it costs less than its traffic would"
            if decisions.choose("residual", stage, options, "recomputed", why) == "saved":
                kept[stage] = None
        return [] if stage in kept or stage in results else stage.sources

    again = set(ir.postorder(gradients, sources)).difference(kept, results)
    behind = ir.postorder(
        [s for k in kept for s in k.sources], lambda s: s.sources if s in again else ()
    )
    # A saved max must be one of the terms that are computed again, to the bit.
    has_extremes = any(isinstance(s, Compute) and s.body.data in ("max", "min") for s in kept)
    pinned = [stage for stage in behind if has_extremes and stage in again and is_product(stage)]
    return Saving(
        names,
        tuple(sorted(homes[stage][0] for stage in kept)),
        tuple(place for stage in pinned for place in homes.get(stage, ()) if place[1] >= 0),
    )


def _multiply_adds(stage: Stage) -> int:
    return stages.work(stage) if access.is_contraction(stage) else 0


def _dear(
    order: Sequence[Stage], homes: Mapping[Stage, Sequence[Place]], results: Collection[Stage]
) -> dict[Stage, int]:
    """Return the stages worth saving if they are needed, with what an element would cost."""
    owed: dict[Stage, frozenset[Stage]] = {}  # the contractions that it would take to have each
    dear: dict[Stage, int] = {}
    for stage in order:
        own = frozenset([stage] if _multiply_adds(stage) else [])
        owed[stage] = own.union(*[owed[source] for source in stage.sources])
        size, price = max(dim.estimate(stage.size), 1), sum(map(_multiply_adds, owed[stage]))
        planes = [s for s in owed[stage] if isinstance(s, Compute) and costs.is_huge(s)]
        is_plane = any(dim.estimate(plane.size) <= size for plane in planes)
        worth = price > _OVERHEAD + size * _MOVES * costs.traffic(stage) and not is_plane
        if stage in results or (stage in homes and worth):
            dear[stage], owed[stage] = price // size, frozenset()
    return dear
