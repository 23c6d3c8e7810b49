"""Tiles of a matrix in shared memory: their layout, their filling, and a pipeline of them."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from opreg import dtypes, ir
from opreg.backends.cuda.grids import Shared, below, call, index, repeat, when
from opreg.backends.memory import Memory
from opreg.ir import Node, algebra, loops
from opreg.ir.loops import Barrier, Block, Loop, Statement, Store, Vector
from opreg.runtime.cuda.launch import VECTOR_BYTES
from opreg.schedules.cuda.operands import Matrix, as_copy

_BANK_BYTES = 128  # across all the banks
_PATTERN_ROWS = 8


@attrs.frozen(eq=False)
class Tile:
    """`side` by `depth` elements, for each of the `steps` that are in a pipeline at once.

    A swizzled tile is cut along its contiguous direction into panels of at most 128 bytes, and in
    each row of a panel the packs are permuted by the row's number. Any eight rows in succession
    then have a given pack in different banks. This is the layout that `wgmma` reads. The contiguous
    extent is a multiple of 16 bytes, and the other a multiple of 8.
    """

    name: str
    dtype: str
    side: int
    depth: int
    along_depth: bool
    steps: int = 1
    phase: int = 0
    swizzled: bool = True
    buffer: Shared = attrs.field(kw_only=True)

    @buffer.default
    def _room(self) -> Shared:
        size, alignment = self.steps * self.side * self.depth, _PATTERN_ROWS * _BANK_BYTES
        return Shared(self.name, (size,), self.dtype, alignment=alignment, phase=self.phase)

    @property
    def pack(self) -> int:
        """The elements in 16 bytes."""
        return VECTOR_BYTES // dtypes.itemsize(self.dtype)

    @property
    def shape(self) -> tuple[int, int]:
        """Its rows as they lie in memory, and their length."""
        return (self.side, self.depth) if self.along_depth else (self.depth, self.side)

    @property
    def panel(self) -> int:
        """The elements in a row of a panel."""
        run = self.shape[1]
        return min(run & -run, _PATTERN_ROWS * self.pack) if self.swizzled else run

    def slot(self, step: Node, side: Node, depth: Node, *, permuted: bool = True) -> Node:
        """Return where an element lies in the buffer."""
        row, column = (side, depth) if self.along_depth else (depth, side)
        (rows, run), packs = self.shape, self.panel // self.pack
        panel, pack, lane = algebra.unflatten(column, (run // self.panel, packs, self.pack))
        if self.swizzled and permuted:
            key = algebra.unflatten(row, (rows, packs, _PATTERN_ROWS // packs))[1]
            pack = pack if key is ir.ZERO else ir.apply("xor", pack, key)
        start = index((step, rows * run), (panel, rows * self.panel))
        return index(start, (row, self.panel), (pack, self.pack), lane)

    def turned(self) -> Tile:
        """Return the transpose, in the same memory."""
        return attrs.evolve(
            self, side=self.depth, depth=self.side, along_depth=not self.along_depth
        )

    def element(self, step: Node, side: Node, depth: Node) -> Node:
        return ir.load(self.buffer, [self.slot(step, side, depth)])


def fill(
    tile: Tile,
    step: Node,
    matrix: Matrix,
    corner: tuple[Node, Node],
    others: Mapping[Node, Node],
    memory: Memory,
    thread: Node,
) -> Block:
    """Have the block's threads write the part of `matrix` from `corner` on to a step of `tile`.

    Plain, aligned memory is copied asynchronously, and all else passes through registers. `others`
    gives the matrix's further axes.
    """
    (rows, run), threads = tile.shape, int(thread.extent)
    copied = matrix.copied_lanes(tile.along_depth)
    width = copied or tile.pack
    count = rows * run // width
    turn, lane = ir.axis(-(-count // threads)), ir.axis(width)
    number = index((turn, threads), thread)
    if copied > 1 or matrix.lies_along_depth == tile.along_depth:
        across = min(run // width, threads) if (run // width).bit_count() == 1 else 0
        across = across or tile.panel // width  # a power of two, so that no thread divides
        panel, row, pack = algebra.unflatten(number, (run // width // across, rows, across))
        pack = index((panel, across), pack)
    else:  # neighbouring threads still read neighbouring memory
        pack, row = algebra.unflatten(number, (run // width, rows))
    column = index((pack, width), lane)
    side, depth = (row, column) if tile.along_depth else (column, row)
    value = memory.at(matrix.at(index(corner[0], side), index(corner[1], depth), others), {})
    slot = tile.slot(step, side, depth)
    move: Statement = Vector(lane, (Store(tile.buffer, slot, value),))
    if copied and (first := as_copy(value, lane)) is not None and first.op == "load":
        slot = ir.rewrite([slot], algebra.simplified, {lane: ir.ZERO})[0]
        source, (guard, place) = first.data, first.args
        move = call("copy_async", (tile.buffer, slot), (source, place), ir.const(width), guard)
    return repeat(turn, *when(below(number, count), move))


def await_copies(pending: int = 0, *, publish: bool = False) -> Block:
    """Wait until the block may read all that it filled before its latest `pending` commits.

    With `publish`, so may a warpgroup's products.
    """
    return (call(f"await_copies<{pending}>"), *[call("publish_shared")] * publish, Barrier())


def commit_copies() -> Statement:
    return call("commit_copies")


def step_of(axis: Node, steps: int) -> Node:
    """Return the step of a tile that an iteration of a pipeline fills, and later uses."""
    return algebra.simplified(ir.apply("mod", axis, ir.const(steps)))


def pipeline(
    axis: Node,
    start: Node,
    stop: Node,
    steps: int,
    fills: Block,
    uses: Block,
    *,
    warpgroups: bool = False,
    lag: int = 0,
) -> Block:
    """Return a loop over `axis`, which runs its `fills` several iterations ahead of its `uses`.

    Both name their tiles' `step_of(axis, steps)`. With a `lag`, the products of so many iterations
    are left running, and the uses do not wait for them. No barrier comes before the first fill, or
    after the last use.
    """
    ahead = steps - 1 - lag
    if ahead < 1:
        body = (*fills, commit_copies(), *await_copies(publish=warpgroups), *uses)
        return (Loop(axis, start, stop, (*body, Barrier())),)

    def fetch(position: Node) -> Block:
        exists = algebra.simplified(ir.apply("lt", position, stop))
        return (*when(exists, *loops.rewrite(fills, {axis: position})), commit_copies())

    early, later = ir.axis(ahead), fetch(index(axis, ahead))
    settle = [call(f"await_products<{lag}>")] * bool(lag)
    work = (*uses, *later, *settle) if lag else (*later, *uses)
    return (
        *repeat(early, *fetch(index(start, early)), kind="rolled"),
        Loop(axis, start, stop, (*await_copies(ahead - 1, publish=warpgroups), *work), "rolled"),
    )
