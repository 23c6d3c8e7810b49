"""The rule for scans."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from opreg import dtypes, ir
from opreg.ir import Node, algebra, stages
from opreg.ir.stages import Compute, Defined, Scan, Stage
from opreg.runtime.cuda.launch import WARP
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import lanes, rewrites, teams
from opreg.schedules.cuda.mappings import Scanned

_ROW_CHUNK = 4096
_COLUMN_CHUNK = 128
_STATES = (2, 4, 8, 16, 32, 64, 128)  # which the threads of a warp can hold
_STEPS = 8  # of a row, that a thread takes between two rounds of shuffles
_ENOUGH_COLUMNS = 4096  # each reads far ahead, which is cheaper than reading all twice


def scan(s: Scheduler) -> None:
    """A team runs a sum, a max or a min along a row; any other sequence gets one thread."""
    if not any(isinstance(stage, Scan) for stage in s.kernel.stages):
        s.decline("it holds no scan")
    s.kernel = rewrites.expand(rewrites.recompute(s.kernel), lambda stage: _split(s, stage))
    pending = list(s.kernel.stages)
    while pending:
        if isinstance(first := pending[0], Scan):
            s.launches.append(_scanned(s, first, pending[1:]))
            pending = pending[len(s.launches[-1].stages) :]
        else:
            others = list(itertools.takewhile(lambda m: not isinstance(m, Scan), pending))
            teams.in_turn(s, others)
            pending = pending[len(others) :]


def carry_states(outputs: Sequence[Stage]) -> list[Stage]:
    """Let a scan share a kernel with its one reader, if that reduces over a few states."""
    readers = stages.readers(stages.in_order(outputs))
    moved: dict[Stage, Stage] = {}
    for old in stages.in_order(outputs):
        stage = moved[old] = old.reading(moved)
        alone = old not in outputs and len(readers[old]) == 1
        if isinstance(old, Scan) and alone and _reduces_states(readers[old][0], old):
            moved[old] = attrs.evolve(stage, carried=True)  # type: ignore[call-arg]
    return [moved[output] for output in outputs]


def _reduces_states(stage: Stage, scan: Scan) -> bool:
    if not isinstance(stage, Compute) or len(stage.inner_axes) != 1 or stage.has_inner_loops:
        return False
    axes, reads = (*stage.axes, *stage.inner_axes), [n for n in stage.loads if n.data is scan]
    if tuple(axis.extent for axis in axes) != scan.shape or scan.along == len(axes) - 1:
        return False
    return scan.shape[-1] in _STATES and bool(reads) and all(n.args[1:] == axes for n in reads)


def running_term(scan: Scan) -> tuple[str, Node] | None:
    """Return `(op, x)` if the step is `previous op x` and threads may group those in any way."""
    body = scan.body
    # Part of a product of floats may overflow where no prefix of it does.
    if body.op == "mul" and not dtypes.is_float(body.dtype) and scan.previous in body.args:
        term = body.args[1 - body.args.index(scan.previous)]
        return None if ir.find("previous", term) else (body.op, term)
    return scan.fold


def _split(s: Scheduler, stage: Defined) -> list[Defined]:
    """Cut a few long sequences into runs, if whole they would leave the GPU idle."""
    if not isinstance(stage, Scan):
        return teams.split(s, stage)
    along, running = stage.axes[stage.along], running_term(stage)
    others = [axis for axis in stage.axes if axis is not along]
    in_rows = along is stage.axes[-1]
    length = _ROW_CHUNK if in_rows else _COLUMN_CHUNK
    enough = s.machine.resident_threads // 512 if in_rows else _ENOUGH_COLUMNS
    few = isinstance(lanes.size(others), int) and lanes.count(others) < enough
    if not running or stage.carried or not few or lanes.count([along], 1 << 20) < 4 * length:
        return [stage]
    totals, carries, runs = rewrites.split_scan(stage, *running, length)
    k = stage.along
    indices = [
        *stage.axes[:k],
        *algebra.unflatten(along, runs.shape[k : k + 2]),
        *stage.axes[k + 1 :],
    ]
    joined = Compute.of(stage.name, stage.axes, ir.load(runs, indices), owners=stage.owners)
    return [totals, carries, runs, joined]


def _scanned(s: Scheduler, scan: Scan, later: Sequence[Defined]) -> Scanned:
    if later and _reduces_states(total := later[0], scan):
        after, places, _ = _epilogue(total, later[1:])
        own = dict(zip((*total.axes, *total.inner_axes), scan.axes, strict=True))
        places = own | {axis: own[place] for axis, place in places.items()}
        width = min(int(scan.shape[-1]), 4)
        plan = _alone(s, scan, (total, *after), places, ir.TRUE, width)
        return attrs.evolve(plan, reduces=True)
    epilogue, places, exists = _epilogue(scan, later)
    along = scan.axes[scan.along]
    others = [axis for axis in scan.axes if axis is not along]
    length, count = lanes.count([along]), lanes.count(others)
    if along is scan.axes[-1] and running_term(scan) and length > _STEPS:
        wanted = max(teams.power_of_two(s.machine.resident_threads / count), WARP)
        team = min(teams.power_of_two(length / _STEPS), wanted, 512)
        if not s.launches:  # one knob cannot suit the launches of a split scan alike
            team = s.knob("team", [1 << k for k in range(1, 10)], team)
        return Scanned(scan, epilogue, places, exists, max(teams.block_size(s), team), team, _STEPS)
    width = 1
    if count >= s.machine.resident_threads and along is not scan.axes[-1]:
        width = teams.lanes_for(s, {scan: (along,)}, others, along_rows=False)[0]
    return _alone(s, scan, epilogue, places, exists, width)


def _alone(
    s: Scheduler,
    scan: Scan,
    epilogue: tuple[Defined, ...],
    places: dict[Node, Node],
    exists: Node,
    width: int,
) -> Scanned:
    """The fewer the threads, the further each must read ahead to keep memory busy."""
    count = lanes.count(a for a in scan.axes if a is not scan.axes[scan.along]) // width
    plenty = count >= s.machine.resident_threads
    ahead = s.knob("ahead", [1, 2, 4, 8, 16, 32], 8 // min(width, 4) if plenty else 32)
    threads = teams.block_size(s) if plenty else 2 * WARP
    return Scanned(scan, epilogue, places, exists, threads, 1, width, ahead)


def _joins_runs(stage: Defined, scan: Scan) -> bool:
    """Say whether `stage` is just the sequences of `scan`, laid end to end."""
    k = scan.along - 1
    if k < 0 or len(stage.axes) != len(scan.axes) - 1 or stage.body.data is not scan:
        return False
    place = algebra.unflatten(stage.axes[k], scan.shape[k : k + 2])
    return stage.body is ir.load(scan, [*stage.axes[:k], *place, *stage.axes[k + 1 :]])


def _epilogue(
    scan: Defined, later: Sequence[Defined]
) -> tuple[tuple[Defined, ...], dict[Node, Node], Node]:
    """Return the stages that can follow each element, their axes there, and whether they exist."""
    indices, shape, exists = list(scan.axes), scan.shape, ir.TRUE
    if later and isinstance(scan, Scan) and _joins_runs(later[0], scan):
        k, shape = scan.along - 1, later[0].shape
        indices[k : k + 2] = [algebra.flatten(indices[k : k + 2], scan.shape[k : k + 2])]
        exists = algebra.simplified(ir.apply("lt", indices[k], algebra.from_extent(shape[k])))
    made: dict[Defined, list[Node]] = {scan: list(scan.axes)}
    places: dict[Node, Node] = {}
    for stage in later:
        if not isinstance(stage, Compute) or stage.is_reduction or stage.shape != shape:
            break
        own = dict(zip(stage.axes, indices, strict=True))
        reads = [load for load in stage.loads if load.data in made]
        same = (ir.rewrite(n.args[1:], algebra.simplified, own) == made[n.data] for n in reads)
        if not reads or not all(same) or any(places.get(a, own[a]) is not own[a] for a in own):
            break
        made[stage], places = indices, places | own
    return tuple(made)[1:], places, exists
