"""Where a program's time goes: each kernel is timed in its place, among all of the others."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from opreg.ir.fingerprint import fingerprint
from opreg.runtime import bound, control
from opreg.runtime.arrays import Array
from opreg.runtime.cuda.stopwatch import Stopwatch
from opreg.runtime.decision import Decision
from opreg.runtime.executable import Executable
from opreg.runtime.platforms import platform_of
from opreg.runtime.program import Plan, Program
from opreg.runtime.report import KernelReport

Clock = Callable[[], list[float]]  # runs a program, and returns the seconds of each step


@attrs.frozen
class Timed:
    """A kernel's share of one call. `key` is equal for kernels that compile alike."""

    key: str
    stages: tuple[str, ...]
    seconds: float
    bound: float


@attrs.frozen
class Profile:
    """A program's kernels, and those of its decisions that are free to change."""

    decisions: tuple[Decision, ...]
    kernels: tuple[Timed, ...]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(kernel.key for kernel in self.kernels)

    def beyond(self, other: Profile) -> float:
        """Return the seconds of the kernels that `other` does not have."""
        left, total = collections.Counter(kernel.key for kernel in other.kernels), 0.0
        for kernel in self.kernels:
            left[kernel.key] -= 1
            total += kernel.seconds * (left[kernel.key] < 0)
        return total


def untimed(executable: Executable) -> list[Timed]:
    """Return the kernels of a program, with no time yet."""
    turns = dict(bound.runs(executable.program.order))
    return [
        Timed(
            _key(report), report.stages, 0.0, bound.total([k], {k: report.bound}) * turns.get(k, 0)
        )
        for k, report in enumerate(executable.kernels)
    ]


def _key(report: KernelReport) -> str:
    kernel = report.kernel
    parts = (kernel.inputs, kernel.stages, kernel.stored, kernel.shared, kernel.extent_values)
    return fingerprint(*parts, report.rule, repr(report.knobs), lanes=1)


class _Item(Plan):
    """One step or loop of a program, in the workspace of the whole."""

    memory: Array

    def __init__(self, program: Program, item: Any) -> None:
        self._item = item
        super().__init__(program, {})

    def _load(self, offsets: Sequence[int]) -> None:
        self.program = attrs.evolve(self.program, control=(self._item,))
        super()._load(offsets)

    def new_workspace(self) -> Array:
        return self.memory


def clock(executable: Executable, inputs: Sequence[Array], held: contextlib.ExitStack) -> Clock:
    """Return a clock whose runs get new memory as calls do. A loop's steps share its time alike."""
    program = executable.program
    if platform_of(executable.target).on_device:
        watch, count = held.enter_context(Stopwatch(executable, inputs)), len(program.steps)
        if control.loops_in(program.order):
            return lambda: [watch.seconds() / count] * count
        return lambda: [watch.seconds(k) for k in range(count)]
    whole = Plan(program, {})
    items = [
        (_Item(program, item), [k for k in control.nested([item]) if isinstance(k, int)])
        for item in program.order
    ]

    def run() -> list[float]:
        times, tensors = [0.0] * len(program.steps), (*inputs, *whole.allocate())
        memory = whole.new_workspace()
        for plan, steps in items:
            plan.memory = memory
            start = time.perf_counter()
            plan.run(tensors)
            elapsed = time.perf_counter() - start
            del plan.memory
            for k in steps:
                times[k] = elapsed / len(steps)
        return times

    return run
