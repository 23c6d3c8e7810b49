"""`PanelMapping`: how the blocks of a GPU share a plane, and what each then holds."""

from __future__ import annotations

import functools
import math

import attrs

from opreg import dim, dtypes
from opreg.ir import Node
from opreg.ir.planes import Plane, Span
from opreg.ir.stages import Compute
from opreg.runtime.cuda.launch import VECTOR_BYTES, WARP
from opreg.schedules.cuda.operands import Matrix
from opreg.schedules.cuda.planes.operands import Contracted

PIECE = 16  # of a depth or a width, on tensor cores
_LONGEST_RUN = 4
_FEW_ROWS = 64
_ALIGNMENT = 1024  # of a tile


@attrs.frozen(eq=False)
class PanelMapping:
    """A block has a panel of `rows`, and takes `columns` of them at a time.

    Attributes:
        along: The axes of the columns that tiles run along. Each tile has one value of the others.
        streamed: The matrix of each operand of the columns, by its `Contracted.key`.
        spanning: The matrix of each read of both a row and a column, such as a bias, if staged.
        team: The threads that share a row.
        height: The rows that each thread has a share of.
        steps: How many tiles of the columns' operands are in shared memory at once.
        warpgroups: Whether tensor cores are used by four warps together.
        staggered: Whether two such groups take turns on the tensor cores.
        parts: Among how many blocks a panel's tiles are split. A second launch joins their results.
        group: So many places in the batch run side by side, longest panels first.
    """

    stages: tuple[Compute, ...]
    plane: Plane
    contractions: dict[Compute, Contracted]
    along: Span
    streamed: dict[object, Matrix]
    spanning: dict[Node, Matrix]
    warps: int = 1
    team: int = 4
    height: int = 2
    columns: int = PIECE
    steps: int = 2
    warpgroups: bool = False
    staggered: bool = False
    resident: int = 1
    parts: int = 1
    group: int = 1

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def rows(self) -> int:
        return self.threads // self.team * self.height

    @functools.cached_property
    def on_tensor_cores(self) -> bool:
        return any(each.half for each in self.contractions.values())

    @property
    def outer(self) -> Span:
        return Span(tuple(axis for axis in self.plane.columns.axes if axis not in self.along.axes))

    def run(self, width: int) -> int:
        """Return how many neighbours along a width one thread has, without tensor cores."""
        return min(1 << (-(-width // self.team) - 1).bit_length(), _LONGEST_RUN)

    def padded(self, each: Contracted) -> int:
        """Return the extent that the tiles of a contraction have along its depth or its width."""
        types = map(each.staged_type, (*each.left * (not each.is_sink), *each.right))
        grains = [8, *[VECTOR_BYTES // dtypes.itemsize(dtype) for dtype in types]]
        if self.on_tensor_cores:
            grains.append(PIECE)
        elif each.is_sink:
            grains.append(self.team * self.run(each.extent))
        return each.extent + -each.extent % math.lcm(*grains)

    @property
    def shared_bytes(self) -> int:
        """A bound on a block's shared memory."""
        tiles: dict[object, int] = {}
        for each in self.contractions.values():
            padded = self.padded(each)
            for operand in each.left if not (each.is_sink and each.half) else ():
                dtype = operand.dtype if each.is_sink else each.staged_type(operand)
                length = self.columns if each.is_sink else padded
                tiles[each.key(operand), padded] = self.rows * length * dtypes.itemsize(dtype)
            for key in map(each.key, each.right):
                tiles[key, padded] = self.steps * self.columns * padded * dtypes.itemsize(key[1])
        for load in self.spanning:
            tiles[load] = self.steps * self.rows * self.columns * dtypes.itemsize(load.dtype)
        return sum(size + -size % _ALIGNMENT for size in tiles.values()) + self.small_bytes

    @functools.cached_property
    def small_bytes(self) -> int:
        """A bound on what it needs beside tiles: for the bounds, and for values of each column."""
        own = {*self.plane.batch, *self.plane.columns.axes}
        loads = {
            n for m in self.stages for n in m.loads if n.axes <= own and n.data not in self.stages
        }
        by_column = sum(self.plane.columns.meets(load.axes) for load in loads)
        size = _ALIGNMENT + by_column * 8 * self.steps * self.columns
        return size + -size % _ALIGNMENT

    @property
    def registers(self) -> int:
        """About how many of a thread's hold its share of the tile and of the sums."""
        words = 0.0
        for each in self.contractions.values():
            size = max(dtypes.itemsize(each.term.dtype) // 4, 1)
            words += size * (self.padded(each) if each.is_sink else self.columns)
            words += each.parts * self.columns / 2 if each.is_sink and each.half else 0
        return int(words * self.height / self.team)

    @property
    def blocks(self) -> int:
        """About how many panels there are. Only with few rows may an unknown batch be small."""
        rows = dim.estimate(self.plane.rows.extent, 1 << 15)
        batch = dim.estimate(Span(self.plane.batch).extent, 4 if rows <= _FEW_ROWS else 64)
        return max(batch * -(-rows // self.rows), 1)

    @property
    def tiles(self) -> int:
        """About how many tiles a panel has, masked or not."""
        along, outer = (dim.estimate(span.extent, 4096) for span in (self.along, self.outer))
        return max(-(-along // self.columns) * outer, 1)
