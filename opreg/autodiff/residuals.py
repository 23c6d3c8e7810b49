"""Which results of a forward pass its backward pass may read, rather than compute again."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from opreg import dtypes, ir
from opreg.ir.planes import InOrder
from opreg.ir.stages import Compute, Defined, Stage

_EXACT = ("load", "const", "select", "min", "max", "neg", "abs", "copysign", "cast", "detach")


def readable(
    saved: Collection[Stage], gradients: Sequence[Stage], *, approximates: bool = False
) -> set[Stage]:
    """Return those of `saved` that hold no value which `gradients` also compute again.

    Two kernels may round a value differently, or add it up in another order. A saved `max` would
    then equal none of the recomputed terms. That cannot befall a product that is `InOrder`, or a
    map of such products, if their operands are not sums that are computed again.

    A target that `approximates` those maps in some kernels gets values that are only close. They
    serve to shift a softmax, but not in a comparison.
    """
    kept = set(saved)
    sources = lambda stage: () if stage in kept else stage.sources
    while True:
        needed = [stage for stage in ir.postorder(gradients, sources) if stage not in kept]
        rounded = set(filter(_rounds, needed))
        stale = _holding(kept, rounded - _repeatable(needed))
        if approximates:
            stale |= _holding(kept & _compared(needed), rounded)
        if not stale:
            return kept
        kept -= stale


def _holding(stages: Collection[Stage], values: set[Stage]) -> set[Stage]:
    return {y for y in stages if not values.isdisjoint(ir.postorder([y], _passed_on))}


def _compared(stages: Sequence[Stage]) -> set[Stage]:
    """Return the stages whose floats `stages` test for being equal to other computed ones."""
    tests = [
        node
        for node in ir.find("eq", *[root for stage in stages for root in stage.expressions])
        if dtypes.is_float(node.args[0].dtype) and len({a for a in node.args if a.reads}) > 1
    ]
    return set(ir.postorder([load.data for load in ir.find("load", *tests)], _passed_on))


def _repeatable(order: Sequence[Stage]) -> set[Stage]:
    """Return those that follow from a product in order, by way of nothing that may be reordered."""
    found: set[Stage] = set()
    loose: set[Stage] = set()
    for stage in order:
        is_map = isinstance(stage, Compute) and not stage.is_reduction and not stage.has_inner_loops
        fixed = is_map or isinstance(stage, InOrder) or not _rounds(stage)
        if not fixed or not loose.isdisjoint(stage.sources):
            loose.add(stage)
        elif isinstance(stage, InOrder) or not found.isdisjoint(stage.sources):
            found.add(stage)
    return found


def _is_exact(node: ir.Node) -> bool:
    return node.op in _EXACT or (node.op in ir.REDUCTIONS and node.data in ("max", "min"))


def _rounds(stage: Stage) -> bool:
    nodes = ir.walk(*stage.expressions)
    return any(dtypes.is_float(node.dtype) and not _is_exact(node) for node in nodes)


def _passed_on(stage: Stage) -> Iterator[Stage]:
    """Yield the stages whose values may come through `stage` whole, or with an offset."""

    def operands(node: ir.Node) -> Sequence[ir.Node]:
        passes = node.op in ("add", "sub") or (_is_exact(node) and node.op != "load")
        return node.args if passes and dtypes.is_float(node.dtype) else ()

    if isinstance(stage, Defined):
        yield from (n.data for n in ir.postorder(stage.expressions, operands) if n.op == "load")
