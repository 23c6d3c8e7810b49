"""Weighs storing a plane against computing it in tiles. Costs are multiply-adds an element."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opreg import dim, dtypes, ir
from opreg.ir import Node
from opreg.ir.planes import Plane
from opreg.ir.stages import Compute, Stage, Table, count
from opreg.transforms import access
from opreg.transforms.planes.regions import Region
from opreg.transforms.planes.visits import Visit

LEAST_PLANE = 1 << 13  # elements; a smaller one stays in cache anyway
_TRAFFIC = ((1 << 20, 6), (16 << 20, 12), (1 << 62, 24))  # one read or write, up to so many bytes
_STAGING = 16  # of one element of a row's operand or result
_UNPACKED = 0.1  # what a contraction loses by reading its operands where they lie
_THIN, _LANES, _PANEL = 8, 16, 64  # rows
_UNMASKED = 0.5  # a guess at what a mask leaves
_SHARED_WORK = 1 << 22  # from which other threads would help
_HUGE, _LONG = 16 << 20, 6


def is_huge(product: Compute) -> bool:
    """Say whether `product` is too large to hold, with rows far longer than its operands' are."""
    last = next((extent for extent in reversed(product.shape) if extent != 1), 1)
    long = dim.estimate(last) >= _LONG * count(product.inner_axes)
    return long and dim.estimate(product.nbytes) >= _HUGE


def traffic(stage: Stage) -> int:
    """Return the cost of writing or reading one element of `stage`."""
    size = dim.estimate(stage.size) * dtypes.itemsize(stage.dtype)
    return next(price for most, price in _TRAFFIC if size <= most)


def verdict(
    region: Region, products: Mapping[Node, Compute], visits: Sequence[Visit]
) -> tuple[bool, str]:
    """Say whether tiles are better, and why."""
    seed, sinks = region.products[0], [sink for visit in visits for sink in visit.sinks]
    plane, price = visits[0].plane, traffic(seed)
    stores = [sink for sink in sinks if plane.is_spanned_by(sink.kept)]
    if len(stores) == len(sinks):
        return False, "nothing reduces it"
    shortest = max(min(dim.estimate(span.extent) for span in (plane.rows, plane.columns)), 1)
    if is_huge(seed) and not stores and shortest >= _PANEL:
        return True, "it is far larger than its operands"
    terms = [*[stage.value for stage in products.values()], *[sink.term for sink in sinks]]
    work = sum(count(plane.beyond(term.axes).axes) for term in terms)
    is_known = any(isinstance(load.data, Table) for load in _deep(plane, terms))
    packing = 0 if is_known or shortest <= _THIN else _STAGING / shortest
    # A map that follows a product, or that comes before a sink, would share that one's kernel.
    moves = 2 * len(products) + len(region.maps) + len(sinks) - len(stores)
    stored = work * (1 + packing) + moves * price
    tiled = sum(_cost(visit, products) for visit in visits) + len(stores) * 2 * price
    return tiled < stored, f"{tiled:.0f} multiply-adds an element, against {stored:.0f} if stored"


def _deep(plane: Plane, terms: Sequence[Node]) -> list[Node]:
    """Return the reads that vary with a depth or a width."""
    return [load for load in ir.find("load", *terms) if plane.beyond(load.axes).axes]


def _cost(visit: Visit, products: Mapping[Node, Compute]) -> float:
    plane, terms = visit.plane, [sink.term for sink in visit.sinks]
    terms += [products[read].value for read in ir.find("load", *terms) if read in products]
    work = sum(count(plane.beyond(term.axes).axes) for term in terms)
    rows, columns = (max(dim.estimate(span.extent), 1) for span in (plane.rows, plane.columns))
    lies_along = all(
        any(access.stride(access.position(load), a) == 1 for a in plane.beyond(load.axes).axes)
        for load in _deep(plane, terms)
        if plane.columns.meets(load.axes)
    )
    # A few rows wait for memory, unless they must leave most lanes idle.
    idle = -rows % _LANES / max(rows, _THIN)
    loss = 0 if rows <= _THIN and lies_along else _UNPACKED + idle
    tasks = max(count(plane.batch), 1) * -(-rows // _PANEL)
    waiting = 1 / tasks**2 if work * count(plane.axes) > _SHARED_WORK else 0
    share = _UNMASKED if plane.mask else 1
    return work * ((1 + loss) * (1 + waiting) * share + _STAGING / columns)
