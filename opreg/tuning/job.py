"""What to tune, and the names by which a tuner and its workers speak of the parts of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from opreg.errors import OpregError
from opreg.records.record import Record
from opreg.target import Target
from opreg.tuning.space import Route

Decided = tuple[tuple[str, str], ...]  # the items of `Values`, in order
Part = Literal["call", "pair", "forward", "backward"]


class TuningError(OpregError, RuntimeError):
    """Tuning cannot go on."""


@attrs.frozen(eq=False)
class Job:
    """What to tune. The leaves of `arguments` are Specs, NumPy arrays and numbers.

    Attributes:
        pins: The decisions that the search leaves alone.
        start: Decisions that stand in for the defaults, to see what a search makes of bad ones.
    """

    fn: Callable[..., Any]
    arguments: tuple[Any, ...]
    target: Target
    timeout: float = 10.0
    pins: Mapping[str, Any] = attrs.Factory(dict)
    start: Mapping[str, Any] = attrs.Factory(dict)


@attrs.frozen
class Place:
    """A program of a job, or with a `step`, one of its kernels.

    Attributes:
        part: The function's `call`. For a gradient there are also the `forward` and `backward`
            passes that a framework runs, and the `pair` of them, whose decisions are what to save.
        residuals: The decisions that the pair has settled on.
        decisions: Those that this program has.
    """

    part: Part = "call"
    residuals: Decided = ()
    decisions: Decided = ()
    step: int | None = None

    @property
    def program(self) -> Place:
        return attrs.evolve(self, step=None)


@attrs.frozen(eq=False)
class Subject:
    """A kernel to tune, which is first run at `place` and `count` times in all; or a program.

    Attributes:
        bound: The least seconds that the machine's model allows it, if there is a model.
    """

    blank: Record
    place: Place
    count: int = 1
    default: Route = ()
    work: int = 0
    bound: float | None = None


@attrs.frozen(eq=False)
class Survey:
    """A program, with its distinct kernels.

    Attributes:
        free: Whether it has any decision to search.
        trains: Whether it is a gradient, and so has a pair.
        idle: The pins that have no effect on it, and why.
    """

    whole: Subject
    kernels: tuple[Subject, ...]
    free: bool
    trains: bool = False
    idle: Mapping[str, str] = attrs.Factory(dict)
