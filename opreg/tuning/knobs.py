"""The search for one kernel's knob values on one kind of device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from opreg.records.record import Record, knob_key
from opreg.tuning.job import Subject
from opreg.tuning.search import Search
from opreg.tuning.space import from_knobs, to_knobs, values_of
from opreg.tuning.task import Request, Task
from opreg.tuning.trials import Outcome
from opreg.tuning.verdicts import is_at_bound


class KnobTask(Task):
    """A search whose trials run the kernel alone.

    Attributes:
        unconfirmed: The records of a final whose winner has yet to be timed in its program.
    """

    def __init__(
        self, subject: Subject, own: Sequence[Record], others: Sequence[Record], seed: int
    ) -> None:
        super().__init__(subject, own, others)
        self._search = Search([from_knobs(record.knobs) for record in self.like], seed)
        self._replays = [r for r in self.tried if r.knobs]
        self._timed: dict[str, float] = {}
        self.unconfirmed: list[Record] = []

    @property
    def is_settled(self) -> bool:
        return is_at_bound(self.best, self.subject.bound)

    def baseline(self) -> Request:
        def finish(outcome: Outcome) -> list[Record]:
            self._tell(attrs.evolve(outcome, route=self.subject.default))
            return self._baseline(to_knobs(values_of(self.subject.default)), outcome)

        return Request(("trial", self.subject.place, {}, None, {}), finish, self)

    def trial(self) -> Request | None:
        if self.is_settled:
            return None
        if self._replays:
            return self._replay(self._replays.pop(0))
        if (values := self._search.ask()) is None:
            return None

        def finish(outcome: Outcome) -> list[Record]:
            knobs = to_knobs(values_of(outcome.route) or values)
            if outcome.binary in self._timed:
                self.barred.add(knob_key(knobs))
            self._tell(outcome)
            return [self._record("failed" if outcome.error else "trial", knobs, outcome)]

        call: Any = ("trial", self.subject.place, values, self.best, dict(self._timed))
        return Request(call, finish, self)

    def _replay(self, record: Record) -> Request:
        values = from_knobs(record.knobs)

        def finish(outcome: Outcome) -> list[Record]:
            if values_of(outcome.route) == values:
                self._search.tell(outcome.route, record.seconds)
            return []

        return Request(("replay", self.subject.place, values), finish, self)

    def _tell(self, outcome: Outcome) -> None:
        if outcome.binary and outcome.seconds:
            self._timed[outcome.binary] = outcome.seconds
        self._search.tell(outcome.route, outcome.seconds)

    def _judged(self, records: list[Record]) -> list[Record]:
        if not any(r.status == "winner" and r.knobs and r.default_seconds for r in records):
            return records
        self.unconfirmed += records
        return []

    def confirm(self, holds: bool) -> list[Record]:
        """Return the records of the final, in which the default wins unless the gain `holds`."""
        records, self.unconfirmed = self.unconfirmed, []
        if holds:
            return records
        return [attrs.evolve(r, status="finalist" if r.knobs else "winner") for r in records]
