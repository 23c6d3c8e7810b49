"""The bounds check: every read is proved safe, refused, or checked as the kernel runs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from opreg import dim, ir
from opreg.dim import Condition, Extent, Requirement
from opreg.errors import ShapeError
from opreg.ir import Node, algebra
from opreg.ir.recurrence import Member, Recurrence
from opreg.ir.stages import Defined, Scatter, Stage, State, count
from opreg.ir.tabulate import is_known, tabulate
from opreg.runtime.site import UNDEFINED

_MOST_POINTS = 1 << 22  # an index over no more points than this is settled by trying them all


def is_safe(load: Node) -> bool:
    """Say whether a load stays inside its stage even without its guard."""
    if "safe" not in load.facts:
        inside = all(map(algebra.within, load.args[1:], load.data.shape))
        load.facts["safe"] = inside and not isinstance(load.data, State)  # it may be undefined
    return bool(load.facts["safe"])


def guarded(value: Node, condition: Node, *, every_load: bool = False) -> Node:
    """Return `value`, touching memory that it might not own only where `condition` holds."""
    if condition is ir.TRUE or (not every_load and not _is_risky(value)):
        return value

    def guard(node: Node) -> Node:
        if node.op == "checked":
            index, extent, old, place = node.args
            return ir.rebuild(node, (index, extent, ir.all_of([condition, old]), place))
        if node.op == "loop":  # in a branch that is not taken it might never end
            counter, init, active, following = node.args
            return ir.loop(counter, init, ir.all_of([condition, active]), following)
        if node.op == "load" and (every_load or not is_safe(node)):
            return ir.load(node.data, node.args[1:], ir.all_of([condition, node.args[0]]))
        return node

    # The condition is evaluated regardless, so its own reads need no guard.
    return ir.rewrite([value], guard, {node: node for node in ir.walk(condition)})[0]


def _is_risky(value: Node) -> bool:
    for node in ir.postorder([value], lambda n: () if "risky" in n.facts else n.args):
        if "risky" not in node.facts:
            own = node.op in ("checked", "loop") or (node.op == "load" and not is_safe(node))
            node.facts["risky"] = own or any(arg.facts["risky"] for arg in node.args)
    return bool(value.facts["risky"])


@attrs.define
class Checker:
    """Secures the accesses of one operator, collecting what the call must still check."""

    operator: str
    requirements: list[Requirement] = attrs.Factory(list)
    _stated: list[algebra.Form] = attrs.field(init=False, factory=list)

    def __attrs_post_init__(self) -> None:
        # What the definition requires is checked before its kernel runs, so proofs may use it.
        for condition in dict.fromkeys(r.condition for r in self.requirements):
            margin = algebra.form(algebra.from_extent(condition.left - condition.right))
            self._stated += {">=": [margin], "==": [margin, -margin], "!=": []}[condition.relation]

    def secure(self, stage: Stage) -> Stage:
        """Return `stage` with every access that is not provably inside its tensor checked."""
        if not isinstance(stage, Defined) or isinstance(stage, Member):
            return stage
        for axis in (*stage.axes, *stage.inner_axes):
            if (axis.extent >= 0) is not True:
                message = f"{self.operator}: the inputs are too small for the stage {stage.name!r}"
                self.requirements.append(Requirement(Condition(axis.extent, ">=", 0), message))
        # A scatter's own axes only copy its base, which is safe.
        loops = stage.domain if isinstance(stage, Scatter) else (*stage.axes, *stage.inner_axes)

        def secure_load(node: Node) -> Node:
            if node.op != "load" or is_safe(node):
                return node
            around = (*loops, *sorted(node.axes.difference(loops), key=lambda axis: axis.order))
            indices, guard = self._access(node.data, node.args[1:], node.args[0], stage, around)
            read = ir.load(node.data, indices, guard)
            if isinstance(stage, Recurrence) and isinstance(read.data, State):
                return self._in_order(read, stage, around)
            return read

        secured = stage.rewritten(secure_load)
        if isinstance(secured, Scatter):
            index, guard = self._access(secured, secured.index, secured.guard, stage, loops)
            secured = attrs.evolve(secured, index=tuple(index), guard=guard)
        return secured

    def _in_order(self, read: Node, stage: Recurrence, loops: Sequence[Node]) -> Node:
        """Return a recurrence's read of itself, checked unless that element is surely defined."""
        guard, *indices = read.args
        facts = algebra.margins(guard) + algebra.nonempty(loops) + self._stated
        for lag in (stage.lag(read, d) for d in range(len(indices))):
            if algebra.never_negative(lag - 1, facts):
                return read
            if not algebra.never_negative(lag, facts):
                break
            facts = [*facts, -lag]  # only where this lag is 0 does the next matter
        theirs, own = stage.rank(indices), stage.rank(stage.axes)
        early = ir.all_of([guard, ir.apply("le", own, theirs)])
        axes = [axis for axis in loops if axis in early.axes or axis in stage.axes]
        if is_known(early) and all(map(is_known, axes)) and count(axes) <= _MOST_POINTS:
            found = np.argwhere(tabulate(early, axes))
            if not len(found):
                return read
            place = dict(zip(axes, map(ir.const, found[0]), strict=True))
            here, there = (
                [int(tabulate(index, ())) for index in ir.rewrite(at, replace=place)]
                for at in (stage.axes, indices)
            )
            raise ShapeError(
                f"element {here} of {stage.name!r} reads {read.data.name}{there}, which is not "
                "defined yet; elements are defined in row-major order, unless reverse= says so"
            )
        name, place_read = read.data.name, algebra.flatten(indices, stage.shape)
        site = ir.Site(self.operator, name, UNDEFINED, 0, name, stage.shape, early.reads)
        is_defined = ir.apply("eq", ir.checked(theirs, own, guard, place_read, site), theirs)
        return ir.load(read.data, indices, ir.all_of([guard, is_defined]))

    def _access(
        self,
        tensor: Stage,
        indices: Sequence[Node],
        guard: Node,
        by: Defined,
        loops: Sequence[Node],
    ) -> tuple[list[Node], Node]:
        if any(axis.extent == 0 for axis in loops):
            return list(indices), ir.FALSE
        extents = tuple(axis.extent for axis in loops if isinstance(axis.extent, dim.Dim))
        facts = algebra.margins(guard) + algebra.nonempty(loops) + self._stated
        secured, guards = [], [guard]
        for position, (index, extent) in enumerate(zip(indices, tensor.shape, strict=True)):
            what = (
                f"stage {by.name!r} can reach outside {tensor.name!r} of shape {tensor.shape} "
                f"along axis {position}"
            )
            if algebra.within(index, extent, facts) or self._settle(
                index, extent, guard, what, extents
            ):
                secured.append(index)
                continue
            size = algebra.from_extent(extent)
            source, place = _origin(index)
            site = ir.Site(
                self.operator,
                tensor.name,
                position,
                extent,
                source.name if source else None,
                source.shape if source else (),
                index.reads or guard.reads,
            )
            secured.append(ir.checked(index, size, guard, place, site))
            # No clamp fits an empty axis. The guard holds the check too, so that it still runs.
            if size is ir.ZERO:  # false too, but in a form that is not folded away with the check
                guards.append(ir.apply("lt", size, ir.apply("not", secured[-1])))
            elif algebra.interval(size)[0] <= 0:
                guards.append(ir.apply("lt", secured[-1], size))
        return secured, ir.all_of(guards)

    def _settle(
        self, index: Node, extent: Extent, guard: Node, what: str, loops: tuple[Extent, ...]
    ) -> bool:
        """Decide an index that does not depend on data, if there is an exact way to."""
        if guard is ir.TRUE and (ends := _ends(index)):
            for end, condition in zip(ends, (ends[0] >= 0, ends[1] < extent), strict=True):
                if isinstance(condition, Condition):
                    message = f"{self.operator}: {what}"
                    self.requirements.append(Requirement(condition, message, loops))
                elif not condition:
                    raise ShapeError(f"{what}: the index gets to {end}")
            return True
        if not (isinstance(extent, int) and is_known(index)):
            return False
        axes = sorted(index.axes | guard.axes, key=lambda axis: axis.order)
        if not is_known(guard) or math.prod(axis.extent for axis in axes) > _MOST_POINTS:
            return False
        values = tabulate(index, axes)
        bad = values[tabulate(guard, axes) & ((values < 0) | (values >= extent))]
        if bad.size:
            raise ShapeError(f"{what}: the index gets to {bad[np.argmax(np.abs(bad))]}")
        return True


def _ends(index: Node) -> tuple[Extent, Extent] | None:
    """Return the least and greatest value of an index, if it is linear in its axes."""
    rest = algebra.form(index)
    low: Extent = 0
    high: Extent = 0
    for axis in index.axes:
        parts = algebra.linear(rest, axis)
        slope = parts and algebra.to_extent(algebra.from_form(parts[0]))
        if parts is None or slope is None or isinstance(slope >= 0, Condition):
            return None
        rest, reach = parts[1], slope * (axis.extent - 1)
        low, high = (low, high + reach) if slope >= 0 else (low + reach, high)
    start = algebra.to_extent(algebra.from_form(rest))
    return None if start is None else (start + low, start + high)


def _origin(index: Node) -> tuple[Stage | None, Node]:
    """Return the tensor that an index was read from, and the row-major place in it."""
    closed = ("load", *ir.INNER_LOOPS)  # a place that a loop reads means nothing after it
    for node in ir.postorder([index], lambda n: () if n.op in closed else n.args):
        if node.op == "load":
            return node.data, algebra.flatten(node.args[1:], node.data.shape)
    return None, ir.ZERO
