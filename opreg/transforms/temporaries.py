"""The order of a temporary's axes in memory, which no caller sees and so is free to choose."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

import attrs

from opreg import dim, ir
from opreg.ir import Node, stages
from opreg.ir.stages import Compute, Defined, Scan, Scatter, Stage
from opreg.ir.tabulate import is_known
from opreg.transforms import access
from opreg.transforms.decisions import Decisions

T = TypeVar("T")

_AS_WRITTEN = "as written"
_CHANNELS = 32  # the longest axis that is worth moving among the others


def lay_out(outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
    """Return `outputs`, over temporaries whose axes are in the order decided for each."""
    order = stages.in_order(outputs)
    readers = stages.readers(order)
    offers = {stage: _orders(stage, readers[stage]) for stage in order if stage not in outputs}
    last: dict[Stage, int] = {}
    for stage in reversed(offers):
        if offers[stage] and (d := _looked_up(stage, readers[stage], last)) is not None:
            last[stage] = d
    moved: dict[Stage, Stage] = {}
    orders: dict[Stage, Sequence[int]] = {}

    def reread(node: Node) -> Node:
        if node.op != "load" or node.data not in moved:
            return node
        indices = node.args[1:]
        if node.data in orders:
            indices = _permuted(indices, orders[node.data])
        return ir.load(moved[node.data], indices, node.args[0])

    for old in order:
        stage = old.rewritten(reread) if any(source in moved for source in old.sources) else old
        if options := offers.get(old):
            usual = next((k for k in options if options[k][-1] == last.get(old)), _AS_WRITTEN)
            why = "" if usual == _AS_WRITTEN else "a look-up then stays within a vector or two"
            offered = (_AS_WRITTEN, *options)
            chosen = decisions.choose("layout", old, offered, usual, why, beside=readers[old])
            if chosen in options:
                orders[old] = options[chosen]
                stage = _in_order(stage, options[chosen])
        if stage is not old:
            moved[old] = stage
    return [moved.get(output, output) for output in outputs]


def _looked_up(stage: Stage, readers: Sequence[Stage], last: Mapping[Stage, int]) -> int | None:
    """Return the short dimension that alone moves along a reader's rows, at places from data.

    Or it is the one that all readers have put `last`, and read in step with their own.
    """
    found: set[int | None] = set()
    for reader in readers:
        assert isinstance(reader, Defined)
        along = reader.axes[last[reader]] if reader in last else None
        along = along or next((a for a in reversed(reader.axes) if a.extent != 1), None)
        for load in (load for load in reader.loads if load.data is stage):
            moving = [d for d, index in enumerate(load.args[1:]) if along in index.axes]
            alone = len(moving) == 1 and dim.estimate(stage.shape[moving[0]]) <= _CHANNELS
            index = load.args[1 + moving[0]] if alone else ir.ZERO
            picked = alone and (reader in last or (index.reads and not is_known(index)))
            found.add(moving[0] if picked and not reader.inner_axes else None)
    d = found.pop() if len(found) == 1 else None
    return None if d is None or all(extent == 1 for extent in stage.shape[d + 1 :]) else d


def _permuted(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[d] for d in order)


def _in_order(stage: Stage, order: Sequence[int]) -> Stage:
    assert isinstance(stage, Compute | Scatter)
    stage = attrs.evolve(
        stage, shape=_permuted(stage.shape, order), axes=_permuted(stage.axes, order)
    )
    if isinstance(stage, Scatter):
        return attrs.evolve(stage, index=_permuted(stage.index, order))
    return stage


def _orders(stage: Stage, readers: Sequence[Stage]) -> dict[str, list[int]]:
    """Return the other orders worth trying, in which a short axis is first, or last, or next to it.

    A contraction arranges its own operands and results.
    """
    if type(stage) not in (Compute, Scatter) or getattr(stage, "stored", False):
        return {}
    if any(
        type(s) not in (Compute, Scan, Scatter) or access.is_contraction(s)
        for s in (stage, *readers)
    ):
        return {}
    real = [d for d, extent in enumerate(stage.shape) if extent != 1]
    units = [d for d, extent in enumerate(stage.shape) if extent == 1]
    lengths = {d: dim.estimate(stage.shape[d]) for d in real}
    if len(real) < 3 or max(lengths.values()) <= _CHANNELS:
        return {}
    found: dict[str, list[int]] = {}
    for d in (d for d in real if lengths[d] <= _CHANNELS):
        others = [other for other in real if other != d]
        for place in (0, len(others) - 1, len(others)):
            if (order := [*others[:place], d, *others[place:]]) != real:
                found[f"axes {' '.join(map(str, order))}"] = [*units, *order]
    return found
