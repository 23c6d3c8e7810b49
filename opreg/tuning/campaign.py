"""The order of the searches on one kind of device: what to save, then structure, then knobs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import attrs

from opreg.records import files
from opreg.records.record import Record
from opreg.tuning import trials
from opreg.tuning.job import Place, Survey
from opreg.tuning.knobs import KnobTask
from opreg.tuning.structure import StructureTask
from opreg.tuning.task import Request, Task
from opreg.tuning.trials import Outcome
from opreg.tuning.verdicts import lead

# The shares of the seconds, and of the trials, that may have gone by the end of each search.
_RESIDUALS, _STRUCTURE, _ALL = (0.25, 0.2), (0.7, 0.5), (1.0, 1.0)
_GRACE = 1.0  # the seconds for which a trial may go on once the time is up

Requests = Iterator[Request | None]  # None waits for a request that is out


@attrs.frozen
class Budget:
    """`trials` for each kind of device, counting those in the log; `seconds` from `start`."""

    trials: int | None
    seconds: float | None
    start: float = attrs.Factory(time.monotonic)

    def seconds_left(self, share: float = 1.0) -> float:
        return share * (self.seconds or math.inf) - (time.monotonic() - self.start)


class Campaign:
    """Yields requests, and goes on as they finish.

    Attributes:
        programs: The searches for structure, and `kernels` those for knobs.
        surveys: Each program as its structure came to be.
        gains: By how much the winning knobs speed up each program, where that has been timed.
    """

    def __init__(
        self,
        first: Survey,
        own: Sequence[files.Log],
        others: Sequence[files.Log],
        budget: Budget,
        seed: int,
    ) -> None:
        self._own, self._others, self._budget, self._seed = own, others, budget, seed
        self.programs: list[StructureTask] = []
        self.kernels: list[KnobTask] = []
        self.surveys = [first]
        self.gains: dict[str, float] = {}
        self.searching = True
        self.requests = self._requests(first)

    @property
    def tasks(self) -> list[Task]:
        return [*self.programs, *self.kernels]

    def _requests(self, first: Survey) -> Requests:
        if first.trains:
            pair = yield from self._surveyed([Place("pair")])
            found = yield from self._structures(pair, _RESIDUALS)
            saved = found[0].decided if found else ()
            passes = [Place("forward", saved), Place("backward", saved)]
            more = yield from self._surveyed(passes if pair else [])
            # With nothing saved, the backward pass is often the very function.
            self.surveys += [s for s in more if s.whole.blank.task != first.whole.blank.task]
        found = yield from self._structures(self.surveys, _STRUCTURE)
        moved = [attrs.evolve(t.subject.place, decisions=t.decided) for t in found if t.decided]
        again = {s.whole.place.part: s for s in (yield from self._surveyed(moved))}
        self.surveys = [again.get(survey.whole.place.part, survey) for survey in self.surveys]
        subjects = [subject for survey in self.surveys for subject in survey.kernels]
        distinct = {subject.blank.task: subject for subject in reversed(subjects)}
        self.kernels = [
            KnobTask(s, *self._like(s.blank), self._seed) for s in reversed(distinct.values())
        ]
        yield from self._search(self.kernels, _ALL)
        for survey in self.surveys:
            yield from self._confirmed(survey)

    def _like(self, blank: Record) -> tuple[list[Record], list[Record]]:
        own, others = (
            [log.records[k] for log in logs for k in log.by_structure.get(blank.structure, ())]
            for logs in (self._own, self._others)
        )
        return own, others

    def _surveyed(self, places: Sequence[Place]) -> Generator[Request | None, None, list[Survey]]:
        """Return the surveys of those programs that compile."""
        found: list[Survey] = []

        def finish(outcome: Outcome) -> list[Record]:
            found.extend(filter(None, [outcome.survey]))
            return []

        for place in places:
            yield from _awaited(("survey", place), finish)
        return found

    def _structures(
        self, surveys: Sequence[Survey], shares: tuple[float, float]
    ) -> Generator[Request | None, None, list[StructureTask]]:
        tasks = [StructureTask(s.whole, *self._like(s.whole.blank)) for s in surveys if s.free]
        self.programs += tasks
        yield from self._search(tasks, shares)
        return tasks

    def _search(self, tasks: Sequence[Task], shares: tuple[float, float]) -> Requests:
        """Time the defaults, share out trials until the budget's `shares` are gone, and decide."""
        budget = self._budget
        allowed = math.inf if budget.trials is None else budget.trials * shares[1]
        for count, task in enumerate(sorted(tasks, key=lambda task: -task.subject.work)):
            if budget.seconds_left() > 0 or not count:
                yield task.baseline()
        while True:
            running = sum(task.running for task in tasks)
            spent = sum(task.spent for task in self.tasks) + running
            # However late it is, one trial is made, so that running again always gets somewhere.
            first = not running and all(len(task.tried) == task.resumed for task in self.tasks)
            in_time = budget.seconds_left(shares[0]) > self.closing_cost(tasks) or first
            ready = [task for task in tasks if task.default is not None]
            ready.sort(key=lambda task: -task.urgency)
            wanted = (task.trial() for task in ready if in_time and spent + 1 <= allowed + 1e-9)
            if (request := next(filter(None, wanted), None)) is None and not running:
                break
            if request and not first:
                request = attrs.evolve(request, within=budget.seconds_left() + _GRACE)
            yield request
        self.searching = shares != _ALL
        while True:
            finals = (task.final() for task in tasks if not task.running)
            request = next(filter(None, finals), None)
            if request is None and not any(task.running for task in tasks):
                return
            yield request

    def closing_cost(self, tasks: Sequence[Task]) -> float:
        """Return roughly how many seconds it would take to decide these searches now."""
        kernels = sum((t.best or 0) * t.subject.count for t in tasks if isinstance(t, KnobTask))
        finals = sum(task.final_cost for task in tasks)
        return finals + (trials.duration([kernels] * 2) if finals and kernels else 0)

    def _confirmed(self, survey: Survey) -> Requests:
        """Time a program with its new knobs and without, and keep those whose gain holds there."""
        steps = {subject.blank.task: subject.place.step for subject in survey.kernels}
        tasks = [task for task in self.kernels if task.subject.blank.task in steps]
        winners = [r for task in tasks for r in (task.unconfirmed or task.records) if r.is_final]
        if not any(record.status == "winner" and record.knobs for record in winners):
            return
        place = survey.whole.place

        def finish(outcome: Outcome) -> list[Record]:
            before, after = outcome.rival, outcome.profile
            if before is None or after is None:  # as where a default does not work
                return [record for task in tasks for record in task.confirm(True)]
            gain, noise = lead(*outcome.rounds)
            pairs = list(zip(before.kernels, after.kernels, strict=True))
            records, dropped = [], set()
            for task in tasks:
                old, new = pairs[steps[task.subject.blank.task] or 0]
                holds = new.seconds < old.seconds and gain > 1 - noise
                if task.unconfirmed and not holds:
                    dropped.add(old.key)
                records += task.confirm(holds)
            kept = [old if old.key in (new.key, *dropped) else new for old, new in pairs]
            self.gains[place.part] = before.seconds / sum(kernel.seconds for kernel in kept)
            return records

        yield from _awaited(("confirm", place, winners), finish)


def _awaited(call: tuple[Any, ...], finish: Callable[[Outcome], list[Record]]) -> Requests:
    """Yield one request, and wait until it has finished."""
    done: list[Outcome] = []

    def finished(outcome: Outcome) -> list[Record]:
        done.append(outcome)
        return finish(outcome)

    yield Request(call, finished)
    while not done:
        yield None
