"""The sizes of a contraction's tiles and pipeline, with tensor cores and without."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from opreg import dtypes, ir
from opreg.ir import cost
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import lanes
from opreg.schedules.cuda.mappings import RESULT_PADDING, Contraction

_REGISTERS = 1 << 16  # of a processor
_SPARE_REGISTERS = 64  # that a thread needs beside its results
_MOST_RESIDENT = 4
_CHEAP = 4  # operations in a term; a dearer one hides its loads in a small tile
_GROUP_ROWS = 64


def blocks(plan: Contraction) -> int:
    """Return about how many tiles the result has."""
    sides = plan.rows, plan.columns
    batch = [a for a in plan.reduction.axes if all(a not in side.axes for side in sides)]
    down, across = (-(-lanes.count(side.axes) // side.tile) for side in sides)
    return lanes.count(batch) * down * across


def in_registers(s: Scheduler, plan: Contraction) -> Contraction:
    """Size a contraction whose threads each compute a few rows by a few columns."""
    parts = [x.node for side in (plan.rows, plan.columns) for x in side.operands]
    bare = ir.substitute(
        plan.term, {x: ir.leaf("operand", x.dtype, k) for k, x in enumerate(parts)}
    )
    widest = max(dtypes.itemsize(x.dtype) for x in (plan.term, *parts))
    light = widest <= 4 and len(parts) == 2 and cost.arithmetic(bare) <= _CHEAP
    options = [16, 32, 64, 128] if light else [16, 32, 64]
    plan = _tiled(s, plan, options, options, balance=16)
    return attrs.evolve(plan, depth=s.knob("depth", [16, 32]))


def on_tensor_cores(s: Scheduler, plan: Contraction) -> Contraction:
    """Size a sum of products of halves or of bytes."""
    sizes = [16, 32, 64, 128]
    roomy = s.machine.most_shared_bytes >= 128 * (256 + RESULT_PADDING) * 4
    plan = _tiled(s, plan, sizes, sizes + [256] * roomy, balance=128)
    rows, columns = plan.rows.tile, plan.columns.tile
    groups = (
        s.machine.has_warpgroups and rows >= _GROUP_ROWS and s.knob("warpgroups", [True, False])
    )
    if groups:
        warps = rows // 16, 2 if rows == _GROUP_ROWS and columns > 128 else 1
    else:
        down = min(rows // 16, 2 if columns > 16 else 4)
        warps = down, min(columns // 16, (8 if rows * columns >= 128 * 128 else 4) // down)
    per_byte = dtypes.itemsize(plan.rows.operands[0].matrix.dtype)
    options = [size // per_byte for size in (32, 64, 128, 256)]
    enough = [n for n in options[:3] if n >= lanes.count(plan.inner_axes)]
    depth = s.knob("depth", options, min(enough, default=options[2]))
    return attrs.evolve(plan, depth=depth, warps=warps, warpgroups=groups)


def _tiled(
    s: Scheduler, plan: Contraction, heights: Sequence[int], widths: Sequence[int], balance: int
) -> Contraction:
    """Choose the tile with which the busiest processor ends soonest.

    For each step of the depth a tile costs its area, and `balance` for each value that it loads.
    """

    def sized(shape: tuple[int, int]) -> Contraction:
        rows, columns = (
            attrs.evolve(side, tile=n)
            for side, n in zip((plan.rows, plan.columns), shape, strict=True)
        )
        return attrs.evolve(plan, rows=rows, columns=columns)

    def time(shape: tuple[int, int]) -> float:
        count, depth = blocks(sized(shape)), lanes.count(plan.inner_axes)
        static = isinstance(lanes.size(plan.inner_axes), int)
        splits = max(min(s.machine.processors // count, depth // 512 * static), 1)
        waves = -(-count * splits // s.machine.processors)
        area = shape[0] * shape[1]
        return waves * (
            (area + balance * sum(shape)) * depth / splits + 4 * balance * area * (1 + (splits > 1))
        )

    height, width = min(itertools.product(heights, widths), key=time)
    return sized((s.knob("rows", heights, height), s.knob("columns", widths, width)))


def pipelined(s: Scheduler, plan: Contraction) -> Contraction:
    """Choose the steps of the pipeline, and how many blocks then share a processor."""
    sides, room = (plan.rows, plan.columns), s.machine.most_shared_bytes
    step = plan.depth * sum(
        side.tile * dtypes.itemsize(x.matrix.dtype) for side in sides for x in side.operands
    )
    itemsize = dtypes.itemsize(plan.reduction.dtype)
    results = plan.rows.tile * (plan.columns.tile + RESULT_PADDING) * itemsize
    padding = sum(len(side.operands) for side in sides) << 10
    options = [n for n in range(1, 7) if max(n * step + padding, results) <= room]
    if not options:
        s.decline("its tiles would not fit in shared memory")
    held = plan.rows.tile * plan.columns.tile * max(itemsize // 4, 1)
    by_registers = min(_REGISTERS // (held + plan.threads * _SPARE_REGISTERS), _MOST_RESIDENT)

    def resident(steps: int) -> int:
        return max(min(by_registers, room // (max(steps * step, results) + 1024)), 1)

    # Loads that pass through registers are hidden by more blocks, and not by a deeper pipeline.
    copied = all(x.matrix.copied_lanes(x.along_depth) for side in sides for x in side.operands)
    usual = 2 if not copied else 4 if plan.warps else 3
    steps = min(usual, options[-1], -(-lanes.count(plan.inner_axes) // plan.depth) + 1)
    if steps > 3 and resident(3) > resident(steps) == 1:
        steps = 3  # a second block fills the gaps in the first
    steps = s.knob("steps", options, steps)
    return attrs.evolve(plan, steps=steps, resident=resident(steps))
