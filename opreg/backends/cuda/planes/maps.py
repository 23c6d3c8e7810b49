"""What a thread does with its elements of a tile, between the products and the sums of those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from opreg import dtypes, ir
from opreg.backends.cuda.grids import nest, repeat, when
from opreg.backends.cuda.planes.approximations import approximated, peeled
from opreg.backends.cuda.planes.bounds import Position, TileBounds
from opreg.backends.cuda.planes.operands import Lines
from opreg.backends.cuda.planes.panel import BlockPanel, Frame, Places, assign
from opreg.backends.cuda.staging import Tile
from opreg.ir import Node
from opreg.ir.loops import Block, Statement, Together, Vector
from opreg.ir.runs import holding
from opreg.ir.stages import Compute
from opreg.schedules.cuda.lanes import divides
from opreg.schedules.cuda.planes.operands import running_peak

Evaluate = Callable[[Node], Node]


@attrs.frozen(eq=False)
class Peak:
    """A running max of `factor` times `score`, by which sums are weighted.

    Attributes:
        scores: The tile's.
        greatest: Of the scores so far.
        shift: The same, but finite.
        shrink: The factor for the sums of the tiles before.
    """

    score: Node
    factor: float
    scores: Frame
    greatest: Node
    shift: Node
    shrink: Node


class Maps:
    """The sinks that are no contractions, and the `weights` of those that are.

    Attributes:
        weights: The registers that each is left in.
        folds: Each thread's share of the row sinks that have no width.
    """

    def __init__(
        self,
        panel: BlockPanel,
        bounds: TileBounds,
        products: Mapping[Compute, Frame],
        weights: Mapping[Node, Frame],
        spanning: Mapping[Node, Tile],
    ) -> None:
        self.panel, self.bounds, self.weights = panel, bounds, weights
        self._spanning = spanning
        plan, plane = panel.plan, panel.plane
        others = [m for m in plan.stages if m not in plan.contractions and not plane.is_epilogue(m)]
        roots = [*weights, *[stage.value for stage in others]]
        running = {n: stage for n in ir.walk(*roots) if (stage := running_peak(n))}
        self.peaks = {stage: self._peak(stage) for stage in running.values()}
        self.stored = [m for m in others if not plane.is_row_sink(m)]
        self.folds = {
            m: panel.per_row(m.name, m.dtype)
            for m in others
            if m not in (*self.stored, *self.peaks)
        }
        tokens = {n: ir.leaf("operand", n.dtype, k) for k, n in enumerate(running)}
        self._held = {ir.load(m, m.axes): panel.element(frame) for m, frame in products.items()}
        for node, stage in running.items():
            peak = self.peaks[stage]
            self._held[tokens[node]] = self._weight(peak, panel.element(peak.scores))
        roots = [*weights, *[stage.value for stage in (*self.folds, *self.stored)]]
        self._terms = dict(zip(roots, self._prepared(roots, tokens), strict=True))
        self.lines = Lines(panel, [*self._terms.values(), *[p.score for p in self.peaks.values()]])

    def _prepared(self, roots: Sequence[Node], replace: Places | None = None) -> list[Node]:
        if not self.panel.plane.coarse:
            return ir.rewrite(roots, replace=replace)
        masks = {test: test for test in self.panel.plane.mask}
        return ir.rewrite(roots, approximated, masks | (replace or {}))

    def _peak(self, stage: Compute) -> Peak:
        panel, (score,) = self.panel, self._prepared([stage.value])
        score, factor = peeled(score) if panel.plane.coarse else (score, 1.0)
        rows = (panel.per_row(name, stage.dtype) for name in (stage.name, "shift", "shrink"))
        return Peak(score, factor, panel.frame("scores", stage.dtype), *rows)

    def _weight(self, peak: Peak, score: Node) -> Node:
        """The greatest score less the shift is exactly 0, which a multiply-add would not give."""
        excess = ir.apply("sub", score, peak.shift)
        exponent = ir.apply("mul", excess, ir.const(peak.factor, score.dtype))
        return self._prepared([ir.apply("exp", exponent)])[0]

    def peak_of(self, stage: Compute) -> Peak | None:
        """Return the running max by which a sum is weighted."""
        return next((self.peaks[source] for source in stage.sources if source in self.peaks), None)

    def begin(self) -> Block:
        rows = self.folds | {stage: peak.greatest for stage, peak in self.peaks.items()}
        starts = [assign(read, _nothing(stage)) for stage, read in rows.items()]
        return (*self.lines.of_rows(), *self.panel.each_row(*starts))

    def end(self) -> tuple[Block, dict[Compute, Node]]:
        """Return what joins the threads' shares, and then each row's results."""
        joins = [s for m, read in self.folds.items() for s in self.panel.across(read, m.body.data)]
        return tuple(joins), self.folds | {
            stage: ir.apply("mul", peak.greatest, ir.const(peak.factor, stage.dtype))
            for stage, peak in self.peaks.items()
        }

    def tile(self, at: Position, step: Node) -> Iterator[Statement]:
        panel = self.panel
        for peak in self.peaks.values():
            yield from self._versioned(
                at, step, [peak.score], functools.partial(self._scores, peak)
            )
            yield from self._followed(peak)
        shares = {stage: panel.per_row("share", stage.dtype) for stage in self.folds}
        starts = {stage: _nothing(stage) for stage in shares}
        starts |= {
            m: ir.const(-0.0, m.dtype)
            for m in shares
            if m.body.data == "add" and dtypes.is_float(m.dtype)
        }
        yield from panel.each_row(*[assign(shares[m], start) for m, start in starts.items()])
        rest = functools.partial(self._rest, shares)
        yield from self._versioned(at, step, list(self._terms.values()), rest)
        for stage, read in self.folds.items():
            if weighting := self.peak_of(stage):
                shrink = ir.cast(weighting.shrink, stage.dtype)
                yield from panel.each_row(
                    assign(read, ir.apply("fma", read, shrink, shares[stage]))
                )
            else:
                yield from panel.each_row(assign(read, shares[stage], stage.body.data))

    def _versioned(
        self,
        at: Position,
        step: Node,
        terms: Sequence[Node],
        body: Callable[[Evaluate, Node], Block],
    ) -> Block:
        panel = self.panel
        offset = panel.tile.column(*panel.axes[2:])
        places = panel.places | self._held | self.lines.places(step, offset)

        def version(known: Places, has: Node) -> Block:
            here = places | at.column(offset, exists=has is ir.TRUE) | known
            needed = set(ir.walk(*ir.rewrite(terms, replace=known)))
            reads: Block = ()
            for load, tile in self._spanning.items():
                frame = panel.frame("read", load.dtype)
                store = panel.put(frame, tile.element(step, panel.offset, offset))
                here[load] = panel.element(frame)
                reads += nest(panel.axes[:3], Vector(panel.axes[3], (store,))) * (load in needed)
            return reads + body(lambda node: panel.memory.at(node, here), has)

        tested = ir.rewrite(terms, replace=holding(panel.plane.mask)) != list(terms)
        return self.bounds.versioned(at, version, tested)

    def _scores(self, peak: Peak, value: Evaluate, has: Node) -> Block:
        score = ir.select(has, value(peak.score), ir.identity("max", peak.score.dtype))
        return self._each_element(Together((self.panel.put(peak.scores, score),)))

    def _each_element(self, body: Together) -> Block:
        return nest(self.panel.axes, body)

    def _followed(self, peak: Peak) -> Block:
        panel, dtype = self.panel, peak.score.dtype
        best, chain = panel.per_row("best", dtype), panel.per_row("chain", dtype)
        finite = ir.apply("max", best, ir.const(np.finfo(dtype).min, dtype))
        _, _, piece, lane = panel.axes
        along = repeat(piece, assign(chain, panel.element(peak.scores), "max"))
        # A chain for each lane, since each step waits for the one before.
        chains = repeat(lane, assign(chain, peak.greatest), *along, assign(best, chain, "max"))
        return (
            *panel.each_row(assign(best, ir.identity("max", dtype)), *chains),
            *panel.across(best, "max"),
            *panel.each_row(
                assign(peak.shift, finite),
                assign(peak.shrink, self._weight(peak, peak.greatest)),
                assign(peak.greatest, best),
            ),
        )

    def _rest(self, shares: Mapping[Compute, Node], value: Evaluate, has: Node) -> Block:
        panel, term = self.panel, lambda node: value(self._terms[node])
        stores = [
            panel.put(frame, ir.select(has, term(node), ir.const(0, node.dtype)))
            for node, frame in self.weights.items()
        ]
        for stage, share in shares.items():
            own = ir.select(has, term(stage.value), _nothing(stage))
            stores.append(assign(share, ir.apply(stage.body.data, share, own)))
        block = self._each_element(Together(tuple(stores))) if stores else ()
        writes = tuple(
            panel.memory.store(stage, map(value, stage.axes), term(stage.value))
            for stage in self.stored
        )
        if (
            writes
            and has is ir.TRUE
            and divides(int(panel.axes[3].extent), panel.plan.along.extent)
        ):
            return block + nest(panel.axes[:3], *when(panel.exists, Vector(panel.axes[3], writes)))
        return block + nest(panel.axes, *when(ir.all_of([panel.exists, has]), *writes))


def _nothing(stage: Compute) -> Node:
    return ir.identity(stage.body.data, stage.dtype)
