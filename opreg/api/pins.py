"""The `decisions=` of `compile`, `jit` and `tune`."""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from opreg.errors import AttrError, ScheduleError, suggestion
from opreg.runtime.decision import Decision
from opreg.runtime.executable import Executable

Pins: TypeAlias = "Mapping[str, Any] | None"

_OF_PAIRS = "residual"  # only a call under PyTorch's autograd makes these


def checked(decisions: Pins) -> dict[str, Any]:
    """Return a copy of `decisions`, as plain data."""
    if decisions is None:
        return {}
    try:
        if isinstance(decisions, Mapping) and all(isinstance(key, str) for key in decisions):
            plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in decisions.items()}
            return dict(json.loads(json.dumps(plain, allow_nan=False)))
    except (TypeError, ValueError):
        pass
    raise AttrError(
        f"decisions= takes a dict of names and plain values, as explain() prints; got {decisions!r}"
    )


def misfits(pins: Mapping[str, Any], made: Iterable[Decision]) -> dict[str, str]:
    """Return the pins whose decisions were made but could not take their values, and why."""
    return {
        d.name: f"takes one of {d.options}; got {pins[d.name]!r}"
        for d in made
        if d.name in pins and (d.source, d.value) != ("chosen", pins[d.name])
    }


def strays(pins: Mapping[str, Any], executable: Executable) -> dict[str, str]:
    """Return the pins that name nothing that `executable` has, and why.

    One decision may leave another moot, so a pin counts as long as its stage and value are known.
    """
    made, found = executable.decisions, {}
    stored = {stage for kernel in executable.kernels for stage in kernel.stages}
    known = stored.union(*[decision.stages for decision in made])
    for key, value in pins.items():
        kind, _, stage = key.partition(":")
        options = [option for d in made if d.kind == kind for option in d.options]
        if kind == _OF_PAIRS or any(key == d.name for d in made):
            continue
        if (kind, value) == ("inline", "inlined") and stage in stored:
            found[key] = "names a stage that must be stored, as a result or a reduction must"
        elif not options or (stage and stage.partition("#")[0] not in known):
            names = [name for d in made for name in (d.name, d.kind)]
            found[key] = f"names no decision{suggestion(key, names)}"
        elif value not in options:
            found[key] = f"cannot take {value!r}{suggestion(str(value), map(str, options))}"
    return found


def warn(program: str, reasons: Mapping[str, str]) -> None:
    """Say that these pins have no effect."""
    for key, why in reasons.items():
        warnings.warn(f"{program}: the pin {key!r} has no effect: it {why}", stacklevel=3)


def heeded(pins: Mapping[str, Any], executable: Executable, own: Collection[str]) -> Executable:
    """Return `executable`, with a warning for each idle pin.

    The pins `own` were given for this very program, so a wrong value among them is an error,
    unless a record may have changed the options.
    """
    name, unfit = executable.program.name, misfits(pins, executable.decisions)
    if all(decision.source != "tuned" for decision in executable.decisions):
        for key in filter(own.__contains__, unfit):
            raise ScheduleError(f"{name}: {key!r} {unfit[key]}")
    warn(name, unfit | strays(pins, executable))
    return executable
