"""Groups stages into kernels.

The stages of a group have some axes in common: an element of one needs only elements of the
others at the same place on those axes. The group can then run one tile at a time, with its
intermediates in cache. Nothing is ever computed twice.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from opreg import dim, dtypes, ir
from opreg.dim import Extent
from opreg.ir import stages
from opreg.ir.recurrence import Member, Recurrence
from opreg.ir.stages import Compute, Defined, Scan, Scatter, Stage
from opreg.ir.tensor_loops import Opaque, blocks
from opreg.transforms import access
from opreg.transforms.decisions import Decisions, storing
from opreg.transforms.prologues import is_prologue

_SLIGHT = 8  # a stage with so many times less work than another, as a row's mean has, is slight
_MOST_STAGES, _MOST_WITH_SLIGHT = 12, 24
_SMALL_WORK = 1 << 16  # too little for a second thread, so tiles need not be many
_FEWEST_TILES = 8
_TILE_BYTES = 1 << 20
_STRIDED_POINTS = 2048  # rows that a tile of columns may cut across
_NARROW, _LINE = 8, 64


@attrs.define(eq=False)
class Group:
    """Stages, consumers first. `shared[stage][k]` is its dimension on the k-th common axis.

    A contraction's `prologue` makes an operand, and has at most the rows in common with it.
    """

    shared: dict[Stage, tuple[int, ...]]
    rank: int
    closed: bool
    prologue: Stage | None = None

    @property
    def stages(self) -> list[Stage]:
        return [*filter(None, [self.prologue]), *reversed(self.shared)]


def fuse(
    outputs: Sequence[Stage],
    decisions: Decisions,
    *,
    together: bool = True,
    prologues: bool = False,
) -> list[Group]:
    """Return the groups that compute `outputs`, in an order they can run in."""
    block = blocks(stages.in_order(outputs))
    order = [s for s in block if isinstance(s, Defined | Opaque)]
    readers, costs = stages.readers(order), _costs(order)
    group_of: dict[Stage, Group] = {}
    groups: list[Group] = []
    for stage in reversed(order):
        if isinstance(stage, Member):
            continue
        if isinstance(stage, Recurrence):  # it stores its own members, and fuses with nothing
            together_with: dict[Stage, tuple[int, ...]] = dict.fromkeys(
                [*readers[stage], stage], ()
            )
            groups.append(Group(together_with, len(groups), closed=True))
            group_of[stage] = groups[-1]
            continue
        # Only the reader that runs first can take a stage in: the others then find it stored.
        first = max((group_of[r] for r in readers[stage]), key=lambda g: g.rank, default=None)
        if first and block[first.stages[0]] != block[stage]:
            first = None
        alone = together and prologues and first and list(readers[stage]) == first.stages[:1]
        if (
            first
            and alone
            and stage not in outputs
            and is_prologue(stage, first.stages[0], decisions)
        ):
            first.prologue = stage
        elif not (
            first and together and _join(first, stage, readers[stage], costs[stage], decisions)
        ):
            closed = not isinstance(stage, Compute | Scan) or access.is_contraction(stage)
            first = Group({stage: _free_dimensions(stage)}, len(groups), closed)
            groups.append(first)
        group_of[stage] = first
    return groups[::-1]


def _costs(order: Sequence[Stage]) -> dict[Stage, int]:
    """A stage as small as a row's mean is worth fusing for the reduction behind it."""
    costs: dict[Stage, int] = {}
    for stage in order:
        own = _squeezed(stage)
        behind = [costs.get(s, 0) for s in stage.sources if _squeezed(s)[: len(own)] == own]
        costs[stage] = max([stages.work(stage), *behind])
    return costs


def _squeezed(stage: Stage) -> list[Extent]:
    return [extent for extent in stage.shape if extent != 1]


def _free_dimensions(stage: Stage) -> tuple[int, ...]:
    if isinstance(stage, Scatter | Opaque):
        return ()
    along = stage.along if isinstance(stage, Scan) and not stage.carried else None
    return tuple(d for d, extent in enumerate(stage.shape) if extent != 1 and d != along)


def _join(
    group: Group, stage: Stage, readers: Sequence[Stage], cost: int, decisions: Decisions
) -> bool:
    if group.closed or _is_full(group) or not isinstance(stage, Compute | Scan):
        return False
    if isinstance(stage, Compute) and stage.apart:
        return False
    if any(
        reader.has_inner_loops for reader in readers
    ):  # a schedule cannot see how far those read
        return False
    matches = _matches(group, stage, [r for r in readers if r in group.shared])
    kept = [k for k, d in enumerate(matches) if d is not None]
    shared = {s: tuple(dims[k] for k in kept) for s, dims in group.shared.items()}
    shared[stage] = tuple(d for d in matches if d is not None)
    if access.is_contraction(stage):
        # Register tiles need every axis, so a contraction takes only an elementwise epilogue.
        plain = all(type(s) is Compute and not s.is_reduction for s in group.shared)
        if not plain or any(len(dims) != len(_free_dimensions(s)) for s, dims in shared.items()):
            return False
        against = ""
    else:
        shared = _without_narrow_tail(shared)
        narrowed = len(shared[stage]) < len(matches)
        if narrowed and cost * _SLIGHT < max(map(stages.work, group.shared)):
            against = "it is too small for its readers to give up an axis"
        else:
            against = "" if _tiles_well(shared) else "tiles would be too few, large or narrow"
        if against and not shared[stage]:  # one tile is no fusion at all
            return False
    apart = storing(dim.estimate(stage.nbytes))
    options, costs = ("fused", "apart"), (2 * apart if against else 0.0, apart)
    why, default = against or "its readers can take it a tile at a time", options[bool(against)]
    if (
        decisions.choose("fuse", stage, options, default, why, costs=costs, beside=readers)
        != "fused"
    ):
        return False
    group.shared, group.closed = shared, access.is_contraction(stage)
    return True


def _is_full(group: Group) -> bool:
    works = [stages.work(stage) for stage in group.shared]
    most = max(works)
    heavy = sum(work * _SLIGHT >= most for work in works)
    return heavy >= _MOST_STAGES or len(works) >= _MOST_WITH_SLIGHT


def _matches(group: Group, stage: Stage, readers: Sequence[Stage]) -> list[int | None]:
    """For each common axis, the dimension of `stage` that every read indexes with just that."""
    found: list[int | None] = []
    root, root_dimensions = next(iter(group.shared.items()))
    for k, root_dimension in enumerate(root_dimensions):
        options = [
            d for d in _free_dimensions(stage) if stage.shape[d] == root.shape[root_dimension]
        ]
        for reader in readers:
            assert isinstance(reader, Defined)
            axis = reader.axes[group.shared[reader][k]]
            reads = [load for load in reader.loads if load.data is stage]
            options = [d for d in options if all(load.args[1 + d] is axis for load in reads)]
        found.append(options[0] if options else None)
    return found


def _without_narrow_tail(shared: dict[Stage, tuple[int, ...]]) -> dict[Stage, tuple[int, ...]]:
    """Leave a few trailing channels to each stage, which can then merge them with its rows."""
    for stage, dims in shared.items():
        real = [d for d, extent in enumerate(stage.shape) if extent != 1]
        trailing = len(real) > 1 and real[-1] in dims and real[-2] not in dims
        narrow = max(_NARROW, _LINE // 2 // dtypes.itemsize(stage.dtype))
        if trailing and dim.estimate(stage.shape[real[-1]]) < narrow:
            k = dims.index(real[-1])
            return {s: d[:k] + d[k + 1 :] for s, d in shared.items()}
    return shared


def _tiles_well(shared: dict[Stage, tuple[int, ...]]) -> bool:
    root, *others = shared
    if max(map(stages.work, shared)) <= _SMALL_WORK:
        return True
    tiles = dim.estimate(math.prod(root.shape[d] for d in shared[root]))
    if tiles < _FEWEST_TILES:
        return False
    if sum(dim.estimate(s.size) * dtypes.itemsize(s.dtype) for s in others) > tiles * _TILE_BYTES:
        return False
    return not any(
        _cuts_rows(stage, dims) and _points(stage) > tiles * _STRIDED_POINTS
        for stage, dims in shared.items()
    )


def _points(stage: Stage) -> int:
    return dim.estimate(stage.size) if access.is_ragged(stage) else stages.work(stage)


def _cuts_rows(stage: Stage, dims: tuple[int, ...]) -> bool:
    """Say whether a common axis is one along which the stage's reads are contiguous."""
    assert isinstance(stage, Defined)
    reads: list[ir.Node] = [load for load in stage.loads if load.axes >= set(stage.inner_axes)]
    largest = max(reads, key=lambda load: dim.estimate(load.data.size), default=None)
    return largest is not None and any(
        access.stride(access.position(largest), stage.axes[d]) == 1 for d in dims
    )
