"""Products on tensor cores, of tiles in shared memory or of rows that are held in registers."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from opreg import dtypes, ir
from opreg.backends.cuda.expressions import C_TYPES
from opreg.backends.cuda.grids import Local, below, call, index, repeat, when
from opreg.backends.cuda.staging import Tile
from opreg.ir import Node, algebra
from opreg.ir.loops import Block, Buffer, Statement, Store
from opreg.runtime.cuda.launch import WARP

STRIP = 16  # the rows of one instruction, for one warp
GROUP = 4  # the warps in a warpgroup
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "s8", "uint8": "u8"}


@attrs.frozen(eq=False)
class Fragments:
    """A `rows` by `columns` matrix, spread over a block's registers as tensor cores have it.

    The warps are `down` by `across`, and each has some strips of 16 rows. In each strip a thread
    has two rows, 8 apart, and two neighbouring columns out of every 8. So four neighbouring threads
    hold all that their warp has of a row. A warp's width is a multiple of 16.

    Attributes:
        warpgroups: Whether `wgmma` computes it, for which `down` is a multiple of 4.
    """

    name: str
    dtype: str
    rows: int
    columns: int
    thread: Node
    down: int
    warpgroups: bool = False

    @property
    def across(self) -> int:
        return int(self.thread.extent) // WARP // self.down

    @property
    def strips(self) -> int:
        return self.rows // (STRIP * self.down)

    @property
    def width(self) -> int:
        """The columns of one warp."""
        return self.columns // self.across

    @functools.cached_property
    def values(self) -> Local:
        return Local(self.name, (self.strips * self.width // 2,), self.dtype)

    def axes(self) -> tuple[Node, Node, Node, Node]:
        """Return new axes over a thread's values: strip, upper or lower row, piece of 8, lane."""
        return ir.axis(self.strips), ir.axis(2), ir.axis(self.width // 8), ir.axis(2)

    def slot(self, strip: Node, lower: Node, piece: Node, lane: Node) -> Node:
        return index((strip, self.width // 2), (piece, 4), (lower, 2), lane)

    def row(self, strip: Node, lower: Node) -> Node:
        return index(self._top(strip), (lower, 8), self._lane(8, 4)[0])

    def column(self, piece: Node, lane: Node) -> Node:
        return index(self._left(), (piece, 8), (self._lane(8, 4)[1], 2), lane)

    def cleared(self) -> Block:
        each = ir.axis(self.values.size)
        return repeat(each, Store(self.values, each, ir.const(0, self.dtype)))

    def _lane(self, *shape: int) -> list[Node]:
        return algebra.unflatten(self.thread, (self.across * self.down, *shape))[1:]

    def _top(self, strip: Node, warps: int = 1) -> Node:
        """Return the first row of a strip of this warp's, or of its group of `warps`."""
        shape = (self.across, self.down // warps, warps * WARP)
        group = algebra.unflatten(self.thread, shape)[1]
        return index((strip, STRIP * self.down), (group, STRIP * warps))

    def _left(self) -> Node:
        across = algebra.unflatten(self.thread, (self.across, self.down * WARP))[0]
        return index((across, self.width))

    def narrowed(self, dtype: str) -> tuple[Block, Held]:
        """Round to a half type, as the left operand of another product. `across` must be 1."""
        held = Held(Local(f"{self.name}_halves", (self.values.size // 2,), "uint32"), dtype)
        word = ir.axis(held.words.size)
        pair = [ir.load(self.values, [index((word, 2), k)]) for k in (0, 1)]
        value = ir.apply(f"pair_of_{dtype}", *pair, dtype="uint32")
        return repeat(word, Store(held.words, word, value)), held

    def loaded(self, tile: Tile, step: Node) -> tuple[Block, Held]:
        """Read all of a left operand's tile into registers, to be used in several products."""
        strip, piece = ir.axis(self.strips), ir.axis(tile.depth // (2 * tile.pack))
        words = Local(f"{tile.name}_held", (self.strips * piece.extent * 4,), "uint32")
        at = index((strip, piece.extent * 4), (piece, 4))
        load = self._load(words, at, tile, step, self._top(strip), piece, is_left=True)
        return repeat(strip, *repeat(piece, load)), Held(words, tile.dtype)

    def add_product(self, left: Held | tuple[Tile, Node], right: tuple[Tile, Node]) -> Block:
        """Add the product of `left`, whose side is the rows, and `right`, whose is the columns.

        A tile comes with its step. Warpgroups only start the work: see `finished`.
        """
        piece = ir.axis(right[0].depth // (2 * right[0].pack))
        return (self._by_warpgroups if self.warpgroups else self._by_warps)(left, right, piece)

    def product(self, left: Held | tuple[Tile, Node], right: tuple[Tile, Node]) -> Block:
        """As `add_product`, but in place of the values so far."""
        if not self.warpgroups:
            return (*self.cleared(), *self.add_product(left, right))
        piece = ir.axis(right[0].depth // (2 * right[0].pack))
        return self._by_warpgroups(left, right, piece, adds=False)

    def finished(self, pending: int = 0) -> Block:
        """Wait for all but the latest `pending` products, and so for these values."""
        wait = (call(f"await_products<{pending}>"), *_pinned(self.values))
        return wait if self.warpgroups else ()

    def _load(
        self, to: Local, at: Node, tile: Tile, step: Node, first: Node, piece: Node, is_left: bool
    ) -> Statement:
        """Load 16 of a tile's side, by 32 bytes of its depth, as four matrices."""
        major, minor, row = self._lane(2, 2, 8)
        later, beyond = (major, minor) if is_left else (minor, major)
        side, depth = index(first, (beyond, 8)), index((piece, 2 * tile.pack), (later, tile.pack))
        side, depth = (index(side, row), depth) if tile.along_depth else (side, index(depth, row))
        name = f"load_matrices<{str(not tile.along_depth).lower()}>"
        return call(name, (to, at), (tile.buffer, tile.slot(step, side, depth)))

    def _by_warps(
        self, left: Held | tuple[Tile, Node], right: tuple[Tile, Node], piece: Node
    ) -> Block:
        strip, pair, half = ir.axis(self.strips), ir.axis(self.width // 16), ir.axis(2)
        loads: Block = ()
        if isinstance(left, Held):
            a, dtype = (left.words, index((strip, piece.extent * 4), (piece, 4))), left.dtype
        else:
            a, dtype = (Local("a", (4 * self.strips,), "uint32"), index((strip, 4))), left[0].dtype
            loads = repeat(strip, self._load(*a, *left, self._top(strip), piece, is_left=True))
        b, first = Local("b", (4,), "uint32"), index(self._left(), (pair, 16))
        total = self.slot(strip, ir.ZERO, index((pair, 2), half), ir.ZERO)
        name = f"mma_{_PTX_TYPES[dtype]}_{_PTX_TYPES[right[0].dtype]}"
        product = call(name, (self.values, total), a, (b, index((half, 2))))
        load = self._load(b, ir.ZERO, *right, first, piece, is_left=False)
        return repeat(piece, *loads, *repeat(pair, load, *repeat(strip, *repeat(half, product))))

    def _by_warpgroups(
        self,
        left: Held | tuple[Tile, Node],
        right: tuple[Tile, Node],
        piece: Node,
        adds: bool = True,
    ) -> Block:
        strip, totals = ir.axis(self.strips), [self.values] * adds

        def start(tile: Tile, step: Node, first: Node) -> tuple[Buffer, Node]:
            return tile.buffer, tile.slot(
                step, first, index((piece, 2 * tile.pack)), permuted=False
            )

        a: tuple[Buffer, Node]
        if isinstance(left, Held):
            a = left.words, index((strip, piece.extent * 4), (piece, 4))
            pins = _pinned(*totals, left.words)
        else:
            a, pins = start(*left, self._top(strip, GROUP)), _pinned(*totals)
        total = self.values, index((strip, self.width // 2))

        def product(adds: bool) -> Block:
            name, text = _wgmma(self, left if isinstance(left, Held) else left[0], right[0], adds)
            return repeat(strip, call(name, total, a, start(*right, self._left()), definition=text))

        first = ir.FALSE if adds else below(piece, 1)
        later = when(ir.apply("not", first), *product(True))
        products = repeat(piece, *when(first, *product(False)), *later)
        return (*pins, call("begin_products"), *products, call("commit_products"))


@attrs.frozen(eq=False)
class Held:
    """A left operand in registers: four words for each strip and each 32 bytes of depth."""

    words: Local
    dtype: str


def _pinned(*arrays: Local) -> Block:
    axes = [ir.axis(array.size) for array in arrays]
    return tuple(
        s for a, k in zip(arrays, axes, strict=True) for s in repeat(k, call("pin", (a, k)))
    )


def _wgmma(totals: Fragments, left: Held | Tile, right: Tile, adds: bool) -> tuple[str, str]:
    """Return the name and the source of a function, since each width has its own operands."""
    count, types = totals.width // 2, [_PTX_TYPES[x.dtype] for x in (left, right)]
    floats, tiles = dtypes.is_float(totals.dtype), [x for x in (left, right) if isinstance(x, Tile)]
    turned = [int(not tile.along_depth) for tile in tiles]
    layouts = [(t.shape[0] * (w := t.panel * dtypes.itemsize(t.dtype)), w) for t in tiles]
    name = "_".join(
        map(str, ["wgmma", int(adds), totals.width, *types, *turned, *sum(layouts, ())])
    )
    described = [
        f"describe<{panel}, {width}>({x})"
        for (panel, width), x in zip(layouts, ("a + j", "b + k")[-len(tiles) :], strict=True)
    ]
    held = [f'"r"(a[j + {k}])' for k in range(4)] * isinstance(left, Held)
    inputs = [*held, *[f'"l"({text})' for text in described]]
    outputs = [f'"{"=+"[adds]}{"f" if floats else "r"}"(c[i + {k}])' for k in range(count)]
    operands = [
        _braced(range(count)),
        *[_braced(range(count, count + 4))] * bool(held),
        *[f"%{k}" for k in range(count + len(held), count + len(inputs))],
        str(int(adds)),
        *map(str, [1, 1, *turned] * floats),
    ]
    shape = f"m64n{totals.width}k{2 * right.pack}.{'f32' if floats else 's32'}.{'.'.join(types)}"
    a = "a + j, 0" if held else f"0, {described[0]}"
    model = f"{a}, {types[0]}, {turned[0] * (not held)}, {described[-1]}, {types[1]}, {turned[-1]}"
    clear = f"__builtin_memset(c + i, 0, {4 * count}), " * (not adds)
    return name, "\n".join(
        [
            "#ifdef OPREG_EMULATED",
            f"#define {name}(c, i, a, j, b, k) \\",
            f"  {clear}emulate_wgmma(c + i, {totals.width}, {model}, __LINE__)",
            "#else",
            "template <class A, class B>",
            f"DEVICE void {name}({C_TYPES[totals.dtype]}* c, int i, A* a, int j, B* b, int k) {{",
            f'  asm volatile("wgmma.mma_async.sync.aligned.{shape} {", ".join(operands)};"',
            f"    : {', '.join(outputs)}",
            f'    : {", ".join(inputs)} : "memory");',
            "}",
            "#endif",
        ]
    )


def _braced(numbers: Sequence[int]) -> str:
    return "{" + ", ".join(f"%{k}" for k in numbers) + "}"
