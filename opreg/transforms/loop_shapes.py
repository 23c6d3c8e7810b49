"""Gives a kernel the simplest loops that do its work: few, long, and alike across shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs

from opreg import dim, dtypes, ir
from opreg.dim import Extent
from opreg.ir import Node, algebra, cost
from opreg.ir.recurrence import holds_recurrence
from opreg.ir.stages import Compute, Defined, Input, Scan, Scatter, Stage, Table
from opreg.ir.tabulate import is_known, tabulate
from opreg.polynomial import Polynomial
from opreg.transforms import access, piecewise, pipelines
from opreg.transforms.kernel import Kernel

_NARROW = 8  # an innermost axis shorter than this cannot fill a vector
_LARGEST_TABLE = 1 << 16
_SHORT_ROW = 16


def coalesce(kernel: Kernel) -> Kernel:
    """Merge neighbouring axes that are only ever used together, as one row-major index."""
    if holds_recurrence(kernel.stages):
        return kernel
    pipeline = pipelines.of(kernel)
    rows = {pipeline.row_axis(stage) for stage in kernel.stages} if pipeline else set()
    tried: set[tuple[Node, Node]] = set()
    while True:
        lists = [axes for s in kernel.stages for axes in (s.axes, s.inner_axes)]
        pairs = (pair for axes in lists for pair in itertools.pairwise(axes))
        pair = next((pair for pair in pairs if pair not in tried and rows.isdisjoint(pair)), None)
        if pair is None:
            return kernel
        tried.add(pair)
        kernel = merged(kernel, *pair) or kernel


def merged(kernel: Kernel, outer: Node, inner: Node, *, dividing: bool = False) -> Kernel | None:
    """Make two neighbouring axes one, if possible. `dividing` allows division to recover them."""
    both = ir.numbered_axis(inner.data[0], outer.extent * inner.extent)
    if (outer in kernel.shared) != (inner in kernel.shared):
        return None
    size = algebra.from_extent(inner.extent)
    if dividing:
        places = {outer: ir.apply("floordiv", both, size), inner: ir.apply("mod", both, size)}
    else:  # if `outer` cancels, the two were only used as `outer * size + inner`
        places = {inner: ir.apply("sub", both, ir.apply("mul", outer, size))}
    moved: dict[Stage, tuple[Defined, int | None]] = {}

    def reread(node: Node) -> Node:
        if node.op != "load" or node.data not in moved:
            return algebra.simplified(node)
        (stage, d), indices = moved[node.data], list(node.args[1:])
        if d is not None:
            indices[d : d + 2] = [algebra.flatten(indices[d : d + 2], node.data.shape[d : d + 2])]
        return ir.load(stage, indices, node.args[0])

    def joined(axes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(both if axis is inner else axis for axis in axes if axis is not outer)

    for stage in kernel.stages:
        own = (*stage.axes, *stage.inner_axes)
        if outer not in own:
            moved[stage] = (stage.rewritten(reread), None)
            continue
        neighbours = [*itertools.pairwise(stage.axes), *itertools.pairwise(stage.inner_axes)]
        along = stage.axes[stage.along] if isinstance(stage, Scan) else None
        if (outer, inner) not in neighbours or along in (outer, inner):
            return None
        if (
            isinstance(stage, Scatter)
            and outer in stage.axes
            or access.is_ragged(stage)
            and outer in stage.inner_axes
        ):
            return None
        parts = [stage.value] if isinstance(stage, Compute) else stage.expressions
        parts = ir.rewrite(parts, reread, places)
        if any(outer in part.axes for part in parts):
            return None
        axes = joined(stage.axes)
        changes: dict[str, Any] = {"axes": axes, "shape": tuple(axis.extent for axis in axes)}
        if isinstance(stage, Compute) and stage.is_reduction:
            parts = [ir.reduce(stage.body.data, parts[0], joined(stage.inner_axes))]
        elif isinstance(stage, Scatter):
            changes["domain"] = joined(stage.domain)
        elif along is not None:
            changes["along"] = axes.index(along)
        position = stage.axes.index(outer) if outer in stage.axes else None
        moved[stage] = (stage.with_expressions(parts, **changes), position)
    members = tuple(stage for stage, _ in moved.values())
    return attrs.evolve(kernel, stages=members, shared=joined(kernel.shared))


def tabulate_rows(kernel: Kernel) -> Kernel:
    """Look up, rather than compute, irregular indices and weights along the innermost axis.

    Where rows are gathered and a few channels follow, the tables cover both, as one long axis.
    """
    pipeline = pipelines.of(kernel)
    # A pipeline's rows stay an axis.
    outer_axes = [pipeline.rows[stage].dimension + 1 if pipeline else 0 for stage in kernel.stages]
    for position, outermost in enumerate(outer_axes):
        stage = kernel.stages[position]
        if not isinstance(stage, Compute) or not stage.axes or access.is_contraction(stage):
            continue
        if len(stage.axes) > outermost + 1 and dim.estimate(stage.axes[-1].extent) < _NARROW:
            outer, inner = stage.axes[-2:]
            gathers = [access.position(load) for load in stage.loads]
            gathers = [place for place in gathers if _jumps(place, outer)]
            if gathers and _fits(outer, inner) and all(_separable(p, outer) for p in gathers):
                kernel = merged(kernel, outer, inner, dividing=True) or kernel
                stage = kernel.stages[position]
        if len(stage.axes) > outermost and _fits(last := stage.axes[-1]) and last.extent >= _NARROW:
            kernel = kernel.with_stages({stage: _tabulated(stage, last)})
    return kernel


def _jumps(place: Node, axis: Node) -> bool:
    return access.stride(place, axis) is None and not piecewise.is_regular(place, axis)


def _fits(*axes: Node) -> bool:
    size = math.prod(axis.extent for axis in axes)
    return isinstance(size, int) and 0 < size <= _LARGEST_TABLE


def _separable(place: Node, axis: Node) -> bool:
    atoms = algebra.form(place).atoms()
    return all(atom.axes == {axis} and is_known(atom) for atom in atoms if axis in atom.axes)


def _tabulated(stage: Defined, axis: Node) -> Defined:
    def look_up(node: Node, *, narrow: bool) -> Node:
        values = tabulate(node, [axis])
        if narrow and abs(values).max() < 1 << 31:
            values = values.astype("int32")
        return ir.cast(ir.load(Table.of("lookup", values), [axis]), node.dtype)

    def is_local(node: Node) -> bool:
        return node.axes == {axis} and is_known(node)

    def irregular(node: Node) -> bool:
        return any(n.op in ("floordiv", "mod") for n in ir.walk(node)) or cost.arithmetic(node) > 4

    swaps: dict[Node, Node] = {}
    for node in ir.postorder(stage.expressions, lambda n: () if is_local(n) else n.args):
        # Divisions that cancel in the address, as a reshape's do, cost nothing.
        jumps = node.op == "load" and _jumps(access.position(node), axis)
        for index in node.args[1:] if jumps and not is_local(node) else ():
            whole = algebra.form(index)
            part = Polynomial({t: c for t, c in whole.terms.items() if all(map(is_local, t))})
            own = algebra.from_form(part)
            if irregular(own) or (own.reads and own.op != "cast" and own.op != "load"):
                rest = algebra.from_form(whole - part)
                swaps[index] = ir.apply("add", rest, look_up(own, narrow=True))
        if is_local(node) and dtypes.is_float(node.dtype) and irregular(node):
            swaps[node] = look_up(node, narrow=False)
    return stage.rewritten(replace=swaps)


def generalise(kernel: Kernel) -> Kernel:
    """Make the extents of an elementwise or broadcast kernel dynamic, so that it fits any shape."""
    if not is_elementwise(kernel) or not kernel.shared:
        return kernel
    old = kernel.stages[-1].axes
    sizes = {f"e{k}": axis.extent for k, axis in enumerate(old)}
    while len(sizes) > 1 and _is_short([axis.extent for axis in old[len(sizes) - 1 :]]):
        sizes.popitem()  # a short row is merged or unrolled, which needs its length
    new = {
        axis: ir.numbered_axis(k, dim.Dim(f"e{k}") if f"e{k}" in sizes else axis.extent)
        for k, axis in enumerate(old)
    }
    moved: dict[Stage, Stage] = {}
    bindings: dict[Stage, Stage] = {}
    inputs: dict[Any, Stage] = {}
    for stage in kernel.stages:
        reads = {}
        for load in stage.loads:
            axes = [new[axis] for axis in old if axis in load.axes]
            shape = tuple(axis.extent for axis in axes)
            if load.data in moved:
                reads[load] = ir.load(moved[load.data], axes)
                continue
            if (load.data, shape) not in inputs:
                inputs[load.data, shape] = Input(load.data.name, (math.prod(shape),), load.dtype)
                bindings[inputs[load.data, shape]] = kernel.bindings.get(load.data, load.data)
            reads[load] = ir.load(inputs[load.data, shape], [algebra.flatten(axes, shape)])
        body = ir.substitute(stage.body, reads)
        moved[stage] = Compute.of(stage.name, new.values(), body, owners=stage.owners)
    return Kernel(tuple(moved.values()), kernel.stored, tuple(new.values()), bindings, sizes)  # type: ignore[arg-type]


def _is_short(extents: Sequence[Extent]) -> bool:
    short = all(isinstance(extent, int) and extent < _SHORT_ROW for extent in extents)
    return short and math.prod(extents) <= piecewise.LONGEST_PERIOD


def is_elementwise(kernel: Kernel) -> bool:
    """Say whether every read is of the same element, or of a broadcast operand."""
    axes = kernel.stages[-1].axes
    for stage in kernel.stages:
        if type(stage) is not Compute or stage.is_reduction or stage.axes != axes:
            return False
        for load in stage.loads:
            own = [axis for axis in axes if axis in load.axes]
            expected = algebra.flatten(own, tuple(axis.extent for axis in own))
            if load.args[0] is not ir.TRUE or access.position(load) is not expected:
                return False
        rest = ir.postorder([stage.body], lambda n: () if n.op == "load" else n.args)
        if any(node.op in ("axis", "dim") for node in rest):
            return False
    return len(kernel.shared) == len(axes)
