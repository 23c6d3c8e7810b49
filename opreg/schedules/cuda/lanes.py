"""How many neighbouring elements a thread should take, so that it moves 128 bits at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs

from opreg import dim, dtypes, ir
from opreg.dim import Extent
from opreg.ir import Node, algebra
from opreg.runtime.cuda.launch import VECTOR_BYTES
from opreg.transforms import access

T = TypeVar("T")

_WORD = 4
_MINOR = 8  # a read of a tensor this many times smaller than the largest stays in cache


def size(axes: Iterable[Node]) -> Extent:
    return math.prod(axis.extent for axis in axes)


def count(axes: Iterable[Node], typical: int = 1024) -> int:
    """Return the points of `axes`, or a guess at them."""
    return max(dim.estimate(size(axes), typical), 1)


def spread(position: Node, axes: Sequence[Node]) -> dict[Node, Node]:
    """Return the value of each of `axes` at a row-major `position` among them."""
    return dict(zip(axes, algebra.unflatten(position, tuple(a.extent for a in axes)), strict=True))


def divides(lanes: int, extent: Extent) -> bool:
    return all(factor % lanes == 0 for factor in dim.polynomial(extent).terms.values())


def is_packed(place: Node, lane: Node) -> bool:
    """Say whether the lanes reach, in order, a run that starts at a multiple of their number."""
    parts = algebra.linear(algebra.form(place), lane)
    if parts is None or not parts[0].is_constant or parts[0].offset != 1:
        return False
    return all(factor % lane.extent == 0 for factor in parts[1].terms.values())


def major(loads: Iterable[Node], points: int = 0) -> list[Node]:
    """Return the loads that make most of the traffic, beside a write of `points` elements."""
    sizes = {load: min(count(load.axes), dim.estimate(load.data.size, 1024)) for load in loads}
    most = max([points, *sizes.values()])
    return [load for load, reach in sizes.items() if reach * _MINOR > most]


def widest(types: Iterable[str]) -> int:
    """Return the lanes of a pack of the widest of `types`."""
    return VECTOR_BYTES // max(map(dtypes.itemsize, types), default=VECTOR_BYTES)


@attrs.frozen
class Pack(Generic[T]):
    """Elements that one instruction moves, and how far after `start` each of `members` lies."""

    start: Node
    length: int
    members: dict[T, int]


def packs(places: Mapping[T, Node], dtype: str, within: Extent | None = None) -> Iterator[Pack[T]]:
    """Yield the aligned runs that hold several of `places`, with their members in order.

    A run may have gaps only if `within` is the size of a tensor that it cannot then overrun.
    """
    least = max(_WORD // dtypes.itemsize(dtype), 2)

    def runs(base: algebra.Form, length: int, offsets: dict[T, int]) -> Iterator[Pack[T]]:
        for first in sorted({offset // length * length for offset in offsets.values()}):
            own = {m: k - first for m, k in offsets.items() if first <= k < first + length}
            used = set(own.values())
            halves = length > least and len({2 * k // length for k in used}) == 1
            safe = len(used) == length or (within is not None and divides(length, within))
            if len(used) > 1 and safe and not halves:
                members = dict(sorted(own.items(), key=lambda member: member[1]))
                yield Pack(algebra.from_form(base + first), length, members)
            elif len(used) > 1 and length > least:
                yield from runs(base + first, length // 2, own)

    groups: dict[algebra.Form, dict[T, int]] = {}
    for member, place in places.items():
        form = algebra.form(place)
        groups.setdefault(form - form.offset, {})[member] = form.offset
    for base, offsets in groups.items():
        if (length := math.gcd(widest([dtype]), *base.terms.values())) >= least:
            yield from runs(base, length, offsets)


def packed_reads(
    loads: Iterable[Node], gapless: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[Any, Pack[Node]]]:
    """Yield the runs that serve `loads`, each with its tensor, and after those that it needs."""
    groups: dict[tuple[Any, ...], dict[Node, Node]] = {}
    for load in loads:
        # Reads under different guards share a run only if one valid member makes it all valid.
        mixes = not gapless(load.data) and divides(widest([load.dtype]), load.data.size)
        key = (load.data, mixes or load.args[0], *ir.find("load", *load.args))
        groups.setdefault(key, {})[load] = access.position(load)
    for (source, *_), places in groups.items():
        for run in packs(places, source.dtype, None if gapless(source) else source.size):
            yield source, run


def in_grains(node: Node) -> Node:
    """Simplify so that lanes on the same side of an edge have one test. A rule for `ir.rewrite`."""
    node = algebra.simplified(node)
    if node.op not in ("lt", "le") or node.reads or node.args[0].dtype != ir.INDEX:
        return node
    (margin,) = algebra.margins(node)
    grain = math.gcd(*(margin - margin.offset).terms.values())
    if grain < 2 or not all(map(algebra.is_positional, node.args)):
        return node
    limit = ir.const(margin.offset // grain * grain)
    return ir.apply("le", algebra.from_form(-(margin - margin.offset)), limit)


def share_packs(loads: Sequence[Node], axes: Sequence[Node], lanes: int) -> bool:
    """Say whether `lanes` successive points of `axes` halve their reads of each tensor."""
    pack = ir.axis((size(axes) + lanes - 1) // lanes)
    points = [algebra.from_form(algebra.form(pack) * lanes + k) for k in range(lanes)]
    each = [ir.rewrite(loads, in_grains, spread(point, axes)) for point in points]
    for source in dict.fromkeys(load.data for load in loads):
        reads = dict.fromkeys(n for lane in each for n in lane if n.data is source)
        saved = sum(len(run.members) - 1 for _, run in packed_reads(reads))
        if 2 * (len(reads) - saved) > lanes * sum(load.data is source for load in loads):
            return False
    return True


def moves_in_packs(loads: Iterable[Node], axes: Sequence[Node], lanes: int) -> bool:
    """Say whether each load is a pack, or one element, for `lanes` successive points of `axes`."""
    pack, lane = ir.axis((size(axes) + lanes - 1) // lanes), ir.axis(lanes)
    places = spread(algebra.flatten([pack, lane], (pack.extent, lanes)), axes)
    for load in loads:
        guard, place = ir.rewrite([load.args[0], access.position(load)], algebra.simplified, places)
        if lane in guard.axes or (lane in place.axes and not is_packed(place, lane)):
            return False
    return True
