"""`BlockPanel`: the rows of one block, and how its threads share a matrix that has those rows."""

from __future__ import annotations

import functools
from typing import TypeAlias

import attrs

from opreg import ir
from opreg.backends.cuda import grids
from opreg.backends.cuda.grids import Local, below, index, nest
from opreg.backends.cuda.matrices import Fragments
from opreg.backends.memory import Memory
from opreg.dim import Extent
from opreg.ir import Node, algebra
from opreg.ir.loops import Block, Statement, Store
from opreg.runtime.cuda.launch import WARP
from opreg.schedules.cuda.planes.panels import PanelMapping

Places: TypeAlias = dict[Node, Node]

_SWIZZLED_ROWS = 8


def _stride(team: int) -> int:
    """Return how far apart a team's threads are. Shared memory is quicker for lanes in 2 x 2s."""
    return min(WARP // team, 2)


@attrs.frozen(eq=False)
class Registers:
    """As `Fragments`, without tensor cores: a `team` shares a row, in runs of `run` columns."""

    name: str
    dtype: str
    height: int
    columns: int
    thread: Node
    team: int
    run: int

    @functools.cached_property
    def values(self) -> Local:
        return Local(self.name, (self.height * self.columns // self.team,), self.dtype)

    def axes(self) -> tuple[Node, Node, Node, Node]:
        pieces = self.columns // self.team // self.run
        return ir.axis(self.height), ir.axis(1), ir.axis(pieces), ir.axis(self.run)

    def slot(self, strip: Node, lower: Node, piece: Node, lane: Node) -> Node:
        return index((strip, self.columns // self.team), (piece, self.run), lane)

    def row(self, strip: Node, lower: Node) -> Node:
        high, _, low = self._digits()
        row, teams = index((high, _stride(self.team)), low), int(self.thread.extent) // self.team
        if (together := WARP // self.team) > 1:  # a warp's rows lie evenly over a swizzle's eight
            apart = _SWIZZLED_ROWS // together
            eight, warp, own = algebra.unflatten(row, (teams // _SWIZZLED_ROWS, apart, together))
            row = index((eight, _SWIZZLED_ROWS), (own, apart), warp)
        return index((strip, teams), row)

    def column(self, piece: Node, lane: Node) -> Node:
        return index((piece, self.team * self.run), (self._digits()[1], self.run), lane)

    def _digits(self) -> list[Node]:
        inner = self.team, _stride(self.team)
        return algebra.unflatten(self.thread, (self.thread.extent // (inner[0] * inner[1]), *inner))


Frame: TypeAlias = Fragments | Registers


class BlockPanel:
    """The rows from `first`, at the place `batch`. Those past the end repeat the last.

    Attributes:
        tile: The shape of a tile of the plane, for which `axes` run over a thread's elements.
        own: Which of the thread's rows the first two of those name.
    """

    def __init__(
        self, plan: PanelMapping, memory: Memory, thread: Node, batch: Places, first: Node
    ) -> None:
        self.plan, self.plane, self.memory = plan, plan.plane, memory
        self.thread, self.batch, self.first = thread, batch, first
        self.tile = self.frame("tile", "float32")
        self._rows = self.tile.axes()[:2]
        self._axes: dict[tuple[int, int], Node] = {}
        self.axes = self.axes_of(self.tile)
        self.own = index((self.axes[0], int(self.axes[1].extent)), self.axes[1])
        self.offset = self.tile.row(*self.axes[:2])
        self.exists = below(index(first, self.offset), self.plane.rows.extent)
        self.places = self.row(self.offset)

    def row(self, offset: Node) -> Places:
        place = clamped(index(self.first, offset), self.plane.rows.extent)
        return self.batch | self.plane.rows.at(place)

    def frame(self, name: str, dtype: str, width: int = 0) -> Frame:
        """Return registers for a tile, or for the sums along a `width`."""
        plan, columns = self.plan, width or self.plan.columns
        if plan.on_tensor_cores:
            return Fragments(
                name, dtype, plan.rows, columns, self.thread, plan.warps, plan.warpgroups
            )
        run = plan.run(width) if width else 1
        run = min(run, (share := columns // plan.team) & -share)
        return Registers(name, dtype, plan.height, columns, self.thread, plan.team, run)

    def axes_of(self, frame: Frame) -> tuple[Node, Node, Node, Node]:
        """Return axes over a thread's elements of `frame`, with those of the rows in common."""
        extents = (int(axis.extent) for axis in frame.axes()[2:])
        piece, lane = (self._axes.setdefault(key, ir.axis(key[1])) for key in enumerate(extents))
        return *self._rows, piece, lane

    def element(self, frame: Frame) -> Node:
        return ir.load(frame.values, [frame.slot(*self.axes_of(frame))])

    def put(self, frame: Frame, value: Node, combine: str | None = None) -> Store:
        return Store(frame.values, frame.slot(*self.axes_of(frame)), value, combine)

    def over(self, frame: Frame, *body: Statement) -> Block:
        return nest(self.axes_of(frame), *body)

    def per_row(self, name: str, dtype: str) -> Node:
        """Return the read of a new value for each of a thread's rows."""
        return ir.load(Local(name, (self.plan.height,), dtype), [self.own])

    def each_row(self, *body: Statement) -> Block:
        return nest(self.axes[:2], *body)

    def across(self, value: Node, kind: str) -> Block:
        """Combine a value of `per_row` over the team, and tell every member."""
        plan = self.plan
        stride = 1 if plan.on_tensor_cores else _stride(plan.team)
        return tuple(
            grids.all_reduce(value.data, kind, self.thread, plan.threads, plan.team, stride)
        )


def assign(read: Node, value: Node, combine: str | None = None) -> Store:
    """Return the store to the place that `read` reads."""
    return Store(read.data, read.args[1], value, combine)


def clamped(place: Node, extent: Extent) -> Node:
    return algebra.simplified(ir.apply("min", place, algebra.from_extent(extent - 1)))
