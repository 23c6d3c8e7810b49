"""Finds the stages that make up a plane, and those that read it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import attrs
import numpy as np

from opreg import dim, dtypes, ir
from opreg.dim import Extent
from opreg.ir import Node, algebra, stages
from opreg.ir.bounds import guarded
from opreg.ir.rounding import reproducible
from opreg.ir.stages import Compute, Scatter, Stage, Table
from opreg.ir.tensor_loops import blocks
from opreg.transforms import access

_LEAST_DEPTH = 2


class Unsuited(Exception):
    """A plane must be stored, for the reason given."""


class StageGraph:
    """The stages behind `outputs`, with who reads each and in which loop it runs.

    The last few outputs may be `residuals`, which only a backward pass reads.
    """

    def __init__(self, outputs: Sequence[Stage], residuals: int = 0) -> None:
        self.residuals, self.results = residuals, outputs[: len(outputs) - residuals]
        self.outputs, self.order = list(outputs), stages.in_order(outputs)
        self.readers, self.block = stages.readers(self.order), blocks(self.order)

    def after(self, moved: Mapping[Stage, Stage]) -> StageGraph:
        """Return the graph of what `replacing` has made of the outputs."""
        return StageGraph([moved[output] for output in self.outputs], self.residuals)

    def replacing(self, swaps: Mapping[Stage, Stage]) -> dict[Stage, Stage]:
        """Return what each stage becomes when the keys of `swaps` give way to the values."""
        moved: dict[Stage, Stage] = {}
        for stage in ir.postorder(self.outputs, lambda stage: swaps.get(stage, stage).sources):
            moved[stage] = swaps.get(stage, stage).reading(moved)
        return moved


def points(axes: Iterable[Node]) -> Extent:
    return math.prod(axis.extent for axis in axes)


def is_map(stage: Stage) -> bool:
    plain = type(stage) is Compute and not stage.is_reduction and not stage.stored
    return plain and not stage.has_inner_loops


def is_product(stage: Stage) -> bool:
    """Say whether `stage` reduces floats along one axis, with operands that it reuses."""
    if not isinstance(stage, Compute) or stage.dtype not in ("float32", "float64"):
        return False
    depth = [axis for axis in stage.inner_axes if axis.extent != 1]
    if len(depth) != 1 or stage.has_inner_loops or access.is_ragged(stage):
        return False
    deep = [load for load in stage.loads if depth[0] in load.axes]
    reused = any(not load.axes >= stage.body.axes for load in deep)
    return reused and len(deep) > 1 and dim.estimate(depth[0].extent) >= _LEAST_DEPTH


def inlined(node: Node, maps: Collection[Stage]) -> Node:
    """Return `node` with its reads of `maps` replaced by what they compute."""
    return expanded(node, lambda load: load.data in maps)


def expanded(node: Node, opens: Callable[[Node], bool]) -> Node:
    """Return `node` with each read that `opens` accepts replaced by what it computes."""
    done: dict[Node, Node] = {}

    def expand(node: Node) -> Node:
        if node.op != "load" or not opens(node):
            return algebra.simplified(node)
        if node not in done:
            guard, *indices = node.args
            places = dict(zip(node.data.axes, indices, strict=True))
            value = ir.rewrite([reproducible(node.data.body)], expand, places)[0]
            done[node] = ir.select(guard, guarded(value, guard), ir.const(0, node.dtype))
        return done[node]

    return ir.rewrite([node], expand)[0]


def as_map(stage: Stage) -> Stage:
    """Return a scatter that adds once to each row, such as a label's gradient, as a map."""
    if not isinstance(stage, Scatter) or stage.combine != "add" or stage.has_inner_loops:
        return stage
    free = [axis for axis in stage.domain if axis.extent != 1]
    places = dict.fromkeys(stage.domain, ir.ZERO)
    found = {i: a for i, a in zip(stage.index, stage.axes, strict=True) if i in free}
    if len(found) < len(free) or any(i.extent != a.extent for i, a in found.items()):
        return stage
    value, guard, *index = ir.rewrite(stage.expressions[1:], algebra.simplified, places | found)
    hits = [ir.apply("eq", *pair) for pair in zip(stage.axes, index, strict=True)]
    hit = ir.all_of([guard, *map(algebra.simplified, hits)])
    body = ir.select(hit, ir.apply("add", stage.body, value), stage.body)
    return Compute.of(stage.name, stage.axes, body, owners=stage.owners)


@attrs.frozen(eq=False)
class Region:
    """Some `products` of one size, the `maps` over them, and the other stages that read those."""

    graph: StageGraph
    products: tuple[Compute, ...]
    maps: frozenset[Stage]
    readers: tuple[Stage, ...]

    @classmethod
    def around(cls, seed: Compute, graph: StageGraph) -> Region:
        def fits(stage: Stage) -> bool:
            return stage.size == seed.size and graph.block[stage] == graph.block[seed]

        def sources(stage: Stage) -> list[Stage]:
            return [s for s in stage.sources if fits(s)] if is_map(stage) else []

        members: dict[Stage, None] = {}
        readers: dict[Stage, None] = {}
        pending: list[Stage] = [seed]
        while pending:
            if (stage := pending.pop()) in members:
                continue
            members[stage] = None
            for reader in graph.readers[stage]:
                if fits(reader) and is_map(as_map(reader)):
                    pending.append(reader)
                else:
                    readers[reader] = None
                # What it reads at the same places may come of another product.
                places = {load.axes for load in reader.loads if load.data is stage}
                beside = [n.data for n in reader.loads if n.axes in places and fits(n.data)]
                pending += [
                    other
                    for other in ir.postorder(beside, sources)
                    if is_product(other) and not any(s in members for s in other.sources)
                ]
        order = [stage for stage in graph.order if stage in members]
        products = tuple(s for s in order if isinstance(s, Compute) and s.is_reduction)
        outside = tuple(stage for stage in graph.order if stage in readers)
        return cls(graph, products, frozenset(order).difference(products), outside)

    def holds(self, stage: Stage) -> bool:
        return stage in self.maps or stage in self.products

    def owners(self, reader: Stage) -> list[str]:
        """Return the operators of the maps that `reader` takes in."""
        maps = ir.postorder([reader], lambda s: [m for m in s.sources if m in self.maps])
        return [owner for stage in maps for owner in stage.owners]

    def opened(self, reader: Stage) -> Node | None:
        """Return the value of `reader` in terms of the products, if it can be a sink's."""
        if not isinstance(reader, Compute) or reader.has_inner_loops:
            return None
        if self.graph.block[reader] != self.graph.block[self.products[0]]:
            return None
        units = {a: ir.ZERO for a in (*reader.axes, *reader.inner_axes) if a.extent == 1}
        return inlined(ir.substitute(reader.value, units), self.maps)

    def is_whole(self, read: Node) -> bool:
        """Say whether `read` may visit each element of a product once."""
        return not any(i.reads for i in read.args[1:]) and points(read.axes) == read.data.size

    def reads(self, value: Node) -> list[Node]:
        return [load for load in ir.find("load", value) if load.data in self.products]

    def without_plain_tables(self) -> dict[Stage, Stage]:
        """Return the replacements that spell out constants and ranges, of which masks are made."""
        sources = lambda stage: [source for source in stage.sources if is_map(source)]
        near = (
            s for s in ir.postorder([*self.maps, *self.readers], sources) if isinstance(s, Compute)
        )
        return {stage: new for stage in near if (new := stage.rewritten(_spelt_out)) is not stage}

    def without_scatters(self) -> dict[Stage, Stage]:
        """Return the replacements that make each of `maps` a `Compute`."""
        return {stage: as_map(stage) for stage in self.maps if isinstance(stage, Scatter)}

    def without_gathers(self) -> dict[Stage, Stage]:
        """Return the replacements that take one element of each row, by a reduction over it."""
        swaps: dict[Stage, Stage] = {}
        for reader in self.readers:
            if (value := self.opened(reader)) is None:
                continue
            picks = {read: _picked(read) for read in self.reads(value) if not self.is_whole(read)}
            if picks and all(pick is not read for read, pick in picks.items()):
                assert isinstance(reader, Compute)
                value = ir.substitute(value, picks)
                body = ir.reduce(reader.body.data, value, reader.inner_axes)
                swaps[reader] = attrs.evolve(reader, body=body)
        return swaps


def _spelt_out(node: Node) -> Node:
    """Return a read of a table of one value, or of evenly spaced integers, as arithmetic."""
    if node.op != "load" or not isinstance(node.data, Table) or node.args[0] is not ir.TRUE:
        return node
    values = node.data.values.reshape(-1)
    bits = values.view(f"u{values.itemsize}")
    if values.size and bits[0] == bits[-1] and (bits == bits[0]).all():
        return ir.const(values[0], node.dtype)
    if not values.size or not dtypes.is_integer(node.dtype):
        return node
    first, step = int(values[0]), int(values[1]) - int(values[0])
    last = first + step * (values.size - 1)
    if last != int(values[-1]) or max(abs(first), abs(last)) >> 31:
        return node
    if (values != first + step * np.arange(values.size)).any():
        return node
    ramp = algebra.form(access.position(node)) * step + first
    return ir.cast(algebra.from_form(ramp), node.dtype)


def _picked(read: Node) -> Node:
    """Return a read of a stage that finds that element, or `read` itself if there is none."""
    product, (guard, *indices) = read.data, read.args
    for d in reversed(range(len(indices))):
        others = [*indices[:d], *indices[d + 1 :]]
        own = frozenset().union(*[index.axes for index in others])
        whole = points(own) * product.shape[d] == product.size and product.shape[d] != 1
        if whole and own >= read.axes and not any(index.reads for index in others):
            axes, column = sorted(own, key=lambda axis: axis.order), ir.axis(product.shape[d])
            element = ir.load(product, [*indices[:d], column, *indices[d + 1 :]])
            hit = ir.all_of([guard, ir.apply("eq", column, indices[d])])
            # Unlike a sum of zeros, a maximum leaves the sign of a zero alone.
            body = ir.reduce(
                "max", ir.select(hit, element, ir.identity("max", read.dtype)), [column]
            )
            pick = Compute.of(f"{product.name}_picked", axes, body, owners=product.owners)
            return ir.load(pick, axes, guard)
    return read
