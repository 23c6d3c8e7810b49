"""Turns a sum of products of narrow values into one of dot products of words."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from opreg import dim, ir
from opreg.ir import Node, stages
from opreg.ir.instructions import DotProduct
from opreg.ir.stages import Compute, Stage
from opreg.ir.tabulate import is_known
from opreg.schedules.machine import Cpu
from opreg.transforms import access, narrow_sums
from opreg.transforms.decisions import Decisions
from opreg.transforms.inline import inline_again
from opreg.transforms.multiplicands import (
    Multiplicand,
    factors_of,
    instructions_for,
    word_of,
)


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
    options = list(instructions_for(factors, machine.dot_products)) if factors else []
    if not factors or not options:
        return stage
    instruction, factors = min(options, key=lambda option: _price(stage, *option))
    axis = min(stage.inner_axes, key=lambda axis: _awkwardness(factors, axis, instruction.depth))
    if axis in condition.axes or 2 * dim.estimate(axis.extent) < instruction.depth:
        return stage
    if not narrow_sums.fits(stage, factors):
        return narrow_sums.in_chunks(stage, lambda partial: _over_words(partial, machine))
    a, b = factors[0].narrowed(instruction.left), factors[1].narrowed(instruction.right)
    words = ir.axis((axis.extent + instruction.depth - 1) // instruction.depth)
    inner = [words if old is axis else old for old in stage.inner_axes]
    left, right = (word_of(factor.core, axis, words, instruction.depth) for factor in (a, b))
    term = ir.dot(instruction, left, right, ir.const(0, instruction.result))
    return narrow_sums.with_offsets(stage, a, b, term, inner)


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
