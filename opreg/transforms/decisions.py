"""Choices of structure, which a pass declares as a schedule declares its knobs."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from opreg.ir.stages import Stage
from opreg.runtime import bound
from opreg.runtime.decision import Decision, Option

T = TypeVar("T", bound=Option)

_LANES = 16
SECOND_CACHE_BYTES, _LAST_CACHE_BYTES = 1 << 19, 1 << 24


def computing(operations: float) -> float:
    """Return the nominal seconds that one core takes for simple operations on single elements."""
    return operations / _LANES / bound.INSTRUCTIONS


def storing(nbytes: int) -> float:
    """Return the nominal seconds that one core takes to write a temporary and read it back."""
    rate = bound.LAST_CACHE if nbytes <= _LAST_CACHE_BYTES else bound.MEMORY
    return 2 * nbytes / (bound.SECOND_CACHE if nbytes <= SECOND_CACHE_BYTES else rate)


class Decisions:
    """The decisions of one compile, in the order that they are `made`.

    `chosen` has a user's pins, which override `tuned` values, which override defaults. A key is one
    decision's name, or a kind, which stands for all of that kind that have the value as an option.
    A value that is no option is passed over, since it may be meant for another program.
    """

    def __init__(
        self, chosen: Mapping[str, Any] | None = None, tuned: Mapping[str, Any] | None = None
    ) -> None:
        self.made: list[Decision] = []
        self.departures: list[Decision] = []  # those that are not as their defaults would be
        self.settings: list[Decision] = []  # the knobs that were pinned or tuned
        self.chosen, self.tuned = chosen or {}, tuned or {}
        self._counts: collections.Counter[str] = collections.Counter()

    def asks(self, kind: str, value: Option, subject: Stage | None = None) -> bool:
        """Say whether the next decision about `subject`, or all of a kind, are to take `value`."""
        name = kind if subject is None else self._name(kind, subject)
        return next(iter(self._wanted(kind, name)), (None,))[0] == value

    def choose(
        self,
        kind: str,
        subject: Stage,
        options: Sequence[T],
        default: T,
        why: str = "",
        *,
        costs: Sequence[float] = (),
        beside: Iterable[Stage] = (),
    ) -> T:
        """Declare a choice about `subject`, and return its value. Every option must be correct.

        Args:
            costs: The seconds that each option should take, by which the tuner ranks them.
            beside: Other stages whose kernels it changes.
        """
        assert default in options
        name = self._name(kind, subject)
        self._counts[f"{kind}:{subject.name}"] += 1
        offered = (pair for pair in self._wanted(kind, name) if pair[0] in options)
        wanted, source = next(offered, (default, "default"))
        value = options[options.index(wanted)]
        names = tuple(dict.fromkeys(stage.name for stage in (subject, *beside)))
        self.made.append(Decision(name, tuple(options), value, source, why, tuple(costs), names))
        self.departures += self.made[-1:] * (value != default)
        return value

    def knobs(self, subject: Stage) -> tuple[str, dict[str, Any]]:
        """Return what follows a knob's name in the kernel ending with `subject`, and its pins."""
        suffix = self._name("", subject)
        self._counts[f":{subject.name}"] += 1
        return suffix, {
            key.removesuffix(suffix): value
            for key, value in self.chosen.items()
            if key.endswith(suffix) and all(key != decision.name for decision in self.made)
        }

    def passed_over(self) -> list[str]:
        """Return each tuned `name=value` that no decision so far has offered."""
        return [
            f"{key}={value!r}"
            for key, value in self.tuned.items()
            if not any(key in (d.name, d.kind) and value in d.options for d in self.made)
        ]

    def _name(self, kind: str, subject: Stage) -> str:
        name = f"{kind}:{subject.name}"
        return f"{name}#{self._counts[name] + 1}" if self._counts[name] else name

    def _wanted(self, kind: str, name: str) -> list[tuple[Any, str]]:
        sources = {"chosen": self.chosen, "tuned": self.tuned}
        return [
            (v[key], source) for source, v in sources.items() for key in (name, kind) if key in v
        ]
