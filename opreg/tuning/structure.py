"""The search for one program's decisions on one kind of device."""

from __future__ import annotations

import time
from collections.abc import Sequence

import attrs

from opreg.records.record import Record, knob_key
from opreg.tuning.descent import Descent
from opreg.tuning.job import Decided, Subject
from opreg.tuning.space import from_knobs, to_knobs
from opreg.tuning.task import Request, Task
from opreg.tuning.trials import Outcome
from opreg.tuning.verdicts import lead


class StructureTask(Task):
    """A search whose every trial is a whole program, timed in turns with the best so far."""

    finalists = 2

    def __init__(self, subject: Subject, own: Sequence[Record], others: Sequence[Record]) -> None:
        super().__init__(subject, own, others)
        self._descent: Descent | None = None
        self._wall = 0.0

    @property
    def decided(self) -> Decided:
        """The winner's decisions."""
        return tuple(sorted(from_knobs(self.winner.knobs if self.winner else {}).items()))

    @property
    def final_cost(self) -> float:
        return super().final_cost + self._wall  # the next trial too, which may be long

    def baseline(self) -> Request:
        def finish(outcome: Outcome) -> list[Record]:
            if outcome.profile is not None and outcome.profile.kernels:
                earlier = sorted((r for r in self.tried if r.seconds), key=lambda r: r.seconds or 0)
                failed = {knob_key(r.knobs) for r in self.tried if r.error}
                starts = [
                    r.knobs for r in (*earlier[:1], *self.like) if knob_key(r.knobs) not in failed
                ]
                distinct = {knob_key(knobs): from_knobs(knobs) for knobs in starts}
                known = [from_knobs(record.knobs) for record in self.tried]
                self._descent = Descent(outcome.profile, distinct.values(), known)
            return self._baseline({}, outcome)

        return Request(("structure", self.subject.place, {}, None), finish, self)

    def trial(self) -> Request | None:
        descent = self._descent
        if descent is None or (move := descent.ask()) is None:
            return None
        start, best, knobs = time.monotonic(), descent.best, to_knobs(move.values)

        def finish(outcome: Outcome) -> list[Record]:
            self._wall = time.monotonic() - start
            noise = lead(*outcome.rounds)[1] if outcome.rounds else 0.0
            seconds = descent.tell(move, best, outcome.profile, outcome.rival, noise)
            if any(knob_key(record.knobs) == knob_key(knobs) for record in self.tried):
                return []  # an earlier run's best, from which this one goes on
            if descent.best.values is not move.values and best.values:
                self.barred.add(knob_key(knobs))  # its lead over that, if any, was noise
            status = "failed" if outcome.error else "trial"
            return [self._record(status, knobs, attrs.evolve(outcome, seconds=seconds))]

        return Request(("structure", self.subject.place, move.values, best.values), finish, self)
