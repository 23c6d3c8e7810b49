"""Runs reductions that stream the same large tensor as one kernel, which fetches it once.

Each takes the tensor in slices along one of its common axes: rows, chunks of them, or channels. The
one with the finer slices has that axis split, and then both work on a slice while it is in cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import attrs

from opreg import dim, dtypes, ir
from opreg.ir import Node, algebra, stages
from opreg.ir.planes import Span
from opreg.ir.stages import Compute, Stage
from opreg.ir.tensor_loops import blocks
from opreg.transforms import access, loop_shapes
from opreg.transforms.decisions import Decisions
from opreg.transforms.fusion import Group
from opreg.transforms.kernel import Kernel, extract

_LEAST_BYTES = 4 << 20  # a smaller tensor is still near at hand for a second kernel
_SLICE_BYTES = 5 << 19
_FEWEST_SLICES = 8
_SHORTEST_RUN = 4096  # bytes of a slice that lie together, if it is in pieces
_MOST_STAGES = 24


@attrs.frozen(eq=False)
class SharedPass:
    """A `kernel` that does the work of `stages`, and stores `results`."""

    stages: list[Stage]
    results: list[Stage]
    kernel: Kernel


class Sharing(NamedTuple):
    """One way to share: which groups can take part, and the kernel for two if there is one."""

    as_pass: Callable[[Group, Collection[Stage]], SharedPass | None]
    joined: Callable[[SharedPass, SharedPass], SharedPass | None]


def share_passes(
    groups: Sequence[Group],
    outputs: Sequence[Stage],
    needed: Collection[Stage],
    decisions: Decisions,
    sharing: Sharing,
) -> list[Group | SharedPass]:
    """Return `groups`, with each that can share the pass of an earlier one moved into it."""
    block = blocks(stages.in_order(outputs))
    found: list[Group | SharedPass] = []
    hosts: dict[int, SharedPass] = {}
    home: dict[Stage, int] = {}
    for group in groups:
        place, own = len(found), sharing.as_pass(group, needed)
        ready = max([home.get(s, 0) for stage in group.stages for s in stage.sources], default=0)
        for k in reversed([k for k in hosts if own and k >= ready]):
            assert own is not None
            same_loop = block[hosts[k].stages[-1]] == block[own.stages[-1]]
            if same_loop and (both := sharing.joined(hosts[k], own)):
                options, why = ("shared", "own"), "an earlier kernel streams the same data"
                if decisions.choose("pass", own.stages[-1], options, "shared", why) == "shared":
                    found[k] = hosts[k] = both
                    place = k
                break
        if place == len(found):
            found.append(group)
            hosts |= {place: own} if own else {}
        home |= dict.fromkeys(group.stages, place)
    return found


def _as_pass(group: Group, needed: Collection[Stage]) -> SharedPass | None:
    members = group.stages
    plain = [
        s
        for s in members
        if type(s) is Compute and not s.has_inner_loops and not access.is_ragged(s)
    ]
    if group.closed or len(plain) < len(members) or not any(s.is_reduction for s in plain):
        return None
    sizes = (source.nbytes for stage in members for source in stage.sources)
    if not group.shared[members[-1]] or not any(
        isinstance(n, int) and n >= _LEAST_BYTES for n in sizes
    ):
        return None
    results = [stage for stage in members if stage in needed]
    kernel = loop_shapes.coalesce(extract(group, results))
    return None if kernel.extents else SharedPass(members, results, kernel)


def _cuts(kernel: Kernel, axis: Node) -> dict[Stage, int]:
    """Return the tensors that a common axis cuts up, with the elements that all its steps span."""
    spans: dict[Stage, set[int]] = {}
    for load in (load for stage in kernel.stages for load in stage.loads):
        if load.data in kernel.bindings:
            step = access.stride(access.position(load), axis)
            span = step * int(axis.extent) if isinstance(step, int) else 0
            long = span * dtypes.itemsize(load.dtype) >= _SHORTEST_RUN * int(axis.extent)
            cut = long or span == load.data.size
            spans.setdefault(kernel.bindings[load.data], set()).add(span if cut else 0)
    return {stage: min(found) for stage, found in spans.items() if len(found) == 1 and min(found)}


def _joined(first: SharedPass, second: SharedPass) -> SharedPass | None:
    pairs = itertools.product(first.kernel.shared, second.kernel.shared)
    return next(filter(None, (_joined_along(axes, first, second) for axes in pairs)), None)


def _joined_along(axes: Sequence[Node], first: SharedPass, second: SharedPass) -> SharedPass | None:
    cuts = [_cuts(first.kernel, axes[0]), _cuts(second.kernel, axes[1])]
    alike = [stage for stage, span in cuts[0].items() if cuts[1].get(stage) == span]
    if not any(dim.estimate(stage.nbytes) >= _LEAST_BYTES for stage in alike):
        return None
    counts = [int(axis.extent) for axis in axes]
    count = min(counts)
    touched = sum(int(stage.nbytes) for stage in {*cuts[0], *cuts[1]})
    if max(counts) % count or count < _FEWEST_SLICES or touched > count * _SLICE_BYTES:
        return None
    if len(first.kernel.stages) + len(second.kernel.stages) > _MOST_STAGES:
        return None
    both = _Merger(ir.numbered_axis(0, count))
    if not (both.add(first, axes[0]) and both.add(second, axes[1])):
        return None
    members = tuple(both.members)
    results = [*first.results, *second.results]
    stored = tuple(members.index(both.made[stage]) for stage in results)
    bindings = {inner: outer for outer, inner in both.inputs.items()}
    return SharedPass(
        [*first.stages, *second.stages], results, Kernel(members, stored, (both.slices,), bindings)
    )


BY_SLICES = Sharing(_as_pass, _joined)


class _Merger:
    """Gathers the stages of kernels, with `slices` as the one axis that they have in common."""

    def __init__(self, slices: Node) -> None:
        self.slices, self._numbers = slices, itertools.count(1)
        self.members: list[Compute] = []
        self.made: dict[Stage, Compute] = {}  # for each of the program's results
        self.inputs: dict[Stage, Stage] = {}

    def add(self, part: SharedPass, old: Node) -> bool:
        """Add a kernel's stages, cut along `old`. Say whether they read others within a slice."""
        kernel = part.kernel
        moved: dict[Stage, Compute] = {}
        for stage in kernel.stages:
            assert isinstance(stage, Compute)
            within = self._axis(old.extent // self.slices.extent)
            cut = [self.slices, within][: 1 + (within.extent != 1)]
            own = {
                a: self._axis(a.extent) for a in (*stage.axes, *stage.inner_axes) if a is not old
            }
            axes = [new for a in stage.axes for new in (cut if a is old else [own[a]])]
            places = own | {old: algebra.flatten(cut, tuple(axis.extent for axis in cut))}
            body = ir.rewrite([stage.body], algebra.simplified, places)[0]
            body = ir.rewrite([body], lambda node: self._reread(node, kernel, moved))[0]
            moved[stage] = Compute.of(stage.name, axes, body, owners=stage.owners)
            self.members.append(moved[stage])
            for load in (n for n in moved[stage].loads if n.data in self.members):
                if load.args[1 + load.data.axes.index(self.slices)] is not self.slices:
                    return False
        self.made |= {r: moved[s] for r, s in zip(part.results, kernel.outputs, strict=True)}
        return True

    def _axis(self, extent: dim.Extent) -> Node:
        return ir.numbered_axis(next(self._numbers), extent)

    def _reread(self, node: Node, kernel: Kernel, moved: Mapping[Stage, Compute]) -> Node:
        if node.op != "load":
            return algebra.simplified(node)
        outer = kernel.bindings.get(node.data, node.data)
        if (stage := moved.get(node.data) or self.made.get(outer)) is None:
            return ir.load(self.inputs.setdefault(outer, node.data), node.args[1:], node.args[0])
        return ir.load(stage, Span(stage.axes).at(access.position(node)).values(), node.args[0])
