"""The steps that the llvm rules share: choosing a vector axis, and running stages tile by tile."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from opreg import dim, dtypes, ir
from opreg.ir import Node, algebra, cost, stages
from opreg.ir.stages import Compute, Defined, Scan
from opreg.schedules import steps
from opreg.schedules.context import Scheduler
from opreg.schedules.llvm import channels
from opreg.schedules.llvm.channels import SCATTERED, access_cost
from opreg.transforms import access, piecewise
from opreg.transforms.loop_shapes import is_elementwise

Nest = dict[Node, Any]  # a stage's loops by axis

SHORT = 4  # an axis this short is unrolled inside the vector loop, and its stride is a shuffle
_FEW_STREAMS, _STREAMS = 8, 32
_WIDEST_WINDOW = 33
_RIVAL = 3  # the dearest axis that is offered, against the cheapest
_LIGHT = 8
_COSTLY = 48
_INTERLEAVED = 128
_FEWEST_TILES = 16
_PARALLEL_WORK = 1 << 14


def extent(axis: Node) -> int:
    """Return an axis's extent, or a guess at a dynamic one."""
    return max(dim.estimate(axis.extent, unguessed=1024), 1)


def powers_of_two(low: int, high: int) -> list[int]:
    return [1 << k for k in range(low.bit_length() - 1, high.bit_length())]


def knob_near(s: Scheduler, name: str, options: Sequence[int], wanted: float) -> int:
    """Declare a knob whose default is the largest option that is at most `wanted`."""
    return s.knob(name, options, max([o for o in options if o <= wanted], default=options[0]))


def runs_in_lanes(s: Scheduler, scan: Scan) -> bool:
    """Say whether a scan is a running sum or extreme along memory, with few channels if any."""
    axis, lanes = scan.axes[scan.along], s.machine.lanes("float32")
    if scan.fold is None or scan.reverse or scan.carried or scan.has_inner_loops:
        return False
    short = channels.after(scan, axis, lanes)
    if len(short) < len(scan.axes) - scan.along - 1 or scan.dtype in ("bool", *dtypes.HALVES):
        return False
    return extent(axis) * math.prod(map(extent, short)) >= lanes


def vector_axis(s: Scheduler, stage: Defined, without: Collection[Node] = ()) -> Node | None:
    """Return the axis along which vectors of `stage` move through memory most cheaply."""
    prices = _axis_prices(s, stage, without)
    return min(prices, key=prices.__getitem__, default=None)


def chosen_axis(s: Scheduler, stage: Defined, without: Collection[Node] = ()) -> Node | None:
    """Return the same, but by a knob where other axes come near it in a stage that matters."""
    prices, axes = _axis_prices(s, stage, without), (*stage.axes, *stage.inner_axes)
    ranked = sorted(prices, key=prices.__getitem__)
    rivals = [axes.index(axis) for axis in ranked if prices[axis] <= _RIVAL * prices[ranked[0]]]
    slight = stages.work(stage) * 8 < max(map(stages.work, s.kernel.stages))
    if len(rivals) < 2 or slight or access.is_ragged(stage):  # whose loops must keep their order
        return next(iter(ranked), None)
    return axes[s.knob(f"axis{s.kernel.stages.index(stage)}", rivals)]


def _axis_prices(s: Scheduler, stage: Defined, without: Collection[Node]) -> dict[Node, float]:
    options = [*stage.axes, *stage.inner_axes]
    if isinstance(stage, Scan):
        if stage.axes[stage.along] not in without and runs_in_lanes(s, stage):
            return {stage.axes[stage.along]: 0}
        options.remove(stage.axes[stage.along])
    elif isinstance(stage, Compute) and stage.is_reduction and stage.value.op == "select":
        # Lanes must agree on the length of a loop that data cuts short.
        limits = ir.conjuncts(stage.value.args[0]) if access.is_ragged(stage) else []
        options = [
            a for a in options if a in stage.inner_axes or all(a not in c.axes for c in limits)
        ]
    own = algebra.flatten(stage.axes, stage.shape)
    depth = max(1, math.prod(map(extent, stage.inner_axes)))
    lanes, work = _full_lanes(s, stage), cost.arithmetic(*stage.expressions) / 2

    def price(axis: Node) -> float:
        moves = sum(access_cost(access.position(load), axis) for load in stage.loads)
        count = max(extent(axis), 1)
        if short := channels.after(stage, axis, lanes):
            merged, apart = channels.costs(stage, axis, short)
            if merged <= apart:
                count *= math.prod(map(extent, short))
            return min(merged, apart) * -(-count // lanes) * lanes / count
        vectors = -(-count // lanes)
        if axis in stage.inner_axes:
            moves += SCATTERED / vectors  # the lanes are folded at the end of each run
        else:
            moves += 1.5 * access_cost(own, axis) / (1 if depth < 4 else 2)
        return (moves + work) * vectors * lanes / count

    return {axis: price(axis) for axis in reversed(options) if axis not in without}


def widest_lanes(s: Scheduler, stage: Defined, axis: Node | None = None) -> int:
    """Return the lanes of one vector of the widest type that `stage` computes in, along `axis`."""
    values = ir.postorder(stage.expressions, lambda n: () if n.op == "load" else n.args)
    values = (n for n in values if axis is None or axis in n.axes)
    types = [n.dtype for n in values if n.axes and (n.reads or dtypes.is_float(n.dtype))]
    types = [dtype for dtype in (stage.dtype, *types) if dtype != ir.TUPLE] or ["float32"]
    return min(s.machine.lanes(dtypes.computing(dtype)) for dtype in types)


def _full_lanes(s: Scheduler, stage: Defined) -> int:
    return max(s.machine.lanes("float32"), widest_lanes(s, stage))


def tile_together(s: Scheduler, sizes: Mapping[Node, int]) -> tuple[list[Any], dict[Defined, Nest]]:
    """Run all stages inside one nest of loops over tiles, of `sizes` along those shared axes.

    Returns the loops over tiles, and each stage's loops within a tile.
    """
    outer: dict[Any, list[Any]] = {}
    inner: dict[Defined, Nest] = {}
    for stage in s.kernel.stages:
        block = s.stage(stage)
        nest = dict(zip((*stage.axes, *stage.inner_axes), steps.loops(s, block), strict=False))
        outer[block] = []
        for axis, size in sizes.items():
            if size == 1:
                outer[block].append(nest.pop(axis))
            elif not isinstance(axis.extent, int) or size < axis.extent:
                tiles, nest[axis] = s.tir.split(nest[axis], [None, size])
                outer[block].append(tiles)
        if len(outer[block]) + len(nest) > 1:
            s.tir.reorder(*outer[block], *nest.values())
        inner[stage] = nest
    if len(outer) > 1:
        tiles = steps.merge(s, outer)
        for block, (stage, nest) in zip(outer, inner.items(), strict=True):
            inner[stage] = dict(zip(nest, steps.loops(s, block)[len(tiles) :], strict=False))
        return tiles, inner
    return next(iter(outer.values())), inner


def _is_short_run(s: Scheduler, stage: Defined, axis: Node) -> bool:
    if axis not in stage.inner_axes or len(stage.inner_axes) < 2 or access.is_ragged(stage):
        return False
    lanes = widest_lanes(s, stage, axis)
    return isinstance(axis.extent, int) and lanes <= axis.extent <= 4 * lanes


def _is_all_pairs(stage: Defined, axis: Node) -> bool:
    """Say whether a reduction reads only broadcast values as it goes, and so streams no vectors."""
    if not isinstance(stage, Compute) or not stage.is_reduction or axis not in stage.axes:
        return False
    along = [load for load in stage.loads if axis in load.axes]
    return not access.is_ragged(stage) and all(n.axes.isdisjoint(stage.inner_axes) for n in along)


def _slides(stage: Defined, axis: Node) -> bool:
    """Say whether a reduction is over a small window that moves along `axis`."""
    if not isinstance(stage, Compute) or not stage.is_reduction or axis not in stage.axes:
        return False
    if not all(isinstance(a.extent, int) and a.extent <= _WIDEST_WINDOW for a in stage.inner_axes):
        return False
    places = [access.position(load) for load in stage.loads if axis in load.axes]
    tap = stage.inner_axes[-1]
    return any(tap in p.axes and channels.is_beside(p, axis, tap) for p in places)


def _rows_at_once(s: Scheduler, stage: Defined, axis: Node) -> int:
    """Return how many rows a light reduction adds to its results at a time.

    Several keep more reads in flight, unless they are whole and so make one run already.
    """
    if not isinstance(stage, Compute) or not stage.is_reduction or axis not in stage.axes:
        return 1
    many = extent(stage.inner_axes[-1]) >= 16 and not access.is_ragged(stage)
    long = extent(axis) * dtypes.itemsize(stage.dtype) >= 16 * s.machine.vector_bytes
    if not many or not long or cost.arithmetic(stage.value) > 4:
        return 1
    return s.knob("jam", [1, 2, 4, 8], 1 if stage.apart else 4)


def vectorize_stage(
    s: Scheduler, stage: Defined, nest: Nest, axis: Node | None, width: int
) -> None:
    """Run `stage` along `axis`, `width` vectors at a time, with any short later axis unrolled."""
    if axis is None or axis not in nest:
        return
    if _is_short_run(s, stage, axis):
        # Outside the other reduced loops, the lanes are folded once and not after every run.
        others = [a for a in stage.inner_axes if a is not axis]
        s.tir.reorder(*[nest[a] for a in (axis, *others)])
        steps.vectorize(s, nest[axis], extent(axis))
        return
    short = channels.after(stage, axis, _full_lanes(s, stage))
    short = short if all(a in nest for a in short) else ()
    merged = bool(short) and operator.le(*channels.costs(stage, axis, short))
    if merged:
        joined = [nest.pop(a) for a in short]
        s.tir.reorder(*[nest[a] for a in nest if a is not axis], nest[axis], *joined)
        nest[axis] = s.tir.fuse(nest[axis], *joined, preserve_unit_iters=False)
    moving = [load for load in stage.loads if axis in load.axes]
    gathers = not all(channels.is_contiguous(load, axis, short) for load in moving)
    short = () if merged else short
    order = [a for a in nest if a is not axis and a not in short]
    outside, inside = [nest[a] for a in order], [nest[a] for a in short]
    within: list[Any] = []
    if _is_all_pairs(stage, axis) or _slides(stage, axis):  # the results stay in registers
        outside, within = outside[: -len(stage.inner_axes)], outside[-len(stage.inner_axes) :]
        if _slides(stage, axis):
            inside.insert(0, within.pop())  # so that each edge is at a known place
    elif not short and (rows := _rows_at_once(s, stage, axis)) > 1:
        outside[-1], *inside = s.tir.split(outside[-1], [None, rows])
    if len(nest) > 1:
        s.tir.reorder(*outside, nest[axis], *within, *inside)
    steps.unroll(s, *inside)
    # Several vectors at once hide latency, until they no longer fit the registers.
    size = cost.arithmetic(*stage.expressions, along=axis)
    size += sum(axis in load.axes for load in stage.loads)
    size -= 64 * len(ir.find("loop", stage.body))  # each step of one waits for the last
    if access.is_ragged(stage) and axis in stage.inner_axes and size <= _LIGHT and gathers:
        steps.vectorize(s, nest[axis], 1)  # to gather and fold lanes would cost more than the row
        return
    if isinstance(stage, Scan) and axis is stage.axes[stage.along]:
        steps.vectorize(s, nest[axis], s.machine.lanes(stage.accumulator))
        return
    lanes = widest_lanes(s, stage, axis)
    if size <= 64 and (short or gathers):  # shuffles are cheapest on whole vectors of the pixels
        places = [access.position(load) for load in moving]
        regular = all(access_cost(place, axis) < SCATTERED for place in places)
        types = filter(dtypes.is_integer, [stage.dtype, *[load.dtype for load in moving]])
        fits = regular and size <= s.machine.registers * 3 // 2
        filled = max(map(s.machine.lanes, types), default=0) if fits else 0
        width = min(width, max(filled // lanes, 1))
    else:
        width = 1 if size > 64 else max(width // 2, 1) if size > 32 else width
    steps.vectorize(s, nest[axis], min(lanes * width, steps.MOST_LANES))


def _setting_up(stage: Defined, axis: Node) -> int:
    """Return the arithmetic that each run along `axis` repeats, such as finding a place."""
    return cost.arithmetic(*stage.expressions) - cost.arithmetic(*stage.expressions, along=axis)


def _has_edges(members: Sequence[Defined], axis: Node) -> bool:
    parts = ir.walk(*[part for stage in members for load in stage.loads for part in load.args])
    return any(axis in part.axes and piecewise.switch(part) for part in parts)


def tile_sizes(s: Scheduler, vectors: Mapping[Defined, Node | None]) -> dict[Node, int]:
    """Choose tiles that keep intermediates in cache, and are many enough to share out."""
    kernel = s.kernel
    points = {stage: max(stages.work(stage), 1) for stage in kernel.stages}
    count = max(1, dim.estimate(math.prod(axis.extent for axis in kernel.shared)))
    heavy = {vectors[stage] for stage in points if points[stage] * 8 >= max(points.values())}
    kept = sum(dim.estimate(stage.nbytes) for stage in kernel.stages[:-1]) / count
    rows = max(points.values()) / count
    in_l2 = s.machine.l2 / 4 / max(kept, 8)  # the longest tile whose intermediates stay there
    sizes = dict.fromkeys(kernel.shared, 1)
    last = max(
        (k for k, axis in enumerate(kernel.shared) if axis in vectors.values()), default=None
    )
    scanned = {
        axis
        for m, v in vectors.items()
        if isinstance(m, Scan) and v is m.axes[m.along]
        for axis in m.axes[m.along :]
    }
    short = {a for m, v in vectors.items() if v for a in channels.after(m, v, _full_lanes(s, m))}
    for k, axis in enumerate(kernel.shared):
        trailing = last is not None and k > last and (extent(axis) <= SHORT or axis in short)
        if trailing or axis in scanned:
            sizes[axis] = extent(axis)
        elif axis in heavy:
            wanted = min(s.machine.l1 / max(kept, 8), 4096)
            if max(points.values()) > _PARALLEL_WORK:
                wanted = min(wanted, max(count / _FEWEST_TILES, 64))
            if len(kernel.stages[-1].axes) == len(kernel.shared) and rows > _STREAMS:
                # Each row is a new stream for the prefetcher, which needs long pieces to catch on.
                wanted = max(wanted, min(in_l2, count / 4, 1024))
            elif rows >= _FEW_STREAMS and max(points.values()) * 4 > s.machine.l2:
                wanted = max(wanted, min(in_l2, count / _FEWEST_TILES, 2048))
            if any(
                _setting_up(stage, axis) > _COSTLY for stage in points if vectors[stage] is axis
            ):
                wanted = max(wanted, min(in_l2, count / _FEWEST_TILES))
            if count >= _FEWEST_TILES * extent(axis) and _has_edges(kernel.stages, axis):
                wanted = max(wanted, min(in_l2, 2 * extent(axis)))  # a whole row knows its edges
            if len(kernel.outputs) > 1 and is_elementwise(kernel):
                wanted = _INTERLEAVED  # so that one stage's arithmetic hides another's traffic
            sizes[axis] = knob_near(s, f"tile{k}", powers_of_two(16, 8192), wanted)
        elif k == last:  # only a per-row stage wants this axis, and gains only if rows are short
            sizes[axis] = s.knob(f"tile{k}", [1, 4, 8, 16, 32], 16 if rows <= 128 else 1)
    return sizes


def streaming_from(s: Scheduler) -> int | None:
    """Return the bytes from which a call's results would leave the cache before they are read."""
    traffic = sum(stage.nbytes for stage in (*s.kernel.inputs, *s.kernel.outputs))
    crowded = min(s.machine.l3 + 1, 1 << 30)
    if not isinstance(traffic, int):
        return crowded if dim.ceiling(traffic, crowded) >= crowded else None
    worth_trying = traffic >= min(crowded, 8 * s.machine.l2)
    return 0 if worth_trying and s.knob("stream", [False, True], traffic >= crowded) else None


def tile_and_vectorize(s: Scheduler, sizes: Mapping[Node, int] | None = None) -> None:
    """The usual schedule: tiles shared between threads, and in each, every stage vectorised."""
    vectors = {stage: chosen_axis(s, stage) for stage in s.kernel.stages}
    width = s.knob("vectors", [1, 2, 4, 8], 4)
    tiles, nests = tile_together(s, sizes or tile_sizes(s, vectors))
    above = streaming_from(s)
    for stage, nest in nests.items():
        vectorize_stage(s, stage, nest, axis := vectors[stage], width)
        if above is not None and stage in s.kernel.outputs and axis is not None and axis in nest:
            steps.stream(s, nest[axis], above)
    steps.parallel(s, *tiles)
