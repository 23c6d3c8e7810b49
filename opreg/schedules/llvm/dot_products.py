"""Turns a sum of products of narrow values into one of dot products of words.

The factors' cores go through the instruction, and the share of their offsets is added afterwards.
That is exact, since integer sums wrap around.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs

from opreg import dim, dtypes, ir
from opreg.ir import Node, algebra, stages
from opreg.ir.bounds import guarded
from opreg.ir.instructions import DotProduct
from opreg.ir.stages import Compute, Stage
from opreg.ir.tabulate import is_known
from opreg.schedules.llvm.multiplicands import (
    NO_OFFSET,
    Multiplicand,
    factors_of,
    instructions_for,
    word_of,
    wrapped,
)
from opreg.schedules.machine import Cpu
from opreg.transforms import access
from opreg.transforms.decisions import Decisions
from opreg.transforms.inline import inline_again

_SHORTEST_CHUNK = 64


def use_dot_products(outputs: Sequence[Stage], machine: Cpu, decisions: Decisions) -> list[Stage]:
    """Return `outputs`, with each contraction that an instruction fits taken over words."""

    def step(stage: Stage) -> Stage:
        words = _over_words(stage, machine)
        if words is stage or not decisions.choose("dot_products", stage, [False, True], True):
            return stage
        return words

    results = stages.transform(outputs, step)
    # So that a core is read in place.
    return results if results == list(outputs) else inline_again(results, decisions)


def _over_words(stage: Stage, machine: Cpu) -> Stage:
    if not access.is_contraction(stage):
        return stage
    assert isinstance(stage, Compute)
    condition, term = access.masked_term(stage)
    factors = factors_of(term, stage.inner_axes) if stage.body.data == "add" else None
    options = list(instructions_for(factors, machine)) if factors else []
    if not factors or not options:
        return stage
    instruction, factors = min(options, key=lambda option: _price(stage, *option))
    axis = min(stage.inner_axes, key=lambda axis: _awkwardness(factors, axis, instruction.depth))
    if axis in condition.axes or 2 * dim.estimate(axis.extent) < instruction.depth:
        return stage
    largest = factors[0].most * factors[1].most
    count = math.prod(inner.extent for inner in stage.inner_axes)
    if dtypes.itemsize(stage.dtype) > 4 and (
        isinstance(count, dim.Dim) or count * largest >= 1 << 31
    ):
        return _in_chunks(stage, machine, (1 << 31) // (largest + 1))
    a, b = factors[0].narrowed(instruction.left), factors[1].narrowed(instruction.right)
    words = ir.axis((axis.extent + instruction.depth - 1) // instruction.depth)
    inner = [words if old is axis else old for old in stage.inner_axes]
    left, right = (word_of(factor.core, axis, words, instruction.depth) for factor in (a, b))
    term = ir.dot(instruction, left, right, ir.const(0, instruction.result))
    total = _summed(stage, "dot", condition, term, inner)
    one = ir.const(1, "int32")
    for offset, other in ((a.offset, b.core), (b.offset, a.core)):
        if offset is not NO_OFFSET:
            share = _summed(stage, "total", condition, ir.cast(other, "int32"), stage.inner_axes)
            total = ir.apply("add", total, ir.apply("mul", offset, share))
    if (both := ir.apply("mul", a.offset, b.offset)) is not NO_OFFSET:
        terms = ir.cast(algebra.from_extent(count), "int32")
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


def _in_chunks(stage: Compute, machine: Cpu, most: int) -> Stage:
    """Take a 64-bit sum in runs of at most `most` terms, for which 32 bits are enough."""
    cut = max(
        stage.inner_axes,
        key=lambda axis: (isinstance(axis.extent, dim.Dim), dim.estimate(axis.extent)),
    )
    others = math.prod(axis.extent for axis in stage.inner_axes if axis is not cut)
    size = most // others // _SHORTEST_CHUNK * _SHORTEST_CHUNK if isinstance(others, int) else 0
    if not size or access.masked_term(stage)[0] is not ir.TRUE:
        return stage
    count = (cut.extent + size - 1) // size
    parts = dim.maximum(count, 1) * _SHORTEST_CHUNK
    chunk, within = ir.axis(count), ir.axis((cut.extent + parts - 1) // parts * _SHORTEST_CHUNK)
    place = algebra.flatten([chunk, within], (count, within.extent))
    factors = factors_of(stage.value, stage.inner_axes)
    assert factors is not None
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
    partial = _over_words(
        Compute.of(f"{stage.name}_partial", axes, body, owners=stage.owners), machine
    )
    body = ir.reduce("add", ir.cast(ir.load(partial, axes), stage.dtype), [chunk])
    return attrs.evolve(stage, body=body)


def _price(
    stage: Compute, instruction: DotProduct, factors: Sequence[Multiplicand]
) -> tuple[int, int]:
    """Prefer deep instructions, and then shifts that cost least. Columns are copied anyway."""
    passes = 0
    for (one, other), dtype in zip(
        itertools.permutations(factors), (instruction.left, instruction.right), strict=True
    ):
        if one.shift_into(dtype):
            copied = not is_known(one.core) and stage.axes[-1] not in one.core.axes
            passes += stages.count(one.core.axes) * copied
            passes += stages.count(other.core.axes) * (not is_known(other.core))
    return -instruction.depth, passes


def _awkwardness(factors: Sequence[Multiplicand], axis: Node, depth: int) -> tuple[float, int]:
    """Rank the axes to take words along: by padding, and then by the words that must be made."""
    extent = max(dim.estimate(axis.extent), 1)
    loads = [n for f in factors if not is_known(f.core) for n in ir.find("load", f.core)]
    apart = sum(1 for load in loads if access.stride(access.position(load), axis) != 1)
    slides = sum(len(i.axes) > 1 and axis in i.axes for load in loads for i in load.args[1:])
    return -(-extent // depth) * depth / extent * (1 + slides / 4), apart
