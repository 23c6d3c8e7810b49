"""What a compile may be asked to do differently."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from opreg.records.files import Log
from opreg.runtime.decision import Option
from opreg.runtime.views import Strides


@attrs.frozen
class Choices:
    """Departures from the default schedule, for checking and tuning.

    Attributes:
        knobs: Values by name, for every kernel that has such a knob. No log is read then.
        general: Whether to pass over every rule but the last, which takes any kernel of computes.
        scheduled: If off, kernels are plain serial loops.
        logs: Read before `OPREG_TUNING_LOGS` and the shipped logs. With None, none at all is read.
        as_written: Whether a hook's races and missing guards stay in, for a checker to find.
        tiers: All of those logs, if they have been read already.
    """

    knobs: Mapping[str, Any] = attrs.Factory(dict)
    general: bool = attrs.field(default=False, kw_only=True)
    scheduled: bool = True
    logs: tuple[Path, ...] | None = ()
    as_written: bool = False
    tiers: Sequence[list[Log]] = attrs.field(default=(), repr=False)


@attrs.frozen
class Options:
    """What to leave out of compilation, so that its results can be compared.

    Attributes:
        decisions: Values pinned for choices of structure, by name or by kind; see `Decisions`.
        tuned: More such values, in place of those that a record would give.
        strides: Those of the inputs that are not contiguous.
    """

    fuse: bool = True
    correct_layouts: bool = True
    own_schedules: bool = True
    choices: Choices = attrs.Factory(Choices)
    decisions: Mapping[str, Option] = attrs.Factory(dict)
    tuned: Mapping[str, Option] | None = None
    strides: Strides = ()
