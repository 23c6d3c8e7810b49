"""The rule for scans, and the splitting of long reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from opreg import dim, dtypes, ir
from opreg.dim import Extent
from opreg.ir import algebra, stages, widened
from opreg.ir.bounds import guarded
from opreg.ir.stages import Compute, Scan, Stage
from opreg.schedules import steps
from opreg.schedules.context import Scheduler
from opreg.schedules.llvm import tiling
from opreg.transforms import access

# Partial sums are short enough that each accumulator takes at most about 64 additions.
_CONTIGUOUS_CHUNK = 2048
_STRIDED_CHUNK = 64
_PIXELS = 256
_MOST_PARTIALS = 1 << 22
_FEW_RESULTS = 16
_FEW_TILES = 8
_ONE_VALUE = 8  # bytes
_SCAN_VECTORS = 4  # in one step, by default
_PARALLEL_POINTS = 1 << 16
_STREAMED_POINTS = 1 << 20


def scan(s: Scheduler) -> None:
    """A recurrence runs in order along its axis, and in vectors and threads across the others."""
    if not any(isinstance(stage, Scan) for stage in s.kernel.stages):
        s.decline("it holds no scan")
    stage = next(stage for stage in s.kernel.stages if isinstance(stage, Scan))
    across = tiling.vector_axis(s, stage)
    if any(isinstance(m, Scan) and m.axes[m.along] in s.kernel.shared for m in s.kernel.stages):
        _step_by_step(s, across)
    elif across in s.kernel.shared and across in stage.axes[: stage.along]:
        # Each lane follows its own row: a few hide the step's latency, and more evict each other.
        sizes = dict.fromkeys(s.kernel.shared, 1)
        tiling.tile_and_vectorize(s, sizes | {across: s.knob("rows", [2, 4, 8, 16], 4)})
    else:
        tiling.tile_and_vectorize(s)


def _step_by_step(s: Scheduler, across: ir.Node | None) -> None:
    """Let the readers use each step as it is made, so that only the latest need be kept."""
    kernel = s.kernel
    orders = {(m.axes[m.along], m.reverse) for m in kernel.stages if isinstance(m, Scan)}
    ordered = {axis for axis, _ in orders}
    sizes = {axis: 1 for axis in kernel.shared if axis not in ordered}
    if across in sizes:
        largest = max(dim.estimate(m.nbytes) for m in kernel.stages)
        state = largest / max(math.prod(map(tiling.extent, kernel.shared)), 1)
        others = math.prod(tiling.extent(axis) for axis in sizes if axis is not across)
        wanted = min(s.machine.l1 / 4 / max(state, 1), tiling.extent(across) * others / _FEW_TILES)
        if state > _ONE_VALUE:  # then more than one step of vectors takes up to twice as long
            wanted = min(wanted, _SCAN_VECTORS * s.machine.lanes("float32"))
        sizes[across] = tiling.knob_near(s, "columns", tiling.powers_of_two(32, 1024), wanted)
    # Scans that run different ways cannot share a loop, and each keeps its whole axis.
    in_turn = dict.fromkeys(ordered if len(orders) == 1 else (), 1)
    width = s.knob("vectors", [1, 2, 4, 8], _SCAN_VECTORS)
    tiles, nests = tiling.tile_together(s, sizes | in_turn)
    for stage, nest in nests.items():
        tiling.vectorize_stage(s, stage, nest, tiling.vector_axis(s, stage), width)
    steps.parallel(s, *tiles[: len(tiles) - len(in_turn)])


def split_long_reductions(outputs: Sequence[Stage]) -> list[Stage]:
    """Reduce in chunks where one run would lose accuracy, or leave threads idle.

    Chunks depend on shapes alone, so a result has the same bits for any number of threads.
    """
    return stages.transform(outputs, _split)


def _split(stage: Stage) -> Stage:
    if not isinstance(stage, Compute) or not stage.is_reduction:
        return stage
    if access.is_ragged(stage) or access.is_contraction(stage):
        return stage
    kind, inner = stage.body.data, list(stage.inner_axes)
    largest = max(stage.loads, key=lambda load: dim.estimate(load.data.size), default=None)
    step = 1 if largest is None else access.stride(access.position(largest), inner[-1])
    contiguous = step == 1 and dim.estimate(inner[-1].extent) >= 16
    budget = _CONTIGUOUS_CHUNK if contiguous else _STRIDED_CHUNK
    depth = dim.ceiling(math.prod(axis.extent for axis in inner), 1 << 20)
    drifts = kind == "add" and dtypes.is_float(stage.dtype) and depth > 4 * budget
    serial = dim.estimate(stage.size) < _FEW_RESULTS and depth > _PARALLEL_POINTS
    if not drifts and not serial:
        return stage
    # A few channels fill no vector, so neighbouring pixels get partial results of their own.
    pixels = serial and isinstance(step, int) and step == stage.size > 1
    if (joined := _with_one_run(stage, step if pixels else 1)) is not None:
        return _split(joined)
    if pixels and dim.estimate(inner[-1].extent) > _PIXELS * budget:
        budget *= _PIXELS
    # A chunk takes whole axes from the inside while they fit, and then part of the next.
    within: list[ir.Node] = []
    while isinstance(inner[-1].extent, int) and inner[-1].extent <= budget:
        within.insert(0, inner.pop())
        budget //= int(within[0].extent)
    value = stage.value
    if budget > 1:
        cut = inner.pop()
        chunk, offset = ir.axis((cut.extent + budget - 1) // budget), ir.axis(budget)
        place = algebra.flatten([chunk, offset], (chunk.extent, budget))
        inside = algebra.simplified(ir.apply("lt", place, algebra.from_extent(cut.extent)))
        value = ir.rewrite([value], algebra.simplified, {cut: place})[0]
        value = ir.select(inside, guarded(value, inside), ir.identity(kind, value.dtype))
        inner, within = [*inner, chunk], [offset, *within]
        if budget == _PIXELS * _STRIDED_CHUNK:
            within, pixel = [ir.axis(_STRIDED_CHUNK)], ir.axis(_PIXELS)
            place = algebra.flatten([*within, pixel], (_STRIDED_CHUNK, _PIXELS))
            value, inner = (
                ir.rewrite([value], algebra.simplified, {offset: place})[0],
                [*inner, pixel],
            )
    axes = [*stage.axes, *inner] if contiguous else [*inner, *stage.axes]
    body = ir.reduce(kind, value, within)
    # Threads that share out chunks read whole rows, where tiles of columns would cut them up.
    apart = not contiguous and stages.work(stage) > _STREAMED_POINTS
    partial = Compute.of(f"{stage.name}_partial", axes, body, owners=stage.owners, apart=apart)
    wide = "float64" if drifts else stage.dtype
    body = ir.reduce(kind, ir.cast(ir.load(partial, axes), wide), inner)
    room = max([_MOST_PARTIALS, *[dim.estimate(source.size) for source in stage.sources]])
    if isinstance(partial.size, int) and partial.size > room:  # as under a triangular loop
        body = ir.reduce(kind, widened(stage.value, wide), stage.inner_axes)
    total: Stage = Compute.of(f"{stage.name}_total", stage.axes, body, owners=stage.owners)
    return attrs.evolve(stage, body=ir.cast(ir.load(total, stage.axes), stage.dtype))


def _with_one_run(stage: Compute, step: Extent | None) -> Compute | None:
    """Join the last two reduced axes, if they are one run of memory that chunks would cut up."""
    *others, last = stage.inner_axes
    if not others or stage.has_inner_loops:
        return None
    shape = (others[-1].extent, last.extent)
    both = ir.axis(math.prod(shape))
    places = dict(zip((others[-1], last), algebra.unflatten(both, shape), strict=True))
    value = ir.rewrite([stage.value], algebra.simplified, places)[0]
    loads = ir.find("load", value)
    bare = ir.postorder([value], lambda n: n.args[:1] if n.op == "load" else n.args)
    if both in bare or any(access.stride(access.position(n), both) not in (0, step) for n in loads):
        return None
    return attrs.evolve(stage, body=ir.reduce(stage.body.data, value, [*others[:-1], both]))
