"""What one thread of a launch does, as loops, and the steps that threads take together.

A `Loop` whose kind is `blockIdx.x`, `.y` or `.z` is shared between blocks, and one that is
`rolled` is never unrolled. A `Store` whose `combine` starts with `atomic_` is atomic.
`intrinsics.cuh` defines what an `Intrinsic` calls.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from opreg import ir
from opreg.dim import Extent
from opreg.ir import Node, algebra, loops
from opreg.ir.loops import Barrier, Block, Buffer, If, Intrinsic, Loop, Statement, Store
from opreg.runtime.cuda.launch import STATIC_SHARED_BYTES, VECTOR_BYTES, WARP

THREADS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
BLOCKS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")


@attrs.frozen(eq=False, repr=False)
class Local(Buffer):
    """An array that each thread has to itself: registers, if its loops are unrolled."""


@attrs.frozen(eq=False, repr=False)
class Shared(Buffer):
    """An array in a block's shared memory.

    Attributes:
        phase: Arrays of different phases lie over each other, so a barrier must part their uses.
            Phase 0 lasts throughout.
    """

    alignment: int = VECTOR_BYTES
    phase: int = 0


@attrs.frozen(eq=False)
class Grid:
    """One launch. `threads` are the axes that stand for `threadIdx.x`, `.y` and `.z`.

    With `resident`, the assembler keeps to the registers that let so many blocks share a processor.
    """

    body: Block
    threads: tuple[Node, ...]
    resident: int = 0

    @property
    def block(self) -> tuple[int, int, int]:
        x, y, z = (*[int(axis.extent) for axis in self.threads], 1, 1, 1)[:3]
        return x, y, z

    @property
    def tiles(self) -> tuple[Extent, Extent, Extent]:
        found = {s.kind: s.axis.extent for s in loops.statements(self.body) if isinstance(s, Loop)}
        x, y, z = (found.get(f"blockIdx.{letter}", 1) for letter in "xyz")
        return x, y, z

    @property
    def shared_offsets(self) -> dict[Shared, int]:
        """Where each array starts in the block's shared memory."""
        arrays = [b for b in loops.touched(self.body) if isinstance(b, Shared)]
        offsets, ends = {}, {0: 0}
        for array in sorted(arrays, key=lambda b: (b.phase, -b.alignment)):
            start = ends.get(array.phase, ends[0])
            offsets[array] = start + -start % array.alignment
            ends[array.phase] = offsets[array] + int(array.nbytes)
        return offsets

    @property
    def shared_bytes(self) -> int:
        end = max((at + int(b.nbytes) for b, at in self.shared_offsets.items()), default=0)
        return end + -end % VECTOR_BYTES

    @property
    def dynamic_shared(self) -> bool:
        """Whether its shared memory is more, or is laid out otherwise, than C can declare."""
        placed = any(b.phase or b.alignment > VECTOR_BYTES for b in self.shared_offsets)
        return placed or self.shared_bytes > STATIC_SHARED_BYTES


def is_global(buffer: Buffer) -> bool:
    return not isinstance(buffer, Local | Shared)


def ceil_div(extent: Extent, size: int) -> Extent:
    return (extent + size - 1) // size


def index(*terms: Node | int | tuple[Node, int]) -> Node:
    """Return the sum of nodes, numbers, and pairs that stand for products."""
    total = algebra.form(ir.ZERO)
    for term in terms:
        if isinstance(term, tuple):
            total += algebra.form(term[0]) * term[1]
        else:
            total += term if isinstance(term, int) else algebra.form(term)
    return algebra.simplified(algebra.from_form(total))


def below(value: Node, extent: Extent) -> Node:
    return algebra.simplified(ir.apply("lt", value, algebra.from_extent(extent)))


def when(condition: Node, *body: Statement) -> Block:
    if condition.op == "const" or not body:
        return body if condition is ir.TRUE else ()
    return (If(condition, body),)


def repeat(axis: Node, *body: Statement, kind: str = "unrolled") -> Block:
    """Return a loop over the whole of `axis`."""
    return (Loop(axis, ir.ZERO, algebra.from_extent(axis.extent), body, kind),) if body else ()


def call(name: str, *operands: tuple[Buffer, Node] | Node, definition: str = "") -> Intrinsic:
    """Return a call with some places in buffers, and then some values."""
    buffers = tuple(x[0] for x in operands if isinstance(x, tuple))
    values = [x[1] if isinstance(x, tuple) else x for x in operands]
    return Intrinsic(name, buffers, ir.pack(values), definition)


def nest(axes: Sequence[Node], *body: Statement) -> Block:
    """Return unrolled loops over `axes`, the first outermost."""
    for axis in reversed(axes):
        body = repeat(axis, *body)
    return body


def let(axis: Node, value: Node, *body: Statement) -> Block:
    """Return `body` for one `value` of `axis`, which index algebra then knows to be in range."""
    return (Loop(axis, value, value, body, "let"),) if body else ()


def shuffle(op: str, value: Node, operand: Node) -> Node:
    """Return `value` as another lane of the warp has it; `op` says how `operand` names that."""
    return ir.apply(op, value, operand, dtype=value.dtype)


def all_reduce(
    values: Local, kind: str, thread: Node, threads: int, team: int, stride: int
) -> list[Statement]:
    """Combine each of `values` over teams of `team` threads, `stride` apart, and tell them all.

    `thread` counts through the block. Every thread must take part.
    """
    slot = ir.axis(values.size)
    mine = ir.load(values, [slot])
    steps: list[Statement] = []
    if threads % WARP == 0 and not (team & (team - 1) or stride & (stride - 1)):
        while stride < WARP and team > 1:
            other = shuffle("shuffle_xor", mine, ir.const(stride))
            steps += repeat(slot, Store(values, slot, other, kind))
            stride, team = stride * 2, team // 2
    if team == 1:
        return steps
    partials = Shared(f"{values.name}_partials", (threads * values.size,), values.dtype)
    group, _, offset = algebra.unflatten(thread, (threads // (team * stride), team, stride))
    member = ir.axis(team)
    place = index((slot, threads), (group, team * stride), (member, stride), offset)
    fold = repeat(member, Store(values, slot, ir.load(partials, [place]), kind), kind="serial")
    return [
        *steps,
        *repeat(slot, Store(partials, index((slot, threads), thread), mine)),
        Barrier(),
        *repeat(slot, Store(values, slot, ir.identity(kind, values.dtype)), *fold),
    ]


def in_bounds(*indices: Node) -> Node:
    """Return the test under which to write. Raising would stall a GPU, so a bad write is lost."""
    tests = []
    for node in ir.postorder(indices, lambda n: () if n.op in ("load", "checked") else n.args):
        if node.op == "checked":
            tests += [ir.apply("le", ir.ZERO, node.args[0]), ir.apply("lt", *node.args[:2])]
    return ir.all_of(tests)


def over_blocks(tile: Node, *body: Statement) -> Block:
    """Return `body` for each value of `tile`, a block to each."""
    return repeat(tile, *body, kind="blockIdx.x")
