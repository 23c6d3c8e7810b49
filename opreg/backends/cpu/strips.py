"""Writes a pipeline's loops: in each strip, the stages take turns at making their next rows."""

from __future__ import annotations

import attrs

from opreg import dsl, ir
from opreg.backends.tvm.read_schedule import Ring, read_schedule
from opreg.dsl.expr import Expr
from opreg.ir import Node, algebra, loops
from opreg.ir.loops import Block, Buffer, Loop, Statement
from opreg.ir.stages import Stage
from opreg.schedules.context import Scheduler
from opreg.schedules.llvm.sliding import Strips


def lower(s: Scheduler, plan: Strips) -> tuple[Block, dict[Stage, Buffer]]:
    """Return the loops of the kernel, and the buffer of each input and output."""
    kernel, pipeline = s.kernel, plan.pipeline
    inner = [stage for stage in kernel.stages if stage not in kernel.outputs]
    paces = {stage: pipeline.rows[stage] for stage in inner}
    rings = {stage: Ring(pipeline.depth, own.dimension, own.kept) for stage, own in paces.items()}
    nests, buffers = read_schedule(s, rings=rings)
    leading = [ir.axis(axis.extent) for axis in kernel.shared]
    extent = pipeline.row_axis(kernel.stages[-1]).extent
    strip, length = ir.axis(plan.count), (extent + plan.count - 1) // plan.count
    step = ir.axis(length + pipeline.halo)
    first = Expr(strip, "int") * Expr(algebra.from_extent(length), "int")
    now = first + Expr(step, "int") - pipeline.halo
    turns: list[Statement] = []
    names = {stage: name for (stage, _), name in s.export.blocks.items()}
    for stage in kernel.stages:
        # TVM orders the nests by a walk of its own, so each is known by what it writes.
        (nest,) = [
            nest
            for nest in nests
            for buffer in loops.written([nest])
            if (buffer is buffers[stage] if stage in buffers else buffer.name == names[stage])
        ]
        rows, loop = pipeline.rows[stage], _row_loop(nest, leading)
        end = now * rows.rate + (rows.lead + 1)
        start = dsl.maximum(dsl.maximum(end - rows.rate, first * rows.rate + rows.back), 0)
        stop = dsl.minimum(end, Expr(loop.stop, "int"))
        turns.append(attrs.evolve(loop, start=start.node, stop=stop.node))
    block = _over(step, tuple(turns), "serial")
    block = _over(strip, block, "parallel" if plan.count > 1 else "serial")
    for axis in reversed(leading):
        block = _over(axis, block, "parallel")
    return block, buffers


def _over(axis: Node, body: Block, kind: str) -> Block:
    return (Loop(axis, ir.ZERO, algebra.from_extent(axis.extent), body, kind),)


def _row_loop(nest: Statement, leading: list[Node]) -> Loop:
    for axis in leading:
        assert isinstance(nest, Loop)
        (nest,) = loops.rewrite(nest.body, {nest.axis: axis})
    assert isinstance(nest, Loop)
    return nest
