"""Records of whole functions, whose knobs are the decisions that depart from the defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opreg import dtypes
from opreg.backends import backend_for
from opreg.ir import cost, stages
from opreg.ir.stages import Input, Stage
from opreg.records import identity, selection
from opreg.records.files import Log
from opreg.records.record import Record, knob_key
from opreg.target import Target


def blank(outputs: Sequence[Stage], target: Target, rule: str, pins: Mapping[str, Any]) -> Record:
    """Return a record of a flattened function that holds no measurement yet.

    Decisions go by the names of stages, so those count. What was found beside a user's `pins` holds
    only beside the same ones, so they are its version.
    """
    order = stages.in_order(outputs)
    numbers = {stage: k for k, stage in enumerate(order)}
    described = [
        (
            "" if isinstance(stage, Input) else stage.name,
            type(stage).__name__,
            dtypes.concrete(stage.dtype),
            len(stage.shape),
            [numbers[source] for source in stage.sources],
            cost.arithmetic(*stage.expressions),
        )
        for stage in order
    ]
    tensors = [*[stage for stage in order if isinstance(stage, Input)], *outputs]
    shapes = tuple(
        tuple(e if isinstance(e, int) else identity.DYNAMIC for e in stage.shape)
        for stage in tensors
    )
    device, family, threads = backend_for(target).device()
    return Record(
        format=1,
        operators=" + ".join(dict.fromkeys(o for s in order for o in s.owners)) or "copy",
        structure=identity.digest(rule, described, [numbers[output] for output in outputs]),
        shapes=shapes,
        dtypes=tuple(dtypes.concrete(stage.dtype) for stage in tensors),
        loops=tuple(extent for shape in shapes for extent in shape),
        device=device,
        family=family,
        threads=threads,
        rule=rule,
        version=identity.digest(knob_key(dict(pins))) if pins else "1",
        status="default",
        knobs={},
    )


def tuned(
    outputs: Sequence[Stage],
    target: Target,
    rule: str,
    pins: Mapping[str, Any],
    tiers: Sequence[list[Log]],
) -> tuple[Mapping[str, Any], str]:
    """Return the decisions of the best record for a function, and its place or why none fits."""
    if not any(rule in log.rules for tier in tiers for log in tier):
        return {}, ""
    wanted = blank(outputs, target, rule, pins)
    if not any(wanted.structure in log.by_structure for tier in tiers for log in tier):
        return {}, ""
    found, why = selection.suiting(wanted, lambda rule: wanted.version, tiers)
    return (found[0].record.knobs, str(found[0])) if found else ({}, f"none; {why}")
