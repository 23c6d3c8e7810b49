"""An executable by way of the cache of programs, which answers as one just compiled does."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from opreg.compiler import program_cache
from opreg.records import files
from opreg.records.files import Log
from opreg.runtime.cpu import native
from opreg.runtime.cuda.report import CudaReport
from opreg.runtime.decision import Decision
from opreg.runtime.executable import Executable
from opreg.runtime.nesting import Structure
from opreg.runtime.report import KernelReport
from opreg.spec import Spec
from opreg.target import Target

Build = Callable[[], Executable]

_NOT_DATA = attrs.filters.exclude("source", "describe", "cuda")


class Recallable(abc.ABC):
    """A function that can name its maths without being traced, as a model in a file can."""

    @abc.abstractmethod
    def _recall(
        self, specs: Sequence[Spec], target: Target, tiers: Sequence[list[Log]], build: Build
    ) -> Executable:
        """Return what `build` would for the flat arguments `specs`, from the cache if it can."""


def recall(
    digest: str,
    target: Target,
    tiers: Sequence[list[Log]],
    structures: tuple[Structure, Structure],
    build: Build,
) -> Executable:
    """Return the executable that the cache has for `digest`, or else build one and keep it.

    Args:
        structures: How its arguments and its results are nested.
        build: After a hit, it runs only if someone asks for what the cache does not hold.
    """
    key = program_cache.key_of(digest, target, tiers)
    if (entry := program_cache.load(key)) is None:
        with files.held_warnings() as warnings:
            found = build()
        made = [attrs.astuple(decision) for decision in found.decisions]
        entry = (
            found.program,
            _as_data(found.kernels),
            found.narrowed,
            made,
            found.record,
            warnings,
        )
        program_cache.store(key, entry)
    else:
        program, kernels, narrowed, made, record, warnings = entry

        @functools.cache
        def twin() -> Executable:
            with native.lock, files.held_warnings():
                return build()

        reports, drawing = _reports(kernels, twin), lambda style: twin().draw(style)
        found = Executable(program, target, reports, *structures, drawing, narrowed=narrowed)
        found.decisions = tuple(Decision(*fields) for fields in made)
        found.record = record
    for warning in warnings:
        files.warn(warning)
    return found


def _as_data(reports: Sequence[KernelReport]) -> list[Any]:
    """Return each kernel's plain fields, its CUDA step, and the first kernel with the same code."""
    firsts: dict[Any, int] = {}
    return [
        (
            attrs.asdict(report, recurse=False, filter=_NOT_DATA),
            report.cuda and report.cuda.step,
            firsts.setdefault(report.source, number),
        )
        for number, report in enumerate(reports)
    ]


def _reports(kernels: Sequence[Any], twin: Callable[[], Any]) -> tuple[KernelReport, ...]:
    """Undo `_as_data`, and leave the rest to `twin`."""

    @functools.cache
    def source(number: int) -> Callable[[str], str]:
        return lambda language: twin().kernels[number].source(language)

    def report(number: int, fields: dict[str, Any], step: Any, first: int) -> KernelReport:
        cuda = step and CudaReport(step, lambda: twin().kernels[number].cuda.resources())
        describe = lambda: twin().kernels[number].kernel
        return KernelReport(**fields, source=source(first), cuda=cuda, describe=describe)

    return tuple(report(number, *kernel) for number, kernel in enumerate(kernels))
