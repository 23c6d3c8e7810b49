"""The step that most cuda rules end in: choosing teams of threads for a run of stages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import attrs

from opreg import dim, ir
from opreg.ir import Node, algebra, stages
from opreg.ir.stages import Compute, Defined
from opreg.runtime.cuda.launch import VECTOR_BYTES, WARP
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import lanes, rewrites
from opreg.schedules.cuda.mappings import Teams
from opreg.transforms import access
from opreg.transforms.column_sums import after_rows

_SMALL_WORK = 1 << 14  # too little to repay a second launch
_LONGEST_COPIED = 1000  # operations; copies of more only spill registers, and are slow to compile
_HELD = 32  # the elements of one stage that a thread may keep in registers
_HELD_IN_ALL = 96
_LONGEST_UNROLLED = 6000  # operations, over all the lanes of a thread
_MOST_CHOICES = 96  # made by data, over those lanes; with a few hundred, NVRTC takes minutes
_LARGEST_TEAM = 1024
_SMALLEST_TEAM = 8  # of those that share a long enough row; its packs fill a cache line
_ROW_BYTES = 64  # what a thread reads of a row, so that its loads outweigh its shuffles
_MOST_CHANNELS = 16
_SHORTEST_SKEWED = 2048  # in a shorter row, most warps would meet one of its ragged ends
_ROW_CHUNK = 16384
_COLUMN_CHUNK = 256


def power_of_two(least: float) -> int:
    """Return the smallest power of two that is at least `least`."""
    return 1 << (max(-int(-least // 1), 1) - 1).bit_length()


def block_size(s: Scheduler) -> int:
    return s.knob("threads", [64, 128, 256, 512], 256)


def is_reduction(stage: Defined) -> bool:
    return isinstance(stage, Compute) and stage.is_reduction


def work_axes(stage: Defined, shared: Sequence[Node]) -> tuple[Node, ...]:
    """Return the axes of `stage` that a team can share out."""
    own = tuple(axis for axis in stage.axes if axis not in shared)
    return own or (stage.inner_axes if is_reduction(stage) and not access.is_ragged(stage) else ())


def runs_along_rows(stage: Defined, shared: Sequence[Node]) -> bool:
    """Say whether memory is contiguous along the work of one point, rather than across points."""
    work = work_axes(stage, shared)
    if not work or not shared:
        return bool(work)
    places = [access.position(load) for load in lanes.major(stage.loads) if work[-1] in load.axes]
    places += [algebra.flatten(stage.axes, stage.shape)] * (work[-1] in stage.axes)
    for place in places:
        across = access.stride(place, shared[-1])
        if across == 1:
            return False
        if access.stride(place, work[-1]) == 1:
            return lanes.count(work) >= WARP or across != 0
    return lanes.count(work) > lanes.count(shared)


def choose(
    s: Scheduler, members: Sequence[Defined], shared: Sequence[Node], most: int = _HELD
) -> Teams:
    """Size the teams, and the packs that their threads move, for stages that run together."""
    work = {stage: work_axes(stage, shared) for stage in members}
    heaviest = max(members, key=lambda stage: (bool(work[stage]), stages.work(stage)))
    along_rows = runs_along_rows(heaviest, shared)
    depth, points = lanes.count(work[heaviest]), lanes.count(shared)
    width, itemsize = lanes_for(s, work, shared, along_rows)
    threads, reused = block_size(s), any(set(m.axes) - set(shared) for m in members)
    reused |= sum(map(bool, work.values())) > 1
    if not work[heaviest]:
        alone = Teams(tuple(members), tuple(shared), work, threads, 1, width, along_rows)
        return _coarsened(s, alone, itemsize)
    skewed = width == 1 and along_rows and most == _HELD and _may_skew(s, work, shared)
    width = VECTOR_BYTES // itemsize if skewed else width
    if along_rows:
        packs, each = (
            depth / width,
            min(_ROW_BYTES // itemsize, most, _HELD if width > 1 else _HELD // 2),
        )
        team = max(
            min(power_of_two(depth / each), _LARGEST_TEAM if reused else threads),
            min(power_of_two(packs), _SMALLEST_TEAM),
            min(power_of_two(packs), power_of_two(s.machine.resident_threads / points), threads),
        )
        if depth <= _LARGEST_TEAM // 2 * _HELD:  # two blocks overlap their reads and their writes
            team = min(team, _LARGEST_TEAM // 2)
    else:
        columns = min(power_of_two(points / width), WARP)
        team = min(
            power_of_two(s.machine.resident_threads * width / points), power_of_two(depth / 8)
        )
        team = min(team, threads // columns)
        if reused and depth * width <= _HELD * WARP:
            team = max(team, power_of_two(depth * width / _HELD))
    if len(s.launches) == 0:  # one knob cannot suit the launches of a split reduction alike
        team = s.knob("team", [1 << k for k in range(_LARGEST_TEAM.bit_length())], team)
    threads = max(threads, team)
    partials = sum(map(is_reduction, members)) * threads * 8  # bytes for each lane, at most
    while not along_rows and width > 1 and partials * width > s.machine.shared_bytes:
        width //= 2
    return Teams(
        tuple(members), tuple(shared), work, threads, team, width, along_rows, skewed=skewed
    )


def _may_skew(s: Scheduler, work: dict[Defined, tuple[Node, ...]], shared: Sequence[Node]) -> bool:
    """Say whether long rows lie end to end in all that is read and written, however long each."""
    rows = {stage: axes for stage, axes in work.items() if axes}
    for stage, axes in rows.items():
        own = (*shared, *axes)
        place = algebra.flatten(own, tuple(axis.extent for axis in own))
        loads = [n for n in stage.loads if n.data not in work and axes[-1] in n.axes]
        loads = [n for n in loads if not shared or not n.axes.isdisjoint(shared)]  # not a weight
        if len(axes) > 1 or stage.axes not in (own, tuple(shared)) or stage.has_inner_loops:
            return False
        if any(access.position(n) is not place or n.args[0] is not ir.TRUE for n in loads):
            return False
        if (stage.inner_axes and stage.axes == own) or access.is_ragged(stage):
            return False
    lengths = {axes[0].extent for axes in rows.values()}
    long = len(lengths) == 1 and dim.estimate(lengths.pop(), _SHORTEST_SKEWED) >= _SHORTEST_SKEWED
    return long and _operations(work) <= _LONGEST_COPIED // 4 and s.knob("packs", [True, False])


def _operations(members: Iterable[Defined]) -> int:
    return max(sum(n.reads for n in ir.walk(*m.expressions)) for m in members)


def _coarsened(s: Scheduler, teams: Teams, itemsize: int) -> Teams:
    """Where packs are narrow or there are none, take several, to keep enough bytes in flight."""
    loops = (is_reduction(m) or m.has_inner_loops for m in teams.stages)
    if not teams.shared or any(loops) or _operations(teams.stages) * teams.lanes > _LONGEST_COPIED:
        return teams
    wanted = min(power_of_two(VECTOR_BYTES / (teams.lanes * itemsize)), 8)
    plenty = lanes.count(teams.shared) >= s.machine.resident_threads * teams.lanes
    count = s.knob("elements", [1, 2, 4, 8], wanted if plenty else 1)
    # Where planes are gathered alike, one place in several shares its indices and its weights.
    first, *others = teams.shared
    plane, pitch = lanes.size(others), teams.threads * teams.lanes
    places = [access.position(load) for stage in teams.stages for load in stage.loads]
    alike = all(access.stride(place, first) is not None for place in places)
    gathered = any(access.stride(place, axis) is None for place in places for axis in others)
    if alike and gathered and isinstance(plane, int) and plane >= pitch and not plane % teams.lanes:
        count, pitch = min(count, power_of_two(dim.estimate(first.extent) + 1) // 2), plane
    return attrs.evolve(teams, copies=count, pitch=pitch) if count > 1 else teams


def lanes_for(
    s: Scheduler, work: dict[Defined, tuple[Node, ...]], shared: Sequence[Node], along_rows: bool
) -> tuple[int, int]:
    """Return the neighbouring elements that a thread takes, and the bytes of the widest."""
    loads = {
        stage: lanes.major(
            [n for n in ir.find("load", stage.body) if n.data not in work], dim.estimate(stage.size)
        )
        for stage, axes in work.items()
        if axes or not along_rows
    }
    last = [*work][-1]
    types = [load.dtype for found in loads.values() for load in found]
    types += [last.dtype] * (last in loads and not (along_rows and is_reduction(last)))
    width = lanes.widest(types)
    itemsize, operations = VECTOR_BYTES // width, _operations(work)
    loops = any(access.is_ragged(m) or m.has_inner_loops for m in work)
    if loops or operations > _LONGEST_COPIED or not s.knob("packs", [True, False]):
        return 1, itemsize
    is_map = bool(shared) and not along_rows and not any(work.values())
    if is_map and width <= 4 and lanes.count(shared[-1:]) >= WARP:
        # A row that is broadcast, as a bias is, would otherwise be read with a stride.
        for stage, found in loads.items():
            rows = ir.find("load", stage.body)
            found += [n for n in rows if access.stride(access.position(n), shared[-1]) == 1]
            loads[stage] = [n for n in dict.fromkeys(found) if n.data not in work]
    runs = {stage: work[stage] if along_rows else shared for stage in loads}
    choices = sum(n.args[0].reads for n in ir.find("select", *[stage.body for stage in work]))
    for count in _candidates(width, shared if is_map else ()):
        whole = is_map or all(lanes.divides(count, lanes.size(axes)) for axes in runs.values())
        short = whole and count * operations <= _LONGEST_UNROLLED
        if (
            short
            and count * choices <= _MOST_CHOICES
            and all(lanes.share_packs(loads[m], runs[m], count) for m in loads)
        ):
            return count, itemsize
    return 1, itemsize


def _candidates(width: int, axes: Sequence[Node]) -> Iterator[int]:
    """Yield counts of lanes that are whole packs, and whole pixels if `axes` end in channels."""
    channels = axes[-1].extent if len(axes) > 1 else 1
    few = isinstance(channels, int) and 0 < channels <= _MOST_CHANNELS
    while width > 1:
        pixels = math.lcm(width, int(channels)) if few else width
        counts = (
            [pixels, width] if pixels <= 3 * width else [width, pixels][: 1 + (pixels < 8 * width)]
        )
        yield from dict.fromkeys(counts)
        width //= 2


def _stays_with_its_thread(
    stage: Defined, members: Sequence[Defined], shared: Sequence[Node]
) -> bool:
    """Say whether each element is read only at the step of the work at which it is made."""
    own = [d for d, axis in enumerate(stage.axes) if axis not in shared]
    return all(
        tuple(load.args[1 + d] for d in own) == work_axes(reader, shared)
        and all(load.args[1 + d].extent == stage.shape[d] for d in own)
        for reader in members
        for load in reader.loads
        if load.data is stage
    )


def _held(teams: Teams, stage: Defined) -> int:
    """Return how many of a stage's elements each thread makes; many, if that is not known."""
    length = lanes.size(teams.work[stage])
    if not isinstance(length, int):
        return 1 << 30
    length += (teams.lanes - 1) * teams.skewed
    return -(-length // (teams.team * (teams.lanes if teams.along_rows else 1))) * teams.lanes


def together(s: Scheduler, most: int = _HELD) -> Teams:
    """Return one launch for the stages over the common axes, with rows in registers if they fit.

    Args:
        most: The elements of a row that a thread should take, at most.
    """
    shared = s.kernel.shared

    def work() -> dict[Defined, tuple[Node, ...]]:
        return {m: work_axes(m, shared) for m in s.kernel.stages if set(shared) <= set(m.axes)}

    def holdable() -> list[Defined]:
        members = list(work())
        read = {source for stage in members for source in stage.sources}
        rows = (m for m in members if m in read and set(m.axes) - set(shared))
        return [stage for stage in rows if _stays_with_its_thread(stage, members, shared)]

    teams = choose(s, list(work()), shared, most)
    held = max(_held(teams, stage) for stage in teams.stages)
    room = _HELD_IN_ALL // max(held, 1) if held <= _HELD else 0
    terms = [m for later in after_rows(s.kernel) for m in teams.stages if m in later.sources]
    s.kernel = rewrites.recompute(s.kernel, [*holdable()[:room], *terms])
    s.kernel = rewrites.keep_rows(s.kernel, work(), max(room - len(holdable()), 0))
    return attrs.evolve(
        teams, stages=tuple(work()), work=work(), registers=frozenset(holdable()[:room])
    )


def _chunk(s: Scheduler, stage: Defined) -> int | None:
    """Return the length to split a reduction at, if whole it would leave the GPU idle."""
    if not is_reduction(stage) or access.is_ragged(stage):
        return None
    few_and_static = isinstance(stage.size, int)
    depth = lanes.count(stage.inner_axes, 1 << 20 if few_and_static else 1024)
    points = lanes.count(stage.axes)
    if runs_along_rows(stage, stage.axes):
        return (
            _ROW_CHUNK
            if depth > 2 * _ROW_CHUNK and points * 256 < s.machine.resident_threads
            else None
        )
    length = _COLUMN_CHUNK * max(WARP // power_of_two(points), 1)
    return length if depth > 2 * length and points * 2 < s.machine.resident_threads else None


def split(s: Scheduler, stage: Defined) -> list[Defined]:
    """Return `stage`, after the partial results that would spread it over the GPU."""
    length = _chunk(s, stage)
    if length is None:
        return [stage]
    assert isinstance(stage, Compute)
    return rewrites.split(stage, length, chunks_last=runs_along_rows(stage, stage.axes))


def in_turn(s: Scheduler, members: Sequence[Defined]) -> None:
    """Give each stage a launch over all its axes; stages that go point by point share one."""
    common = set(s.kernel.shared)
    for pointwise, run in itertools.groupby(members, lambda stage: set(stage.axes) == common):
        for group in [list(run)] if pointwise else [[stage] for stage in run]:
            s.launches.append(choose(s, group, group[-1].axes))


def distribute(s: Scheduler) -> None:
    """Run the kernel in one launch if that fills the GPU, and otherwise stage by stage."""
    kernel = s.kernel
    whole = [stage for stage in kernel.stages if set(stage.axes) <= set(kernel.shared)]
    reduced = any(map(is_reduction, whole))
    awkward = any(stage.inner_axes for stage in kernel.stages if stage not in whole)
    small = all(isinstance(m.points, int) and m.points <= _SMALL_WORK for m in kernel.stages)
    apart = after_rows(kernel) or any(_chunk(s, stage) for stage in kernel.stages)
    if not apart and reduced and (small or not awkward):
        s.launches.append(together(s))
        return
    s.kernel = rewrites.expand(rewrites.recompute(kernel), lambda stage: split(s, stage))
    in_turn(s, s.kernel.stages)
