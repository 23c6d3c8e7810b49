"""Makes dense products of those whose operand an index from data chooses, as among experts.

The rows are sorted by that index. Forward, each group is padded to whole blocks, and a block has
one matrix. The gradient of the matrices sums each group's run of the sorted rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from opreg import dim, ir
from opreg.dim import Extent
from opreg.dsl.expr import Expr
from opreg.ir import Node, algebra, stages
from opreg.ir.bounds import guarded
from opreg.ir.stages import Compute, Defined, Scan, Scatter, Stage
from opreg.transforms import access
from opreg.transforms.decisions import Decisions
from opreg.transforms.masks import unguarded

_FEWEST_ROWS = 3  # in a group, on average
_LEAST_WORK = 1 << 18
_CHUNK = 64


class _Sorted(NamedTuple):
    """Row `t` goes to `slot[t]`, which `order` undoes. Each group has a `start` and `length`."""

    slot: Stage
    order: Stage
    start: Stage
    length: Stage


def group_rows(
    outputs: Sequence[Stage], decisions: Decisions, height_for: Callable[[int], int]
) -> list[Stage]:
    """Return `outputs`, with the products that gather or scatter by data made contractions.

    Args:
        height_for: Gives the rows of a block, for groups that have so many on average.
    """

    def step(stage: Stage) -> Stage:
        if not isinstance(stage, Defined) or stages.work(stage) < _LEAST_WORK:
            return stage
        if stage.has_inner_loops or any(a.extent == ir.UNBOUNDED for a in stage.inner_axes):
            return stage
        if isinstance(stage, Scatter):
            dense = _summed_by_group(stage)
        elif isinstance(stage, Compute) and stage.is_reduction and _picks(stage.value):
            ahead = stage.rewritten(
                replace={i: _checked_ahead(stage, i) for i in _picks(stage.value)}
            )
            if access.is_contraction(ahead):
                return ahead
            dense = next(
                filter(None, (_in_blocks(stage, i, height_for) for i in _picks(stage.value))), None
            )
        else:
            return stage
        if dense is None or not decisions.choose("group_rows", stage, [False, True], True):
            return stage
        return dense

    return stages.transform(outputs, step)


def _picks(value: Node) -> list[Node]:
    """Return the outermost indices in `value` that come from data."""

    def is_pick(node: Node) -> bool:
        return node.op == "checked" or (node.dtype == ir.INDEX and node.reads and node in indices)

    indices = {index for load in ir.find("load", value) for index in load.args[1:]}
    return list(filter(is_pick, ir.postorder([value], lambda n: () if is_pick(n) else n.args)))


def _axes_of(stage: Defined, node: Node) -> list[Node]:
    return [axis for axis in (*stage.axes, *stage.inner_axes) if axis in node.axes]


def _at(stage: Stage, *indices: Node) -> Node:
    return ir.cast(ir.load(stage, indices), ir.INDEX)


def _below(index: Node, extent: Extent) -> Node:
    """Return an index that is known to be in range, in a form that shows it."""
    return ir.apply("min", ir.apply("max", index, ir.ZERO), algebra.from_extent(extent - 1))


def _checked_ahead(stage: Defined, index: Node) -> Node:
    """Return `index` as read from a stage of its own, which has the bounds check."""
    if index.op != "checked" or (extent := algebra.to_extent(index.args[1])) is None:
        return index
    axes = _axes_of(stage, index)
    ahead = Compute.of(f"{stage.name}_index", axes, index, owners=stage.owners, stored=True)
    return _below(ir.load(ahead, axes), extent)


def _groups(index: Node) -> int | None:
    """Return how many values `index` can take, if that is fixed."""
    low, high = algebra.interval(index)
    dynamic = index.op == "checked" and index.args[1].op != "const"
    return None if dynamic or low < 0 or high >= 1 << 30 else high + 1


def _flat(stage: Defined, index: Node) -> tuple[Stage, Callable[[Node], dict[Node, Node]]]:
    """Return `index` for each row, and what gives its axes' values at the number of a row."""
    axes = _axes_of(stage, index)
    shape = tuple(axis.extent for axis in axes)
    places = lambda row: dict(zip(axes, algebra.unflatten(row, shape), strict=True))
    row = ir.axis(math.prod(shape))
    body = ir.rewrite([index], algebra.simplified, places(row))[0]
    return Compute.of(f"{stage.name}_group", [row], body, owners=stage.owners, stored=True), places


def _in_blocks(stage: Compute, index: Node, height_for: Callable[[int], int]) -> Stage | None:
    tokens, groups = _axes_of(stage, index), _groups(index)
    if groups is None or stages.count(tokens) < _FEWEST_ROWS * groups:
        return None
    group, places = _flat(stage, index)
    height = height_for(stages.count(tokens) // groups)
    block = ir.axis(dim.minimum((group.size + groups * (height - 1)) // height, group.size))
    row, shape = ir.axis(height), (block.extent, height)
    by_group = _sorted(group, groups, height, math.prod(shape))
    token = lambda row: _below(
        _at(by_group.order, algebra.flatten([block, row], shape)), group.size
    )
    chosen = _below(ir.load(group, [token(ir.ZERO)]), groups)
    # Each tensor that the index reads, such as an expert's scales, has its own like check.
    alike = [i for i in _picks(stage.value) if (i.op, i.args) == (index.op, index.args)]
    alike = alike if index.op == "checked" else [index]
    others = {i: _checked_ahead(stage, i) for i in _picks(stage.value) if i not in alike}
    tests, term = access.masked_term(stage)
    tests = ir.substitute(tests, others)
    counts = ir.all_of([tests, index.args[2]]) if index.op == "checked" else tests
    term = unguarded(ir.substitute(term, others | dict.fromkeys(alike, chosen)), counts)
    value = ir.select(tests, term, ir.identity(stage.body.data, term.dtype))
    value = ir.rewrite([value], algebra.simplified, places(token(row)))[0]
    columns, depth = (
        [a for a in axes if a not in tokens] for axes in (stage.axes, stage.inner_axes)
    )
    body = ir.reduce(stage.body.data, value, depth)
    grouped = Compute.of(f"{stage.name}_grouped", [block, row, *columns], body, owners=stage.owners)
    if not any(row in pair for pair in access.contraction_pairs(grouped)):
        return None
    number = algebra.flatten(tokens, tuple(axis.extent for axis in tokens))
    slot = _below(_at(by_group.slot, number), math.prod(shape))
    result = ir.load(grouped, [*algebra.unflatten(slot, shape), *columns])
    across = [axis for axis in stage.inner_axes if axis in tokens]
    return attrs.evolve(stage, body=ir.reduce(stage.body.data, result, across))


def _summed_by_group(stage: Scatter) -> Stage | None:
    from_data = [d for d, index in enumerate(stage.index) if index.reads]
    if stage.combine != "add" or len(from_data) != 1:
        return None
    index, own = stage.index[from_data[0]], stage.axes[from_data[0]]
    places = {i: axis for i, axis in zip(stage.index, stage.axes, strict=True) if i is not index}
    places.pop(ir.ZERO, None)
    tokens = [axis for axis in stage.domain if axis in index.axes]
    plain = len(places) == sum(extent != 1 for extent in stage.shape) - 1
    plain &= all(i.op == "axis" and i.extent == axis.extent for i, axis in places.items())
    if not plain or set(stage.domain) != {*tokens, *places} or not index.axes.isdisjoint(places):
        return None
    groups = own.extent
    if not isinstance(groups, int) or stages.count(tokens) < _FEWEST_ROWS * groups:
        return None
    if not stage.guard.axes <= index.axes or not tokens:
        return None
    # The rows that the guard drops form a group of their own, which nothing reads.
    whole = attrs.evolve(stage, axes=())
    group, at_row = _flat(whole, ir.select(stage.guard, index, ir.const(groups)))
    by_group, step = _sorted(group, groups + 1, 1, group.size), ir.axis(group.size)
    value = ir.substitute(stage.value, {i: _checked_ahead(whole, i) for i in _picks(stage.value)})
    places |= at_row(_below(_at(by_group.order, step), group.size))
    value = ir.rewrite([value], algebra.simplified, places)[0]
    start = Expr(_at(by_group.start, own), "int")
    inside = (start <= Expr(step, "int")) & (
        Expr(step, "int") < start + Expr(_at(by_group.length, own), "int")
    )
    body = ir.reduce("add", ir.select(inside.node, value, ir.const(0, value.dtype)), [step])
    total = Compute.of(f"{stage.name}_grouped", stage.axes, body, owners=stage.owners)
    if not access.is_contraction(total):
        return None
    body = ir.apply("add", stage.body, ir.load(total, stage.axes))
    return Compute.of(stage.name, stage.axes, body, owners=stage.owners)


def _sorted(group: Stage, groups: int, multiple: int, slots: Extent) -> _Sorted:
    """Sort rows stably by `group`, starting each group at a `multiple`. Spare slots hold row 0.

    A row's rank counts its like in earlier chunks, from a table, and then in its own.
    """
    name, more, rows = group.name, {"owners": group.owners}, group.size
    size = max(_CHUNK, 1 << groups.bit_length())
    chunk, member, row, other = map(ir.axis, ((rows + size - 1) // size, groups, rows, size))
    own, (high, _) = (
        _below(ir.load(group, [row]), groups),
        algebra.unflatten(row, (chunk.extent, size)),
    )
    zero, one = ir.const(0, "int32"), ir.const(1, "int32")
    shape, axes = (chunk.extent, groups), (chunk, member)
    tally = Scatter(
        f"{name}_tally",
        shape,
        "int32",
        axes,
        zero,
        (row,),
        "add",
        one,
        ir.TRUE,
        (high, own),
        **more,
    )
    count = Compute.of(
        f"{name}_count", [member], ir.reduce("add", ir.load(tally, axes), [chunk]), **more
    )
    room = Expr(ir.load(count, [member]))
    start = _sums_before(
        f"{name}_start", [member], ((room + (multiple - 1)) // multiple * multiple).node, group
    )
    earlier = _sums_before(f"{name}_earlier", axes, ir.load(tally, axes), group)
    neighbour = algebra.flatten([high, other], shape[:1] + (size,))
    before = ir.apply("lt", neighbour, row)
    like = ir.apply("eq", guarded(ir.load(group, [neighbour]), before), ir.load(group, [row]))
    body = ir.reduce("add", ir.select(before, ir.cast(like, "int32"), zero), [other])
    parts = (
        ir.load(Compute.of(f"{name}_rank", [row], body, **more), [row]),
        ir.load(earlier, [high, own]),
        ir.load(start, [own]),
    )
    slot = Compute.of(
        f"{name}_slot", [row], ir.apply("add", ir.apply("add", *parts[:2]), parts[2]), **more
    )
    target, each = _below(_at(slot, row), slots), ir.axis(slots)
    order = Scatter(
        f"{name}_order",
        (slots,),
        "int32",
        (each,),
        zero,
        (row,),
        "max",  # as good as a set, since each slot is taken once, and any order will do
        ir.cast(row, "int32"),
        ir.TRUE,
        (target,),
        **more,
    )
    return _Sorted(slot, order, start, count)


def _sums_before(name: str, axes: Sequence[Node], term: Node, like: Stage) -> Stage:
    """Return the sums of `term` along the first of `axes`, up to but not including each place."""
    shape, previous = tuple(axis.extent for axis in axes), ir.leaf("previous", term.dtype, None)
    body = ir.apply("add", previous, term)
    through = Scan(
        name,
        shape,
        term.dtype,
        tuple(axes),
        body,
        0,
        False,
        ir.const(0, term.dtype),
        owners=like.owners,
    )
    return Compute.of(name, axes, ir.apply("sub", ir.load(through, axes), term), owners=like.owners)
