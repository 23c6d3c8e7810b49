"""What the searches for knobs and for structure share: their records, and their finals."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from opreg.records import selection
from opreg.records.record import Record, knob_key, standing
from opreg.tuning import trials
from opreg.tuning.job import Subject
from opreg.tuning.space import from_knobs
from opreg.tuning.trials import Outcome
from opreg.tuning.verdicts import judged, measured

_STARTS = 3
_DECLINE_COST = 0.1  # of a trial; nothing is built


@attrs.frozen(eq=False)
class Request:
    """A call of `Trials`, what turns its outcome into new records, and the seconds left for it."""

    call: tuple[Any, ...]
    finish: Callable[[Outcome], list[Record]]
    task: Task | None = None
    within: float = math.inf


class Task(abc.ABC):
    """One search.

    Attributes:
        records: All of this search's, from earlier runs too.
        default: The default's outcome in this run, once it is known.
        resumed: How many trials earlier runs made.
        running: The requests that are out.
        like: The winners for the nearest shapes, which are tried first.
        barred: The candidates that are not worth a place in the final.
    """

    finalists = 3

    def __init__(self, subject: Subject, own: Sequence[Record], others: Sequence[Record]) -> None:
        blank = subject.blank
        self.subject, self.running = subject, 0
        self.records = [record for record in own if record.task == blank.task]
        self.resumed = len(self.tried)
        self.default: Outcome | None = None
        like = [
            r
            for r in (*own, *others)
            if r.status == "winner"
            and r.knobs
            and (r.rule, r.version) == (blank.rule, blank.version)
        ]
        like.sort(key=lambda r: (r.family != blank.family, selection.distance(blank, r), -r.gain))
        self.like = like[:_STARTS]
        self.barred: set[str] = set()
        self._finals: list[list[dict[str, Any]]] | None = None

    @property
    def tried(self) -> list[Record]:
        return [record for record in self.records if record.status in ("trial", "failed")]

    @property
    def spent(self) -> float:
        """The trials that count against the budget."""
        declined = sum((r.error or "").startswith(trials.DECLINED) for r in self.tried)
        return len(self.tried) - declined * (1 - _DECLINE_COST)

    @property
    def best(self) -> float | None:
        times = [r.seconds for r in self.tried] + [self.default.seconds if self.default else None]
        return min(filter(None, times), default=None)

    @property
    def urgency(self) -> float:
        """Trials go to kernels in proportion to the time that they take."""
        return (self.best or math.inf) * self.subject.count / (1 + self.spent + self.running)

    @property
    def winner(self) -> Record | None:
        return next(iter(standing(self.records)), None)

    @property
    def is_settled(self) -> bool:
        """Whether more trials could gain nothing."""
        return False

    @abc.abstractmethod
    def baseline(self) -> Request:
        """Return the timing of the default, which comes first."""

    @abc.abstractmethod
    def trial(self) -> Request | None:
        """Return the next step of the search, or None if there is none for now."""

    def _baseline(self, knobs: dict[str, Any], outcome: Outcome) -> list[Record]:
        self.default = outcome
        if any(record.status == "default" for record in self.records):
            return []
        return [self._record("default", knobs, outcome)]

    def _judged(self, records: list[Record]) -> list[Record]:
        """Return which records of a final to write now."""
        return records

    def _record(self, status: Any, knobs: dict[str, Any], outcome: Outcome) -> Record:
        return measured(
            self.subject.blank, status, knobs, seconds=outcome.seconds, error=outcome.error
        )

    def _finalists(self) -> list[dict[str, Any]] | None:
        """Return the knobs to time beside the default, or None if nothing is left to decide."""
        decided = max((r.time for r in self.records if r.is_final), default=-1)
        if self.default is None:
            return None
        if all(record.time <= decided for record in self.tried):
            return [] if self.is_settled and self.subject.default and decided < 0 else None
        barred = self.barred | {knob_key(r.knobs) for r in self.records if r.status == "failed"}
        usual = self.default.seconds or math.inf
        fastest = sorted(
            (
                r
                for r in self.tried
                if r.seconds and r.seconds < usual and knob_key(r.knobs) not in barred
            ),
            key=lambda record: record.seconds or 0,
        )
        entries = [*standing(self.records), *fastest[: self.finalists]]
        return list({knob_key(r.knobs): r.knobs for r in entries if r.knobs}.values())

    @property
    def final_cost(self) -> float:
        """Roughly how many seconds the final will take."""
        finalists = self._finalists()
        if not finalists or self.default is None:
            return 0.0
        return trials.duration([self.default.seconds or 0.0, *[self.best or 0.0] * len(finalists)])

    def final(self) -> Request | None:
        """Return the next timing of finalists, or None once the winner is known."""
        if self._finals is None:
            finalists = self._finalists()
            self._finals = [] if finalists is None else [finalists]
        if not self._finals or self.default is None:
            return None
        entries, usual = self._finals.pop(), self.default.seconds
        if not (entries or usual):
            return None

        def finish(outcome: Outcome) -> list[Record]:
            if outcome.error is None:
                rounds = outcome.rounds if usual else ((), *outcome.rounds)
                pairs = list(zip(entries, rounds[1:], strict=True))
                # One that has become the same binary as another must not go on standing.
                same = [self._record("finalist", k, Outcome()) for k, times in pairs if not times]
                timed = [pair for pair in pairs if pair[1]]
                return [*same, *self._judged(judged(self.subject.blank, rounds[0], timed))]
            if len(entries) > 1:  # one of them is at fault, so each meets the default alone
                self._finals = [[knobs] for knobs in entries]
                return []
            if entries and usual and not self._finals and self.winner is None:
                self._finals = [[]]
            return [self._record("failed", knobs, outcome) for knobs in entries]

        candidates = [*[{}] * bool(usual), *map(from_knobs, entries)]
        call = ("final", self.subject.place, candidates, usual or self.best or 1.0)
        return Request(call, finish, self)
