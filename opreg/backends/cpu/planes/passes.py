"""Takes one panel of rows through the columns: once, or once for each sink that needs another."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opreg import ir
from opreg.backends.cpu.planes.bounds import Bounds
from opreg.backends.cpu.planes.contractions import TileContractions
from opreg.backends.cpu.planes.operands import ColumnTile, Reader, TileOperands
from opreg.backends.cpu.planes.staging import Kept, Panel, Places
from opreg.backends.cpu.planes.statements import (
    add,
    below,
    chunks,
    least,
    let,
    mul,
    serial,
    sub,
    update,
    vector,
    vectorised,
    when,
)
from opreg.backends.cpu.planes.steps import TileStep, itinerary, own_read
from opreg.dim import Extent
from opreg.ir import Node, algebra
from opreg.ir.loops import Block, Buffer, Statement, Store, Together
from opreg.ir.stages import Compute
from opreg.transforms.kernel import Kernel

Target = tuple[Buffer, Node]  # where a column sink is added up, and the offset in that


class PanelWriter:
    """Writes the statements of one panel.

    Attributes:
        results: Those of each row sink, so far.
        shrinks: For the read of each running max, the factor for the sums of the tiles before.
    """

    def __init__(self, kernel: Kernel, panel: Panel, targets: Mapping[Compute, Target]) -> None:
        self.kernel, self.panel, self.targets = kernel, panel, targets
        self.plane, self.lanes = panel.plane, panel.plan.lanes
        self.members = [stage for stage in kernel.stages if isinstance(stage, Compute)]
        swept = [stage for stage in self.members if not self.plane.is_epilogue(stage)]
        self.itinerary, self.bounds = itinerary(swept, self.plane), Bounds(panel)
        self.operands = TileOperands(panel, self.itinerary, self.members)
        sinks = filter(self.plane.is_row_sink, swept)
        self.results = {stage: panel.lanes_of(stage.body, self._width(stage)) for stage in sinks}
        self.shrinks: dict[Node, Kept] = {}

    def statements(self) -> Block:
        block = [self._filled(h, _nothing(s), self._width(s)) for s, h in self.results.items()]
        swept = list(self.bounds.statements())
        for turn in sorted({step.turn for step in self.itinerary.steps}):
            swept += self._pass([step for step in self.itinerary.steps if step.turn == turn])
        block += when(below(0, self.plane.columns.extent), swept)
        for stage in self.members:
            if stage in self.kernel.outputs and not self.plane.columns.meets(stage.axes):
                block += self._written(stage)
        return tuple(block)

    def _width(self, stage: Compute) -> Extent:
        return self.plane.beyond(stage.axes).extent

    def _filled(self, held: Kept, value: Node, items: Extent = 1) -> Statement:
        return serial(items, lambda k: [vector(self.lanes, lambda r: [held.store(k, r, value)])])

    def _pass(self, steps: Sequence[TileStep]) -> Block:
        self.operands.begin_pass()
        size, start, stop = self.panel.plan.columns, self.bounds.start, self.bounds.stop
        folds = [stage for step in steps for stage in step.folds]
        sinks = [*folds, *[stage for step in steps for stage in step.readers]]
        for peak in (fold for fold in folds if any(fold in sink.sources for sink in sinks)):
            self.operands.shifts[own_read(peak)] = shift = self.panel.lanes_of(peak.body)
            self.shrinks[own_read(peak)] = self.panel.lanes_of(peak.body)
            self.operands.before.append(self._filled(shift, _lowest(peak.dtype)))

        def visit(number: Node, first: Node) -> Block:
            tile = ColumnTile(self.plane, first, least(sub(stop, first), size), mul(number, size))
            body = [statement for step in steps for statement in self._step(step, tile)]
            return self.bounds.unless_masked(first, add(first, tile.count), body)

        def begin(number: Node) -> Block:
            first = add(start, mul(number, size))
            return (let(first, self.plane.columns.extent, functools.partial(visit, number)),)

        tiles = serial(chunks(sub(stop, start), size), begin)
        self.panel.rows |= {own_read(stage): self.results[stage] for stage in folds}
        spoilt = [self._spoilt(sink, read) for sink in sinks if (read := self._peak_of(sink))]
        return (*self.operands.before, tiles, *spoilt)

    def _peak_of(self, stage: Compute) -> Node | None:
        """Return the read of the running max by which a sum is weighted."""
        return next((load for load in stage.loads if load in self.shrinks), None)

    def _spoilt(self, stage: Compute, peak: Node) -> Statement:
        """Make a sum NaN in the rows whose max is `-inf`, as its weights would have been."""
        held, peaks = self.results[stage], self.results[peak.data]

        def spoil(k: Node, r: Node) -> Block:
            empty = ir.apply("eq", peaks.at(0, r), _nothing(peak.data))
            return (
                held.store(k, r, ir.select(empty, ir.const(np.nan, held.dtype), held.at(k, r))),
            )

        return serial(self._width(stage), lambda k: [vector(self.lanes, lambda r: spoil(k, r))])

    def _step(self, step: TileStep, tile: ColumnTile) -> Iterator[Statement]:
        operands = self.operands
        contractions = TileContractions(operands, self.bounds, tile)
        for product in step.products:
            operands.allocate(product)
            yield from contractions.product(product.data)
        roots = [*[stage.value for stage in step.folds], *step.keeps]
        readers: dict[Node, Reader] = {}
        for leaf in operands.leaves(roots):
            readers[leaf], staging = operands.of_map(leaf, tile)
            yield from staging
        for value in step.keeps:
            operands.allocate(value, self.itinerary.steps.index(step))
        sums = {stage: self.panel.lanes_of(stage.body) for stage in step.folds}
        yield from (self._filled(held, _nothing(stage)) for stage, held in sums.items())
        if roots:
            loop = functools.partial(self._map, step, tile, readers, sums)
            yield from self.bounds.versioned(tile.first, tile.count, roots, loop)
        for stage, held in sums.items():
            yield vector(self.lanes, functools.partial(self._folded, stage, held))
        for stage in step.readers:
            yield from self._reader(stage, contractions)

    def _map(
        self,
        step: TileStep,
        tile: ColumnTile,
        readers: Mapping[Node, Reader],
        sums: Mapping[Compute, Kept],
        known: Places,
    ) -> Block:
        def point(j: Node, r: Node) -> Block:
            places = {n: reader(j, ir.ZERO, r) for n, reader in readers.items()}
            at = functools.partial(self.panel.memory.at, places=places | tile.column(j) | known)
            stores = [
                self.operands.kept(value, tile).store(j, r, at(value)) for value in step.keeps
            ]
            stores += [held.fold(0, r, s.body.data, at(s.value)) for s, held in sums.items()]
            return (Together(tuple(stores)),)

        def column(j: Node) -> Block:
            return (*self._fetches(step, tile, j), vector(self.lanes, lambda r: point(j, r)))

        return (serial(tile.count, column),)

    def _fetches(self, step: TileStep, tile: ColumnTile, j: Node) -> Iterator[Statement]:
        """Ask for what contractions will read of column `j`: of this tile, or else of the next."""
        if not self.panel.plan.prefetch:
            return
        steps = [each for each in self.itinerary.steps if each.turn == step.turn]
        products = [read.data for each in steps for read in each.products if step is steps[-1]]
        for stage in products:
            yield from self.operands.fetched(stage, tile, add(j, self.panel.plan.columns))
        for stage in step.readers:
            yield from self.operands.fetched(stage, tile, j)

    def _folded(self, stage: Compute, sums: Kept, r: Node) -> Iterator[Statement]:
        yield from self._joined(stage, ir.ZERO, r, sums.at(0, r))
        if shift := self.operands.shifts.get(own_read(stage)):
            new = ir.apply("max", self.results[stage].at(0, r), _lowest(stage.dtype))
            shrink = ir.apply("exp", ir.apply("sub", shift.at(0, r), new))
            yield self.shrinks[own_read(stage)].store(0, r, shrink)
            yield shift.store(0, r, new)

    def _joined(self, stage: Compute, k: Node, r: Node, value: Node) -> Block:
        """Return the store that joins a tile's result to that of the tiles before."""
        held = self.results[stage]
        if (peak := self._peak_of(stage)) is None:
            return (held.fold(k, r, stage.body.data, value),)
        shrink = ir.cast(self.shrinks[peak].at(0, r), held.dtype)
        return (held.store(k, r, ir.apply("fma", held.at(k, r), shrink, value)),)

    def _reader(self, stage: Compute, contractions: TileContractions) -> Iterator[Statement]:
        """Write a sink that takes its terms from the tile's buffers."""
        tile, panel, width = contractions.tile, self.panel, self.plane.beyond(stage.axes)
        kind = stage.body.data if stage.is_reduction else None
        if stage in self.results:
            yield from contractions.row_sink(stage, functools.partial(self._joined, stage))
            return
        if stage not in self.targets:
            sources = {stage.value: self.operands.kept(stage.value, tile)}
            yield from panel.out_of_lanes(
                stage, sources, stage.value, tile.count, tile.column, kind
            )
            return
        (buffer, offset), position = self.targets[stage], algebra.flatten(stage.axes, stage.shape)
        corner = dict.fromkeys(width.axes, ir.ZERO)
        line = lambda j: add(offset, panel.memory.at(position, tile.column(j) | corner))
        if width.axes:
            finish = lambda j, k, value: [update(buffer, add(line(j), k), stage.body.data, value)]
            yield from contractions.column_sink(stage, finish)
            return
        held = self.operands.kept(stage.value, tile)
        fold = lambda j, r: [Store(buffer, line(j), held.at(j, r), kind)]
        rows = lambda j: [vectorised(panel.count, panel.plan.native, lambda r: fold(j, r))]
        yield serial(tile.count, rows)

    def _written(self, stage: Compute) -> Block:
        """Return the stores of a row sink or an epilogue."""
        value = own_read(stage) if stage in self.results else stage.body
        reads = [load for load in ir.find("load", value) if load.data in self.results]
        sources = {n: self.results[n.data] for n in reads if n not in self.panel.rows}
        width = self.plane.beyond(stage.axes)
        return self.panel.out_of_lanes(stage, sources, value, width.extent, width.at)


def _nothing(stage: Compute) -> Node:
    return ir.identity(stage.body.data, stage.dtype)


def _lowest(dtype: str) -> Node:
    return ir.const(np.finfo(dtype).min, dtype)
