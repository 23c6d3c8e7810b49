"""The ways to lay a kernel's stages over a grid. A rule lists one for each launch."""

from __future__ import annotations

import math
from typing import TypeAlias

import attrs

from opreg.ir import Node
from opreg.ir.stages import Compute, Defined, Scan, Scatter
from opreg.runtime.cuda.launch import WARP
from opreg.schedules.cuda.operands import Matrix
from opreg.transforms.sweeps import Sweep

SQUARE = 16  # threads along each side of a contraction's tile, without tensor cores
RESULT_PADDING = 8  # elements after each row of that tile, against bank conflicts


@attrs.frozen(eq=False)
class Teams:
    """A team of threads for each point of `shared`, which runs the stages one after another.

    Attributes:
        work: The axes of each stage that a team shares out. Its other loops are serial.
        along_rows: Whether neighbouring threads, and the `lanes` of each, take neighbouring work
            of one point. Otherwise they take neighbouring points.
        registers: The stages with work whose elements stay with the threads that made them.
        copies: How many runs of `lanes` points a thread takes, `pitch` points apart.
        skewed: Whether rows are not whole packs, so that each starts its packs where memory does.
        rounds: The axis along which a team takes several points in turn. The stages that have no
            `work` then hold its totals over those, of a stage that has.
        resident: The blocks that should share a processor, if that matters.
    """

    stages: tuple[Defined, ...]
    shared: tuple[Node, ...]
    work: dict[Defined, tuple[Node, ...]]
    threads: int
    team: int
    lanes: int
    along_rows: bool
    registers: frozenset[Defined] = frozenset()
    copies: int = 1
    pitch: int = 0
    rounds: Node | None = None
    skewed: bool = False
    resident: int = 0


@attrs.frozen(eq=False)
class Scanned:
    """A scan, and an `epilogue` of stages that read only its latest element.

    Attributes:
        places: The epilogue's axes in terms of the scan's, at which it `exists`.
        team: The threads that share a sequence, each taking `lanes` steps at a time. A thread that
            has one to itself takes `lanes` neighbouring sequences instead.
        ahead: The most steps whose inputs are read together, before they are needed.
        reduces: Whether the epilogue starts with a reduction over the scan's last axis.
    """

    scan: Scan
    epilogue: tuple[Defined, ...]
    places: dict[Node, Node]
    exists: Node
    threads: int
    team: int
    lanes: int
    ahead: int = 1
    reduces: bool = False

    @property
    def stages(self) -> tuple[Defined, ...]:
        return (self.scan, *self.epilogue)


@attrs.frozen(eq=False)
class Transposed:
    """Tiles that take in `loads` along `row`, and write along `column`, through shared memory."""

    stages: tuple[Defined, ...]
    loads: tuple[Node, ...]
    row: Node
    column: Node
    tile: tuple[int, int]
    threads: int
    lanes: int


@attrs.frozen(eq=False)
class Windowed:
    """A source, and a map that gathers from it, for `rows` points of `shared` at a time.

    The source lies in shared memory, and is made `lanes` elements at a time. Before that,
    its reads in `copied`, whose rows start anywhere in a pack, are brought there too.
    """

    stages: tuple[Defined, ...]
    shared: tuple[Node, ...]
    rows: int
    lanes: int
    copied: tuple[Node, ...]
    threads: int


@attrs.frozen(eq=False)
class StagedOperand:
    """A part `node` of a contraction's term, the `matrix` that is staged for it, and which way."""

    node: Node
    matrix: Matrix
    along_depth: bool


@attrs.frozen(eq=False)
class Side:
    """The rows or the columns of a contraction, with the operands that only they need."""

    axes: tuple[Node, ...]
    operands: tuple[StagedOperand, ...]
    tile: int


@attrs.frozen(eq=False)
class Contraction:
    """A reduction of `term` in tiles, `depth` at a time, and then the stages that follow it.

    Attributes:
        inner_axes: The reduced axes, in the order that they are taken.
        is_product: Whether it sums the products of two operands, so that zeros can pad them.
        steps: How many tiles of each operand are in shared memory at once.
        warps: How many there are down and across a tile, if tensor cores are used.
        warpgroups: Whether those work in fours.
        resident: The blocks that should share a processor.
        partial: For split-K, the stage that takes the place of `reduction`. Its first axis counts
            the parts of the depth.
    """

    reduction: Compute
    epilogue: tuple[Defined, ...]
    term: Node
    inner_axes: tuple[Node, ...]
    is_product: bool
    rows: Side
    columns: Side
    depth: int
    steps: int
    warps: tuple[int, ...] = ()
    warpgroups: bool = False
    resident: int = 0
    partial: Compute | None = None

    @property
    def threads(self) -> int:
        return WARP * math.prod(self.warps) if self.warps else SQUARE**2

    @property
    def result(self) -> Compute:
        return self.partial or self.reduction

    @property
    def stages(self) -> tuple[Defined, ...]:
        return (self.result, *self.epilogue)


@attrs.frozen(eq=False)
class Updates:
    """A scatter's updates, with a thread for each point of the axes `spread`.

    `collisions` says what settles two threads' updates of one place: `none` can happen, they are
    `atomic`, or the `latest` in the domain's order is found first and alone writes. With `private`,
    each thread makes that many updates to its block's copy in shared memory, which is then merged.
    """

    scatter: Scatter
    spread: tuple[Node, ...]
    collisions: str
    threads: int
    private: int = 0

    @property
    def stages(self) -> tuple[Defined, ...]:
        return (self.scatter,)


@attrs.frozen(eq=False)
class Swept:
    """A recurrence and its members.

    Attributes:
        width: The teams that share a step of one recurrence. With 0, the whole grid shares each.
        team: The threads that share the reductions inside one element.
        ahead: The most steps whose inputs are read together, before they are needed.
    """

    stages: tuple[Defined, ...]
    sweep: Sweep
    threads: int
    width: int = 1
    team: int = 1
    ahead: int = 1


@attrs.frozen
class Phase:
    """Some steps, during which elements whose positions differ only in `bits` stay together."""

    steps: range
    bits: int


@attrs.frozen(eq=False)
class Butterflies:
    """A recurrence and its members, with the body of each step.

    Attributes:
        axes: Its axes but the steps. A position counts through them.
        launches: For each, the bits in which a block's positions differ, and a thread's phases.
    """

    stages: tuple[Defined, ...]
    axes: tuple[Node, ...]
    bodies: tuple[Node, ...]
    launches: tuple[tuple[int, tuple[Phase, ...]], ...]


Mapping: TypeAlias = (
    Butterflies | Swept | Scanned | Teams | Transposed | Windowed | Contraction | Updates
)
