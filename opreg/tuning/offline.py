"""Tuning on a GPU machine that has no compiler: candidates go out, and timings come back."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import attrs
import msgspec

from opreg.errors import ScheduleError
from opreg.records.files import LogError
from opreg.records.record import Record
from opreg.runtime.executable import Executable
from opreg.target import Target
from opreg.tuning.job import Place, Subject
from opreg.tuning.programs import Programs
from opreg.tuning.search import Search
from opreg.tuning.space import Declaration, Values, to_knobs, values_of
from opreg.tuning.tuner import job_of
from opreg.tuning.verdicts import judged, measured
from opreg.tuning.workload import Workload

RESULTS = "opreg-gpu-results"
_ATTEMPTS = 4  # for each candidate wanted

Candidate = tuple[dict[str, Any], Executable]


def candidates(
    fn: Callable[..., Any], *specs: Any, target: Target | str, limit: int = 8
) -> Iterator[tuple[dict[str, Any], list[Candidate]]]:
    """Yield a ticket for each kernel that has a choice, with up to `limit` distinct builds of it.

    Each is the kernel alone, with flat inputs. The default is first, and the rest lie around it.
    """
    workload = Programs(job_of(fn, specs, target)).workload(Place())
    for subject in workload.subjects:
        if len(built := _builds(workload, subject, limit)) > 1:
            yield json.loads(subject.blank.line()), built


def _builds(workload: Workload, subject: Subject, limit: int) -> list[Candidate]:
    search, step = Search(), subject.place.step or 0
    built: dict[str, Candidate] = {}
    route: list[tuple[Declaration, str]] = []
    values: Values | None = {}
    for _ in range(limit * _ATTEMPTS):
        if values is None or len(built) >= limit:
            break
        route.clear()
        try:
            s = workload.schedule(step, values, lambda *choice: route.append(choice))
            executable, binary = workload.build(step, s)
        except ScheduleError:
            search.tell(tuple(route), None)
        else:
            built.setdefault(binary, (to_knobs(values_of(tuple(route))), executable))
            search.tell(tuple(route), 2.0 if values else 1.0)  # keeps the search near the default
        values = search.ask()
    return list(built.values())


@attrs.frozen
class _Timing:
    knobs: dict[str, Any]
    ok: bool
    seconds: list[Annotated[float, msgspec.Meta(gt=0)]]
    error: str | None = None


@attrs.frozen
class _Kernel:
    ticket: Record
    candidates: Annotated[list[_Timing], msgspec.Meta(min_length=1)]


@attrs.frozen
class _Device:
    name: str
    arch: str


@attrs.frozen
class _Results:
    device: _Device
    tuning: list[_Kernel] = attrs.Factory(list)


def imported(results: Mapping[str, Any]) -> list[Record]:
    """Return the records for what a GPU bundle's run wrote."""
    if results.get("version") != 1:
        raise LogError(f"these results are in version {results.get('version')!r}; opreg reads 1")
    if results.get("emulated") is not False:
        raise LogError("these results are from the emulator, whose timings never become records")
    try:
        parsed = msgspec.convert(results, _Results)
    except msgspec.ValidationError as error:
        raise LogError(f"these results are damaged: {error}") from None
    return [record for kernel in parsed.tuning for record in _records(kernel, parsed.device)]


def _records(kernel: _Kernel, device: _Device) -> list[Record]:
    blank = attrs.evolve(kernel.ticket, device=device.name, family=device.arch)
    default, *others = kernel.candidates
    failed = [
        measured(blank, "failed", timing.knobs, error=timing.error or "wrong answer")
        for timing in others
        if not timing.ok
    ]
    if not (default.ok and default.seconds):  # the others were checked against it
        return [measured(blank, "default", default.knobs, error=default.error or "not timed")]
    finalists = [(t.knobs, t.seconds) for t in others if t.ok and t.seconds]
    if any(len(seconds) != len(default.seconds) for _, seconds in finalists):
        raise LogError("these results are damaged: candidates differ in their number of rounds")
    return [*failed, *judged(blank, default.seconds, finalists)]
