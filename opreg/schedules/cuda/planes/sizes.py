"""Chooses the sizes of a plane's panels, tiles and pipeline, by an estimate of their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import attrs

from opreg import dim, ir
from opreg.ir import stages
from opreg.ir.planes import Plane, Span
from opreg.ir.runs import Runs
from opreg.ir.stages import Compute
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda.planes.operands import Contracted, line_bytes
from opreg.schedules.cuda.planes.panels import PIECE, PanelMapping
from opreg.schedules.machine import Gpu

_REGISTERS, _MOST_REGISTERS = 1 << 16, 255  # of a processor, and of a thread
_MOST_PARTS = 64
_LEAST_PART = 256  # columns
_SHORTEST_RUN = 32  # a shorter axis would leave most of each tile empty
_KNOBS = ("warps", "team", "height", "columns", "staggered", "steps")


def choose(s: Scheduler, plane: Plane) -> PanelMapping:
    """Return the plan for the kernel of `s`. Each knob offers what suits the ones before it."""
    live = set(stages.in_order(s.kernel.outputs))
    members = tuple(m for m in s.kernel.stages if isinstance(m, Compute) and m in live)
    contractions = {m: each for m in members if (each := _contracted(m, plane))}
    bare = PanelMapping(members, plane, contractions, _along(plane))
    groups = (
        bare.on_tensor_cores and s.machine.has_warpgroups and s.knob("warpgroups", [True, False])
    )
    plans = sorted(_plans(bare, s.machine, groups), key=lambda plan: _time(plan, s.machine))
    if not plans:
        s.decline("its tiles would not fit in shared memory")
    for name in _KNOBS:
        options = sorted({getattr(plan, name) for plan in plans})
        value = s.knob(name, options, getattr(plans[0], name)) if options[1:] else options[0]
        plans = [plan for plan in plans if getattr(plan, name) == value]
    options = [1 << k for k in range(_MOST_PARTS.bit_length())]
    parts = s.knob("parts", options, plans[0].parts)
    return attrs.evolve(plans[0], parts=parts, group=_group(plans[0], s.machine))


def _contracted(stage: Compute, plane: Plane) -> Contracted | None:
    is_sink = plane.is_row_sink(stage)
    along = plane.beyond(stage.axes if is_sink else stage.inner_axes)
    return (
        Contracted.of(plane, stage.body.data, stage.value, along, is_sink) if along.axes else None
    )


def _along(plane: Plane) -> Span:
    """Run along the one axis of the columns that the mask tests, so that it can bound the tiles."""
    tested = [axis for axis in plane.columns.axes if axis in ir.all_of(plane.mask).axes]
    alone = len(tested) == 1 and dim.estimate(tested[0].extent) >= _SHORTEST_RUN
    return Span(tuple(tested)) if alone else plane.columns


def _plans(bare: PanelMapping, machine: Gpu, groups: bool) -> Iterator[PanelMapping]:
    if bare.on_tensor_cores:
        shapes = itertools.product([1, 2, 4, 8, 12], [4], [2, 4])
    else:
        shapes = itertools.product([4, 8], [8, 16, 32], [1, 2, 4, 8])
    all_halves = all(each.half for each in bare.contractions.values())
    can_stagger = groups and all_halves and not Runs.of(bare.plane, bare.along).others
    choices = itertools.product(shapes, [PIECE, 32, 64, 128], [2, 3], [False, True])
    for (warps, team, height), columns, steps, staggered in choices:
        if staggered and not (can_stagger and (warps, steps) == (8, 3)):
            continue
        plan = attrs.evolve(
            bare,
            warps=warps,
            team=team,
            height=height,
            columns=columns,
            steps=steps,
            staggered=staggered,
            warpgroups=groups and warps % 4 == 0,
        )
        registers = plan.registers + _spare_registers(plan)
        by_registers = _REGISTERS // (plan.threads * (registers + -registers % 8))
        resident = min(
            by_registers, (machine.most_shared_bytes + 1024) // (plan.shared_bytes + 1024)
        )
        is_least = plan.rows <= PIECE and columns <= max(team, PIECE)
        if columns >= team and resident and (registers <= _MOST_REGISTERS or is_least):
            plan = attrs.evolve(plan, resident=min(resident, 4))
            room = machine.processors * plan.resident // plan.blocks
            parts = max(min(room, plan.tiles * columns // _LEAST_PART, _MOST_PARTS), 1)
            yield attrs.evolve(plan, parts=1 << parts.bit_length() - 1)


def _spare_registers(plan: PanelMapping) -> int:
    """Return what a thread needs for addresses, for its rows' statistics, and for operands."""
    if all(each.half for each in plan.contractions.values()):
        return 32 + 6 * plan.height + 16 * (not plan.warpgroups)
    widest = max(plan.padded(c) if c.is_sink else plan.columns for c in plan.contractions.values())
    return 32 + 7 * plan.height + 2 * min(widest // plan.team, 16)


def _time(plan: PanelMapping, machine: Gpu) -> float:
    """Return about how many cycles the busiest processor takes."""
    area, work = plan.rows * plan.columns, 0.0
    for each in plan.contractions.values():
        across = plan.padded(each) if each.is_sink else plan.columns
        if not each.half:
            rate = 128 / (1 + 1.5 / plan.height + 1.5 * plan.team / across)
        elif plan.warpgroups:  # which reads a product's rows from shared memory each time
            rate = 2048 if each.is_sink else 2048 / max(0.5 + 64 / across, 1)
        else:
            rate = 1200 / (1 + 1 / plan.height)
        work += area * plan.padded(each) * each.parts / rate
    sums = sum(plan.padded(each) for each in plan.contractions.values() if each.is_sink)
    maps = (area * 8 + plan.rows * (sums + 16 * plan.team) + 80 * plan.threads) / 128
    row_bytes, column_bytes = line_bytes(plan.contractions.values())
    loads = plan.columns * column_bytes / 24
    blocks = plan.blocks * plan.parts
    together = min(plan.resident, -(-blocks // machine.processors))
    # One block waits for each of its steps in turn. Several fill each other's gaps.
    alone = (work + maps) * max(4 / plan.warps, 1) * (1 + 0.5 / plan.warps) + 300
    alone = max(work, (work + maps) / 2) + 150 if plan.staggered else alone
    tile = max(work, maps, loads) + (max(alone, loads) - max(work, maps, loads)) / together
    tiles = plan.tiles / plan.parts
    if plan.plane.mask:
        tiles = min(tiles / 2 + (plan.rows / plan.columns + 1) / 2, tiles)
    ends = (2000 + plan.rows * (row_bytes + 4 * sums) / 24) / math.sqrt(together)
    waves = blocks / machine.processors
    waves = max(waves, 1) if plan.plane.mask else math.ceil(waves)
    return waves * (math.ceil(tiles) * tile + ends) * (1 + plan.steps / 100) + 5000 * (
        plan.parts > 1
    )


def _group(plan: PanelMapping, machine: Gpu) -> int:
    """Return how many places in the batch can have their columns' operands in the cache at once."""
    if not plan.plane.mask:
        return 1
    size = plan.tiles * plan.columns * line_bytes(plan.contractions.values())[1]
    batch = math.gcd(*dim.polynomial(Span(plan.plane.batch).extent).terms.values())
    most = max(min(machine.l2 // 2 // max(size, 1), batch), 1)
    return max(n for n in range(1, most + 1) if batch % n == 0)
