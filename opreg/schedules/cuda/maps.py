"""The rule for transposes, and the general one for maps and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opreg import dim, dtypes, ir
from opreg.ir.stages import Defined
from opreg.runtime.cuda.launch import WARP
from opreg.schedules import classes
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import lanes, teams, windows
from opreg.schedules.cuda.mappings import Teams, Transposed
from opreg.transforms import access
from opreg.transforms.loop_shapes import is_elementwise

_FEW_CHANNELS = 4
_SIDES = (32, 64, 128)
_TILE_BYTES = 16 << 10


def transpose(s: Scheduler) -> None:
    """Reads run along another axis than writes: tiles turn round in shared memory."""
    classes.require_map(s)
    if is_elementwise(s.kernel):
        s.decline("every read is of the same element, or of a broadcast operand")
    members = s.kernel.stages
    if any(set(stage.axes) != set(s.kernel.shared) for stage in members):
        s.decline("its stages have different axes")
    if (plan := turned(s, members)) is None:
        s.decline("reads and writes run along the same axis, or its tiles would be too large")
    s.launches.append(plan)


def turned(s: Scheduler, members: Sequence[Defined]) -> Teams | Transposed | None:
    """Return the tiles for stages over the same axes, if some read runs across their writes."""
    axes = members[-1].axes
    reads = dict.fromkeys(
        load
        for stage in members
        for load in stage.loads
        if not any(n.data in members for n in ir.find("load", load))
    )
    across = {
        load: axis
        for load in lanes.major(reads, lanes.count(axes))
        for axis in axes[:-1]
        if access.stride(access.position(load), axis) == 1
        and access.stride(access.position(load), axes[-1]) not in (0, 1, -1, None)
    }
    if not across:
        return None
    row, column = next(iter(across.values())), axes[-1]
    loads = tuple(load for load, axis in across.items() if axis is row)
    others = [axis for axis in axes if axis not in (row, column)]
    width = lanes.widest([members[-1].dtype, *[load.dtype for load in lanes.major(reads)]])
    short, long = sorted((row, column), key=lambda axis: lanes.count([axis]))
    if lanes.count([short]) <= _FEW_CHANNELS and lanes.divides(width, long.extent):
        pixels = teams.choose(s, members, (*others, long, short))
        if pixels.lanes % math.lcm(width, lanes.count([short])) == 0:  # turned round in registers
            return pixels
    whole = all(lanes.divides(width, a.extent) and lanes.count([a]) >= WARP for a in (row, column))
    packed = (
        whole
        and s.knob("packs", [True, False])
        and lanes.share_packs(loads, (*others, column, row), width)
    )
    each = sum(dtypes.itemsize(load.dtype) for load in loads)
    wanted = max(
        n for n in _SIDES if n == _SIDES[0] or n * n * each <= _TILE_BYTES // (1 if packed else 2)
    )
    side = s.knob("tile", _SIDES, wanted)
    rows, columns = (min(dim.estimate(axis.extent, side), side) for axis in (row, column))
    # Beside a short side, such as three channels, the other grows to keep the threads busy.
    if rows < WARP:
        columns = side * side // teams.power_of_two(rows)
    elif columns < WARP:
        rows = side * side // teams.power_of_two(columns)
    if (rows | 1) * (columns | 1) * each > s.machine.shared_bytes:
        return None
    return Transposed(
        tuple(members),
        loads,
        row,
        column,
        (rows, columns),
        teams.block_size(s),
        width if packed else 1,
    )


def tiled(s: Scheduler) -> str:
    """A thread or a team to each point; a resampling stages its source in shared memory."""
    name = classes.name_of(s, lambda m: teams.runs_along_rows(m, m.axes))
    if name == "gather" and (windowed := windows.plan(s)):
        s.launches.append(windowed)
    else:
        teams.distribute(s)
    return name
