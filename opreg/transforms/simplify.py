"""Stage-by-stage simplification: constants, views, tiny reductions and divided axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from opreg import dim, dtypes, ir
from opreg.ir import UNBOUNDED, algebra, stages
from opreg.ir.rounding import combined
from opreg.ir.stages import Compute, Defined, Stage, Table
from opreg.ir.tabulate import is_known, tabulate
from opreg.ir.tensor_loops import Opaque, TensorLoop, tokens
from opreg.transforms import access
from opreg.transforms.decisions import Decisions

_TABLE_POINTS = 1 << 16  # a constant may grow to this size, or to twice what it is made from
_TINY_REDUCTION = 4
_LARGEST_WINDOW = 49
_UNROLLED_NODES = 600
_MANY_FILTERS = 8
_WORTH_SHARING = 1 << 16  # terms


def fold_constants(outputs: Sequence[Stage]) -> list[Stage]:
    """Turn each stage that depends on no input into a table."""

    def fold(stage: Stage) -> Stage:
        if not isinstance(stage, Compute) or isinstance(stage.points, dim.Dim):
            return stage
        if stage.body.op == "const" or not is_known(stage.value):
            return stage
        if stage.points > max([_TABLE_POINTS, *[2 * int(s.size) for s in stage.sources]]):
            return stage
        return Table.of(stage.name, tabulate(stage.body, stage.axes))

    return stages.transform(outputs, fold)


def viewed(stage: Stage) -> Stage:
    """Return the stage whose memory `stage` merely reshapes, or `stage` itself."""
    while isinstance(stage, Compute) and stage.body.op == "load":
        source, (guard, *indices) = stage.body.data, stage.body.args
        own = algebra.simplify(algebra.flatten(stage.axes, stage.shape))
        if guard is not ir.TRUE or source.size != stage.size:
            break
        units = {axis: ir.ZERO for axis in stage.axes if axis.extent == 1}
        read = algebra.flatten(indices, source.shape)
        if algebra.form(ir.substitute(read, units)) != algebra.form(ir.substitute(own, units)):
            break
        stage = source
    return stage


def own_outputs(outputs: Sequence[Stage], *, through_views: bool = True) -> list[Stage]:
    """Give each output a stage of its own to be computed into, looking through views."""
    owned: dict[Stage, None] = {}
    for output in outputs:
        stage = viewed(output) if through_views else output
        if stage in owned or not isinstance(stage, stages.Defined | Opaque):
            axes = [ir.axis(extent) for extent in stage.shape]
            stage = Compute.of("copy", axes, ir.load(stage, axes), owners=output.owners)
        owned[stage] = None
    return list(owned)


def bare_loop_operands(outputs: Sequence[Stage]) -> list[Stage]:
    """Give loops the memory that their operands reshape, which they then need not copy."""

    def bare(stage: Stage) -> Stage:
        if not isinstance(stage, TensorLoop):
            return stage
        return stage.with_expressions(tokens(viewed(token.data) for token in stage.operands))

    return stages.transform(outputs, bare)


def share_reductions(outputs: Sequence[Stage]) -> list[Stage]:
    """Reduce once along the axes that a reduction ignores, as in the gradient of a plain sum."""

    def share(stage: Stage) -> Stage:
        if not isinstance(stage, Compute) or not stage.is_reduction:
            return stage
        # A dynamic axis stays, since the reads may be safe only because it is not empty.
        ignored = [a for a in stage.axes if a not in stage.body.axes and isinstance(a.extent, int)]
        if stages.count(ignored) < 2 or stages.work(stage) < _WORTH_SHARING:
            return stage
        axes = [axis for axis in stage.axes if axis not in ignored]
        once = Compute.of(f"{stage.name}_once", axes, stage.body, owners=stage.owners)
        return attrs.evolve(stage, body=ir.load(once, axes))

    return stages.transform(outputs, share)


def unroll_windows(outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
    """Write out reductions over a few points, which makes them plain stencils."""

    def unroll(stage: Stage) -> Stage:
        if not isinstance(stage, Compute) or not stage.is_reduction:
            return stage
        inner = stage.inner_axes
        count = math.prod(axis.extent for axis in inner)
        slides = all(
            axis.extent == 1
            or any(
                axis in index.axes and index.axes & set(stage.axes)
                for load in stage.loads
                for index in load.args[1:]
            )
            for axis in inner
        )
        if isinstance(count, dim.Dim) or count > (_LARGEST_WINDOW if slides else _TINY_REDUCTION):
            return stage
        if count > 1 and count * sum(n.reads for n in ir.walk(stage.value)) > _UNROLLED_NODES:
            return stage
        if count > _TINY_REDUCTION:
            options, tiled = ("unrolled", "looped"), _reuses_much(stage)
            why = "it meets many filters" if tiled else f"it has {count} terms"
            if decisions.choose("taps", stage, options, options[tiled], why) == "looped":
                return stage
        points = itertools.product(*[map(ir.const, range(axis.extent)) for axis in inner])
        places = [dict(zip(inner, point, strict=True)) for point in points]
        terms = [ir.rewrite([stage.value], _with_constants, place)[0] for place in places]
        kind, last = stage.body.data, int(inner[-1].extent)
        if len(inner) > 1 and slides and (kind in ("min", "max") or dtypes.is_integer(stage.dtype)):
            # The order cannot show, and column by column neighbouring results share their work.
            terms = [combined(kind, terms[k::last]) for k in range(last)]
        return attrs.evolve(stage, body=combined(kind, terms))

    return stages.transform(outputs, unroll)


def _reuses_much(stage: Compute) -> bool:
    """Say whether a window meets so many filters that register tiles beat a stencil."""
    pairs = access.contraction_pairs(stage)
    shared = (all(load.axes & set(pair) for load in stage.loads) and pair for pair in pairs)
    return any(
        pair and min(dim.estimate(axis.extent) for axis in pair) >= _MANY_FILTERS for pair in shared
    )


def _with_constants(node: ir.Node) -> ir.Node:
    if node.op == "load" and not node.axes and is_known(node):
        return ir.const(tabulate(node, ()).item(), node.dtype)
    return algebra.simplified(node)


def split_divided_axes(outputs: Sequence[Stage]) -> list[Stage]:
    """Split an axis that is used as `i // n` or `i % n` in two, which makes both uses linear.

    A reader that takes such rows one for one splits its own alike, so that the two can still fuse.
    """
    moved: dict[Stage, Stage] = {}

    def reread(node: ir.Node) -> ir.Node:
        new = moved.get(node.data) if node.op == "load" else None
        if new is None:
            return algebra.simplified(node)
        return ir.load(new, _regrouped(node.args[1:], parts[node.data]), node.args[0])

    parts: dict[Stage, list[list[Any]]] = {}
    order = stages.in_order(outputs)
    readers = stages.readers(order)
    for old in order:
        stage = old.rewritten(reread)
        parts[old] = [[extent] for extent in old.shape]
        followed = _rows_in_step(old, readers[old], parts)
        while isinstance(stage, Compute) and (
            found := _divided_axis(stage) or next((f for f in followed if f[0] in stage.axes), None)
        ):
            axis, size = found
            outer, inner = ir.axis(axis.extent // size), ir.axis(size)
            joined = algebra.flatten([outer, inner], (outer.extent, size))
            value = ir.rewrite([stage.value], algebra.simplified, {axis: joined})[0]
            axes, reduced = (
                [new for a in group for new in ([outer, inner] if a is axis else [a])]
                for group in (stage.axes, stage.inner_axes)
            )
            extents = iter(a.extent for a in axes)
            counts = _counts(parts[old], stage.axes, axis)
            parts[old] = [[next(extents) for _ in range(count)] for count in counts]
            body = ir.reduce(stage.body.data, value, reduced) if reduced else value
            stage = Compute.of(stage.name, axes, body, owners=stage.owners)
        if stage is not old:
            moved[old] = stage
    return [moved.get(output, output) for output in outputs]


def _rows_in_step(
    stage: Stage, readers: Iterable[Stage], parts: Mapping[Stage, list[list[Any]]]
) -> list[tuple[ir.Node, Any]]:
    """Return each outer axis that the sources of `stage` split alike, with its inner extent."""
    if not isinstance(stage, Compute) or stage.stored or access.is_contraction(stage):
        return []
    found, uses = [], [load for reader in readers for load in reader.loads if load.data is stage]
    for d, axis in [(d, axis) for d, axis in enumerate(stage.axes) if axis.extent != 1][:-1]:
        if any(load.args[1 + d].op != "axis" for load in uses):
            continue  # its own readers would have to divide
        splits = {
            tuple(split) if index is axis else ()
            for load in stage.loads
            if isinstance(load.data, Defined)
            for index, split in zip(load.args[1:], parts[load.data], strict=True)
            if axis in index.axes
        }
        if len(splits) == 1 and len(split := splits.pop()) == 2 and math.prod(split) == axis.extent:
            found.append((axis, split[1]))
    return found


def _counts(parts: list[list[Any]], axes: Sequence[ir.Node], split: ir.Node) -> list[int]:
    remaining = iter(axes)
    return [len(part) + sum(next(remaining) is split for _ in part) for part in parts]


def _regrouped(indices: Sequence[ir.Node], parts: list[list[Any]]) -> list[ir.Node]:
    return [
        new
        for index, part in zip(indices, parts, strict=True)
        for new in algebra.unflatten(index, tuple(part))
    ]


def _divided_axis(stage: Compute) -> tuple[ir.Node, Any] | None:
    # Reads are judged by their flat position, in which a reshape's divisions cancel.
    flat = {
        load: ir.load(load.data, [algebra.flatten(load.args[1:], load.data.shape)], load.args[0])
        for load in stage.loads
    }
    own = {axis for axis in (*stage.axes, *stage.inner_axes) if axis.extent != UNBOUNDED}
    for node in ir.walk(ir.substitute(stage.value, flat)):
        if node.op in ("floordiv", "mod") and node.dtype == ir.INDEX:
            size = algebra.to_extent(node.args[1])
            if size is None or size == 0 or (isinstance(size, int) and size < 2):
                continue
            for term, factor in algebra.form(node.args[0]).ordered():
                if len(term) == 1 and term[0] in own and factor == 1:
                    extent = term[0].extent
                    if extent != size and extent != 0 and extent % size == 0:
                        return term[0], size
    return None
