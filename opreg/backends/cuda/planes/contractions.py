"""The contractions of one tile, on tensor cores or by each thread in its own registers."""

from __future__ import annotations

import abc
from collections.abc import Iterator

import attrs

from opreg import ir
from opreg.backends.cuda.grids import Local, below, index, nest, repeat, when
from opreg.backends.cuda.matrices import Fragments
from opreg.backends.cuda.planes.bounds import Position
from opreg.backends.cuda.planes.maps import Peak
from opreg.backends.cuda.planes.operands import Tiles
from opreg.backends.cuda.planes.panel import BlockPanel, Frame, assign, clamped
from opreg.backends.cuda.staging import Tile
from opreg.backends.maths.values import Term
from opreg.ir import Node
from opreg.ir.loops import Barrier, Block, Statement, Store, Vector
from opreg.ir.planes import half_of
from opreg.ir.stages import Compute

_PACK, _UNROLLED = 4, 8  # steps of a depth
_TOP_BINADE = 14  # where a row's greatest weight is put, for float16
_LEAST_TOP = 2.0**-100


class TileContraction(abc.ABC):
    """A product, or a sink that has a width, with its `results` in registers.

    Attributes:
        weights: For a sink, the registers in which it expects each of its left operands.
    """

    def __init__(self, stage: Compute, panel: BlockPanel, tiles: Tiles) -> None:
        self.stage, self.panel, self.tiles = stage, panel, tiles
        self.form = form = panel.plan.contractions[stage]
        self.padded = panel.plan.padded(form)
        self.results = panel.frame(stage.name, stage.dtype, self.padded * form.is_sink)
        self.weights: dict[Node, Frame] = {}

    def cleared(self) -> Block:
        nothing = ir.identity(self.stage.body.data, self.stage.dtype)
        return self.panel.over(self.results, self.panel.put(self.results, nothing))

    def rescaled(self, peak: Peak | None) -> Block:
        """Bring the sums so far in line with a new maximum."""
        return () if peak is None else self._times(ir.cast(peak.shrink, self.stage.dtype))

    def _times(self, factor: Node) -> Block:
        return self.panel.over(self.results, self.panel.put(self.results, factor, "mul"))

    @abc.abstractmethod
    def prepared(self) -> Block:
        """Put a sink's weights where it multiplies them."""

    @abc.abstractmethod
    def started(self, at: Position, step: Node) -> Block:
        """Multiply, in work that may run on until it is `finished`."""

    def finished(self) -> Block:
        return ()

    @property
    def total(self) -> Node:
        """An element of a sink, after the last tile."""
        return self.panel.element(self.results)


class InRegisters(TileContraction):
    """Any term and any reduction. A sink's weights pass through shared memory."""

    def __init__(self, stage: Compute, panel: BlockPanel, tiles: Tiles) -> None:
        super().__init__(stage, panel, tiles)
        plan, form = panel.plan, self.form
        if form.is_sink:
            self.weights = {n: panel.frame("weights", n.dtype) for n in form.left}
            self._left = {
                n: Tile("weights", n.dtype, plan.rows, plan.columns, True) for n in form.left
            }
        else:
            self._left = {n: tiles.left(form, n) for n in form.left}

    def prepared(self) -> Block:
        panel = self.panel
        column = panel.tile.column(*panel.axes[2:])
        stores = tuple(
            Store(
                tile.buffer,
                tile.slot(ir.ZERO, panel.offset, column),
                panel.element(self.weights[n]),
            )
            for n, tile in self._left.items()
        )
        return (*nest(panel.axes[:3], Vector(panel.axes[3], stores)), Barrier()) if stores else ()

    def started(self, at: Position, step: Node) -> Block:
        panel, form, results = self.panel, self.form, self.results
        axes, length = panel.axes_of(results), panel.plan.columns if form.is_sink else self.padded
        used = min(length, length if form.is_sink else form.extent + -form.extent % _PACK)
        group = _UNROLLED if form.is_plain and used % _UNROLLED == 0 else _PACK
        turn, pack, k = ir.axis(used // group), ir.axis(group // _PACK), ir.axis(_PACK)
        depth, across = index((turn, group), (pack, _PACK), k), results.column(*axes[2:])
        column, inner = (depth, across) if form.is_sink else (across, depth)
        places = panel.places | at.column(column) | form.along.at(clamped(inner, form.extent))
        fetch: list[Statement] = []
        right = {n: self.tiles.right(form, n) for n in form.right}
        for tiles, (outer, lane), offset, which in (
            (self._left, axes[:2], panel.offset, ir.ZERO),
            (right, axes[2:], across, step),
        ):
            for node, tile in tiles.items():
                local = Local("fragment", (outer.extent * lane.extent * _PACK,), tile.dtype)
                slot = index((outer, int(lane.extent) * _PACK), (lane, _PACK), k)
                store = Store(local, slot, tile.element(which, offset, depth))
                order = (lane, k) if tile.along_depth else (k, lane)
                fetch += nest((outer, order[0]), Vector(order[1], (store,)))
                places[node] = ir.cast(ir.load(local, [slot]), node.dtype)
        update = panel.put(results, panel.memory.at(form.term, places), self.stage.body.data)
        real = at.has(depth) if form.is_sink else below(depth, form.extent)
        updates = repeat(k, *when(ir.TRUE if form.is_plain else real, *nest(axes, update)))
        loop = repeat(turn, *repeat(pack, *fetch, *updates), kind="rolled")
        return loop if form.is_sink else (*self.cleared(), *loop)


class OnTensorCores(TileContraction):
    """A sum of products of halves. A sink's weights stay in registers, as one half or more."""

    results: Fragments

    def __init__(self, stage: Compute, panel: BlockPanel, tiles: Tiles) -> None:
        super().__init__(stage, panel, tiles)
        form = self.form
        self._top = panel.per_row("top", stage.dtype)  # the greatest of a row's weights so far
        if form.is_sink:
            (weight,) = form.left
            if half_of(weight) == form.half and weight.args[0].op == "cast":
                unrounded = weight.args[0].args[0]  # which is rounded in pairs instead
                weight = unrounded if unrounded.dtype == weight.dtype else weight
            self.weights = {weight: panel.frame("weights", weight.dtype)}
        parts = (
            attrs.evolve(self.results, name="part", columns=panel.plan.columns)
            for _ in range(form.parts)
        )
        self._parts = {part: part.narrowed(form.half or "") for part in parts}

    def cleared(self) -> Block:
        least = assign(self._top, ir.const(_LEAST_TOP, self._top.dtype))
        return (*super().cleared(), *self.panel.each_row(least) * self.form.is_scaled)

    def prepared(self) -> Block:
        return tuple(self._prepared())

    def _prepared(self) -> Iterator[Statement]:
        panel, (weights,), half = self.panel, self.weights.values(), self.form.half
        assert half is not None
        rest = panel.element(weights)
        if self.form.is_scaled:
            top, change = (panel.per_row(name, rest.dtype) for name in ("top", "change"))
            yield from panel.each_row(assign(top, self._top))
            yield from panel.over(weights, assign(top, ir.apply("abs", rest), "max"))
            yield from panel.across(top, "max")
            ratio = ir.apply("mul", _scale(top), _unscale(self._top))
            yield from panel.each_row(assign(change, ratio), assign(self._top, top))
            yield from self._times(change)
            rest = ir.apply("mul", rest, _scale(top))
        for part, (rounding, _) in self._parts.items():
            yield from (*panel.over(part, panel.put(part, rest)), *rounding)
            rest = ir.apply("sub", rest, ir.cast(ir.cast(rest, half), rest.dtype))

    def started(self, at: Position, step: Node) -> Block:
        form, results = self.form, self.results
        right = self.tiles.right(form, form.right[0]), step
        if form.is_sink:
            return tuple(
                s
                for _, held in reversed(self._parts.values())
                for s in results.add_product(held, right)
            )
        return results.product((self.tiles.left(form, form.left[0]), ir.ZERO), right)

    def finished(self) -> Block:
        return self.results.finished()

    @property
    def total(self) -> Node:
        total = super().total
        return ir.apply("mul", total, _unscale(self._top)) if self.form.is_scaled else total


def _unscale(top: Node) -> Node:
    x = Term(top)
    binade = (x.bits & x.like(float("inf")).bits) - (_TOP_BINADE << x.format.fraction_bits)
    return binade.view(top.dtype).node


def _scale(top: Node) -> Node:
    """Return the power of two that brings `top` near the end of the range of float16."""
    x = Term(_unscale(top))
    return (x.like(2.0**127).bits - x.bits).view(top.dtype).node
