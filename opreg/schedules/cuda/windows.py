"""Resamplings: the stage that a row of results gathers from is made in shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from opreg import dtypes, ir
from opreg.ir import Node, algebra
from opreg.runtime.cuda.launch import VECTOR_BYTES, WARP
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import lanes, rewrites, teams
from opreg.schedules.cuda.mappings import Windowed
from opreg.transforms import access

_ROWS = (1, 2, 4, 8, 16, 32)
_USUAL_BYTES = 24 << 10
_TILE_POINTS = 8192
_MOST_LANES = 8  # more would put the lanes of neighbouring threads in the same banks


def plan(s: Scheduler) -> Windowed | None:
    """Return the mapping for maps that gather from another along their rows, if that fits."""
    kernel, shared = s.kernel, s.kernel.shared
    loads = (load for stage in kernel.stages for load in stage.loads)
    gathered = [
        n.data for n in loads if n.data in kernel.stages and any(i.reads for i in n.args[1:])
    ]
    if not gathered or gathered[-1] in kernel.outputs:
        return None
    kernel = rewrites.recompute(kernel, keep=gathered[-1:])
    source, *others = kernel.stages
    if len(others) != 1 or any(m.axes[: len(shared)] != shared for m in kernel.stages):
        return None
    length, width = (lanes.size(stage.axes[len(shared) :]) for stage in kernel.stages)
    if not isinstance(length, int) or not isinstance(width, int) or min(length, width) < WARP:
        return None
    taps = source.axes[len(shared) :]
    count = min(teams.lanes_for(s, {source: taps}, shared, along_rows=True)[0], _MOST_LANES)
    copied = [] if count > 1 else [n for n in source.loads if _is_narrow_run(n, taps)]
    each = sum((length + 2 * VECTOR_BYTES) * dtypes.itemsize(n.dtype) for n in copied)
    each += length * dtypes.itemsize(source.dtype)
    options = [n for n in _ROWS if n * each <= s.machine.shared_bytes]
    if not options or not s.knob("window", [True, False]):
        return None
    usual = max(
        n for n in options if n == 1 or (n * each <= _USUAL_BYTES and n * width <= _TILE_POINTS)
    )
    rows, threads = (
        s.knob("rows", options, usual),
        min(teams.block_size(s), teams.power_of_two(width)),
    )
    s.kernel = kernel
    return Windowed(kernel.stages, shared, rows, count, tuple(copied), threads)


def _is_narrow_run(load: Node, axes: Sequence[Node]) -> bool:
    """Say whether `load` reads bytes or halves that lie side by side along `axes`."""
    along = ir.axis(lanes.size(axes))
    (place,) = ir.rewrite([access.position(load)], algebra.simplified, lanes.spread(along, axes))
    plain = load.args[0] is ir.TRUE and dtypes.itemsize(load.dtype) < 4
    return plain and access.stride(place, along) == 1
