"""The rule for contractions: reductions that reuse their operands, whatever they compute.

All the axes that only one side's operands depend on count as one long axis, and so do the reduced
ones. A convolution is then a matrix product whose operands are gathered as they are staged.
"""

from __future__ import annotations

from collections.abc import Collection

import attrs

from opreg import dim, ir
from opreg.ir import Node
from opreg.ir.stages import Compute
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import lanes, maps, operands, product_tiles, rewrites, teams
from opreg.schedules.cuda.mappings import Contraction, Side, StagedOperand
from opreg.schedules.cuda.operands import BYTES, Matrix
from opreg.transforms import access

Axes = tuple[Node, ...]

_RUN = 8
_LEAST_REUSE = 6
_MOST_GROWTH = 2  # in elements, as when 4-bit values are unpacked; a window's would be more
_LEAST_SLICES = 6  # of the depth, to repay a block's start and its partial results
_MOST_SPLITS = 256


def _sides(stage: Compute, row: Node, column: Node) -> tuple[Axes, Axes]:
    """Grow a pair of axes into two sets, so that no read depends on one of each."""
    rows, columns = {row}, {column}
    # An axis that only says which part of the depth counts, as a group's number does, is a batch.
    mask, term = access.masked_term(stage)
    for axis in (a for a in stage.axes if a in term.axes or a not in mask.axes):
        for own, other in ((rows, columns), (columns, rows)):
            if axis not in other and not any(
                axis in n.axes and other & n.axes for n in stage.loads
            ):
                own.add(axis)
    return tuple(a for a in stage.axes if a in rows), tuple(a for a in stage.axes if a in columns)


def _operands(value: Node, rows: Axes, columns: Axes) -> tuple[Axes, Axes]:
    """Return the largest parts of `value` that read memory for the rows, and for the columns."""

    def is_whole(node: Node) -> bool:
        return node.axes.isdisjoint(rows) or node.axes.isdisjoint(columns)

    parts = ir.postorder([value], lambda node: () if is_whole(node) else node.args)
    found = [node for node in parts if is_whole(node) and node.reads]
    left = tuple(node for node in found if node.axes.isdisjoint(columns))
    return left, tuple(node for node in found if node not in left)


def _unmasked(stage: Compute, sides: Collection[Node]) -> Node:
    """Return a sum's term, with a mask that only the depth and the batch decide on its factors."""
    mask, term = access.masked_term(stage)
    if stage.body.data != "add" or term.op != "mul" or not mask.axes.isdisjoint(sides):
        return stage.value
    return ir.apply("mul", *[ir.select(mask, x, ir.const(0, x.dtype)) for x in term.args])


def contraction(s: Scheduler) -> None:
    """Tiles of the operands pass through shared memory, and the result's stay in registers."""
    stage, *epilogue = s.kernel.stages
    pairs = list(access.contraction_pairs(stage))
    if not pairs or any(m.inner_axes or set(m.axes) != set(stage.axes) for m in epilogue):
        s.decline("no two axes reuse each other's operands")
    assert isinstance(stage, Compute)
    order = s.kernel.stages[-1].axes  # the columns hold the later axis, along which writes run
    rows, columns = max(
        (_sides(stage, *pair) for pair in pairs),
        key=lambda sides: (min(map(lanes.count, sides)), order.index(sides[1][-1])),
    )
    plan = _plan(s, stage, rows, columns)
    plan = attrs.evolve(
        plan,
        rows=_packed(s, plan, plan.rows, plan.columns),
        columns=_packed(s, plan, plan.columns, plan.rows),
    )
    plan = product_tiles.pipelined(s, plan)
    if share := _share_of_depth(s, plan):
        parts = rewrites.split(stage, share, chunks_last=False)
        s.kernel = rewrites.expand(s.kernel, lambda m: parts if m is stage else [m])
        partial, *rest = s.kernel.stages
        assert isinstance(partial, Compute)
        s.launches.append(attrs.evolve(plan, partial=partial))
        teams.in_turn(s, rest)
    else:
        s.launches.append(attrs.evolve(plan, epilogue=tuple(epilogue)))


def _plan(s: Scheduler, stage: Compute, rows: Axes, columns: Axes) -> Contraction:
    term = _unmasked(stage, rows + columns)
    left, right = _operands(term, rows, columns)
    plain = stage.body.data == "add" and term.op == "mul" and len(left) == len(right) == 1
    is_product = plain and set(term.args) == {*left, *right}
    types = operands.tensor_core_types(*left, *right) if is_product else None
    if types and not s.knob("tensor_cores", [True, False]):
        types = None
    inner = order_of_depth(stage.inner_axes, (*left, *right))

    def staged(nodes: Axes, axes: Axes, dtype: str | None) -> tuple[StagedOperand, ...]:
        matrices = {node: Matrix.of(node, axes, inner, dtype) for node in nodes}
        return tuple(
            StagedOperand(node, matrix, matrix.tiles_along_depth(tensor_cores=bool(types)))
            for node, matrix in matrices.items()
        )

    sides = [
        Side(axes, staged(nodes, axes, dtype), 0)
        for axes, nodes, dtype in zip(
            (rows, columns), (left, right), types or (None,) * 2, strict=True
        )
    ]
    plan = Contraction(stage, (), term, inner, is_product, sides[0], sides[1], 0, 0)
    return (product_tiles.on_tensor_cores if types else product_tiles.in_registers)(s, plan)


def order_of_depth(axes: Axes, nodes: Axes) -> Axes:
    """Put last an axis that no test follows, such as channels, so that a pack has one tap."""
    tests = [node.args[0] for node in ir.walk(*nodes) if node.op in ("load", "select")]
    tested = {axis for test in tests for axis in test.axes}
    free = [axis for axis in axes if axis not in tested and lanes.divides(_RUN, axis.extent)]
    if not free or lanes.divides(_RUN, axes[-1].extent):
        return axes
    return (*[axis for axis in axes if axis is not free[-1]], free[-1])


def _packed(s: Scheduler, plan: Contraction, side: Side, other: Side) -> Side:
    """Lay out beforehand an operand that cannot be copied in whole packs, if many tiles read it."""
    reuse = lanes.count(other.axes) / other.tile
    result = []
    for operand in side.operands:
        matrix = operand.matrix
        whole = matrix.copied_lanes(operand.along_depth) == s.machine.lanes(matrix.dtype)
        read = sum(dim.estimate(n.data.size, 1024) for n in ir.find("load", matrix.value))
        grows = lanes.count(matrix.value.axes) > _MOST_GROWTH * read
        name = "pack_rows" if side is plan.rows else "pack_columns"
        if not whole and not grows and s.knob(name, [False, True], reuse >= _LEAST_REUSE):
            along_depth = matrix.lies_along_depth or bool(plan.warps and matrix.dtype in BYTES)
            stage, matrix = matrix.packed(f"{plan.reduction.name}_{name}", along_depth)
            s.launches.append(maps.turned(s, [stage]) or teams.choose(s, [stage], stage.axes))
            operand = StagedOperand(operand.node, matrix, along_depth)
        result.append(operand)
    return attrs.evolve(side, operands=tuple(result))


def _share_of_depth(s: Scheduler, plan: Contraction) -> int | None:
    """Split-K: return the depth that each block takes, if the tiles alone would leave many idle."""
    depth = lanes.size(plan.inner_axes)
    if not isinstance(depth, int) or depth < 2 * _LEAST_SLICES * plan.depth:
        return None
    room = s.machine.processors * plan.resident / product_tiles.blocks(plan)
    most = depth // (_LEAST_SLICES * plan.depth)
    options = [1 << k for k in range(min(most, _MOST_SPLITS).bit_length())]
    usual = max(n for n in options if n == 1 or n <= room)
    splits = s.knob("splits", [n for n in options if usual / 8 <= n <= usual * 4], usual)
    return -(-depth // (splits * plan.depth)) * plan.depth if splits > 1 else None
