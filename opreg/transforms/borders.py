"""Moves a mask on a contraction's whole term, such as a border, onto the operand that it follows.

That is the same sum unless the other operand holds an infinity or a NaN, which a zero would spread.
So that operand is scanned, and the terms are then added as they were written.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from opreg import dtypes, ir
from opreg.ir import Node, stages
from opreg.ir.stages import Compute, Stage
from opreg.ir.tabulate import is_known, tabulate
from opreg.transforms import access, masks


def mask_operands(outputs: Sequence[Stage]) -> list[Stage]:
    """Return `outputs`, with no test in a contraction's tile that an operand can take instead."""
    return stages.transform(outputs, _masked)


def _masked(stage: Stage) -> Stage:
    if not access.is_contraction(stage):
        return stage
    assert isinstance(stage, Compute)
    condition, term = access.masked_term(stage)
    casts = []
    while term.op == "cast" and dtypes.is_float(term.args[0].dtype) == dtypes.is_float(term.dtype):
        casts.append(term.dtype)
        term = term.args[0]
    if stage.body.data != "add" or term.op != "mul":
        return stage
    tests, factors, zero = ir.conjuncts(condition), list(term.args), ir.const(0, term.dtype)
    exposed = []
    for k, (own, other) in enumerate((term.args, term.args[::-1])):
        alone = own.axes.intersection(stage.axes) - other.axes
        moved = [t for t in tests if t.axes <= own.axes and t.axes & alone]
        if moved := [t for t in moved if t.axes.intersection(stage.inner_axes)]:
            tests = [test for test in tests if test not in moved]
            factors[k] = ir.select(ir.all_of(moved), own, zero)
            exposed.append(other)
    if not exposed:
        return stage
    term = ir.apply("mul", *factors)
    for dtype in reversed(casts):
        term = ir.cast(term, dtype)
    term = ir.select(ir.all_of(tests), term, ir.const(0, term.dtype))
    fast = attrs.evolve(stage, body=ir.reduce("add", term, stage.inner_axes))
    finite = ir.all_of(_is_finite(stage, factor) for factor in exposed)
    if finite is ir.TRUE:
        return fast
    once, wild = ir.axis(2), ir.apply("not", finite)
    again = ir.select(
        ir.apply("lt", once, ir.cast(wild, ir.INDEX)),
        ir.apply("fence", stage.value),
        ir.const(0, stage.dtype),
    )
    exact = ir.fold("add", again, [once, *stage.inner_axes])
    body = ir.apply("rarely", wild, exact, ir.load(attrs.evolve(fast, apart=True), stage.axes))
    return attrs.evolve(stage, body=body, stored=stage.apart)


def _is_finite(stage: Compute, factor: Node) -> Node:
    while factor.op == "cast" and dtypes.itemsize(factor.args[0].dtype) <= dtypes.itemsize(
        factor.dtype
    ):
        factor = factor.args[0]
    if not dtypes.is_float(factor.dtype):
        return ir.TRUE
    if factor.op == "load":
        factor = ir.load(factor.data, map(ir.axis, factor.data.shape))
    axes = sorted(factor.axes, key=lambda axis: axis.order)
    size = ir.apply("abs", masks.clamped(ir.cast(factor, stage.dtype)))
    greatest = ir.reduce("max", size, axes)
    if all(isinstance(axis.extent, int) for axis in axes) and is_known(size):
        return ir.const(math.isfinite(tabulate(greatest, ())), "bool")
    scanned = Compute.of(f"{stage.name}_greatest", (), greatest, owners=stage.owners)
    return ir.apply("lt", ir.load(scanned, ()), ir.const(math.inf, stage.dtype))
