"""What a worker process does: build a candidate, check its answer, and time it."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from opreg.errors import BoundsError, ScheduleError
from opreg.records.record import Record
from opreg.schedules.context import Declined
from opreg.tuning import candidates
from opreg.tuning.job import Place, Survey, TuningError
from opreg.tuning.profiles import Profile
from opreg.tuning.programs import Programs
from opreg.tuning.space import Declaration, Route, Values
from opreg.tuning.verdicts import lead

ROUNDS = 11
TURN = 0.008  # seconds for each finalist in each round
DECLINED = "declined: "

_TRIAL, _STRUCTURE_TRIAL = 0.02, 0.05
_FINAL = 0.4  # seconds for each finalist, beyond which it gets fewer rounds
_FEWEST_ROUNDS = 3
_PATIENCE, _FAIR_LEAD = 3, 1.05  # such a lead gets up to so many times the rounds to show itself
_SHORTEST_SAMPLE = 1e-4
_CLEARLY_SLOW = 2
_HOPELESS = 50
_SETTING_UP = 10  # making the data and the reference may take this many time limits
_KEPT_BYTES = 1 << 30
_KERNELS_IN_A_LIMIT = 8

D = TypeVar("D", candidates.Answers, candidates.Operands)


@attrs.frozen
class Outcome:
    """The end of a request.

    Attributes:
        route: The knobs that were declared before it ended.
        binary: A digest of the code, if it was built.
        rounds: Where candidates take turns, one's times; none for a repeated binary.
        profile: Of a whole program, and `rival` of the one that it took turns with.
        spoilt: The process may be damaged, and must not be used again.
        late: The run's time was up before it ended, so it says nothing of the candidate.
    """

    route: Route = ()
    seconds: float | None = None
    binary: str | None = None
    error: str | None = None
    rounds: tuple[tuple[float, ...], ...] = ()
    profile: Profile | None = None
    rival: Profile | None = None
    survey: Survey | None = None
    spoilt: bool = False
    late: bool = False


class _Replayed(BaseException):
    """Stops a schedule, whatever it catches, before the step that may have crashed it."""


class Trials:
    """Serves requests. `notify` hears of each knob, and of each new time limit."""

    def __init__(self, programs: Programs, notify: Callable[[Any], None]) -> None:
        self._programs, self._notify = programs, notify
        self._timeout = programs.job.timeout
        self._data: dict[Place, Any] = {}
        self._held = contextlib.ExitStack()  # a GPU's memory, for the length of a request

    def serve(self, method: str, *arguments: Any) -> Outcome:
        try:
            with self._held:
                outcome: Outcome = getattr(self, method)(*arguments)
        except Declined as why:
            return Outcome(error=f"{DECLINED}{why}")
        except ScheduleError as error:
            return Outcome(error=str(error))
        except Exception as error:
            kind = "" if isinstance(error, TuningError) else f"{type(error).__name__}: "
            return Outcome(error=f"{kind}{error}", spoilt=True)
        return outcome

    def survey(self, place: Place) -> Outcome:
        self._notify(self._timeout * _SETTING_UP)
        return Outcome(survey=self._programs.survey(place))

    def replay(self, place: Place, values: Values) -> Outcome:
        """Find the knobs that an earlier trial declared, without building it again."""
        left = set(values)

        def declared(declaration: Declaration, value: str) -> None:
            self._notify((declaration, value))
            left.discard(declaration.name)
            if not left:
                raise _Replayed

        with contextlib.suppress(_Replayed):
            self._programs.workload(place.program).schedule(place.step or 0, values, declared)
        return Outcome()

    def trial(
        self, place: Place, values: Values, best: float | None, timed: Mapping[str, float]
    ) -> Outcome:
        """Try a kernel's knobs. `timed` has the time of each binary that need not run again."""
        candidate = self._kernel(place, values, lambda *choice: self._notify(choice))
        binary = candidate.binary
        if binary in timed:
            return Outcome(seconds=timed[binary], binary=binary)
        limit = self._timeout * _SETTING_UP if best is None else self._run_limit(best)
        self._notify(limit)
        clock = candidate.clock()
        first = candidate.check()
        start = time.perf_counter()
        samples = [clock(1) if first < 0.1 else first]
        if best is None or samples[0] < _CLEARLY_SLOW * best + _SHORTEST_SAMPLE:
            batch = _batch(samples[0])
            while len(samples) < 3 or time.perf_counter() - start < _TRIAL:
                samples.append(clock(batch))
        return Outcome(seconds=_typical(samples), binary=binary)

    def structure(self, place: Place, values: Values, rival: Values | None) -> Outcome:
        """Try a program's decisions, in turns with those of `rival`."""
        entries = [self._program(place, v) for v in (rival, values) if v is not None]
        self._notify(self._timeout * _SETTING_UP)
        if len(entries) == 1 or entries[0].binary != entries[1].binary:
            if rival is not None:
                self._notify(self._run_limit(_CLEARLY_SLOW * self._data[place].seconds) * 4)
            entries[-1].check()
        found, rounds = self._profiles(entries, _FEWEST_ROUNDS, _STRUCTURE_TRIAL)
        if 0.6 < found[-1].seconds / found[0].seconds < 1:  # luck does not come twice
            found, rounds = self._profiles(entries, _rounds(2 * found[0].seconds), _STRUCTURE_TRIAL)
        return Outcome(seconds=found[-1].seconds, rounds=rounds, profile=found[-1], rival=found[0])

    def confirm(self, place: Place, records: Sequence[Record]) -> Outcome:
        """Time a program that has the knobs of `records`, in turns with one that has none."""
        self._notify(self._timeout * _SETTING_UP)
        data = self._prepared(attrs.evolve(place, decisions=()))
        usual = self._programs.runs(place, data.tame)
        tuned = [attrs.evolve(usual[0], executable=self._programs.with_records(place, records))]
        entries = [candidates.Whole(runs, (), data, self._held) for runs in (usual, tuned)]
        (before, after), rounds = self._profiles(entries, _rounds(data.seconds), 2 * ROUNDS * TURN)
        return Outcome(profile=after, rival=before, rounds=rounds)

    def final(self, place: Place, offered: Sequence[Values], slowest: float) -> Outcome:
        """Time candidates in turns, between two checks of their answers."""
        distinct: dict[str, tuple[int, candidates.Candidate]] = {}
        for position, values in enumerate(offered):
            whole = place.step is None
            built = self._program(place, values) if whole else self._kernel(place, values)
            distinct.setdefault(built.binary, (position, built))
        entries = dict(distinct.values())
        clocks = [(k, entry.clock()) for k, entry in entries.items()]
        rounds: list[list[float]] = [[] for _ in offered]
        count = _rounds(slowest) if len(clocks) > 1 else _FEWEST_ROUNDS
        for number in range(count * _PATIENCE):
            if number and not number % count and not _is_open(rounds):
                break
            first = number % len(clocks)
            for k, clock in clocks[first:] + clocks[:first]:
                self._notify(2 * self._run_limit(slowest))
                if number in (0, count - 1):
                    entries[k].check()
                rounds[k].append(_turn(clock, settle=place.step is None))
        return Outcome(rounds=tuple(map(tuple, rounds)))

    def _run_limit(self, seconds: float) -> float:
        return min(self._timeout, 2 + _HOPELESS * seconds) + 10 * seconds

    def _profiles(
        self, entries: Sequence[candidates.Whole], least: int, seconds: float
    ) -> tuple[list[Profile], tuple[tuple[float, ...], ...]]:
        """Return the profiles of programs that take turns, and each one's time in each round."""
        clocks = [entry.steps() for entry in entries]
        samples: list[list[list[float]]] = [[] for _ in entries]
        start = time.perf_counter()
        while len(samples[0]) < least or time.perf_counter() - start < seconds:
            for own, clock in zip(samples, clocks, strict=True):
                times = clock()
                own.append(clock() if sum(times) < TURN else times)  # with the caches its own
            if sum(samples[-1][-1]) > _CLEARLY_SLOW * sum(samples[0][-1]) + TURN:
                break
        typical = [[_typical(times) for times in zip(*own, strict=True)] for own in samples]
        found = [entry.profile(times) for entry, times in zip(entries, typical, strict=True)]
        return found, tuple(tuple(map(sum, own)) for own in samples)

    def _kernel(
        self, place: Place, values: Values, declared: Any = lambda *choice: None
    ) -> candidates.Alone:
        data, step = self._prepared(place), place.step or 0
        workload = self._programs.workload(place.program)
        self._notify(self._timeout)
        built = workload.build(step, workload.schedule(step, values, declared))
        return candidates.Alone(*built, data, self._held)

    def _program(self, place: Place, values: Values) -> candidates.Whole:
        data = self._prepared(place)
        self._notify(self._timeout * (1 + data.kernels / _KERNELS_IN_A_LIMIT))
        place = attrs.evolve(place, decisions=tuple(sorted(values.items())))
        runs, made = self._programs.runs(place, data.tame), self._programs.decisions(place)
        return candidates.Whole(runs, made, data, self._held)

    def _prepared(self, place: Place) -> Any:
        if place not in self._data:
            self._notify(self._timeout * _SETTING_UP)
            while sum(data.nbytes for data in self._data.values()) > _KEPT_BYTES:
                del self._data[next(iter(self._data))]
            make: Any = candidates.Answers.of if place.step is None else candidates.Operands.of
            self._data[place] = _on_sound_data(functools.partial(make, self._programs, place))
        return self._data[place]


def _on_sound_data(attempt: Callable[[bool], D]) -> D:
    """Against NaN, or an index out of range, a wrong answer would not show: then use tame data."""
    with contextlib.suppress(BoundsError):
        data = attempt(False)
        if all(np.isfinite(array).all() for array in data.expected):
            return data
    try:
        return attempt(True)
    except BoundsError as error:
        raise TuningError(f"{error}; give example arrays that the function accepts") from None


def _is_open(rounds: Sequence[Sequence[float]]) -> bool:
    """Say whether noise alone keeps a fair lead over the first candidate from counting."""
    leads = [lead(rounds[0], own) for own in rounds[1:] if own]
    brief = sum(map(sum, rounds)) < _PATIENCE * _FINAL
    gain, noise = max(leads, default=(1, 0))
    return brief and _FAIR_LEAD < gain <= 1 + noise


def _rounds(slowest: float) -> int:
    return max(_FEWEST_ROUNDS, min(ROUNDS, int(_FINAL / slowest)))


def duration(times: Sequence[float]) -> float:
    """Return roughly how many seconds a final takes between candidates of these times."""
    rounds = _rounds(max(times) or 1)
    return sum(0.03 + (rounds + 2) * max(TURN + t / 2, 1.5 * t) for t in times)


def _typical(samples: Sequence[float]) -> float:
    """Other work only ever adds time, so the quicker runs rank candidates best."""
    return sorted(samples)[len(samples) // 5]


def _batch(seconds: float) -> int:
    return max(1, int(_SHORTEST_SAMPLE / max(seconds, 1e-7)))


def _turn(clock: Callable[[int], float], settle: bool) -> float:
    start = time.perf_counter()
    first = clock(1)  # which brings back the code, and what the last candidate evicted
    if settle and first < TURN / 2:  # memory of its own may need several runs to stay in cache
        clock(int(TURN / max(first, _SHORTEST_SAMPLE)))
        start = time.perf_counter()
    samples = [first] if first > 2 * TURN else []
    while not samples or time.perf_counter() - start < TURN:
        samples.append(clock(_batch(first)))
    return statistics.median(samples)
