"""A built candidate, which can be checked and timed: a kernel alone, or a whole program."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from opreg import dim
from opreg.runtime.arrays import Array
from opreg.runtime.cuda.stopwatch import Stopwatch
from opreg.runtime.decision import Decision
from opreg.runtime.executable import Executable
from opreg.runtime.platforms import platform_of
from opreg.runtime.program import Plan
from opreg.tuning import profiles
from opreg.tuning.job import Place, TuningError
from opreg.tuning.profiles import Profile, Timed
from opreg.tuning.programs import Programs, Run, precision
from opreg.tuning.verdicts import disagreement

_POISON = 0x7B  # in any type a large number, which an element that is never written keeps
_DEEPEST = 1 << 20

Clock = Callable[[int], float]  # from a number of runs to the time of one


@attrs.frozen(eq=False)
class Operands:
    """What a kernel gets from its function, and what it must give."""

    inputs: list[Array]
    expected: tuple[Array, ...]
    outputs: tuple[Array, ...]
    depth: int

    @classmethod
    def of(cls, programs: Programs, place: Place, tame: bool) -> Operands:
        """Run the function as far as the kernel, so that it gets realistic indices and lengths."""
        workload, step = programs.workload(place.program), place.step or 0
        inputs = workload.operands(step, programs.arguments(place, tame))
        expected = workload.reference(step).call_flat(inputs)
        stages = workload.kernel(step).stages
        depth = max(dim.estimate(s.points) // max(dim.estimate(s.size), 1) for s in stages)
        return cls(inputs, expected, tuple(map(np.empty_like, expected)), depth)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs, *self.expected, *self.outputs))


@attrs.frozen(eq=False)
class Answers:
    """What a program gives with its default decisions, in about how long and how many kernels."""

    tame: bool
    expected: list[Array]
    seconds: float
    kernels: int
    depth: int
    floats: set[str]

    @classmethod
    def of(cls, programs: Programs, place: Place, tame: bool) -> Answers:
        runs, start = programs.runs(place, tame), time.perf_counter()
        expected = _results(runs)
        elapsed, kernels = time.perf_counter() - start, sum(len(r.executable.kernels) for r in runs)
        return cls(tame, expected, elapsed, kernels, *precision(programs.opened(place)))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.expected)


def _results(runs: Sequence[Run]) -> list[Array]:
    found: list[Array] = []
    for run in runs:
        outputs = run.executable.plan(tuple(x.shape for x in run.inputs)).allocate()
        for output in outputs:
            output.reshape(-1).view(np.uint8).fill(_POISON)
        run.executable.call_flat(run.inputs, outputs)
        found += outputs[: run.results]
    return found


def _repeating(run: Callable[[], object]) -> Clock:
    def clock(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            run()
        return (time.perf_counter() - start) / count

    return clock


@attrs.frozen(eq=False)
class Alone:
    """A kernel, on operands that stay where they are. `held` keeps a GPU's memory."""

    executable: Executable
    binary: str
    data: Operands
    held: contextlib.ExitStack

    def check(self) -> float:
        """Run once, raise if the answer is wrong, and return roughly how long the run took."""
        data = self.data
        for output in data.outputs:
            output.view(np.uint8).fill(_POISON)
        start = time.perf_counter()
        self.executable.call_flat(data.inputs, data.outputs)
        elapsed = time.perf_counter() - start
        for got, expected in zip(data.outputs, data.expected, strict=True):
            if fault := disagreement(got, expected, min(data.depth, _DEEPEST)):
                raise TuningError(fault)
        return 0.0 if platform_of(self.executable.target).on_device else elapsed

    def clock(self) -> Clock:
        if platform_of(self.executable.target).on_device:
            watch = self.held.enter_context(Stopwatch(self.executable, self.data.inputs))
            return lambda count: watch.seconds()
        tensors = (*self.data.inputs, *self.data.outputs)
        return _repeating(functools.partial(Plan(self.executable.program, {}).run, tensors))


@attrs.frozen(eq=False, slots=False)
class Whole:
    """A program, or a pair, whose runs allocate their results as calls do."""

    runs: Sequence[Run]
    made: Sequence[Decision]
    data: Answers
    held: contextlib.ExitStack

    @functools.cached_property
    def _kernels(self) -> list[Timed]:
        return [kernel for run in self.runs for kernel in profiles.untimed(run.executable)]

    @property
    def binary(self) -> str:
        return " ".join(kernel.key for kernel in self._kernels)

    def check(self) -> None:
        """Run once, and raise if the answer is wrong."""
        data = self.data
        for got, expected in zip(_results(self.runs), data.expected, strict=True):
            if fault := disagreement(got, expected, min(data.depth, _DEEPEST), data.floats):
                raise TuningError(fault)

    def clock(self) -> Clock:
        if platform_of(self.runs[0].executable.target).on_device:
            watches = [
                self.held.enter_context(Stopwatch(r.executable, r.inputs)) for r in self.runs
            ]
            return lambda count: sum(watch.seconds() for watch in watches)
        plans = [(Plan(run.executable.program, {}), run.inputs) for run in self.runs]

        def call() -> None:
            for plan, inputs in plans:
                plan.run((*inputs, *plan.allocate()))

        return _repeating(call)

    def steps(self) -> profiles.Clock:
        clocks = [profiles.clock(run.executable, run.inputs, self.held) for run in self.runs]
        return lambda: [seconds for clock in clocks for seconds in clock()]

    def profile(self, times: Sequence[float]) -> Profile:
        timed = (attrs.evolve(k, seconds=t) for k, t in zip(self._kernels, times, strict=True))
        return Profile(tuple(d for d in self.made if d.source != "chosen"), tuple(timed))


Candidate = Alone | Whole
