"""Fuses a contraction, the maps over its result and the reductions of those, a tile at a time.

`regions` finds such stages, and `coordinates` puts them on the axes of one `ir.planes.Plane`.
`grouping` shares them among kernels, with the help of `masks`, `rescaling` and `halves`. If the
target's `model` agrees, `kernels` then takes them out of the graph, and no later pass sees them.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

from opreg import dim
from opreg.ir.planes import InOrder
from opreg.ir.stages import Compute, Stage
from opreg.transforms import simplify
from opreg.transforms.decisions import Decisions
from opreg.transforms.planes import costs
from opreg.transforms.planes.grouping import Grouping
from opreg.transforms.planes.kernels import KernelBuilder
from opreg.transforms.planes.model import PlaneModel
from opreg.transforms.planes.regions import Region, StageGraph, Unsuited, is_product


def fuse_planes(
    outputs: Sequence[Stage], model: PlaneModel, decisions: Decisions, residuals: int = 0
) -> list[Stage]:
    """Return `outputs` with the planes that are better not stored made into kernels."""
    graph, tried = StageGraph(outputs, residuals), set[Stage]()
    least = 1 if decisions.asks("plane", "tiled") else costs.LEAST_PLANE
    # The largest first, since a product that is one plane's sink cannot be another plane.
    while seeds := [s for s in graph.order if s not in tried and _is_seed(s, least)]:
        seed = max(seeds, key=lambda stage: dim.estimate(stage.size))
        assert isinstance(seed, Compute)
        region = Region.around(seed, graph)
        tried.update([seed, *region.products])
        try:
            moved = _fused(region, model, decisions)
        except Unsuited:
            continue
        graph = graph.after(moved)
        tried = {moved.get(stage, stage) for stage in tried}
    pinned = [stage for stage in graph.order if isinstance(stage, InOrder)]
    if swaps := {old: new for stage in pinned for old, new in _alone(stage, model).items()}:
        moved = graph.replacing(swaps)
        graph = graph.after(moved)
    if graph.outputs == list(outputs):
        return graph.outputs
    return simplify.own_outputs(graph.outputs)


def _alone(product: Compute, model: PlaneModel) -> dict[Stage, Stage]:
    """Store a product by a plane's register tiles, since another kernel may reorder its terms."""
    if not is_product(product):  # it has been written out, which keeps the order too
        return {}
    region = Region(StageGraph([product]), (product,), frozenset(), ())
    try:
        return _replacements(Grouping(region, model), Decisions())
    except Unsuited:  # as it then is in every program
        return {}


def _is_seed(stage: Stage, least: int) -> bool:
    return dim.estimate(stage.size) >= least and is_product(stage)


def _fused(region: Region, model: PlaneModel, decisions: Decisions) -> dict[Stage, Stage]:
    """Return what each stage becomes, with the region in kernels of its own."""
    moved = {stage: stage for stage in region.graph.order}
    seed = region.products[0]
    for step in (Region.without_scatters, Region.without_plain_tables, Region.without_gathers):
        if swaps := step(region):
            later = region.graph.replacing(swaps)
            moved = {old: later[new] for old, new in moved.items() if new in later}
            if seed not in moved:
                raise Unsuited("a constant mask leaves nothing of it")
            region = Region.around(moved[seed], region.graph.after(later))  # type: ignore[arg-type]
    if not any(isinstance(r, Compute) and r.is_reduction for r in region.readers):
        raise Unsuited("nothing reduces it")
    grouping = Grouping(region, model)
    # The decisions within a plane count only if it is tiled, so these are a rehearsal.
    rehearsal = copy.deepcopy(decisions)
    better, why = model.verdict(region, grouping.products, grouping.visits(rehearsal))
    usual = "tiled" if better else "stored"
    if decisions.choose("plane", seed, ("tiled", "stored"), usual, why) == "stored":
        raise Unsuited(why)
    later = region.graph.replacing(_replacements(grouping, decisions))
    return {old: later[new] for old, new in moved.items() if new in later}


def _replacements(grouping: Grouping, decisions: Decisions) -> dict[Stage, Stage]:
    """Build each kernel with just the outputs that something goes on to read."""
    visits, graph = grouping.visits(decisions), grouping.region.graph
    wanted = {sink.stage for sink in grouping.sinks}
    while True:
        swaps: dict[Stage, Stage] = {}
        for k, visit in enumerate(visits):
            earlier = {sink.stage for each in visits[:k] for sink in each.sinks}
            swaps |= KernelBuilder(grouping, visit, earlier).replacements(wanted)
        live = graph.replacing(swaps)
        unread = {stage for stage in wanted if stage in swaps and stage not in live}
        if not unread:
            assert all(stage in swaps or stage not in live for stage in grouping.region.products)
            return swaps
        wanted -= unread
