"""Runs generated CUDA on the CPU, and stops at anything that a GPU might get wrong.

Each launch runs twice, with its blocks and threads in opposite orders, and must give the same
bytes. Memory that nothing has written holds NaNs, and every access is checked.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.resources
import math
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from opreg import dim, dtypes
from opreg.errors import ScheduleError, TargetError, blaming
from opreg.runtime import control
from opreg.runtime.arrays import Array
from opreg.runtime.control import Place
from opreg.runtime.cpu import native
from opreg.runtime.cuda.launch import MOST_BLOCK, MOST_THREADS, CudaStep, Launch
from opreg.runtime.program import Plan

_ALLOCATION = 256  # what CUDA's allocators align to
_RUNTIME = "libopreg_emulator.so"
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-w", "-pipe", "-ffp-contract=off")


@attrs.frozen
class Traffic:
    """The memory accesses of a run. A request is one warp's load or store in global memory.

    Attributes:
        transactions: The 32-byte sectors that the requests touch, with no credit for caches.
        fewest: The sectors that would serve, if each request's bytes lay side by side.
        bytes: What the requests ask for.
        sectors: The transactions that get past the first cache, if it keeps all that a block
            touches and nothing for the next block.
        wavefronts: The passes through shared memory that would serve if no banks clashed.
        conflicts: The further passes, for lanes that want different words of one bank.
    """

    requests: int
    transactions: int
    fewest: int
    bytes: int
    sectors: int
    wavefronts: int
    conflicts: int


last_traffic: weakref.WeakKeyDictionary[CudaStep, Traffic] = weakref.WeakKeyDictionary()


def _resource(name: str) -> str:
    return importlib.resources.files("opreg.runtime.cuda").joinpath(name).read_text()


def _build(folder: str, name: str, source: str, *flags: str) -> Path:
    compiler = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("c++")
    if compiler is None:
        raise TargetError("emulating CUDA needs a C++ compiler; install g++, or name one in CXX")
    path = Path(folder, name)
    command = [compiler, *_FLAGS, "-o", str(path), "-x", "c++", "-", "-x", "none", *flags]
    done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if done.returncode:
        log = done.stderr[:2000].decode(errors="replace")
        raise TargetError(f"{compiler} could not build for the emulator:\n{log}")
    return path


@functools.cache
def _runtime() -> tuple[ctypes.CDLL, bytes]:
    with tempfile.TemporaryDirectory(prefix="opreg-") as folder:
        source = _resource("emulator.cpp") + _resource("emulator_intrinsics.cpp")
        path = _build(folder, _RUNTIME, source, "-O1", f"-Wl,-soname,{_RUNTIME}")
        library = ctypes.CDLL(str(path))
        pointer, number = ctypes.c_void_p, ctypes.c_int
        library.emulate_launch.restype = ctypes.c_char_p
        library.emulate_launch.argtypes = [
            *[pointer] * 3,
            number,
            number,
            pointer,
            number,
            pointer,
            pointer,
        ]
        return library, path.read_bytes()


@functools.cache
def _kernels(source: str, entries: tuple[str, ...]) -> ctypes.CDLL:
    callers = [
        f'extern "C" __attribute__((visibility("default"))) void run_{entry}(const long long* v)'
        f"{{ emulate_call({entry}, v); }}"
        for entry in entries
    ]
    text = "\n".join([_resource("emulator.h"), "#line 1", source, *callers])
    with tempfile.TemporaryDirectory(prefix="opreg-") as folder:
        runtime = Path(folder, _RUNTIME)
        runtime.write_bytes(_runtime()[1])
        flags = ("-O0", "-fvisibility=hidden", "-fno-exceptions", "-nostdlib", str(runtime))
        return ctypes.CDLL(str(_build(folder, "kernels.so", text, *flags)))


def _run(
    step: CudaStep,
    launch: Launch,
    tensors: Sequence[Array],
    sizes: Mapping[str, int],
    totals: Array | None,
    part: Array | None = None,
) -> None:
    """Run a launch forwards and add to `totals`, or else backwards."""
    addresses = [tensor.ctypes.data for tensor in tensors]
    extents = [dim.evaluate(extent, sizes) for extent in step.extents]
    values = np.array([*addresses, *extents], np.int64)
    lengths = np.array([tensor.nbytes for tensor in tensors], np.int64)
    entries = tuple(each.entry(sizes, addresses) for each in step.launches)
    shape = np.array([*launch.grid(sizes), *launch.block, launch.dynamic_bytes], np.int64)
    fault = _runtime()[0].emulate_launch(
        _kernels(step.module.source, entries)[f"run_{launch.entry(sizes, addresses)}"],
        *(values.ctypes.data, lengths.ctypes.data, len(tensors), step.reads),
        *(shape.ctypes.data, totals is None),
        *[None if counts is None else counts.ctypes.data for counts in (totals, part)],
    )
    if fault:
        line, what = fault.decode().split("|", 1)
        code = step.module.source.splitlines()[int(line) - 1].strip()
        raise ScheduleError(what + (f", at line {line}: {code}" if int(line) else ""))


def sample(
    step: CudaStep, launch: Launch, tensors: Sequence[Array], blocks: range
) -> tuple[Traffic, Array]:
    """Run some blocks of a launch of static size, once.

    Return their traffic, and for each tensor how many different sectors they read and write.
    """
    totals = np.zeros(len(attrs.fields(Traffic)), np.int64)
    part = np.array([(blocks.start, blocks.stop), *[(0, 0)] * len(tensors)], np.int64)
    with native.lock:
        _run(step, launch, tensors, {}, totals, part)
    return Traffic(*map(int, totals)), part[1:]


def run_step(step: CudaStep, tensors: Sequence[Array], sizes: Mapping[str, int]) -> Traffic:
    """Run `step` on contiguous arrays, one for each of its tensors."""
    written = [tensor.reshape(-1).view(np.uint8) for tensor in tensors[step.reads :]]
    totals = np.zeros(len(attrs.fields(Traffic)), np.int64)
    with native.lock:
        for launch in step.launches:
            _check_limits(launch)
            if not all(launch.grid(sizes)):
                continue
            before = [memory.copy() for memory in written]
            _run(step, launch, tensors, sizes, None)
            first = [memory.copy() for memory in written]
            for memory, old in zip(written, before, strict=True):
                memory[:] = old
            _run(step, launch, tensors, sizes, totals)
            if launch.reproducible and not all(map(np.array_equal, first, written)):
                entry = launch.entry(sizes, [tensor.ctypes.data for tensor in tensors])
                raise ScheduleError(f"the result of {entry} depends on the order of its threads")
    last_traffic[step] = Traffic(*map(int, totals))
    return last_traffic[step]


def _check_limits(launch: Launch) -> None:
    fits = all(1 <= n <= most for n, most in zip(launch.block, MOST_BLOCK, strict=True))
    if not fits or math.prod(launch.block) > MOST_THREADS:
        raise ScheduleError(f"a GPU cannot launch a block of {launch.block} threads")


def device_memory(nbytes: int, offset: int = 0) -> Array:
    """Return poisoned bytes that start `offset` past where a GPU's allocator would put them."""
    room = np.full(nbytes + _ALLOCATION + offset, 0xFF, np.uint8)
    start = -room.ctypes.data % _ALLOCATION + offset
    return room[start : start + nbytes]


class EmulatedPlan(Plan):
    """Copies arrays to memory that is laid out as a GPU's, runs the steps, and copies back.

    An array keeps its offset from a 16-byte boundary, and arrays that are one stay one.
    """

    def _load(self, offsets: Sequence[int]) -> None:
        """Each temporary gets memory of its own instead, so that leaving it shows."""

    def run(self, arrays: tuple[Array, ...]) -> None:
        program, count = self.program, len(self.program.inputs)
        copies: dict[tuple[int, int], Array] = {}

        def copy(array: Array, *, filled: bool = True) -> Array:
            key = (array.ctypes.data, array.nbytes)
            if key not in copies:
                copies[key] = device_memory(array.nbytes, array.ctypes.data % 16)
                if filled:
                    copies[key][:] = array.reshape(-1).view(np.uint8)
            return copies[key]

        memory = {
            "input": [copy(array) for array in arrays[:count]],
            "output": [copy(array, filled=False) for array in arrays[count:]],
            "constant": [copy(array) for array in program.constants],
            "temporary": [
                device_memory(max(dim.evaluate(size, self.sizes), 0))
                for size in program.temporaries
            ],
        }

        loops = control.loops_in(program.order)
        spans = {c.slot: dim.evaluate(c.size, self.sizes) for loop in loops for c in loop.cursors}

        def part(place: Place, size: int | None) -> Array:
            return memory[place[0].kind][place[0].number][place[1] :][:size]

        def read(place: Place, dtype: str) -> Any:
            return part(place, dtypes.itemsize(dtype)).view(dtype)[0]

        for number, places in control.replay(program.steps, program.order, self.sizes, read):
            step = program.steps[number]
            assert isinstance(step, CudaStep)
            with blaming(f"{program.name}: kernel {number}, in the emulator"):
                run_step(step, list(map(part, places, map(spans.get, step.tensors))), self.sizes)
        for array, result in zip(arrays[count:], memory["output"], strict=True):
            array.reshape(-1).view(np.uint8)[:] = result
