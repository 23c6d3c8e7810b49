"""The backward pass of a traced graph, as a graph of its own.

Its operands are numbered through the forward inputs and then the forward outputs. It reads an
output that it is given rather than computing that again, and recomputes what lies between.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import optree

from opreg import dim
from opreg.autodiff.graphs import pull_back
from opreg.autodiff.residuals import readable
from opreg.errors import DefinitionError
from opreg.graph import tracing
from opreg.graph.derived import filled
from opreg.graph.tracing import Graph, Planner, placeholder, replayed, swaps
from opreg.graph.value import CallNode
from opreg.ir import stages
from opreg.ir.stages import Input
from opreg.registry.call import plan
from opreg.spec import Spec
from opreg.target import Target
from opreg.transforms.flatten import flatten


def operands_read(
    forward: Graph, target: Target, wanted: Sequence[int], given: Sequence[int]
) -> tuple[int, ...]:
    """Return the operands that the gradients of inputs `wanted` need, for outputs `given`."""
    count = len(forward.inputs)
    # With no output saved, the gradients read the very stages that give the outputs.
    graph = backward(forward, target, range(count), wanted, given)
    with tracing.recording(target):
        results = replayed(forward.outputs, swaps(forward.inputs, graph.inputs[:count]))
    both = flatten(attrs.evolve(graph, outputs=(*results, *graph.outputs)), target, None)[0]
    outputs, gradients = both[: len(results)], both[len(results) :]
    saved = readable(outputs, gradients, approximates=target.kind == "cuda")
    usable = [*range(count), *[k for k, y in enumerate(outputs, count) if y in saved]]
    graph = backward(forward, target, usable, wanted, given)
    read = _inputs_read(graph, target)
    return tuple(k for k, x in zip(usable, graph.inputs, strict=False) if x.source in read)


def backward(
    forward: Graph,
    target: Target,
    saved: Sequence[int],
    wanted: Sequence[int],
    given: Sequence[int],
    sizes: Spec | None = None,
    planner: Planner = plan,
) -> Graph:
    """Return the graph from the operands `saved` and the cotangents `given` to gradients.

    `sizes` is one more input, which holds nothing, and whose shape supplies dynamic extents.
    """
    name = f"{forward.name}_gradient"
    with tracing.recording(target, planner):
        variables = [placeholder(f"input{k}", value.spec) for k, value in enumerate(forward.inputs)]
        results = replayed(forward.outputs, swaps(forward.inputs, variables))
        cotangents = [placeholder(f"cotangent{k}", results[k].spec) for k in given]
        seeds = [(results[k], cotangent) for k, cotangent in zip(given, cotangents, strict=True)]
        gradients = pull_back([variables[k] for k in wanted], seeds)

        operands = [*variables, *[placeholder(f"output{k}", y.spec) for k, y in enumerate(results)]]
        kept = [
            (result, operands[k])
            for k, result in enumerate(results, len(variables))
            if k in saved and isinstance(result.source, CallNode)
        ]
        gradients = replayed(gradients, {(y.source, y.index): given for y, given in kept})
        inputs = (*[operands[k] for k in saved], *cotangents)
        inputs += (placeholder("sizes", sizes),) if sizes else ()
        structure = optree.treespec_tuple([optree.treespec_leaf()] * len(gradients))

        # A call may name an input that it never reads, which then needs only a stand-in.
        absent = [value for k, value in enumerate(variables) if k not in saved]
        if absent:
            read = _inputs_read(Graph(name, inputs, tuple(gradients), structure), target)
            if any(value.source in read for value in absent):
                raise DefinitionError(
                    f"{forward.name}: the gradient reads an input that was not saved for it, "
                    "because a hook has changed, or depends on a size that PyTorch made dynamic"
                )
            gradients = replayed(gradients, swaps(absent, [filled(v.spec, 0) for v in absent]))
    return Graph(name, inputs, tuple(gradients), structure)


def extent_names(inputs: Sequence[Spec]) -> list[str]:
    """Return the dynamic extents of `inputs`, in the order in which `sizes` holds them."""
    return sorted(dim.names(*[extent for spec in inputs for extent in spec.shape]))


def _inputs_read(graph: Graph, target: Target) -> set[object]:
    outputs = flatten(graph, target, None)[0]
    return {stage for stage in stages.in_order(outputs) if isinstance(stage, Input)}
