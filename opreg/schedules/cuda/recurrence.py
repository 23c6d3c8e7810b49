"""The rule for recurrences: a thread for each, or a block or the whole grid if steps are wide."""

from __future__ import annotations

import attrs

from opreg import ir
from opreg.ir import Node
from opreg.ir.recurrence import Member, Recurrence
from opreg.ir.stages import Compute
from opreg.runtime.cuda.launch import MOST_THREADS, WARP
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import lanes, teams
from opreg.schedules.cuda.mappings import Swept
from opreg.transforms.sweeps import sweep_of

_ENOUGH_THREADS = 2048  # from which a wavefront's barriers cost more than its threads gain
_WIDEST_STEP = 8192  # beyond which one block takes longer than it does for all to meet
_ENOUGH_BLOCKS = 128
_SHORTEST_SHARE = 4  # of the terms of a reduction


def recurrence(s: Scheduler) -> None:
    """Threads that share a step wait for each other after it."""
    stage, *members = s.kernel.stages
    if not isinstance(stage, Recurrence):
        s.decline("it is not a recurrence")
    if not stage.own_reads and all(member.shape == stage.shape for member in members):
        _as_map(s, stage)
        return
    sweep = sweep_of(stage, _ENOUGH_THREADS)
    points, batch = lanes.count(sweep.across), lanes.count(sweep.batch)
    wide = points > _WIDEST_STEP and batch < _ENOUGH_BLOCKS
    if points > 1 and s.knob("grid", [False, True], wide):
        s.launches.append(Swept(s.kernel.stages, sweep, teams.block_size(s), width=0))
        return
    # With recurrences to spare, a thread takes several points of a step, and waits for fewer.
    spare = teams.power_of_two(s.machine.resident_threads / batch)
    width, team = min(teams.power_of_two(points), max(spare, 256), MOST_THREADS), 1
    if folds := outermost_folds(stage.body):
        depth = max(
            lanes.count(fold.args[1:]) if fold.args[1].extent != ir.UNBOUNDED else 1024
            for fold in folds
        )
        team = min(
            teams.power_of_two(depth / _SHORTEST_SHARE), spare // width, MOST_THREADS // width, 256
        )
        options = [1 << k for k in range(min(MOST_THREADS // width, 256).bit_length())]
        team = s.knob("team", options, max(team, 1))
    plenty = batch * width * team >= s.machine.resident_threads
    threads = s.knob("threads", [32, 64, 128, 256], 128 if plenty else WARP)
    ahead = s.knob("ahead", [1, 4, 8, 16, 32], 8 if plenty or width * team > 1 else 32)
    s.launches.append(Swept(s.kernel.stages, sweep, max(threads, width * team), width, team, ahead))


def outermost_folds(*roots: Node) -> list[Node]:
    """Return the reductions under `roots` that lie in no other loop."""
    nodes = ir.postorder(roots, lambda node: () if node.op in ir.INNER_LOOPS else node.args)
    return [node for node in nodes if node.op == "fold"]


def _as_map(s: Scheduler, stage: Recurrence) -> None:
    """Tensors that only share their work are plain stages of one launch."""
    members = tuple(
        Compute.of(m.name, stage.axes, stage.body.args[m.position], owners=m.owners)
        for m in s.kernel.outputs
        if isinstance(m, Member)
    )
    stored = tuple(range(len(members)))
    s.kernel = attrs.evolve(s.kernel, stages=members, stored=stored, shared=stage.axes)
    s.launches.append(teams.choose(s, members, stage.axes))
