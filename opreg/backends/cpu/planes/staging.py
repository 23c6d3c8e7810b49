"""Moves values between memory and the lanes of a panel, transposing squares where they must."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from opreg import dtypes, ir
from opreg.backends.cpu.planes.statements import (
    Index,
    add,
    chunks,
    least,
    mul,
    node,
    padded,
    read,
    scratch,
    serial,
    sub,
    update,
    vector,
    vectorised,
)
from opreg.backends.memory import Memory
from opreg.dim import Extent
from opreg.ir import Node, algebra
from opreg.ir.loops import Block, Buffer, Prefetch, Statement, Store
from opreg.ir.planes import Plane, Span
from opreg.ir.stages import Compute
from opreg.schedules.llvm.planes import Panels
from opreg.transforms import access

Places = dict[Node, Node]


@attrs.frozen
class Kept:
    """Where a value of `dtype` waits. `place` gives its position from two indices."""

    buffer: Buffer
    dtype: str
    place: Callable[[Node, Node], Node]

    @classmethod
    def of(cls, like: Node, size: Extent, place: Callable[[Node, Node], Node]) -> Kept:
        """Return new room for `like`, in the type that vectors move best."""
        dtype, limits = dtypes.computing(like.dtype), None
        if not dtypes.is_float(like.dtype):
            limits = algebra.interval(like)
            dtype = "int32" if -(1 << 31) <= limits[0] <= limits[1] < 1 << 31 else like.dtype
        return cls(scratch("held", size, dtype, limits), like.dtype, place)

    def at(self, k: Index, lane: Index) -> Node:
        return ir.cast(read(self.buffer, self.place(node(k), node(lane))), self.dtype)

    def store(self, k: Index, lane: Index, value: Node) -> Store:
        place = self.place(node(k), node(lane))
        return Store(self.buffer, place, ir.cast(value, self.buffer.dtype))

    def fold(self, k: Index, lane: Index, kind: str, value: Node) -> Store:
        place = self.place(node(k), node(lane))
        return update(self.buffer, place, kind, ir.cast(value, self.buffer.dtype))


def runs_along(value: Node, span: Span) -> bool:
    """Say whether `value` reads its largest tensor contiguously along `span`."""
    reads = [load for load in ir.find("load", value) if span.meets(load.axes)]
    largest = max(reads, key=lambda load: len(load.axes), default=None)
    return largest is not None and access.stride(access.position(largest), span.axes[-1]) == 1


@attrs.define
class Panel:
    """The rows from `first`, of which `count` exist. Lanes beyond those repeat the last row.

    Attributes:
        rows: For the read of each row sink that has no width, where its results are.
    """

    plane: Plane
    plan: Panels
    memory: Memory
    first: Node
    count: Node
    rows: dict[Node, Kept] = attrs.Factory(dict)

    def row(self, r: Node, *, exists: bool = False) -> Places:
        """Return the axes of row `r` of the panel, and its row sinks."""
        row = add(self.first, r if exists else least(r, sub(self.count, 1)))
        return self.plane.rows.at(row) | {n: held.at(0, r) for n, held in self.rows.items()}

    def lanes_of(self, like: Node, items: Extent = 1) -> Kept:
        """Return room for a vector of the panel for each of `items`."""
        lanes = self.plan.lanes
        size = padded(items, self.plan.native) if items != 1 else 1
        return Kept.of(like, size * lanes, lambda k, lane: add(mul(k, lanes), lane))

    def by_row(self, held: Kept, value: Node) -> Block:
        """Fill `held` with a value that only the row decides."""
        fill = lambda r: [held.store(0, r, self.memory.at(value, self.row(r)))]
        return (vectorised(self.plan.lanes, self.plan.native, fill),)

    def into_lanes(
        self, held: Kept, value: Node, items: Index, at: Callable[[Node], Places], ahead: int = 0
    ) -> Block:
        """Fill `held` with `value` for each row, and each of `items`, whose axes `at` gives.

        So many rows are too many streams for the processor, so this fetches `ahead` of each.
        """
        side, lanes = self.plan.native, self.plan.lanes
        element = lambda k, r: self.memory.at(value, self.row(r) | at(k))
        if runs_along(value, self.plane.rows):
            fill = lambda k: [vectorised(lanes, side, lambda r: [held.store(k, r, element(k, r))])]
            return (serial(items, fill),)
        square = Kept.of(value, side * side, lambda k, r: add(mul(r, side), k))

        def transposed(rows: Node, first: Node) -> Iterable[Statement]:
            width = least(sub(items, first), side)
            put = lambda r, k: [square.store(k, r, element(add(first, k), add(rows, r)))]
            fetch = lambda r: _fetched(element(first, add(rows, r)), ahead)
            yield serial(side, lambda r: [*fetch(r), vectorised(width, side, lambda k: put(r, k))])
            move = lambda r, k: held.store(add(first, k), add(rows, r), square.at(k, r))
            yield vector(side, lambda r: [move(r, k) for k in range(side)])

        return self._squares(lanes // side, items, transposed)

    def out_of_lanes(
        self,
        stage: Compute,
        sources: Mapping[Node, Kept],
        value: Node,
        items: Index,
        at: Callable[[Node], Places],
        combine: str | None = None,
    ) -> Block:
        """Store `value`, in which `sources` are in lanes, for each row and each of `items`."""
        side, position = self.plan.native, algebra.flatten(stage.axes, stage.shape)

        def write(k: Node, r: Node, values: Places) -> list[Statement]:
            places = self.row(r, exists=True) | at(k)
            index, result = (self.memory.at(n, places | values) for n in (position, value))
            return [Store(self.memory[stage], index, result, combine)]

        if items == 1 or self.plane.rows.meets(stage.axes[-1:]):
            own = lambda k, r: write(k, r, {n: held.at(k, r) for n, held in sources.items()})
            return (serial(items, lambda k: [vectorised(self.count, side, lambda r: own(k, r))]),)
        squares = {n: Kept.of(n, side * side, lambda k, r: add(mul(r, side), k)) for n in sources}

        def transposed(rows: Node, first: Node) -> Iterable[Statement]:
            for n, square in squares.items():
                yield _turned(sources[n], square, first, rows, side)
            width, height = least(sub(items, first), side), least(sub(self.count, rows), side)

            def put(r: Node, k: Node) -> list[Statement]:
                values = {n: square.at(k, r) for n, square in squares.items()}
                return write(add(first, k), add(rows, r), values)

            yield serial(height, lambda r: [vectorised(width, side, lambda k: put(r, k))])

        return self._squares(chunks(self.count, side), items, transposed)

    def _squares(
        self, across: Index, items: Index, body: Callable[[Node, Node], Iterable[Statement]]
    ) -> Block:
        side = self.plan.native
        along = lambda a: [serial(chunks(items, side), lambda b: body(mul(a, side), mul(b, side)))]
        return (serial(across, along),)

    def side_by_side(
        self,
        value: Node,
        lines: Node,
        most: int,
        width: Span,
        at: Callable[[Node], Places],
        pad: int,
    ) -> tuple[Kept, Block]:
        """Return `value` for some `lines` whose axes `at` gives, each contiguous along `width`."""
        stride = padded(width.extent, pad)
        held = Kept.of(value, most * stride, lambda line, k: add(mul(line, stride), k))

        def fill(line: Node) -> Sequence[Statement]:
            put = lambda k: [held.store(line, k, self.memory.at(value, at(line) | width.at(k)))]
            clear = lambda k: [held.store(line, k, ir.const(0, value.dtype))]
            rest = [serial(stride, clear, width.extent)] * bool(stride != width.extent)
            return [vectorised(width.extent, 2 * self.plan.native, put), *rest]

        return held, (serial(lines, fill),)


def _fetched(read: Node, ahead: int) -> Block:
    if not ahead or read.op != "load" or ir.find("checked", read):
        return ()
    return (Prefetch(read.data, add(read.args[1], ahead), level=2),)


def _turned(source: Kept, square: Kept, first: Node, rows: Node, side: int) -> Statement:
    move = lambda k, r: square.store(k, r, source.at(add(first, k), add(rows, r)))
    return vector(side, lambda k: [move(k, r) for r in range(side)])
