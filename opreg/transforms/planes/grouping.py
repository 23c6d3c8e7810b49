"""Shares a plane's sinks out among kernels, each of which computes the products anew."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from opreg import dim, dtypes, ir
from opreg.ir import Node, cost
from opreg.ir.planes import InOrder, Plane
from opreg.ir.stages import Stage, count
from opreg.transforms.decisions import Decisions
from opreg.transforms.planes import coordinates, halves
from opreg.transforms.planes.coordinates import Sink
from opreg.transforms.planes.masks import Mask
from opreg.transforms.planes.model import PlaneModel
from opreg.transforms.planes.regions import Region, Unsuited, expanded, is_map
from opreg.transforms.planes.visits import Visit

_CHEAP = 8  # a map that is shared by a batch is computed again for each, up to this cost
_LONGEST_KEPT_ROW = 1 << 19  # bytes
_CACHED_SUMS = 4 << 20  # bytes; larger column sinks go to memory and back for each panel of rows


def _stored_whole(sink: Sink, plane: Plane) -> Sink:
    """Leave to a later stage what a sink of both rows and columns reduces."""
    partial = plane.is_spanned_by(sink.kept) and len(sink.kept) < len(plane.axes)
    return attrs.evolve(sink, kept=plane.axes) if partial else sink


class Grouping:
    """The sinks of a region, and what each needs of the others.

    Attributes:
        behind: For each stage, the sinks that it is or depends on.
    """

    def __init__(self, region: Region, model: PlaneModel) -> None:
        plane, products, sinks = coordinates.placed(region)
        if model.streams:
            sinks = [_stored_whole(sink, plane) for sink in sinks]
        if model.multiplies_halves:
            products, sinks = halves.with_bare_halves(plane, products, sinks)
        self.region, self.model, self.plane, self.products = region, model, plane, products
        own = {sink.stage for sink in sinks}
        self.behind: dict[Stage, frozenset[Stage]] = {}
        for stage in region.graph.order:
            found = frozenset([stage] if stage in own else [])
            self.behind[stage] = found.union(*[self.behind[source] for source in stage.sources])
        self.sinks = [attrs.evolve(sink, term=expanded(sink.term, self._opens)) for sink in sinks]
        if model.multiplies_halves and halves.is_coarse(region.graph, plane, self.sinks):
            self.plane = attrs.evolve(plane, coarse=True)

    def _opens(self, load: Node) -> bool:
        """Say whether to look into a map: for a mask, or for a row's statistics."""
        stage = load.data
        if not is_map(stage) or not load.axes <= set(self.plane.axes):
            return False
        if not self.plane.spans(load):
            return bool(self.behind[stage]) and bool(load.axes)
        alone = count(load.axes) == count(self.plane.axes) <= dim.estimate(stage.size)
        private = all(
            self.region.holds(reader) or reader in self.region.readers
            for reader in self.region.graph.readers[stage]
        )
        return (alone and private) or cost.arithmetic(stage.body) <= _CHEAP

    def needs(self, term: Node, local: Mapping[Node, Sink]) -> frozenset[Stage]:
        """Return the sinks that must be stored before `term`, which reads `local` in place."""
        loads = [n for n in ir.find("load", term) if n not in local]
        inner = [n for read in loads if read in self.products for n in self.products[read].loads]
        outer = [n for n in (*loads, *inner) if n not in self.products]
        return frozenset().union(*[self.behind[load.data] for load in outer])

    def visits(self, decisions: Decisions) -> list[Visit]:
        """Return the kernels in running order. Each sink runs as late as it can."""
        left, found = list(self.sinks), []
        while left:
            found.append(self._masked(self._last(left, decisions), decisions))
            left = [sink for sink in left if sink not in found[-1].sinks]
        twice = len(found) > 1 or any(isinstance(s, InOrder) for s in self.region.products)
        return [Visit(attrs.evolve(v.plane, in_order=twice), v.sinks) for v in reversed(found)]

    def _last(self, left: Sequence[Sink], decisions: Decisions) -> Visit:
        planes = [self.plane, self.plane.flipped()][: 1 + bool(self.plane.rows.axes)]
        whole = min([self._joined(left, plane, passes=True) for plane in planes], key=self._rank)
        if not whole.sinks:
            raise Unsuited("a kernel has no room for its operands")
        if not whole.has_passes:
            return whole
        bare = min([self._joined(left, plane, passes=False) for plane in planes], key=self._rank)
        row_bytes = dim.estimate(whole.plane.columns.extent) * dtypes.itemsize(
            whole.sinks[0].term.dtype
        )
        options = ["rescaled", "kept", "recomputed"][not whole.can_rescale :]
        options = [option for option in options if option != "kept" or not self.model.streams]
        if whole.can_rescale:
            usual, why = "rescaled", "its sums can follow a running max"
        elif self.model.streams:
            usual, why = "recomputed", "a panel keeps nothing between passes"
        elif row_bytes > _LONGEST_KEPT_ROW:
            usual, why = "recomputed", "a panel of rows does not fit in cache"
        elif whole.column_bytes > max(_CACHED_SUMS, 4 * bare.column_bytes):
            usual, why = "recomputed", "the sums along its columns do not fit in cache"
        else:
            usual, why = "kept", "a panel of rows fits in cache between passes"
        chosen = decisions.choose("rows", whole.sinks[0].stage, options, usual, why)
        plane = attrs.evolve(whole.plane, rescaled=chosen == "rescaled")
        return bare if chosen == "recomputed" else attrs.evolve(whole, plane=plane)

    def _joined(self, left: Sequence[Sink], plane: Plane, *, passes: bool) -> Visit:
        """Return the sinks that can run last. With `passes`, one may read another's row."""
        by_row = {*plane.batch, *plane.rows.axes}
        local = {
            s.read: s for s in left if passes and s.kind and set(s.kept) == s.own_axes == by_row
        }
        taken: list[Sink] = []
        waiting: set[Stage] = set()
        for sink in reversed(left):
            sideways = self.model.streams and plane.rows.axes and not plane.rows.meets(sink.kept)
            is_free = sink.stage not in waiting and not sideways
            if is_free and self.model.fits(Visit(plane, (sink, *taken)), self.products):
                taken.insert(0, sink)
            waiting |= self.needs(sink.term, local if sink in taken else {})
        return Visit(plane, tuple(taken))

    def _mask(self, visit: Visit) -> Mask:
        if not visit.sinks:
            return Mask((), {}, frozenset())
        computed = {*self.region.products, *[sink.stage for sink in visit.sinks]}
        return Mask.of(visit.sinks, visit.plane, computed)

    def _rank(self, visit: Visit) -> tuple[object, ...]:
        return -len(visit.sinks), self._mask(visit).doubts(visit.plane), visit.column_bytes

    def _masked(self, visit: Visit, decisions: Decisions) -> Visit:
        mask = self._mask(visit)
        if self.model.streams:  # nothing would write the tiles that were skipped
            is_barred = any(visit.plane.columns.meets(sink.kept) for sink in visit.sinks)
        else:
            is_barred = mask.doubts(visit.plane)[0]
        if not mask.conditions or is_barred:
            return visit
        options, why = ("skipped", "computed"), "its terms come to nothing"
        if decisions.choose("masked", visit.sinks[0].stage, options, "skipped", why) != "skipped":
            return visit
        guarded = bool(mask.offsets or mask.factors)
        provisos = tuple(
            test for test in mask.offsets.values() if visit.reads.keys().isdisjoint(ir.walk(test))
        )
        plane = attrs.evolve(visit.plane, mask=mask.conditions, guarded=guarded, provisos=provisos)
        return attrs.evolve(visit, plane=plane)
