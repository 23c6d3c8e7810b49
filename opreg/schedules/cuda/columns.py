"""The rule for a kernel that works along rows, and also reduces down its columns."""

from __future__ import annotations

import attrs

from opreg import dim, ir
from opreg.ir import algebra
from opreg.ir.stages import Compute, Defined
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import rewrites, teams
from opreg.transforms.column_sums import after_rows

_COLUMNS = 16  # of a thread, which has a total for each beside its row
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 512  # more would let a float32 sum drift


def rows_and_columns(s: Scheduler) -> None:
    """Each team takes many rows in turn with its totals in registers; then those are reduced."""
    if not after_rows(s.kernel):
        s.decline("all its stages have the common axes")
    (row,), first = s.kernel.shared, teams.together(s, _COLUMNS)
    resident = s.knob("resident", [512, 768, 1024], 512) // first.threads or 1
    each = first.threads // first.team
    blocks, rows = s.machine.processors * resident, dim.estimate(row.extent, 1 << 14)
    blocks = max(
        min(blocks, -(-rows // (each * _FEWEST_ROUNDS))), -(-rows // (each * _MOST_ROUNDS))
    )
    team = ir.axis(blocks * each)
    turn = ir.axis((row.extent + blocks * each - 1) // (blocks * each))
    place = algebra.flatten([turn, team], (turn.extent, team.extent))
    exists = algebra.simplified(ir.apply("lt", place, algebra.from_extent(row.extent)))

    def by_teams(stage: Defined) -> list[Defined]:
        if row in stage.axes or not teams.is_reduction(stage):
            return [stage]
        (term,), kind, axes = stage.sources, stage.body.data, (team, *stage.axes)
        value = ir.load(term, [place, *stage.axes], exists)
        body = ir.reduce(kind, ir.select(exists, value, ir.identity(kind, stage.dtype)), [turn])
        partial = Compute.of(f"{stage.name}_teams", axes, body, owners=stage.owners)
        return [partial, attrs.evolve(stage, body=ir.reduce(kind, ir.load(partial, axes), [team]))]

    s.kernel = rewrites.expand(s.kernel, by_teams)
    partials = [stage for stage in after_rows(s.kernel) if team in stage.axes]
    s.launches.append(
        attrs.evolve(first, stages=(*first.stages, *partials), rounds=turn, resident=resident)
    )
    s.kernel = rewrites.expand(
        s.kernel, lambda m: [m] if m in s.launches[0].stages else teams.split(s, m)
    )
    teams.in_turn(s, [stage for stage in s.kernel.stages if stage not in s.launches[0].stages])
