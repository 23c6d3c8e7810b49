"""Writes what a panel's rows have come to, after the last tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from opreg import dtypes, ir
from opreg.backends.cuda.grids import below, ceil_div, index, repeat, when
from opreg.backends.cuda.planes.approximations import approximated
from opreg.backends.cuda.planes.panel import BlockPanel, Frame, Places
from opreg.backends.cuda.planes.sweep import PanelSweep
from opreg.backends.cuda.staging import Tile
from opreg.ir import Node, algebra
from opreg.ir.loops import Barrier, Block, Buffer, Store, Vector
from opreg.ir.planes import Span
from opreg.ir.stages import Compute
from opreg.runtime.cuda.launch import VECTOR_BYTES
from opreg.schedules.cuda.lanes import divides

_RESULTS = 2  # the phase of shared memory that follows the operands'


def finished(sweep: PanelSweep, outputs: Sequence[Compute]) -> Block:
    """Store `outputs`, which are row sinks and their epilogues."""
    panel, (block, totals) = sweep.panel, sweep.totals()
    for stage in totals:
        if peak := sweep.maps.peak_of(stage):  # NaN where all is masked, as each weight would be
            is_empty = ir.apply("eq", peak.greatest, ir.identity("max", peak.greatest.dtype))
            totals[stage] = ir.select(is_empty, ir.const(np.nan, stage.dtype), totals[stage])
    reads = {ir.load(stage, stage.axes): total for stage, total in totals.items()}
    for stage in outputs:
        value = ir.load(stage, stage.axes) if stage in totals else stage.body
        if panel.plane.coarse and stage.dtype in dtypes.HALVES:  # divide once for each row
            value = ir.rewrite([value], lambda n: approximated(n) if n.op == "div" else n)[0]
        block += _written(sweep, stage, value, reads, (panel.memory[stage], ir.ZERO))
    return block


def partial(sweep: PanelSweep, part: Node, partials: Mapping[Compute, Buffer]) -> Block:
    """Store each row sink as one `part` of the columns has left it."""
    block, totals = sweep.totals()
    for stage, buffer in partials.items():
        start = algebra.flatten([part, ir.ZERO], (sweep.plan.parts, stage.size))
        block += _written(sweep, stage, totals[stage], {}, (buffer, start))
    return block


def _written(
    sweep: PanelSweep, stage: Compute, value: Node, reads: Places, target: tuple[Buffer, Node]
) -> Block:
    panel, at = sweep.panel, sweep.panel.memory.at
    buffer, position = target[0], index(target[1], algebra.flatten(stage.axes, stage.shape))
    places = panel.batch | panel.plane.rows.at(index(panel.first, panel.offset)) | reads
    store = lambda more: Store(buffer, at(position, places | more), at(value, places | more))
    if not panel.plane.beyond(stage.axes).axes:
        leads = below(panel.tile.column(ir.ZERO, ir.ZERO), 1)
        return panel.each_row(*when(ir.all_of([panel.exists, leads]), store({})))
    sink = next(s for s in sweep.sinks if s.stage in (stage, *stage.sources))
    frame, width = sink.results, sink.form.along
    *_, piece, lane = panel.axes_of(frame)
    column = frame.column(piece, lane)
    drain: Block = ()
    own = store(width.at(column))
    if _is_worth_turning(panel, stage, frame, width):
        tile = Tile("results", stage.dtype, panel.plan.rows, frame.columns, True, phase=_RESULTS)
        own = Store(tile.buffer, tile.slot(ir.ZERO, panel.offset, column), own.value)
        drain = _drained(panel, tile, width, buffer, position)
    if divides(int(lane.extent), width.extent):
        body = when(below(frame.column(piece, ir.ZERO), width.extent), Vector(lane, (own,)))
    else:
        body = repeat(lane, *when(below(column, width.extent), own))
    body = panel.each_row(*when(panel.exists, *repeat(piece, *body)))
    return (Barrier(), *body, Barrier(), *drain) if drain else body


def _is_worth_turning(panel: BlockPanel, stage: Compute, frame: Frame, width: Span) -> bool:
    """Say whether to pass through shared memory, since a team's pairs fill only part of a line."""
    plan, size = panel.plan, dtypes.itemsize(stage.dtype)
    in_packs = stage.axes[-1] is width.axes[-1] and divides(VECTOR_BYTES, width.extent * size)
    fits = plan.rows * frame.columns * size + plan.small_bytes <= plan.shared_bytes
    return plan.on_tensor_cores and in_packs and fits and size == 2


def _drained(panel: BlockPanel, tile: Tile, width: Span, buffer: Buffer, position: Node) -> Block:
    threads, packs = panel.plan.threads, width.extent // tile.pack
    turn, lane = ir.axis(ceil_div(tile.side * packs, threads)), ir.axis(tile.pack)
    number = index((turn, threads), panel.thread)
    offset, pack = algebra.unflatten(number, (tile.side, packs))
    row, column = index(panel.first, offset), index((pack, tile.pack), lane)
    place = panel.memory.at(position, panel.batch | panel.plane.rows.at(row) | width.at(column))
    inside = ir.all_of([below(offset, tile.side), below(row, panel.plane.rows.extent)])
    move = Vector(lane, (Store(buffer, place, tile.element(ir.ZERO, offset, column)),))
    return repeat(turn, *when(inside, move))
