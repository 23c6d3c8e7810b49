"""Chooses the sizes of a plane's panels, tiles and pipeline, by an estimate of their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import attrs

from opreg import dim, dtypes, ir
from opreg.ir import Node, stages
from opreg.ir.planes import Plane, Span
from opreg.ir.runs import Runs
from opreg.ir.stages import Compute
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import maps, teams
from opreg.schedules.cuda.operands import Matrix
from opreg.schedules.cuda.planes.operands import Contracted, line_bytes
from opreg.schedules.cuda.planes.panels import PIECE, PanelMapping
from opreg.schedules.machine import Gpu

_REGISTERS, _MOST_REGISTERS = 1 << 16, 255  # of a processor, and of a thread
_MOST_PARTS = 64
_LEAST_REUSE = 4
_LEAST_PART = 256  # columns
_SHORTEST_RUN = 32  # a shorter axis would leave most of each tile empty
_CACHE_RATE, _MEMORY_RATE = 28, 13  # bytes in a cycle, for each processor
_LATENCY, _LAUNCH = 800, 5000  # cycles
_KNOBS = ("warps", "team", "height", "columns", "staggered", "steps")


def choose(s: Scheduler, plane: Plane) -> PanelMapping:
    """Return the plan for the kernel of `s`. Each knob offers what suits the ones before it."""
    live = set(stages.in_order(s.kernel.outputs))
    members = tuple(m for m in s.kernel.stages if isinstance(m, Compute) and m in live)
    contractions = {m: each for m in members if (each := _contracted(m, plane))}
    along = _along(plane)
    streamed: dict[object, Matrix] = {
        each.key(x): Matrix.of(x, along.axes, each.along.axes, each.staged_type(x))
        for each in contractions.values()
        for x in each.right
    }
    bare = PanelMapping(
        members, plane, contractions, along, streamed, _spanning(members, plane, along)
    )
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
    streamed = {key: _packed(s, plans[0], matrix) for key, matrix in streamed.items()}
    return attrs.evolve(plans[0], streamed=streamed, parts=parts, group=_group(plans[0], s.machine))


def _packed(s: Scheduler, plan: PanelMapping, matrix: Matrix) -> Matrix:
    """Lay out beforehand an operand that cannot be copied in whole packs, if many read it."""
    whole = max(map(matrix.copied_lanes, (True, False))) == s.machine.lanes(matrix.dtype)
    reuse = dim.estimate(plan.plane.rows.extent) / plan.rows
    if whole or not s.knob("pack_columns", [False, True], reuse >= _LEAST_REUSE):
        return matrix
    stage, matrix = matrix.packed("packed_columns", along_depth=True)
    s.launches.append(maps.turned(s, [stage]) or teams.choose(s, [stage], stage.axes))
    return matrix


def _spanning(members: Sequence[Compute], plane: Plane, along: Span) -> dict[Node, Matrix]:
    """Return the reads of both a row and a column that can be copied a tile at a time."""
    if dim.estimate(plane.rows.extent) < PIECE:
        return {}
    loads = [
        n for m in members if not plane.is_product(m) for n in m.loads if n.data not in members
    ]
    own = [n for n in loads if plane.spans(n) and n.axes <= set(plane.axes)]
    matrices = {load: Matrix.of(load, plane.rows.axes, along.axes) for load in own}
    return {n: m for n, m in matrices.items() if m.copied_lanes(True) or m.copied_lanes(False)}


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
        is_whole = columns >= team and (plan.rows >= PIECE or not plan.spanning)
        if is_whole and resident and (registers <= _MOST_REGISTERS or is_least):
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
    blocks = plan.blocks * plan.parts
    together = min(plan.resident, -(-blocks // machine.processors))
    row_bytes, column_bytes = line_bytes(plan.contractions.values())
    column_bytes += plan.rows * sum(dtypes.itemsize(load.dtype) for load in plan.spanning)
    is_reused = dim.estimate(plan.plane.rows.extent) > plan.rows
    loads = plan.columns * column_bytes / (_CACHE_RATE if is_reused else _MEMORY_RATE)
    loads += _LATENCY / (together * (plan.steps - 1)) ** 2
    sums = sum(plan.padded(each) for each in plan.contractions.values() if each.is_sink)
    products = sum(_multiplying(plan, each) for each in plan.contractions.values())
    rest = (plan.rows * (8 * plan.columns + sums + 16 * plan.team) + 80 * plan.threads) / 128
    # One block waits for each of its steps in turn. Several fill each other's gaps.
    shared = max(products, rest) if plan.on_tensor_cores else products + rest
    alone = (products + rest) * max(4 / plan.warps, 1) * (1 + 0.5 / plan.warps) + 300
    alone = max(shared, (products + rest) / 2) + 250 if plan.staggered else alone
    tile = max(shared + (alone - shared) / together, loads)
    tiles = plan.tiles / plan.parts
    waves = blocks / machine.processors
    if plan.plane.mask:
        tiles = min(tiles / 2 + (plan.rows / plan.columns + 1) / 2 * is_reused, tiles)
    waves = max(waves, 1) if plan.plane.mask and is_reused else math.ceil(waves)
    ends = (2 * _LATENCY + plan.rows * (row_bytes + 2 * sums) / _CACHE_RATE) / together
    total = waves * (math.ceil(tiles) * tile + ends)
    return total * (1 + plan.steps / 100) + _LAUNCH * (plan.parts > 1)


def _multiplying(plan: PanelMapping, each: Contracted) -> float:
    """Return the cycles of one contraction of a tile."""
    across = plan.padded(each) if each.is_sink else plan.columns
    if not each.half:
        rate = 128 / (1 + 1.5 / plan.height + 1.5 * plan.team / across)
    elif plan.warpgroups:  # which read a product's rows from shared memory each time
        rate = 2048 if each.is_sink else 2048 / max(0.5 + 48 / across, 1)
    else:
        rate = 1200 / (1 + 1 / plan.height)
    return plan.rows * plan.columns * plan.padded(each) * each.parts / rate


def _group(plan: PanelMapping, machine: Gpu) -> int:
    """Return how many places in the batch can have their columns' operands in the cache at once."""
    if not plan.plane.mask:
        return 1
    size = plan.tiles * plan.columns * line_bytes(plan.contractions.values())[1]
    batch = math.gcd(*dim.polynomial(Span(plan.plane.batch).extent).terms.values())
    most = max(min(machine.l2 // 2 // max(size, 1), batch), 1)
    return max(n for n in range(1, most + 1) if batch % n == 0)
