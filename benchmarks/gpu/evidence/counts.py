"""Counts for each launch of a program at its full size.

The emulator could not run a whole grid of that size, so it runs some neighbouring blocks from the
middle, and their traffic stands for the rest.
"""

import collections
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

import opreg
from benchmarks.gpu.evidence import machine_code
from opreg import dim, dtypes
from opreg.runtime import control
from opreg.runtime.arrays import Array
from opreg.runtime.control import Place
from opreg.runtime.cuda import emulator
from opreg.runtime.cuda.launch import WARP, Launch
from opreg.runtime.program import Program
from opreg.runtime.slot import Slot
from opreg.schedules.machine import Gpu

_SECTOR = 32
_SHARE, _MOST_BLOCKS = 256, 16  # of a grid that is run
_ALIGNMENT = 256
_NEARLY = 0.9


@attrs.frozen
class Counts:
    """One launch.

    Attributes:
        occupancy: The share of a multiprocessor's threads that its blocks can fill.
        conflicts: The passes through shared memory that clashing banks add, for each one needed.
        instructions: How many there are for each `unit` of work, if nvdisasm is installed.
    """

    rule: str
    registers: int
    spilled_bytes: int
    occupancy: float
    conflicts: float
    instructions: float | None
    unit: str


def occupancy(launch: Launch, registers: int, arch: str) -> float:
    """Return the share of a multiprocessor's warps that can be resident."""
    slots, most_blocks = (64, 32) if arch in ("sm_80", "sm_90", "sm_100", "sm_103") else (48, 16)
    warps = -(-math.prod(launch.block) // WARP)
    # Each quarter of a processor has 512 registers a lane, which a warp takes in eights.
    by_registers = 4 * (512 // (-(-registers // 8) * 8))
    reserved = 1 << 10  # for each block
    by_shared = (Gpu(arch).most_shared_bytes + reserved) // (launch.shared_bytes + reserved)
    return min(min(slots, by_registers) // warps, by_shared, most_blocks) * warps / slots


def _instructions(
    cubin: bytes, entry: str, rule: str, threads: int, elements: int, requested: float
) -> tuple[float | None, str]:
    """Count for each product in the main loop, or else for each of `elements`."""
    if machine_code.disassembler() is None:
        return None, ""
    code = machine_code.instructions(machine_code.disassembled(cubin), entry)
    products = [each.is_mma for each in code]
    if not any(products) and rule in ("contraction", "plane"):
        products = [each.name in ("FFMA", "DFMA") for each in code]
    if any(products):
        name = code[products.index(True)].name
        body = machine_code.main_loop(code, products)
        return len(body) / sum(each.name == name for each in body), name
    moved, loops = [each.global_bytes for each in code], machine_code.loops(code)
    # If one pass moves a thread's share, no loop turns. The outermost is only for a vast grid.
    for depth in (0, 1):
        outer = [n * (sum(k in loop for loop in loops) <= depth) for k, n in enumerate(moved)]
        path = machine_code.busiest_path(code, range(len(code)), outer)
        if sum(each.global_bytes for each in path) * threads >= _NEARLY * requested:
            return len(path) * threads / elements, "element"
    body = machine_code.main_loop(code, moved)
    return len(body) / sum(each.global_bytes for each in body) * requested / elements, "element"


def _aligned(nbytes: int, values: Array | None = None) -> Array:
    room = np.zeros(nbytes + _ALIGNMENT, np.uint8)  # which takes no memory until it is touched
    memory = room[-room.ctypes.data % _ALIGNMENT :][:nbytes]
    if values is not None:
        memory[:] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return memory


def _first_runs(program: Program) -> Iterator[tuple[int, list[Place], int]]:
    """Yield each step's number, its first places, and its runs. A while loop has one turn."""
    order = list(control.replay(program.steps, program.order, {}, lambda *_: 1))
    runs = collections.Counter(number for number, _ in order)
    for number, places in order:
        if number in runs:
            yield number, places, runs.pop(number)


def count(exe: opreg.Executable, inputs: Sequence[Array]) -> tuple[list[Counts], float]:
    """Return the counts of each launch, and the bytes that all move over those needed.

    Needed are the inputs that are read and the results, once each. Moved are whole sectors. A
    tensor that fills at most half of the last cache is read once and written once, at the most.
    """
    program, arch = exe.program, str(exe.target.arch)
    arrays = {
        "input": [_aligned(x.nbytes, x) for x in inputs],
        "output": [_aligned(y.size * dtypes.itemsize(y.dtype)) for y in exe.outputs],
        "constant": [_aligned(x.nbytes, x) for x in program.constants],
        "temporary": [_aligned(dim.evaluate(size, {})) for size in program.temporaries],
    }
    memory = {Slot(kind, k): x for kind in arrays for k, x in enumerate(arrays[kind])}
    largest = max(spec.size for spec in (*exe.inputs, *exe.outputs))
    moved: collections.Counter[tuple[Slot, int]] = collections.Counter()
    found = []
    for number, places, runs in _first_runs(program):
        kernel = exe.kernels[number]
        step, resources = kernel.cuda.step, kernel.cuda.resources()
        tensors = [memory[slot][offset:] for slot, offset in places]
        for launch in step.launches:
            if not (blocks := math.prod(launch.grid({}))):
                continue
            taken = max(min(blocks // _SHARE, _MOST_BLOCKS), 1)
            first, scale = (blocks - taken) // 2, blocks / taken * runs
            traffic, sectors = emulator.sample(step, launch, tensors, range(first, first + taken))
            for (slot, _), both in zip(places, sectors.tolist(), strict=True):
                for writes, touched in enumerate(both):
                    moved[slot, writes] += touched * _SECTOR * scale
            entry = launch.entry({}, [x.ctypes.data for x in tensors])
            used, threads = resources[entry], blocks * math.prod(launch.block) * runs
            work = (threads, largest, traffic.bytes * scale)
            found.append(
                Counts(
                    kernel.rule,
                    *(used.registers, used.spilled_bytes, occupancy(launch, used.registers, arch)),
                    traffic.conflicts / max(traffic.wavefronts, 1),
                    *_instructions(step.module.cubin, entry, kernel.rule, *work),
                )
            )
    cached = lambda slot: memory[slot].nbytes <= Gpu(arch).l2 // 2
    total = sum(min(n, memory[s].nbytes) if cached(s) else n for (s, _), n in moved.items())
    ends = {slot for slot, _ in moved if slot.kind in ("input", "output")}
    return found, total / sum(memory[slot].nbytes for slot in ends)
