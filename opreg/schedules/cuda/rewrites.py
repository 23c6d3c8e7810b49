"""Changes to a kernel's stages that suit a GPU: recomputing, keeping rows, splitting sums."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs

from opreg import ir
from opreg.ir import Node, algebra, cost, stages
from opreg.ir.bounds import guarded
from opreg.ir.rounding import reproducible
from opreg.ir.stages import Compute, Defined, Scan
from opreg.schedules.cuda import lanes
from opreg.transforms.kernel import Kernel

_MOST_READS = 64
_MOST_EXTRA_COST = 64  # about what a GPU computes while it writes and reads back one element


def expand(kernel: Kernel, step: Callable[[Defined], Sequence[Defined]]) -> Kernel:
    """Replace each stage by `step` of it: any new stages that it needs, and then itself."""
    moved: dict[Any, Any] = {}
    result: list[Defined] = []
    for stage in kernel.stages:
        parts = list(step(stage))
        for part in parts:
            moved[part] = part.reading(moved)
            result.append(moved[part])
        moved[stage] = result[-1]
    live = set(stages.in_order(moved[output] for output in kernel.outputs))
    result = [stage for stage in result if stage in live]
    stored = tuple(result.index(moved[output]) for output in kernel.outputs)
    return attrs.evolve(kernel, stages=tuple(result), stored=stored)


def recompute(kernel: Kernel, keep: Collection[Defined] = ()) -> Kernel:
    """Compute intermediates where they are read, if that is cheaper than a trip to memory."""
    for position, stage in reversed(list(enumerate(kernel.stages))):
        if stage not in keep and not set(stage.axes) <= set(kernel.shared):
            # Only later stages have changed, so this one is still in its place.
            kernel = _inlined(kernel, kernel.stages[position])
    return kernel


def _inlined(kernel: Kernel, stage: Defined) -> Kernel:
    if not isinstance(stage, Compute) or stage.is_reduction or stage in kernel.outputs:
        return kernel
    reads = [(r, load) for r in kernel.stages for load in r.loads if load.data is stage]
    if stage.has_inner_loops and any(reader.has_inner_loops for reader, _ in reads):
        return kernel  # one loop would run inside the other, whose counter it may share
    repeats = sum(stages.work(reader) for reader, _ in reads) / max(stages.work(stage), 1)
    extra = (repeats - 1) * cost.arithmetic(stage.body)
    if len(reads) * len(stage.loads) > _MOST_READS or extra > _MOST_EXTRA_COST:
        return kernel

    def inline(node: Node) -> Node:
        if node.op != "load" or node.data is not stage:
            return node
        places = dict(zip(stage.axes, node.args[1:], strict=True))
        value, guard = (
            ir.rewrite([reproducible(stage.body)], algebra.simplified, places)[0],
            node.args[0],
        )
        return ir.select(guard, guarded(value, guard, every_load=True), ir.const(0, node.dtype))

    return expand(kernel, lambda reader: [reader.rewritten(inline)])


def keep_rows(kernel: Kernel, work: dict[Defined, tuple[Node, ...]], most: int) -> Kernel:
    """Give up to `most` inputs that several stages read alike a stage, to be kept in registers."""
    common: dict[Any, list[Node]] = {}
    uses: dict[tuple[Node, tuple[Node, ...]], dict[Defined, Node]] = {}
    for stage, axes in work.items():
        shape = tuple(axis.extent for axis in axes)
        same = common.setdefault(shape, [ir.axis(extent) for extent in shape])
        outside = [load for load in stage.loads if load.data not in kernel.stages]
        for load in lanes.major(outside, lanes.count((*kernel.shared, *axes))) if axes else ():
            plain = load.args[0] is ir.TRUE and len(ir.find("load", load)) == 1
            if plain and set(axes) <= load.axes <= {*axes, *kernel.shared}:
                key = ir.rewrite([load], algebra.simplified, dict(zip(axes, same, strict=True)))[0]
                uses.setdefault((key, tuple(same)), {})[stage] = load
    swaps: dict[Defined, dict[Node, Node]] = {stage: {} for stage in work}
    before: dict[Defined, list[Defined]] = {stage: [] for stage in work}
    for (key, axes), readers in [use for use in uses.items() if len(use[1]) > 1][:most]:
        row = Compute.of(f"{key.data.name}_row", (*kernel.shared, *axes), key)
        before[next(iter(readers))].append(row)
        for reader, load in readers.items():
            swaps[reader][load] = ir.load(row, (*kernel.shared, *work[reader]))
    return expand(kernel, lambda m: [*before.get(m, ()), m.rewritten(replace=swaps.get(m))])


def split(stage: Compute, length: int, *, chunks_last: bool) -> list[Defined]:
    """Return a reduction as one over each run of `length` steps, and one over their results."""
    depth, kind = lanes.size(stage.inner_axes), stage.body.data
    chunk, offset = ir.axis((depth + length - 1) // length), ir.axis(length)
    place = algebra.flatten([chunk, offset], (chunk.extent, length))
    inside = ir.apply("lt", place, algebra.from_extent(depth))
    if lanes.divides(4, depth):  # so that the test is the same for each lane of a pack
        grain = ir.const(8 if lanes.divides(8, depth) else 4)
        inside = ir.apply("lt", *[ir.apply("floordiv", side, grain) for side in inside.args])
    inside = algebra.simplify(inside)
    value = ir.rewrite([stage.value], algebra.simplified, lanes.spread(place, stage.inner_axes))[0]
    value = ir.select(inside, guarded(value, inside), ir.identity(kind, value.dtype))
    axes = (*stage.axes, chunk) if chunks_last else (chunk, *stage.axes)
    body = ir.reduce(kind, value, [offset])
    partial = Compute.of(f"{stage.name}_partial", axes, body, owners=stage.owners)
    return [partial, attrs.evolve(stage, body=ir.reduce(kind, ir.load(partial, axes), [chunk]))]


def split_scan(scan: Scan, kind: str, term: Node, length: int) -> tuple[Compute, Scan, Scan]:
    """Split a scan by `previous kind term` into runs, so that its axis becomes two.

    Returns the total of each run, what those before each come to, and a scan within each from that.
    """
    along, k = scan.axes[scan.along], scan.along
    chunk, offset = ir.axis((along.extent + length - 1) // length), ir.axis(length)

    def at(*middle: Node) -> tuple[Node, ...]:
        return (*scan.axes[:k], *middle, *scan.axes[k + 1 :])

    def only(where: Node, term: Node) -> Node:
        return ir.select(where, guarded(term, where), ir.identity(kind, term.dtype))

    def running(name: str, axes: Sequence[Node], term: Node, init: Node) -> Scan:
        shape = tuple(axis.extent for axis in at(*axes))
        body = ir.apply(kind, ir.leaf("previous", term.dtype, None), term)
        fields = (at(*axes), body, k + len(axes) - 1, scan.reverse, ir.cast(init, term.dtype))
        return Scan(f"{scan.name}_{name}", shape, term.dtype, *fields, owners=scan.owners)

    def moved(node: Node, place: Node) -> Node:
        return ir.rewrite([node], algebra.simplified, {along: place})[0]

    place = algebra.flatten([chunk, offset], (chunk.extent, length))
    inside = algebra.simplified(ir.apply("lt", place, algebra.from_extent(along.extent)))
    term = only(inside, moved(term, place))
    total = ir.reduce(kind, ir.widened(term, scan.accumulator), [offset])
    totals = Compute.of(f"{scan.name}_totals", at(chunk), total, owners=scan.owners)
    before = algebra.simplified(ir.apply("add" if scan.reverse else "sub", chunk, ir.ONE))
    limits = (before, algebra.from_extent(chunk.extent)) if scan.reverse else (ir.ZERO, chunk)
    exists = ir.apply("lt", *limits)
    init = moved(scan.init, algebra.from_extent(along.extent - 1 if scan.reverse else 0))
    carries = running("carries", [chunk], only(exists, ir.load(totals, at(before), exists)), init)
    return totals, carries, running("runs", [chunk, offset], term, ir.load(carries, at(chunk)))
