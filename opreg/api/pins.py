"""The `decisions=` of `compile`, `jit` and `tune`."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

from opreg.errors import AttrError, suggestion
from opreg.runtime.executable import Executable

Pins: TypeAlias = "Mapping[str, Any] | None"

_OF_PAIRS = "residual"  # only a call under PyTorch's autograd makes these


def checked(decisions: Pins) -> dict[str, Any]:
    """Return a copy of `decisions`, as plain data."""
    if decisions is None:
        return {}
    try:
        if isinstance(decisions, Mapping) and all(isinstance(key, str) for key in decisions):
            return dict(json.loads(json.dumps(dict(decisions), allow_nan=False)))
    except (TypeError, ValueError):
        pass
    raise AttrError(
        f"decisions= takes a dict of names and plain values, as explain() prints; got {decisions!r}"
    )


def heeded(pins: Mapping[str, Any], executable: Executable) -> Executable:
    """Return `executable`, with a warning if some of `pins` name nothing that it has.

    One decision may leave another moot, so a pin counts as long as its stage is known.
    """
    made = executable.decisions
    known = {stage for decision in made for stage in decision.stages}
    known.update(stage for kernel in executable.kernels for stage in kernel.stages)
    for key, value in pins.items():
        kind, _, stage = key.partition(":")
        options = [option for d in made if d.kind == kind for option in d.options]
        if kind == _OF_PAIRS or (stage.partition("#")[0] in known and options):
            continue
        if not stage and options and value not in options:
            why = f"no such decision takes {value!r}{suggestion(str(value), map(str, options))}"
        elif not any(key in (d.name, d.kind) for d in made):
            names = [name for d in made for name in (d.name, d.kind)]
            why = f"there is no such decision{suggestion(key, names)}"
        else:
            continue
        message = f"{executable.program.name}: {key!r} is pinned to no effect: {why}"
        warnings.warn(message, stacklevel=3)
    return executable
