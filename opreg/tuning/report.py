"""What tuning found: each kernel's default against its winner."""

from __future__ import annotations

import collections
import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from opreg.records.record import RESIDUALS, STRUCTURE, Record, standing
from opreg.timing import duration
from opreg.tuning.campaign import Campaign
from opreg.tuning.task import Task
from opreg.tuning.trials import DECLINED
from opreg.tuning.verdicts import is_at_bound

HEADER = (
    "kernel",
    "loops",
    "rule",
    "device",
    "trials",
    "default",
    "tuned",
    "gain",
    "bound",
    "knobs",
)
_PARTS = {
    "call": "the function",
    "pair": "the training step",
    "forward": "the forward pass",
    "backward": "the backward pass",
}
_SHOWN_DECISIONS, _SHOWN_LOOPS = 4, 6
_SHOWN_FAILURES = 3
_WIDEST_NAME = 60


@attrs.frozen
class KernelResult:
    """One kernel, or program, on one kind of device. Times are in seconds, or None.

    Attributes:
        calls: How many times the function runs this kernel.
        knobs: The winner's values; empty if nothing beat the default.
        decided: Whether finalists have been timed, so that compiling will use the result.
        failures: How many candidates failed for each reason.
        bound_seconds: The least that its memory and its arithmetic allow, by the machine's model.
    """

    operators: str
    loops: tuple[int, ...]
    rule: str
    device: str
    threads: int
    calls: int
    trials: int
    default_seconds: float | None
    seconds: float | None
    knobs: Mapping[str, Any]
    decided: bool
    failures: Mapping[str, int]
    bound_seconds: float | None = None

    @classmethod
    def of(cls, blank: Record, records: Sequence[Record], calls: int = 1) -> KernelResult:
        winner = next(iter(standing(list(records))), None)
        usual = next((r.seconds for r in reversed(records) if r.status == "default"), None)
        errors = [r.error for r in records if r.error and not r.error.startswith(DECLINED)]
        return cls(
            *(blank.operators, blank.loops, blank.rule, blank.device, blank.threads, calls),
            trials=sum(record.status in ("trial", "failed") for record in records),
            default_seconds=winner.default_seconds if winner else usual,
            seconds=winner.seconds if winner else usual,
            knobs=winner.knobs if winner else {},
            decided=winner is not None,
            failures=dict(collections.Counter(errors).most_common()),
        )

    def row(self) -> list[str]:
        values = [f"{name}={json.dumps(value)}" for name, value in self.knobs.items()]
        if whole := self.rule in (STRUCTURE, RESIDUALS):
            more = len(values) - _SHOWN_DECISIONS
            values[_SHOWN_DECISIONS:] = [f"and {more} more"] * (more > 0)
        knobs, least = " ".join(values), self.bound_seconds
        settled = self.decided or (self.seconds is not None and not self.trials)
        return [
            textwrap.shorten(self.operators, _WIDEST_NAME, placeholder=" ...")
            + f" (x{self.calls})" * (self.calls > 1),
            ""
            if whole
            else "x".join(map(str, self.loops[:_SHOWN_LOOPS]))
            + "..." * (len(self.loops) > _SHOWN_LOOPS),
            self.rule,
            self.device + f", {self.threads} thread{'s' * (self.threads > 1)}" * (self.threads > 0),
            str(self.trials),
            *_times(self.default_seconds, self.seconds),
            f"{self.seconds / least:.1f}x" if self.seconds and least else "-",
            knobs or ("default" if settled else "unfinished"),
        ]


def _times(default: float | None, tuned: float | None) -> list[str]:
    gain = f"{default / tuned:.2f}x" if default and tuned else "-"
    return [*[duration(seconds) if seconds else "-" for seconds in (default, tuned)], gain]


@attrs.frozen(repr=False)
class TuningReport:
    """The result of `opreg.tune`. It prints as a table. `elapsed` is in seconds.

    Attributes:
        structures: The searches for the decisions of whole programs, which are their `knobs`.
        default_seconds: The function's time with the defaults, and `seconds` tuned.
    """

    kernels: tuple[KernelResult, ...]
    log: Path
    elapsed: float
    structures: tuple[KernelResult, ...]
    default_seconds: float
    seconds: float

    @classmethod
    def of(cls, campaigns: Sequence[Campaign], log: Path, elapsed: float) -> TuningReport:
        kernels = tuple(_result(task) for campaign in campaigns for task in campaign.kernels)
        structures = tuple(_result(task) for campaign in campaigns for task in campaign.programs)
        default, tuned = map(sum, zip(*map(_totals, campaigns), strict=True))
        return cls(kernels, log, elapsed, structures, default, tuned)

    @property
    def trials(self) -> int:
        """The trials in the log for this function, from earlier runs too."""
        return sum(search.trials for search in (*self.structures, *self.kernels))

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self) | {"trials": self.trials, "log": str(self.log)}

    def __str__(self) -> str:
        searches = (*self.structures, *self.kernels)
        rows = [list(HEADER), *[search.row() for search in searches]]
        if len(searches) > 1:
            total = _times(self.default_seconds, self.seconds)
            rows.append(["all", "", "", "", str(self.trials), *total, "", ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        for search in searches:
            failures = list(search.failures.items())
            lines += [
                f"{search.operators}: {n} failed: {why}" for why, n in failures[:_SHOWN_FAILURES]
            ]
            if more := sum(n for _, n in failures[_SHOWN_FAILURES:]):
                lines.append(f"{search.operators}: {more} more failed")
        if self.kernels and all(is_at_bound(k.seconds, k.bound_seconds) for k in self.kernels):
            lines.append("every kernel is at its bound, so other knobs could gain little")
        return "\n".join([*lines, f"{self.elapsed:.1f} s; the records are in {self.log}"])

    def __repr__(self) -> str:
        default, tuned, _ = _times(self.default_seconds, self.seconds)
        return f"<tuned from {default} to {tuned} in {self.trials} trials>"


def _result(task: Task) -> KernelResult:
    subject = task.subject
    result = KernelResult.of(subject.blank, task.records, subject.count)
    if subject.blank.is_whole:
        return attrs.evolve(result, operators=_PARTS[subject.place.part])
    return attrs.evolve(result, bound_seconds=subject.bound)


def _totals(campaign: Campaign) -> tuple[float, float]:
    """Return the function's time before and after: as a whole if it was timed so, else in parts."""
    whole = next((_result(t) for t in campaign.programs if t.subject.place.part == "call"), None)
    if whole and whole.seconds and whole.default_seconds:
        return whole.default_seconds, whole.seconds / campaign.gains.get("call", 1)
    kernels = [_result(task) for task in campaign.kernels if task.subject.place.part == "call"]
    default = sum((k.default_seconds or k.seconds or 0) * k.calls for k in kernels)
    return default, sum((k.seconds or 0) * k.calls for k in kernels)
