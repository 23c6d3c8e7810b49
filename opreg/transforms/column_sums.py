"""Lets a kernel that works along rows also reduce down its columns, as a norm's gradient does.

In the joined kernel, each reduction's term is one more stage of the row. The reductions and what
follows them come last, and are the only stages without the common axis.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection

from opreg import dim, ir
from opreg.ir import Node, algebra
from opreg.ir.stages import Compute, Defined, Stage
from opreg.transforms import access, loop_shapes
from opreg.transforms.fusion import Group
from opreg.transforms.kernel import Kernel, extract
from opreg.transforms.shared_passes import SharedPass, Sharing

_FEWEST_ROWS = 512
_NARROWEST, _WIDEST = 32, 8192  # a thread keeps a running total for each of its columns
_MOST_TOTALS = 3


def _as_pass(group: Group, needed: Collection[Stage]) -> SharedPass | None:
    """Return the kernel of `group`, if it is of plain maps and reductions over many elements."""
    members = group.stages
    plain = (
        type(s) is Compute and not s.has_inner_loops and not access.is_ragged(s) for s in members
    )
    if group.closed or not all(plain) or any(stage.size == 0 for stage in members):
        return None
    if (
        max(dim.estimate(s.size) for m in members for s in (m, *m.sources))
        < _FEWEST_ROWS * _NARROWEST
    ):
        return None
    results = [stage for stage in members if stage in needed]
    return SharedPass(members, results, loop_shapes.coalesce(extract(group, results)))


def after_rows(kernel: Kernel) -> list[Defined]:
    """Return the stages of a joined kernel that wait for all of its rows."""
    return [stage for stage in kernel.stages if not set(kernel.shared) <= set(stage.axes)]


def _joined(host: SharedPass, guest: SharedPass) -> SharedPass | None:
    """Return one kernel for both, if `guest` reduces down rows that `host` reads or writes."""
    total, *later = guest.kernel.stages
    if not isinstance(total, Compute) or len(total.axes) != 1 or len(total.inner_axes) != 1:
        return None
    rows, width = total.inner_axes[0].extent, total.shape[0]
    if not isinstance(width, int) or not _NARROWEST <= width <= _WIDEST:
        return None
    whole = algebra.flatten([*total.inner_axes, *total.axes], (rows, width))
    streamed = {guest.kernel.bindings[n.data] for n in total.loads if access.position(n) is whole}
    if dim.estimate(rows) < _FEWEST_ROWS or streamed.isdisjoint(
        [*host.kernel.bindings.values(), *host.results]
    ):
        return None
    waiting = after_rows(host.kernel)
    if (
        any(m.inner_axes or m.axes != total.axes for m in later)
        or sum(bool(m.inner_axes) for m in waiting) >= _MOST_TOTALS
    ):
        return None
    both = _Joiner(rows, width)
    if not both.add_host(host) or not both.add_total(guest, total):
        return None
    members = sorted(both.moved.values(), key=lambda stage: both.row not in stage.axes)
    results = [*host.results, *guest.results]
    stored = tuple(
        members.index(both.moved[s]) for s in (*host.kernel.outputs, *guest.kernel.outputs)
    )
    bindings = {inner: outer for outer, inner in both.inputs.items()}
    kernel = Kernel(tuple(members), stored, (both.row,), bindings)
    return SharedPass([*host.stages, *guest.stages], results, kernel)


BY_ROWS = Sharing(_as_pass, _joined)


class _Joiner:
    def __init__(self, rows: dim.Extent, width: int) -> None:
        self.row, self.width, self._numbers = ir.numbered_axis(0, rows), width, itertools.count(1)
        self.moved: dict[object, Compute] = {}
        self.made: dict[Stage, Compute] = {}  # for each of the host's results
        self.inputs: dict[Stage, Stage] = {}

    def _axis(self, extent: dim.Extent) -> Node:
        return ir.numbered_axis(next(self._numbers), extent)

    def _body(self, body: Node, places: dict[Node, Node], kernel: Kernel) -> Node:
        def reread(node: Node) -> Node:
            if node.op != "load":
                return algebra.simplified(node)
            outer = kernel.bindings.get(node.data, node.data)
            if (stage := self.moved.get(node.data) or self.made.get(outer)) is None:
                return ir.load(
                    self.inputs.setdefault(outer, node.data), node.args[1:], node.args[0]
                )
            return ir.load(
                stage, algebra.unflatten(access.position(node), stage.shape), node.args[0]
            )

        return ir.rewrite([body], reread, places)[0]

    def add_host(self, host: SharedPass) -> bool:
        """Add the host's stages, and say whether they work along such rows."""
        kernel, rows, waiting = host.kernel, self.row.extent, after_rows(host.kernel)
        size = math.prod(axis.extent for axis in kernel.shared)
        is_map = all(m.axes == kernel.shared and not m.inner_axes for m in kernel.stages)
        if (size == (rows * self.width if is_map else rows)) is not True or not (
            is_map or len(kernel.shared) == 1
        ):
            return False
        for stage in kernel.stages:
            own = [a for a in (*stage.axes, *stage.inner_axes) if a not in kernel.shared]
            places = {axis: self._axis(axis.extent) for axis in own}
            if is_map:
                axes = [self.row, self._axis(self.width)]
                position = algebra.flatten(axes, (rows, self.width))
                places = dict(
                    zip(stage.axes, algebra.unflatten(position, stage.shape), strict=True)
                )
            elif stage in waiting or (
                stage.axes[0] is kernel.shared[0] and [a.extent for a in own] in ([], [self.width])
            ):
                places[kernel.shared[0]] = self.row
                axes = [places[axis] for axis in stage.axes]
            else:
                return False
            body = self._body(stage.body, places, kernel)
            self.moved[stage] = Compute.of(stage.name, axes, body, owners=stage.owners)
        self.made = {r: self.moved[s] for r, s in zip(host.results, kernel.outputs, strict=True)}
        return True

    def add_total(self, guest: SharedPass, total: Compute) -> bool:
        """Add the guest's stages, and say whether its term reads the host's only in its own row."""
        axes = (self.row, self._axis(self.width))
        places = dict(zip((*total.inner_axes, *total.axes), axes, strict=True))
        body = self._body(total.value, places, guest.kernel)
        term = self.moved[total, "term"] = Compute.of(
            f"{total.name}_term", axes, body, owners=total.owners
        )
        reads = [load for load in term.loads if load.data in self.moved.values()]
        if any(self.row not in n.data.axes or n.args[1] is not self.row for n in reads):
            return False
        row, column = self._axis(self.row.extent), self._axis(self.width)
        body = ir.reduce(total.body.data, ir.load(term, [row, column]), [row])
        self.moved[total] = Compute.of(total.name, [column], body, owners=total.owners)
        for stage in guest.kernel.stages[1:]:
            body = self._body(stage.body, {total.axes[0]: column}, guest.kernel)
            self.moved[stage] = Compute.of(stage.name, [column], body, owners=stage.owners)
        return True
