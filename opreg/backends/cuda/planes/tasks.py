"""Shares a plane's panels out among blocks, and joins what those have kept apart."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from opreg import ir
from opreg.backends.cuda import grids
from opreg.backends.cuda.grids import Grid, Local, below, ceil_div, index, let, repeat, when
from opreg.backends.cuda.planes import results
from opreg.backends.cuda.planes.panel import BlockPanel, assign
from opreg.backends.cuda.planes.sweep import PanelSweep
from opreg.backends.memory import Memory
from opreg.ir import Node, algebra
from opreg.ir.loops import Block, Buffer, Statement
from opreg.ir.planes import Span
from opreg.ir.runs import Runs
from opreg.ir.stages import Compute, Stage
from opreg.schedules.cuda.lanes import divides
from opreg.schedules.cuda.planes.panels import PanelMapping

_JOINERS = 128


def lower(plan: PanelMapping, memory: Memory, stored: Collection[Stage]) -> list[Grid]:
    """Return the launches that run `plan`."""
    plane, thread = plan.plane, ir.axis(plan.threads)
    batch, number = (
        ir.axis(Span(plane.batch).extent),
        ir.axis(ceil_div(plane.rows.extent, plan.rows)),
    )
    block = ir.axis(batch.extent * number.extent * plan.parts)
    *task, part = _task(plan, block)
    panel = BlockPanel(
        plan, memory, thread, Span(plane.batch).at(batch), index((number, plan.rows))
    )
    sweep = PanelSweep(panel, part)
    outputs = [m for m in plan.stages if m in stored and not plane.columns.meets(m.axes)]
    sinks = filter(plane.is_row_sink, plan.stages)
    partials = {
        m: Buffer("parts", (plan.parts * m.size,), m.dtype) for m in sinks if plan.parts > 1
    }
    body = sweep.statements() + (
        results.partial(sweep, part, partials) if partials else results.finished(sweep, outputs)
    )
    body = let(batch, task[0], *let(number, task[1], *body))
    launches = [Grid(grids.over_blocks(block, *body), (thread,), plan.resident)]
    if sweep.bounds.survey:
        launches.insert(0, sweep.bounds.survey.grid(memory))
    return launches + ([_joined(plan, memory, partials, outputs)] if partials else [])


def _task(plan: PanelMapping, block: Node) -> tuple[Node, Node, Node]:
    """Return a block's place in the batch, its panel and its part. The longest go first."""
    plane, runs = plan.plane, Runs.of(plan.plane, plan.along)
    panels = ceil_div(plane.rows.extent, plan.rows)
    last = plane.rows.axes[-1].extent if plane.rows.axes else 1
    heads = Span(plane.rows.axes[:-1]).extent if divides(plan.rows, last) else 1
    turns = last // plan.rows if heads != 1 else panels
    shape = Span(plane.batch).extent // plan.group, turns, plan.group, heads, plan.parts
    outer, turn, inner, head, part = algebra.unflatten(block, shape)
    if any(plane.rows.meets(stop.axes) for stop in runs.stops):
        turn = index(algebra.from_extent(turns - 1), (turn, -1))
    return index((outer, plan.group), inner), algebra.flatten([head, turn], (heads, turns)), part


def _joined(
    plan: PanelMapping,
    memory: Memory,
    partials: Mapping[Compute, Buffer],
    outputs: Sequence[Compute],
) -> Grid:
    """Give a thread to each element of the widest output, and of each of the others."""
    plane, thread = plan.plane, ir.axis(_JOINERS)
    rows = Span((*plane.batch, *plane.rows.axes))
    widest = max(int(plane.beyond(stage.axes).extent) for stage in outputs)
    block = ir.axis(ceil_div(rows.extent * widest, _JOINERS))
    element = index((block, _JOINERS), thread)
    row, column = algebra.unflatten(element, (rows.extent, widest))
    body: list[Statement] = []
    for stage in outputs:
        width = plane.beyond(stage.axes)
        places = rows.at(row) | width.at(column)
        read = ir.load(stage, stage.axes)
        needed = ir.postorder([stage], lambda m: [s for s in partials if s in m.sources])
        totals: dict[Node, Node] = {}
        steps = [
            s for m in needed if m in partials for s in _total(plan, m, partials, places, totals)
        ]
        value = memory.at(read if stage in partials else stage.body, places | totals)
        store = memory.store(stage, [places[axis] for axis in stage.axes], value)
        body += when(below(column, width.extent), *steps, store)
    inside = when(below(element, rows.extent * widest), *body)
    return Grid(grids.over_blocks(block, *inside), (thread,))


def _total(
    plan: PanelMapping,
    stage: Compute,
    partials: Mapping[Compute, Buffer],
    places: Mapping[Node, Node],
    totals: dict[Node, Node],
) -> Block:
    """Join the parts of a sink, whose `max` if it has one is in `totals`, and add it to those."""
    part, total = ir.axis(plan.parts), ir.load(Local(stage.name, (1,), stage.dtype), [ir.ZERO])

    def share(sink: Compute) -> Node:
        place = algebra.flatten([part, *[places[a] for a in sink.axes]], (plan.parts, *sink.shape))
        return ir.load(partials[sink], [place])

    term, kind = share(stage), stage.body.data
    for peak in (sink for sink in partials if sink in stage.sources):
        weight = ir.apply("exp", ir.apply("sub", share(peak), totals[ir.load(peak, peak.axes)]))
        term = ir.apply("mul", term, ir.cast(weight, stage.dtype))
    totals[ir.load(stage, stage.axes)] = total
    return assign(total, ir.identity(kind, stage.dtype)), *repeat(part, assign(total, term, kind))
