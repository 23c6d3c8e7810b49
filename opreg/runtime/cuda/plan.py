"""A program's launches on a GPU, for one set of sizes."""

from __future__ import annotations

import contextlib
import ctypes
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
from opreg.runtime.program import Plan, Program
from opreg.runtime.slot import Slot

_ALLOCATION = 256  # what CUDA's allocators align to
_WORD = 8  # the bytes of every parameter
# A launch: its step's number and function, the extents of its grid and block, and its shared bytes.
_Launch = tuple[int, int, tuple[int, ...]]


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


class _Parameters:
    """The words that kernels are given, and for each step the pointers to its own."""

    def __init__(self, words: Sequence[int], places: Sequence[Sequence[int]]) -> None:
        self.words = (ctypes.c_int64 * len(words))(*words)
        start = ctypes.addressof(self.words)
        self.steps = [
            (ctypes.c_void_p * len(own))(*[start + _WORD * place for place in own])
            for own in places
        ]


class _Queue:
    """Puts a plan's launches on the streams of one device."""

    def __init__(self, plan: GpuPlan, device: Device, stream: int) -> None:
        program = plan.program
        self.device, self.sizes, self.offsets = device, plan.sizes, plan.offsets
        self.steps = cuda_steps(program)
        self.program = program
        with device.lock:
            residents = _residents.setdefault(program, {})
            if device not in residents:
                residents[device] = _Resident(program, device, stream)
        self.resident = residents[device]
        counts = (len(program.inputs), len(program.outputs), len(plan.offsets))
        starts = [0, *itertools.accumulate(counts)]
        self.first = dict(zip(("input", "output", "temporary", "constant"), starts, strict=True))
        self.words = [0] * sum(counts) + self.resident.constants
        self.places = []
        for step in self.steps:
            # A cursor moves, so each step has words of its own for those that it takes.
            given = [*step.tensors, *step.extents]
            self.places.append(
                [
                    self._place(x) if isinstance(x, Slot) and x.kind != "cursor" else place
                    for place, x in enumerate(given, len(self.words))
                ]
            )
            self.words += [0] * len(step.tensors)
            self.words += [dim.evaluate(extent, self.sizes) for extent in step.extents]
        # The driver reads parameters with the GIL released, so each call borrows a set of its own.
        self.spare: list[_Parameters] = []
        self.launches: dict[tuple[int, ...], list[_Launch]] = {}

    def _place(self, slot: Slot) -> int:
        return self.first[slot.kind] + slot.number

    def _choose(self, number: int, addresses: Sequence[int]) -> list[_Launch]:
        """Return the launches of a step whose tensors lie at these addresses."""
        step, launches = self.steps[number], []
        for launch in step.launches:
            if all(grid := launch.grid(self.sizes)):
                function = self.resident.functions[step.module, launch.entry(self.sizes, addresses)]
                launches.append((number, function, (*grid, *launch.block, launch.dynamic_bytes)))
        return launches

    def _straight(self, addresses: Sequence[int], words: Any) -> list[_Launch]:
        """Return the launches of a program without loops, given its inputs and outputs."""
        residues = tuple([address % VECTOR_BYTES for address in addresses])
        launches = self.launches.get(residues)
        if launches is None:
            launches = self.launches[residues] = [
                launch
                for number, step in enumerate(self.steps)
                for launch in self._choose(number, [words[self._place(s)] for s in step.tensors])
            ]
        return launches

    def _looping(self, stream: int, words: Any) -> Iterator[_Launch]:
        """Yield each launch in turn, having set the cursors among its parameters."""

        def address(place: Place) -> int:
            return int(words[self._place(place[0])] + place[1])

        def read(place: Place, dtype: str) -> Any:
            if self.device.is_capturing(stream):
                raise TargetError("a while_loop waits for the GPU, so no CUDA graph can capture it")
            number, api = np.empty((), dtype), self.device.api
            api.cuMemcpyDtoHAsync(number.ctypes.data, address(place), number.nbytes, stream)
            api.cuStreamSynchronize(stream)
            return number.item()

        for number, places in control.replay(self.steps, self.program.order, self.sizes, read):
            addresses = list(map(address, places))
            for word, value in zip(self.places[number], addresses, strict=False):
                words[word] = value
            key = (number, *[value % VECTOR_BYTES for value in addresses])
            if key not in self.launches:
                self.launches[key] = self._choose(number, addresses)
            yield from self.launches[key]

    def put(self, stream: int, addresses: list[int], workspace: int, only: int | None) -> None:
        if self.resident.constants and self.device.is_capturing(stream):
            self.resident.release.detach()  # the graph may be replayed when the program is gone
        try:
            parameters = self.spare.pop()
        except IndexError:
            parameters = _Parameters(self.words, self.places)
        given: list[Any] = addresses + [workspace + offset for offset in self.offsets]
        words, launch = parameters.words, self.device.api.cuLaunchKernel
        words[: len(given)] = given
        due = (
            self._looping(stream, words)
            if self.program.control
            else self._straight(addresses, words)
        )
        for step, function, extents in due:
            if only is None or step == only:
                launch(function, *extents, stream, parameters.steps[step], None)
        self.spare.append(parameters)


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
