"""Takes one panel through its tiles, in a pipeline, and writes its rows' results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from opreg import ir
from opreg.backends.cuda import staging
from opreg.backends.cuda.grids import below, call, index, let, nest, repeat, shuffle, when
from opreg.backends.cuda.planes.bounds import Position, TileBounds
from opreg.backends.cuda.planes.contractions import InRegisters, OnTensorCores, TileContraction
from opreg.backends.cuda.planes.maps import Maps
from opreg.backends.cuda.planes.operands import Tiles
from opreg.backends.cuda.planes.panel import BlockPanel, Frame, Places
from opreg.ir import Node, algebra
from opreg.ir.loops import Block, Buffer, Loop, Statement, Store, Vector
from opreg.ir.stages import Compute
from opreg.schedules.cuda.lanes import divides


class PanelSweep:
    """Writes the statements of one block, which has one `part` of a panel's tiles."""

    def __init__(self, panel: BlockPanel, part: Node) -> None:
        self.panel, self.plan, self.part = panel, panel.plan, part
        self.bounds = TileBounds(panel)
        self.tiles = Tiles(panel, self.bounds)
        contractions = [
            (OnTensorCores if form.half else InRegisters)(stage, panel, self.tiles)
            for stage, form in self.plan.contractions.items()
        ]
        self.products = [each for each in contractions if not each.form.is_sink]
        self.sinks = [each for each in contractions if each.form.is_sink]
        weights: dict[Node, Frame] = {}
        for sink in self.sinks:
            sink.weights = {n: weights.setdefault(n, frame) for n, frame in sink.weights.items()}
        results = {product.stage: product.results for product in self.products}
        self.maps = Maps(panel, self.bounds, results, weights, self.tiles.spanning)
        shares = [ir.apply("mul", self.bounds.count, index(part, k)) for k in (0, 1)]
        self.start, stop = (
            algebra.simplify(ir.apply("floordiv", n, ir.const(self.plan.parts))) for n in shares
        )
        self.count = index(stop, (self.start, -1))

    def statements(self) -> Block:
        starts = [statement for sink in self.sinks for statement in sink.cleared()]
        loop = self.bounds.around(*self._pipeline())
        # A panel that has no tile must still wait for its rows' copies.
        ends = staging.commit_copies(), *staging.await_copies()[:1]
        return (*self.tiles.of_rows(), *self.maps.begin(), *starts, *loop, *ends)

    def _visit(self, turn: Node, body: Callable[[Position, Node], Iterable[Statement]]) -> Block:
        """Return `body` of a tile and its step of the pipeline, unless the tile is skipped."""
        step = staging.step_of(turn, self.plan.steps)
        return self.bounds.visit(index(self.start, turn), lambda at: tuple(body(at, step)))

    def _ahead(self, turn: Node, body: Callable[[Position, Node], Iterable[Statement]]) -> Block:
        return when(algebra.simplified(ir.apply("lt", turn, self.count)), *self._visit(turn, body))

    def _fetch(self, turn: Node) -> Block:
        fills = lambda at, step: (*self.tiles.of_columns(at, step), *self.maps.lines.fetch(at))
        return (*self._ahead(turn, fills), staging.commit_copies())

    def _publish(self, turn: Node) -> Block:
        return self._ahead(turn, self.maps.lines.publish)

    def _pipeline(self) -> Block:
        *earlier, latest = map(ir.const, range(self.plan.steps - 1))
        first = [s for turn in earlier for s in (*self._fetch(turn), *self._publish(turn))]
        loop = self._staggered if self.plan.staggered else self._in_step
        return (*first, *self._fetch(latest), *loop(ir.axis(self.bounds.most)))

    def _in_step(self, turn: Node) -> Block:
        """Return the loop in which all warps begin each tile together."""
        plan, ahead = self.plan, self.plan.steps - 1
        arrival = staging.await_copies(ahead - 1, publish=plan.warpgroups)
        fetch = self._fetch(index(turn, ahead))
        # Copies can start while the products run, unless the tile may be skipped.
        meanwhile = plan.warpgroups and not self.bounds.survey

        def tile(at: Position, step: Node) -> Iterator[Statement]:
            yield from (*self._products(at, step), *fetch * meanwhile, *_finished(self.products))
            yield from (*self._maps(at, step), *self._sinks(at, step), *_finished(self.sinks))

        body = self._publish(index(turn, ahead - 1)) + arrival + fetch * (not meanwhile)
        return (Loop(turn, ir.ZERO, self.count, body + self._visit(turn, tile), "rolled"),)

    def _staggered(self, turn: Node) -> Block:
        """Return the loop in which one half of the block multiplies while the other does its maps.

        Each half meets the other at a point of its own, and from there to the next reads the sinks'
        operands of one tile and the products' of the next.
        """
        half, following = ir.axis(2), index(turn, 1)
        leads, more = below(half, 1), ir.apply("lt", following, self.count)
        meeting = *self._publish(following), *staging.await_copies(publish=True)[:-1], call("meet")
        fetch, sinks = self._fetch(index(turn, 2)), self._visit(turn, self._sinks)
        onward = *sinks, *self._visit(following, self._products), *when(leads, *fetch)
        # The assembler makes products synchronous if any may run on past the end of an iteration.
        body = (
            *when(ir.apply("not", leads), *meeting, *fetch),
            *self._visit(turn, self._maps),
            *when(leads, *meeting),
            *when(more, *onward, *_finished(self.products), *_finished(self.sinks)),
            *when(ir.apply("not", more), *sinks, *_finished(self.sinks)),
        )
        own = algebra.unflatten(self.panel.thread, (2, self.plan.threads // 2))[0]
        # Taken from one lane, it is known to be the same throughout a warp.
        own = ir.cast(shuffle("shuffle_from", ir.cast(own, "int32"), ir.ZERO), ir.INDEX)
        return (
            *staging.await_copies(1, publish=True),
            *self._ahead(ir.ZERO, lambda *at: (*self._products(*at), *_finished(self.products))),
            *let(half, own, Loop(turn, ir.ZERO, self.count, body, "rolled")),
        )

    def _products(self, at: Position, step: Node) -> Iterator[Statement]:
        for product in self.products:
            yield from product.started(at, step)

    def _maps(self, at: Position, step: Node) -> Iterator[Statement]:
        yield from self.maps.tile(at, step)
        for sink in self.sinks:
            yield from (*sink.rescaled(self.maps.peak_of(sink.stage)), *sink.prepared())

    def _sinks(self, at: Position, step: Node) -> Iterator[Statement]:
        for sink in self.sinks:
            yield from sink.started(at, step)

    def results(self, outputs: Sequence[Compute]) -> Block:
        """Store the `outputs` that the rows decide: row sinks, and their epilogues."""
        joins, totals = self._totals()
        for stage in totals:
            if peak := self.maps.peak_of(stage):  # NaN where all is masked, as each weight would be
                is_empty = ir.apply("eq", peak.greatest, ir.identity("max", peak.greatest.dtype))
                totals[stage] = ir.select(is_empty, ir.const(np.nan, stage.dtype), totals[stage])
        reads = {ir.load(stage, stage.axes): total for stage, total in totals.items()}
        memory, block = self.panel.memory, list(joins)
        for stage in outputs:
            value = ir.load(stage, stage.axes) if stage in totals else stage.body
            block += self._written(stage, self.maps.cheapened(value), reads, memory[stage], ir.ZERO)
        return tuple(block)

    def partial_results(self, partials: Mapping[Compute, Buffer]) -> Block:
        """Store each row sink as this part has it."""
        joins, totals = self._totals()
        block = list(joins)
        for stage, buffer in partials.items():
            offset = algebra.flatten([self.part, ir.ZERO], (self.plan.parts, stage.size))
            block += self._written(stage, totals[stage], {}, buffer, offset)
        return tuple(block)

    def _totals(self) -> tuple[Block, dict[Compute, Node]]:
        joins, totals = self.maps.end()
        return joins, totals | {sink.stage: sink.total for sink in self.sinks}

    def _written(
        self, stage: Compute, value: Node, reads: Places, buffer: Buffer, offset: Node
    ) -> Block:
        panel, width = self.panel, self.panel.plane.beyond(stage.axes)
        position = index(offset, algebra.flatten(stage.axes, stage.shape))
        places = panel.batch | panel.plane.rows.at(index(panel.first, panel.offset)) | reads

        def store(more: Places) -> Store:
            at, result = (panel.memory.at(n, places | more) for n in (position, value))
            return Store(buffer, at, result)

        if not width.axes:
            leads = below(panel.tile.column(ir.ZERO, ir.ZERO), 1)
            return panel.each_row(*when(ir.all_of([panel.exists, leads]), store({})))
        sink = next(s for s in self.sinks if s.stage in (stage, *stage.sources))
        width = sink.form.along
        *_, piece, lane = axes = panel.axes_of(sink.results)
        column = sink.results.column(piece, lane)
        if divides(int(lane.extent), width.extent):
            inside = below(sink.results.column(piece, ir.ZERO), width.extent)
            body = when(inside, Vector(lane, (store(width.at(column)),)))
        else:
            body = repeat(lane, *when(below(column, width.extent), store(width.at(column))))
        return panel.each_row(*when(panel.exists, *nest(axes[2:3], *body)))


def _finished(contractions: Iterable[TileContraction]) -> Block:
    return tuple(statement for each in contractions for statement in each.finished())
