"""Brings a sum of products of narrow values to what instructions with 32-bit results can take.

The factors' cores go through the instruction, and the share of their offsets is added afterwards.
That is exact, since integer sums wrap around.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import attrs

from opreg import dim, dtypes, ir
from opreg.dim import Extent
from opreg.ir import Node, algebra
from opreg.ir.bounds import guarded
from opreg.ir.stages import Compute, Stage
from opreg.transforms import access
from opreg.transforms.multiplicands import NO_OFFSET, Multiplicand, factors_of, wrapped

_SHORTEST_CHUNK = 64


def _terms(stage: Compute) -> Extent:
    return math.prod(axis.extent for axis in stage.inner_axes)


def fits(stage: Compute, factors: Sequence[Multiplicand]) -> bool:
    """Say whether 32 bits give the same sum of the products of `factors` as `stage` does."""
    count, largest = _terms(stage), factors[0].most * factors[1].most
    return dtypes.itemsize(stage.dtype) <= 4 or (
        isinstance(count, int) and count * largest < 1 << 31
    )


def with_offsets(
    stage: Compute, a: Multiplicand, b: Multiplicand, term: Node, inner: Sequence[Node]
) -> Stage:
    """Return `stage`, given that `term` over `inner` sums the products of its factors' cores."""
    condition = access.masked_term(stage)[0]
    total = _summed(stage, "dot", condition, term, inner)
    one = ir.const(1, "int32")
    for offset, other in ((a.offset, b.core), (b.offset, a.core)):
        if offset is not NO_OFFSET:
            share = _summed(stage, "total", condition, ir.cast(other, "int32"), stage.inner_axes)
            total = ir.apply("add", total, ir.apply("mul", offset, share))
    if (both := ir.apply("mul", a.offset, b.offset)) is not NO_OFFSET:
        terms = ir.cast(algebra.from_extent(_terms(stage)), "int32")
        if condition is not ir.TRUE:
            terms = _summed(stage, "count", condition, one, stage.inner_axes)
        total = ir.apply("add", total, ir.apply("mul", both, terms))
    return attrs.evolve(stage, body=ir.cast(total, stage.dtype))


def _summed(stage: Compute, name: str, condition: Node, term: Node, inner: Sequence[Node]) -> Node:
    """Return a read of the sum of `term` over `inner`, where `condition` holds."""
    body = ir.reduce("add", ir.select(condition, term, ir.const(0, term.dtype)), inner)
    axes = [axis for axis in stage.axes if axis in body.axes or name == "dot"]
    apart = stage.apart or name != "dot"  # so that the epilogue is left to the products
    summed = Compute.of(f"{stage.name}_{name}", axes, body, owners=stage.owners, apart=apart)
    return ir.load(summed, axes)


def in_chunks(stage: Compute, narrow: Callable[[Stage], Stage]) -> Stage:
    """Take a 64-bit sum in runs for which 32 bits are enough, and `narrow` the sum of a run."""
    factors = factors_of(stage.value, stage.inner_axes)
    if factors is None or access.masked_term(stage)[0] is not ir.TRUE:
        return stage
    most = (1 << 31) // (factors[0].most * factors[1].most + 1)
    cut = max(
        stage.inner_axes,
        key=lambda axis: (isinstance(axis.extent, dim.Dim), dim.estimate(axis.extent)),
    )
    others = math.prod(axis.extent for axis in stage.inner_axes if axis is not cut)
    size = most // others // _SHORTEST_CHUNK * _SHORTEST_CHUNK if isinstance(others, int) else 0
    if not size:
        return stage
    count = (cut.extent + size - 1) // size
    parts = dim.maximum(count, 1) * _SHORTEST_CHUNK
    chunk, within = ir.axis(count), ir.axis((cut.extent + parts - 1) // parts * _SHORTEST_CHUNK)
    place = algebra.flatten([chunk, within], (count, within.extent))
    inside = algebra.simplified(ir.apply("lt", place, algebra.from_extent(cut.extent)))

    def padded(factor: Multiplicand) -> Node:
        core = ir.rewrite([factor.core], algebra.simplified, {cut: place})[0]
        core = ir.apply(
            "max", ir.cast(guarded(core, inside), "int32"), wrapped(factor.low, "int32")
        )
        core = ir.apply("min", core, wrapped(factor.high, "int32"))
        return ir.select(inside, ir.apply("add", core, factor.offset), NO_OFFSET)

    inner = [within if axis is cut else axis for axis in stage.inner_axes]
    body = ir.reduce("add", ir.apply("mul", *map(padded, factors)), inner)
    axes = (chunk, *stage.axes)
    partial = narrow(Compute.of(f"{stage.name}_partial", axes, body, owners=stage.owners))
    body = ir.reduce("add", ir.cast(ir.load(partial, axes), stage.dtype), [chunk])
    return attrs.evolve(stage, body=body)
