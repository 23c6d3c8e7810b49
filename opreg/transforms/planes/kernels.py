"""Makes a kernel of a visit to a plane, and the stages that stand for its results."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import attrs

from opreg import ir
from opreg.ir import Node, algebra
from opreg.ir.stages import Compute, Stage
from opreg.ir.tensor_loops import Opaque, tokens
from opreg.transforms import access
from opreg.transforms.kernel import Kernel, flat_input
from opreg.transforms.planes.coordinates import Sink, laid_out, solve
from opreg.transforms.planes.grouping import Grouping
from opreg.transforms.planes.regions import Unsuited, expanded, is_map
from opreg.transforms.planes.rescaling import Weighted, weighted
from opreg.transforms.planes.visits import Visit


@attrs.frozen(eq=False, repr=False)
class PlaneResult(Opaque):
    """Output `index` of a kernel that visits a plane. The operands are that kernel's inputs."""

    kernel: Kernel
    index: int


class KernelBuilder:
    """The kernel of `visit`. `earlier` are the sinks that are stored by the time that it runs."""

    def __init__(self, grouping: Grouping, visit: Visit, earlier: Collection[Stage]) -> None:
        self.grouping, self.visit, self.plane, self.earlier = grouping, visit, visit.plane, earlier
        self.members: list[Compute] = []
        self.values: dict[Node, Node] = {}  # of the reads of what is computed here
        self.inputs: dict[Stage, Stage] = {}

    def replacements(self, wanted: Collection[Stage]) -> dict[Stage, Stage]:
        """Return what takes the place of each of the `wanted` sinks, or of its epilogue."""
        sinks = list(map(self._with_width_last, self.visit.sinks))
        for read in ir.find("load", *[sink.term for sink in sinks]):
            if product := self.grouping.products.get(read):
                self.values[read] = self._member(product, product.axes, product.body)
        for sink in sinks:
            self._add(sink)
        results = [self._finished(sink) for sink in sinks if sink.stage in wanted]
        outputs = self.grouping.region.graph.outputs
        results += [(sink, self.values[_token(sink)]) for sink in sinks if sink.stage in outputs]
        stored = {sink: self._stored(sink, value) for sink, value in dict(results).items()}
        sources = {source for member in self.members for source in member.sources}
        provisos = tuple(
            test
            for test in map(self._inside, self.plane.provisos)
            if all(load.data in sources for load in ir.find("load", test))
        )
        mask = tuple(map(self._inside, self.plane.mask))
        plane = attrs.evolve(self.plane, mask=mask, provisos=provisos)
        kernel = Kernel(tuple(self.members), tuple(stored.values()), (), {}, plane=plane)
        outer = {inner: outer for outer, inner in self.inputs.items()}
        operands = tokens(outer[stage] for stage in kernel.inputs)
        return {sink.stage: _result(sink, kernel, k, operands) for k, sink in enumerate(stored)}

    def _with_width_last(self, sink: Sink) -> Sink:
        """A column sink has its width in lanes, so that must be contiguous."""
        width = self.plane.beyond(sink.kept).axes
        kept = (*[axis for axis in sink.kept if axis not in width], *width)
        return attrs.evolve(sink, kept=kept) if self.plane.columns.meets(kept) else sink

    def _inside(self, node: Node) -> Node:
        """Return `node` reading the kernel's own stages, and flat inputs."""

        def reread(node: Node) -> Node:
            if node.op != "load" or node.data in (*self.members, *self.inputs.values()):
                return node
            flat = self.inputs.setdefault(node.data, flat_input(node.data))
            return ir.load(flat, [access.position(node)], node.args[0])

        return ir.rewrite([node], reread, self.values)[0]

    def _member(self, like: Stage, axes: Sequence[Node], body: Node) -> Node:
        owners = (*self.grouping.region.owners(like), *like.owners)
        stage = Compute.of(like.name, axes, self._inside(body), owners=tuple(dict.fromkeys(owners)))
        self.members.append(stage)
        return ir.load(stage, axes)

    def _add(self, sink: Sink) -> None:
        plane = self.plane
        form = weighted(sink, self.visit.reads, plane) if plane.rescaled else Weighted(sink.term)
        assert form is not None
        reduced = [axis for axis in plane.axes if axis not in sink.kept]
        value = self._member(sink.stage, sink.kept, ir.reduce(sink.kind or "", form.term, reduced))
        self.values[_token(sink)] = self._inside(form.finished(value))

    def _finished(self, sink: Sink) -> tuple[Sink, Node]:
        """Return a sink and its value; or instead the one map that reads it, such as a cast."""
        graph, value = self.grouping.region.graph, self.values[_token(sink)]
        readers = graph.readers[sink.stage]
        plain = sink.own_axes == set(sink.kept) and not self.plane.columns.meets(sink.kept)
        if not plain or len(readers) != 1 or not is_map(readers[0]):
            return sink, value
        if any(n.data is sink.stage for s in self.grouping.sinks for n in ir.find("load", s.term)):
            return sink, value  # a sink has looked into that map
        reader = readers[0]
        assert isinstance(reader, Compute)
        if reader.size != sink.stage.size or graph.block[reader] != graph.block[sink.stage]:
            return sink, value
        units = {axis: ir.ZERO for axis in reader.axes if axis.extent == 1}
        body = ir.rewrite([reader.body], algebra.simplified, units)[0]
        read = next(load for load in ir.find("load", body) if load.data is sink.stage)
        places = solve(read.args[1:], sink.index)
        if places is None or len(units | places) < len(reader.axes):
            return sink, value
        body, *index = ir.rewrite([body, *reader.axes], algebra.simplified, units | places)
        body = expanded(body, lambda n: is_map(n.data) and n.axes < set(sink.kept) and self._own(n))
        local = {
            n: s
            for n, s in self.visit.reads.items()
            if s.stage is sink.stage or self._is_statistic(s)
        }
        order = laid_out(sink.kept, index, reader)
        if order is None or not self.grouping.needs(body, local) <= set(self.earlier):
            return sink, value
        return Sink(reader, None, tuple(index), body, order), self._inside(body)

    def _own(self, load: Node) -> bool:
        return not self.grouping.behind[load.data] <= set(self.earlier)

    def _is_statistic(self, sink: Sink) -> bool:
        return sink.own_axes == set(sink.kept) == {*self.plane.batch, *self.plane.rows.axes}

    def _stored(self, sink: Sink, value: Node) -> int:
        if value.op != "load" or value.data not in self.members or value.data.axes != sink.kept:
            value = self._member(sink.stage, sink.kept, value)
        return self.members.index(value.data)


def _token(sink: Sink) -> Node:
    """Return what stands for a sink's value: its read, unless a later stage finishes it."""
    whole = sink.kind and sink.own_axes == set(sink.kept)
    return sink.read if whole else ir.leaf("operand", sink.stage.dtype, id(sink))


def _result(sink: Sink, kernel: Kernel, index: int, operands: tuple[Node, ...]) -> Stage:
    """Return the stage that equals `sink.stage`, given the kernel's output for it."""
    stage = sink.stage
    more = {"operands": operands, "owners": stage.owners}
    if laid_out(sink.kept, sink.index, stage) == sink.kept:
        return PlaneResult(stage.name, stage.shape, stage.dtype, kernel, index, **more)  # type: ignore[arg-type]
    shape = tuple(axis.extent for axis in sink.kept)
    result = PlaneResult(stage.name, shape, stage.dtype, kernel, index, **more)  # type: ignore[arg-type]
    places = solve(sink.index, [ir.ZERO if axis.extent == 1 else axis for axis in stage.axes])
    if places is None:
        raise Unsuited("it is read in an order that tiles cannot follow")
    later = {axis: ir.axis(axis.extent) for axis in sink.kept if axis not in places}
    value = ir.load(result, [(places | later)[axis] for axis in sink.kept])
    body = ir.reduce(sink.kind or "", value, later.values())
    return Compute.of(stage.name, stage.axes, body, owners=stage.owners)
