"""Takes one panel through its tiles, in a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from opreg import ir
from opreg.backends.cuda import staging
from opreg.backends.cuda.grids import below, call, index, let, shuffle, when
from opreg.backends.cuda.planes.bounds import Position, TileBounds
from opreg.backends.cuda.planes.contractions import InRegisters, OnTensorCores, TileContraction
from opreg.backends.cuda.planes.maps import Maps
from opreg.backends.cuda.planes.operands import Tiles
from opreg.backends.cuda.planes.panel import BlockPanel, Frame
from opreg.ir import Node, algebra
from opreg.ir.loops import Block, Loop, Statement
from opreg.ir.stages import Compute


class PanelSweep:
    """Writes the statements of one block, which has one `part` of a panel's tiles."""

    def __init__(self, panel: BlockPanel, part: Node) -> None:
        self.panel, self.plan = panel, panel.plan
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

    def totals(self) -> tuple[Block, dict[Compute, Node]]:
        """Return what follows the last tile, and then a thread's element of each row sink."""
        joins, totals = self.maps.end()
        return joins, totals | {sink.stage: sink.total for sink in self.sinks}


def _finished(contractions: Iterable[TileContraction]) -> Block:
    return tuple(statement for each in contractions for statement in each.finished())
