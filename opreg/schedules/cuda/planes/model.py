"""Which planes a GPU should visit in tiles. Costs are multiply-adds of halves, for one element."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opreg import dim, dtypes, ir
from opreg.ir import Node
from opreg.ir.planes import Span
from opreg.ir.stages import Compute
from opreg.schedules.cuda.planes.operands import Contracted, line_bytes
from opreg.schedules.machine import Gpu
from opreg.transforms.planes.costs import is_huge
from opreg.transforms.planes.model import PlaneModel
from opreg.transforms.planes.regions import Region
from opreg.transforms.planes.visits import Visit

_LEAST_ROWS, _LEAST_COLUMNS = 64, 2 * 32  # in shared memory at once, for tiles to be worth having
_SPARE_BYTES = 24 << 10  # for weights, and for padding
_ROW_BYTES = 1024  # of the sums that one row can keep in registers
_IN_REGISTERS = 14  # a multiply-add without tensor cores
_MOVE = 400  # one read or write of the plane
_MAPS = 60
_DEEP_BYTES = 768  # of a row's operands, at which tensor cores take twice as long
_START = 128  # columns that take as long as a panel's start and end
_HUGE = 256 << 20  # bytes
_UNMASKED = 0.5  # a guess at what a mask leaves
_FEWEST_COLUMNS = 16


class GpuPlanes(PlaneModel):
    streams = multiplies_halves = True

    def __init__(self, machine: Gpu) -> None:
        self.machine = machine

    def fits(self, visit: Visit, products: Mapping[Node, Compute]) -> bool:
        contractions = _contractions(visit, products)
        if not all(isinstance(each.along.extent, int) for each in contractions):
            return False
        row, column = line_bytes(contractions)
        shared = row * _LEAST_ROWS + column * _LEAST_COLUMNS + _SPARE_BYTES
        sums = sum(
            c.extent * max(dtypes.itemsize(c.term.dtype), 4) for c in contractions if c.is_sink
        )
        return shared <= self.machine.most_shared_bytes and sums <= _ROW_BYTES

    def verdict(
        self, region: Region, products: Mapping[Node, Compute], visits: Sequence[Visit]
    ) -> tuple[bool, str]:
        sinks = [(visit.plane, sink) for visit in visits for sink in visit.sinks]
        stores = sum(plane.is_spanned_by(sink.kept) for plane, sink in sinks)
        if stores == len(sinks):
            return False, "nothing reduces it"
        if min(dim.estimate(visit.plane.columns.extent) for visit in visits) < _FEWEST_COLUMNS:
            return False, "its rows are shorter than a tile's"
        seed = region.products[0]
        if not stores and is_huge(seed) and dim.estimate(seed.nbytes) >= _HUGE:
            return True, "it is far larger than its operands"
        tiled, once = float(stores * _MOVE), dict[Node, int]()
        for visit in visits:
            contractions = _contractions(visit, products)
            costs = {each.term: _cost(each) for each in contractions}
            # Deep operands leave room only for small panels, and short rows do not repay a start.
            halves = any(each.half for each in contractions)
            loss = 1 + line_bytes(contractions)[0] / _DEEP_BYTES / (1 if halves else 4)
            loss *= 1 + _START / max(dim.estimate(visit.plane.columns.extent), _START)
            tiled += (sum(costs.values()) + _MAPS) * loss * (_UNMASKED if visit.plane.mask else 1)
            once |= costs
        widths = sum(bool(plane.beyond(sink.kept).axes) for plane, sink in sinks)
        stored = sum(once.values()) + (2 * (len(products) + widths) + stores) * _MOVE
        why = f"{tiled:.0f} multiply-adds an element, against {stored:.0f} if stored"
        return tiled < stored, why


def _contractions(visit: Visit, products: Mapping[Node, Compute]) -> list[Contracted]:
    plane, reads = visit.plane, ir.find("load", *[sink.term for sink in visit.sinks])
    found = [
        Contracted.of(plane, stage.body.data, stage.value, Span(stage.inner_axes), is_sink=False)
        for stage in (products[read] for read in reads if read in products)
    ]
    return found + [
        Contracted.of(plane, sink.kind, sink.term, width, is_sink=True)
        for sink in visit.sinks
        if (width := plane.beyond(sink.kept)).axes
    ]


def _cost(contraction: Contracted) -> int:
    return contraction.extent * (contraction.parts if contraction.half else _IN_REGISTERS)
