"""A program's launches on a GPU, for one set of sizes."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opreg import dim
from opreg.errors import TargetError, blaming
from opreg.runtime import control
from opreg.runtime.arrays import Array
from opreg.runtime.control import Place
from opreg.runtime.cuda import driver
from opreg.runtime.cuda.driver import Device
from opreg.runtime.cuda.launch import VECTOR_BYTES, CudaStep
from opreg.runtime.cuda.tape import Entry, Tape, Word
from opreg.runtime.program import Plan, Program

_ALLOCATION = 256  # what CUDA's allocators align to
_LONGEST_TAPE = 1 << 12
_MOST_RECORDED = 1 << 16  # the steps of a call that are kept; a longer one is walked each time
_KEPT_TAPES = 256

_Due = tuple[int, tuple[Place, ...]]  # a step's number, and where its tensors lie


def cuda_steps(program: Program) -> list[CudaStep]:
    """Return the steps of a program for a GPU."""
    return [step for step in program.steps if isinstance(step, CudaStep)]


def mismatch(program: Program, device: Device) -> str | None:
    """Say why `device` cannot run `program`, if it cannot."""
    for step in cuda_steps(program):
        if not device.runs(step.module.arch):
            return (
                f"it was compiled for {step.module.arch}, and cannot run on {device}; "
                f"compile it with Target('cuda', arch={device.arch!r})"
            )
    return None


def _side_by_side(sizes: Sequence[int]) -> list[int]:
    """Return where blocks of these sizes start in one allocation, and then its size."""
    return [0, *itertools.accumulate(-(-size // _ALLOCATION) * _ALLOCATION for size in sizes)]


def _upload(device: Device, stream: int, addresses: Sequence[int], arrays: Sequence[Array]) -> None:
    for address, array in zip(addresses, arrays, strict=False):
        if array.nbytes:
            device.api.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, stream)


class _Resident:
    """A program's code and constants on one device, which all of its plans and streams share."""

    def __init__(self, program: Program, device: Device, stream: int) -> None:
        if why := mismatch(program, device):
            raise TargetError(why)
        # Loading may wait for the device, so all that any later call could need is loaded now.
        self.functions = {
            (step.module, variant.entry): device.function(
                step.module.cubin, variant.entry, launch.dynamic_bytes
            )
            for step in cuda_steps(program)
            for launch in step.launches
            for variant in launch.variants
        }
        self.constants: list[int] = []
        if not device.is_capturing(stream):
            device.free_abandoned()
        if program.constants:
            *offsets, size = _side_by_side([array.nbytes for array in program.constants])
            start = device.allocate(size)
            self.constants = [start + offset for offset in offsets]
            self.release = weakref.finalize(self, device.abandoned.append, start)
            with device.aside():
                _upload(device, device.own_stream, self.constants, program.constants)
                device.api.cuStreamSynchronize(device.own_stream)


_residents: weakref.WeakKeyDictionary[Program, dict[Device, _Resident]] = (
    weakref.WeakKeyDictionary()
)


class _Queue:
    """Puts a plan's launches on the streams of one device.

    Their bases are the addresses of the inputs, of the outputs and of the workspace.
    """

    def __init__(self, plan: GpuPlan, device: Device, stream: int) -> None:
        self.program = program = plan.program
        self.device, self.sizes, self.steps = device, plan.sizes, cuda_steps(program)
        with device.lock:
            residents = _residents.setdefault(program, {})
            if device not in residents:
                residents[device] = _Resident(program, device, stream)
        self.resident = residents[device]
        inputs, arrays = len(program.inputs), len(program.inputs) + len(program.outputs)
        self.starts: dict[str, list[Word]] = {
            "input": [(base, 0) for base in range(inputs)],
            "output": [(base, 0) for base in range(inputs, arrays)],
            "temporary": [(arrays, offset) for offset in plan.offsets],
            "constant": [(None, address) for address in self.resident.constants],
        }
        self.extents = [
            [(None, dim.evaluate(extent, self.sizes)) for extent in step.extents]
            for step in self.steps
        ]
        loops = control.loops_in(program.order)
        self.looped = set(control.nested(loops))
        self.waits = any(loop.reads for loop in loops)
        self.entries: dict[Any, list[Entry]] = {}
        self.tapes: dict[Any, Tape | None] = {}  # those between the waits of a program that has any
        self.recordings: dict[Any, list[Tape]] = {}

    def _word(self, place: Place) -> Word:
        base, start = self.starts[place[0].kind][place[0].number]
        return base, start + place[1]

    def _entries(self, number: int, addresses: Sequence[int]) -> list[Entry]:
        """Return what a step launches, if its tensors lie at these addresses."""
        key, step = (number, *_residues(addresses)), self.steps[number]
        if key not in self.entries:
            self.entries[key] = [
                Entry(
                    self.resident.functions[step.module, launch.entry(self.sizes, addresses)],
                    *(grid, launch.block, launch.dynamic_bytes),
                )
                for launch in step.launches
                if all(grid := launch.grid(self.sizes))
            ]
        return self.entries[key]

    def _tape(self, due: Sequence[_Due], bases: Sequence[int]) -> Tape | None:
        launches = []
        for number, places in due:
            words = list(map(self._word, places))
            entries = self._entries(number, [_address(word, bases) for word in words])
            launches += [(entry, [*words, *self.extents[number]]) for entry in entries]
        return Tape(self.device, launches, len(bases)) if launches else None

    def _kept_tape(self, due: Sequence[_Due], bases: Sequence[int]) -> Tape | None:
        key = (*_residues(bases), *due)
        if (tape := self.tapes.get(key)) is None:
            if len(self.tapes) >= _KEPT_TAPES:
                self.tapes.clear()
            tape = self.tapes[key] = self._tape(due, bases)
        return tape

    def _walk(self, stream: int, bases: Sequence[int], only: int | None) -> list[Tape] | None:
        """Follow the program's order, launching as it goes. Return tapes that would do the same.

        A loop has tapes of its own, so that its graph does not depend on addresses around it.
        """
        due: list[_Due] = []
        tapes: list[Tape] | None = None if self.waits else []

        def flush() -> None:
            tape = (self._kept_tape if self.waits else self._tape)(due, bases)
            due.clear()
            if tape:
                tape.launch(stream, bases)
                if tapes is not None:
                    tapes.append(tape)

        def read(place: Place, dtype: str) -> Any:
            if self.device.is_capturing(stream):
                raise TargetError("a while_loop waits for the GPU, so no CUDA graph can capture it")
            flush()
            number, api = np.empty((), dtype), self.device.api
            source = _address(self._word(place), bases)
            api.cuMemcpyDtoHAsync(number.ctypes.data, source, number.nbytes, stream)
            api.cuStreamSynchronize(stream)
            return number.item()

        order = control.replay(self.steps, self.program.order, self.sizes, read)
        for count, (number, places) in enumerate(order):
            if count == _MOST_RECORDED:
                tapes = None
            if only in (None, number):
                crossing = due and (due[-1][0] in self.looped) != (number in self.looped)
                if crossing or len(due) == _LONGEST_TAPE:
                    flush()
                due.append((number, tuple(places)))
        flush()
        return tapes

    def put(self, stream: int, addresses: list[int], workspace: int, only: int | None) -> None:
        if self.resident.constants and self.device.is_capturing(stream):
            self.resident.release.detach()  # the graph may be replayed when the program is gone
        bases, key = [*addresses, workspace], (only, *_residues(addresses))
        if (tapes := self.recordings.get(key)) is not None:
            for tape in tapes:
                tape.launch(stream, bases)
        elif (tapes := self._walk(stream, bases, only)) is not None:
            self.recordings[key] = tapes


def _address(word: Word, bases: Sequence[int]) -> int:
    return word[1] if word[0] is None else bases[word[0]] + word[1]


def _residues(addresses: Sequence[int]) -> list[int]:
    """Return all that the choice of an entry point asks of addresses."""
    return [address % VECTOR_BYTES for address in addresses]


class GpuPlan(Plan):
    """`launch` takes addresses on a device. `run` takes NumPy arrays, and copies them."""

    on_host = False

    def _load(self, offsets: Sequence[int]) -> None:
        self.offsets = offsets
        self._queues: dict[Device, _Queue] = {}

    def launch(
        self,
        device: Device,
        stream: int,
        addresses: list[int],
        workspace: int,
        only: int | None = None,
    ) -> None:
        """Queue every step, or `only` one, without waiting. The device must be current.

        `addresses` are those of the inputs and then the outputs.
        """
        queue = self._queues.get(device)
        if queue is None:
            queue = self._queues[device] = _Queue(self, device, stream)
        queue.put(stream, addresses, workspace, only)

    @contextlib.contextmanager
    def staged(self, device: Device, stream: int, arrays: Sequence[Array]) -> Iterator[list[int]]:
        """Lend memory for the inputs, the outputs and the workspace, with the inputs copied in."""
        *offsets, size = _side_by_side([*[array.nbytes for array in arrays], self.workspace])
        start = device.allocate(size)
        try:
            addresses = [start + offset for offset in offsets]
            with device:
                _upload(device, stream, addresses, arrays[: len(self.program.inputs)])
            yield addresses
        finally:
            device.free(start)

    def fetch(
        self, device: Device, stream: int, addresses: Sequence[int], arrays: Sequence[Array]
    ) -> None:
        """Copy the outputs back from `staged` memory, and wait for them."""
        for address, array in list(zip(addresses, arrays, strict=False))[-len(self.results) :]:
            if array.nbytes:
                device.api.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, stream)
        device.api.cuStreamSynchronize(stream)

    def run(self, arrays: tuple[Array, ...]) -> None:
        with blaming(self.program.name):
            device = driver.current_device()
            stream = device.own_stream
            with device, self.staged(device, stream, arrays) as (*addresses, workspace):
                self.launch(device, stream, addresses, workspace)
                self.fetch(device, stream, addresses, arrays)
