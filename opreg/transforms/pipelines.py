"""Stencils of stencils, run over a sliding window of rows so that intermediates stay in cache.

The stages of a pipeline have their leading axes in common, and then a row axis on which each reads
only a few neighbouring rows of the others. They take turns at making a row, and an intermediate
keeps only those rows that are still to be read. A stage may have a few planes of its own, such as
colours, before its rows, and then makes a row of each in its turn.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs

from opreg import dim
from opreg.dim import Extent
from opreg.ir import Node, algebra, stages
from opreg.ir.stages import Compute, Defined, Scan, Stage
from opreg.ir.tabulate import is_known, tabulate
from opreg.ir.tensor_loops import blocks
from opreg.transforms import access
from opreg.transforms.decisions import Decisions
from opreg.transforms.fusion import Group
from opreg.transforms.kernel import Kernel

_WIDEST_HALO = 32
_STRIDES = (1, 2, 3, 4)
_MOST_STAGES = 32
_MOST_PLANES = 12
_MOST_POINTS = 1 << 20
_LARGE = 1 << 19  # bytes of an intermediate that would not stay in the second cache
_LEAST_SAVING = 4

Reads = Sequence[tuple[Defined, Node]]  # each load, with the stage that makes it


@attrs.frozen
class Rows:
    """How a stage keeps pace. While the last stage makes its row `i`, this makes `rate` rows.

    Attributes:
        dimension: The one that counts its rows.
        lead: The latest of them is `rate * i + lead`.
        back: A strip that starts at `i` needs its rows from `rate * i + back`.
        kept: How many of its latest rows may still be read.
    """

    dimension: int
    rate: int = 1
    lead: int = 0
    back: int = 0
    kept: int = 1


@attrs.frozen
class Pipeline:
    """The stages have their first `depth` axes in common, not counting those of extent 1."""

    depth: int
    rows: Mapping[Defined, Rows]

    def row_axis(self, stage: Defined) -> Node:
        return stage.axes[self.rows[stage].dimension]

    def image(self, stage: Defined) -> int:
        """Return the bytes of all of a stage's rows at one place on the leading axes."""
        leading = [stage.axes[d] for d in _real(stage)[: self.depth]]
        return dim.estimate(stage.nbytes, None, unguessed=1024) // max(_count(leading), 1)

    def window(self, stage: Defined) -> int:
        """Return the bytes of the rows that a stage keeps."""
        return self.image(stage) // max(_count([self.row_axis(stage)]), 1) * self.rows[stage].kept

    @property
    def in_order(self) -> bool:
        """Whether a scan runs down the rows, which then cannot be cut into strips."""
        return any(_scans_along(stage, self.row_axis(stage)) for stage in self.rows)

    @property
    def halo(self) -> int:
        """How many steps a strip takes before its first result."""
        return max((rows.lead - rows.back) // rows.rate for rows in self.rows.values())


def _count(axes: Sequence[Node]) -> int:
    return dim.estimate(math.prod(axis.extent for axis in axes), unguessed=1024)


def _real(stage: Stage) -> list[int]:
    return [d for d, extent in enumerate(stage.shape) if extent != 1]


def _scans_along(stage: Stage, axis: Node) -> bool:
    return isinstance(stage, Scan) and stage.axes[stage.along] is axis


def find(members: Sequence[Stage], stored: Collection[Stage]) -> Pipeline | None:
    """Return `members`, which are in running order, as a pipeline if they gain by it."""
    parts = [stage for stage in members if isinstance(stage, Compute | Scan) and _can_slide(stage)]
    if not 1 < len(parts) == len(members) <= _MOST_STAGES or members[-1] not in stored:
        return None
    reads = [(stage, load) for stage in parts for load in stage.loads if load.data in parts]
    root, depth = parts[-1], 0
    while depth < min(len(_real(stage)) for stage in parts) and _is_common(parts, reads, depth):
        depth += 1
    if depth >= min(len(_real(root)) - 1, *[len(_real(stage)) for stage in parts]):
        return None
    options = (d for d in _row_dimensions(root, depth) if d != _real(root)[-1])
    return next(filter(None, (_along(d, depth, parts, reads, stored) for d in options)), None)


def _row_dimensions(stage: Stage, depth: int) -> Iterator[int]:
    """Yield the dimensions that have at most a few planes between them and the common axes."""
    planes: Extent = 1
    for d in _real(stage)[depth:]:
        if isinstance(planes, int) and planes <= _MOST_PLANES:
            yield d
        planes *= stage.shape[d]


def _along(
    dimension: int, depth: int, parts: Sequence[Defined], reads: Reads, stored: Collection[Stage]
) -> Pipeline | None:
    """Return the pipeline whose rows are that `dimension` of its last stage, if it gains."""
    root = parts[-1]
    rows = {root: Rows(dimension)}
    pipeline = Pipeline(depth, rows)
    for stage in reversed(parts):
        if stage is not root:
            uses = [(r, load) for r, load in reads if load.data is stage]
            paces = (_paced(d, uses, pipeline) for d in _row_dimensions(stage, depth))
            if (own := next(filter(None, paces), None)) is None:
                return None
            rows[stage] = own
        axis = pipeline.row_axis(stage)
        if isinstance(stage, Scan) and _scans_along(stage, axis):
            if stage.reverse or rows[stage].back > 0:
                return None
            rows[stage] = attrs.evolve(rows[stage], kept=max(rows[stage].kept, 2))
        in_step = attrs.evolve(rows[stage], kept=1) == Rows(rows[stage].dimension)
        if stage in stored and not (in_step and axis.extent == pipeline.row_axis(root).extent):
            return None
    if pipeline.in_order and any(own.back > 0 for own in rows.values()):
        return None
    has_planes = any(own.dimension != _real(stage)[depth] for stage, own in rows.items())
    if has_planes and all(own.kept == 1 for own in rows.values()):
        return None  # such stages have the rows in common, and plain tiles serve them
    inner = [stage for stage in parts if stage not in stored]
    whole, kept = sum(map(pipeline.image, inner)), sum(map(pipeline.window, inner))
    return pipeline if whole >= max(_LARGE, _LEAST_SAVING * kept) else None


def _can_slide(stage: Compute | Scan) -> bool:
    if stage.has_inner_loops or stage.size == 0 or (isinstance(stage, Scan) and stage.carried):
        return False
    if isinstance(stage, Scan):
        return stage.shape[stage.along] != 1
    return not (stage.apart or access.is_contraction(stage) or access.is_ragged(stage))


def _is_common(parts: Sequence[Defined], reads: Reads, k: int) -> bool:
    axes = {stage: stage.axes[_real(stage)[k]] for stage in parts}
    return (
        len({axis.extent for axis in axes.values()}) == 1
        and not any(_scans_along(stage, axis) for stage, axis in axes.items())
        and all(load.args[1 + _real(load.data)[k]] is axes[reader] for reader, load in reads)
    )


def _paced(d: int, uses: Reads, pipeline: Pipeline) -> Rows | None:
    """Return the pace that a stage must keep along its dimension `d`, for these reads of it."""
    needs = []
    for reader, index in dict.fromkeys((reader, load.args[1 + d]) for reader, load in uses):
        if (found := _reach(index, pipeline.row_axis(reader))) is None:
            return None
        (stride, low, high), pace = found, pipeline.rows[reader]
        oldest = stride * (pace.lead - pace.rate + 1) + low
        needs.append(
            (stride * pace.rate, stride * pace.lead + high, stride * pace.back + low, oldest)
        )
    if len({need[0] for need in needs}) != 1:
        return None
    rates, leads, backs, oldests = zip(*needs, strict=True)
    return Rows(d, rates[0], max(leads), min(backs), max(max(leads) - min(oldests) + 1, rates[0]))


def _reach(index: Node, row: Node) -> tuple[int, int, int] | None:
    """Return `(stride, low, high)`, if `index - stride * row` is always from `low` to `high`."""
    if index.reads or row not in index.axes:
        return None
    axes = sorted(index.axes, key=lambda axis: axis.order)
    for stride in _STRIDES:
        gap = algebra.form(index) - algebra.form(row) * stride
        if is_known(index) and math.prod(axis.extent for axis in axes) <= _MOST_POINTS:
            values = tabulate(algebra.from_form(gap), axes)
            low, high = int(values.min()), int(values.max())
        else:
            low, high = _least(gap), -_least(-gap)
        if low >= -_WIDEST_HALO and high <= _WIDEST_HALO:
            return stride, low, high
    return None


def _least(value: algebra.Form) -> int:
    """Return the greatest lower bound that can be proved, or one beyond the widest halo."""
    low, high = -_WIDEST_HALO - 1, _WIDEST_HALO
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if algebra.never_negative(value - middle) else (low, middle - 1)
    return low


def joined(groups: Sequence[Group], outputs: Sequence[Stage], decisions: Decisions) -> list[Group]:
    """Return `groups`, with each one that only feeds a later one's window of rows moved into it."""
    order = stages.in_order(outputs)
    readers, block = stages.readers(order), blocks(order)
    result: list[Group] = []
    for group in reversed(groups):
        own = group.stages
        users = {reader for stage in own for reader in readers[stage]}.difference(own)
        host = next((other for other in result if users and users <= set(other.shared)), None)
        if host and (host.prologue or block[own[0]] != block[host.stages[0]]):
            host = None
        for partner in (host, None) if host and not set(own) & set(outputs) else (None,):
            members = [*own, *(partner.stages if partner else ())]
            stored = [s for s in members if s in outputs or not set(readers[s]) <= set(members)]
            pipeline = None if group.prologue else find(members, stored)
            if pipeline is None or not _is_chosen(pipeline, own[-1 if partner else 0], decisions):
                continue
            target = partner or group
            target.shared = {s: tuple(_real(s)[: pipeline.depth]) for s in reversed(members)}
            if partner:
                break
        else:
            result.append(group)
    return result[::-1]


def _is_chosen(pipeline: Pipeline, stage: Stage, decisions: Decisions) -> bool:
    assert isinstance(stage, Defined)
    why = f"its readers need only its latest {pipeline.rows[stage].kept} rows"
    return decisions.choose("storage", stage, ("sliding", "stored"), "sliding", why) == "sliding"


def of(kernel: Kernel) -> Pipeline | None:
    """Return a kernel as a pipeline, if its stages have just the leading axes of one in common."""
    pipeline = find(kernel.stages, kernel.outputs)
    leading = pipeline and kernel.stages[-1].axes[: pipeline.depth]
    return pipeline if leading == kernel.shared else None
