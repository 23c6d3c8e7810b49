"""A compiled function as data, and its plan for one set of sizes.

A kernel takes integers, as `native.call` passes them: `phase, task, tasks`, the address of a fault
record, then the addresses of its tensors and its extents. Phases run in order, and the tasks of a
phase in any order. A fault record is two words: `place << SITE_BITS | site`, and the bad index.

`control` has the order of the steps, and `cpu.instructions` the form that the launcher runs.
"""

from __future__ import annotations

import bisect
import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from opreg import dim, dtypes
from opreg.dim import Extent, Requirement
from opreg.errors import AllocationError, BoundsError, ShapeError, TargetError
from opreg.runtime import control
from opreg.runtime.arrays import Array, check_memory
from opreg.runtime.control import StepLoop
from opreg.runtime.cpu import blocks, native
from opreg.runtime.cpu.gate import Form, Gate, make_gate
from opreg.runtime.cpu.instructions import Assembler
from opreg.runtime.cpu.processor import Processor
from opreg.runtime.cpu.threads import thread_count
from opreg.runtime.cuda.launch import CudaStep
from opreg.runtime.site import UNDEFINED, Site
from opreg.runtime.slot import Slot
from opreg.spec import Spec

SITE_BITS = 12
OUT_OF_MEMORY = (1 << SITE_BITS) - 1
ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)
_INTERRUPTED = -1  # in a report, in place of a step; the parts of an exception follow
_TASK_WORK = 200_000  # about 10 microseconds; less does not repay handing it to another thread
_TASKS_PER_THREAD = 8


@attrs.frozen(eq=False)
class Step:
    """One kernel's run. `parallel` has an entry for each phase.

    Attributes:
        repeats: How often each phase runs before the next, if not once. Threads meet between runs.
        work: That of one run.
    """

    code: native.Code
    parallel: tuple[bool, ...]
    tensors: tuple[Slot, ...]
    extents: tuple[Extent, ...]
    work: Extent
    sites: tuple[Site, ...]
    repeats: tuple[Extent, ...] = ()

    def runs(self, sizes: Mapping[str, int]) -> list[range]:
        """Return for each phase the `phase` that the kernel is given in each of its runs."""
        count = len(self.parallel)
        return [
            range(first, dim.evaluate(repeats, sizes) * count, count)
            for first, repeats in enumerate(self.repeats or (1,) * count)
        ]


@attrs.frozen(eq=False)
class Program:
    """Steps from `inputs` to `outputs`.

    Attributes:
        temporaries: The bytes of each intermediate.
        overlaps: For a pair (output, input): `any` if they may overlap in any way, `exact` if they
            may be the same memory. Other pairs need a copy.
        unrunnable: Why this machine cannot run the code, if it cannot.
        processor: The CPU that the code needs; None for a GPU.
        launcher, gate: The object code of `launcher.ll` and `gate.ll`.
        control: The order of the steps, if there are loops.
    """

    name: str
    input_names: tuple[str, ...]
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    requirements: tuple[Requirement, ...]
    steps: tuple[Step | CudaStep, ...]
    constants: tuple[Array, ...]
    temporaries: tuple[Extent, ...]
    overlaps: Mapping[tuple[int, int], str]
    launcher: bytes
    unrunnable: str | None = None
    processor: Processor | None = None
    gate: bytes = b""
    control: tuple[int | StepLoop, ...] = ()

    @property
    def order(self) -> Sequence[int | StepLoop]:
        """The numbers of the steps, and the loops that hold more."""
        return self.control or range(len(self.steps))


class Plan:
    """A program for one value of each dynamic extent."""

    on_host = True
    _run: Any = None  # the launcher, where there is one

    def __init__(self, program: Program, sizes: Mapping[str, int]) -> None:
        if program.unrunnable:
            raise TargetError(program.unrunnable)
        for requirement in program.requirements:
            requirement.check(sizes)
        self.program, self.sizes = program, sizes
        self.results = [
            (
                tuple(dim.evaluate(extent, sizes) for extent in spec.shape),
                dtypes.to_numpy(spec.dtype),
            )
            for spec in program.outputs
        ]
        if max(abs(n) for shape, _ in self.results for n in (0, *shape)) >= 1 << 62:
            raise AllocationError(f"a result is too large for any array: {self.results}")
        offsets, self.workspace = place(program, sizes)
        if self.on_host:
            check_memory(self.workspace, "the intermediates")
        self.result_bytes = sum(
            dim.evaluate(spec.size, sizes) * dtypes.itemsize(spec.dtype) for spec in program.outputs
        )
        large = max(self.workspace, self.result_bytes) >= blocks.LARGE
        self._empty: Any = blocks.empty if large else np.empty
        self._load(offsets)

    def _load(self, offsets: Sequence[int]) -> None:
        """Get ready to run, given where in the workspace each temporary starts."""
        program, inputs = self.program, len(self.program.inputs)
        masks = [-1] * (inputs + len(program.outputs)) + [-ALIGNMENT] * bool(offsets)
        starts = {
            "input": [(1 + k, 0) for k in range(inputs)],
            "output": [(1 + inputs + k, 0) for k in range(len(program.outputs))],
            "constant": [(0, array.ctypes.data) for array in program.constants],
            "temporary": [(len(masks), ALIGNMENT + offset) for offset in offsets],
        }
        slots = {Slot(kind, k): x for kind in starts for k, x in enumerate(starts[kind])}
        handles = [step.code.handle for step in program.steps if isinstance(step, Step)]
        writer = Assembler(program.steps, handles, self.sizes, masks, slots, _tasks, thread_count())
        self._words = np.array(writer.finish(program.order), np.int64)
        self._address = self._words.ctypes.data
        self._run = native.launcher(self.program.launcher)

    def allocate(self) -> tuple[Array, ...]:
        """Return new arrays for the results."""
        check_memory(self.result_bytes, "the result")
        return tuple([self._empty(shape, dtype) for shape, dtype in self.results])

    def run(self, arrays: tuple[Array, ...]) -> None:
        """Run on the inputs and then the outputs, all plain arrays of the planned shapes."""
        if self.workspace:
            arrays = (*arrays, self.new_workspace())
        if report := self._run(self._address, arrays):
            self.raise_fault(report)

    @property
    def workspace_room(self) -> int:
        """The bytes in which the workspace fits, wherever they start."""
        return self.workspace + ALIGNMENT

    def new_workspace(self) -> Array:
        """Return memory for the intermediates of one run."""
        return self._empty((self.workspace + ALIGNMENT,), _BYTE)

    def words_without_python(self) -> Array:
        """Return what the launcher runs, for a thread that must never wait for the GIL."""
        words = self._words.copy()
        words[1] = 0
        return words

    def gate(self, inputs: Sequence[Form]) -> Gate | None:
        """Return the native way in for inputs of these shapes and dtypes, if the plan has one."""
        code, overlaps = self.program.gate, self.program.overlaps
        if self._run is None or not code:
            return None
        more = bool(self.workspace)
        return make_gate(code, self._run, self._words, inputs, self.results, overlaps, more)

    def raise_fault(self, report: int) -> NoReturn:
        """Raise the error that the launcher has reported."""
        step, *rest = native.take_report(report)
        if step == _INTERRUPTED:
            ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, rest))  # which ctypes raises
        self._raise(step, *rest[:2])

    def _raise(self, step: int, where: int, value: int) -> NoReturn:
        number, place = where & OUT_OF_MEMORY, where >> SITE_BITS
        if number == OUT_OF_MEMORY:
            raise AllocationError(f"{self.program.name}: no memory is left for a thread's tile")
        failed = self.program.steps[step]
        assert isinstance(failed, Step)
        site = failed.sites[number - 1]
        error, origin = BoundsError if site.from_data else ShapeError, ""
        if site.source is not None:
            shape = [dim.evaluate(extent, self.sizes) for extent in site.source_shape]
            at: Any = (
                np.unravel_index(place, shape, order="C") if 0 <= place < np.prod(shape) else ()
            )
            element = f"{site.source}[{', '.join(map(str, at))}]"
            if site.axis == UNDEFINED:
                raise error(f"{site.operator}: {element} is read before it is defined")
            origin = f", from {element},"
        raise error(
            f"{site.operator}: the index {value}{origin} is outside axis {site.axis} of "
            f"{site.tensor!r}, whose extent is {dim.evaluate(site.extent, self.sizes)}"
        )


def task_count(work: Extent, threads: Extent) -> Extent:
    """Return into how many tasks to cut `work`: fewer than `threads`, or a multiple of them."""
    most = dim.minimum(threads, 2 * (threads - 1)) * _TASKS_PER_THREAD  # none for one thread
    tasks = dim.minimum(work // _TASK_WORK, most)
    rounded = dim.maximum(tasks // threads * threads, dim.minimum(tasks, threads))
    return dim.maximum(rounded, 1)


def _tasks(work: Extent) -> Extent:
    return task_count(work, thread_count())


def lifetimes(program: Program) -> dict[int, tuple[int, int]]:
    """Return the first and last moment at which each temporary is in use, the earliest first."""
    spans: dict[int, tuple[int, int]] = {}
    for k, slots in enumerate(control.uses(program.steps, program.order)):
        for number in (slot.number for slot in slots if slot.kind == "temporary"):
            spans[number] = spans.get(number, (k, k))[0], k
    return spans


def place(program: Program, sizes: Mapping[str, int]) -> tuple[list[int], int]:
    """Give each temporary an offset in one workspace, reusing the room of finished ones."""
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last step
    total = 0
    for number, (first, last) in lifetimes(program).items():
        live = [entry for entry in live if entry[2] >= first]
        size = max(dim.evaluate(program.temporaries[number], sizes), 1)
        size, start = -(-size // ALIGNMENT) * ALIGNMENT, 0
        for begin, end, _ in live:
            if start + size <= begin:
                break
            start = end
        bisect.insort(live, (start, start + size, last))
        offsets[number], total = start, max(total, start + size)
    return [offsets.get(number, 0) for number in range(len(program.temporaries))], total
