"""The rule for stencils of stencils: strips of rows for the threads, and a window down each."""

from __future__ import annotations

import attrs

from opreg.schedules import steps
from opreg.schedules.context import Scheduler
from opreg.schedules.llvm import tiling
from opreg.transforms import pipelines

_ROWS_PER_HALO = 12  # so that little is computed twice
_ENOUGH_TILES = 16


@attrs.frozen
class Strips:
    """The plan that the back end follows, to interleave the stages' loops over rows."""

    pipeline: pipelines.Pipeline
    count: int


def sliding_window(s: Scheduler) -> str:
    """Each stage runs along its rows in vectors, and the back end makes them take turns."""
    kernel = s.kernel
    pipeline = pipelines.of(kernel)
    if pipeline is None:
        s.decline("it has no large intermediate that is read a few rows at a time")
    width, above = s.knob("vectors", [1, 2, 4, 8], 4), tiling.streaming_from(s)
    for stage in kernel.stages:
        nest = dict(
            zip((*stage.axes, *stage.inner_axes), steps.loops(s, s.stage(stage)), strict=True)
        )
        row = pipeline.rows[stage].dimension
        outer, planes = (*kernel.shared, stage.axes[row]), stage.axes[pipeline.depth : row]
        if planes:
            s.tir.reorder(*[nest[axis] for axis in (outer[-1], *planes)])
        nest = {axis: loop for axis, loop in nest.items() if axis not in outer}
        axis = tiling.chosen_axis(s, stage, without=outer)
        tiling.vectorize_stage(s, stage, nest, axis, width)
        if above is not None and stage in kernel.outputs and axis is not None:
            steps.stream(s, nest[axis], above)
    count = 1
    if not pipeline.in_order:
        rows, images = tiling.extent(pipeline.row_axis(kernel.stages[-1])), 1
        for axis in kernel.shared:
            images *= tiling.extent(axis)
        most = max(rows / _ROWS_PER_HALO / max(pipeline.halo, 1), 2)
        wanted = min(most, 2 * _ENOUGH_TILES / images)
        count = tiling.knob_near(s, "strips", tiling.powers_of_two(1, 128), wanted)
    s.launches.append(Strips(pipeline, count))
    return "sliding window"
