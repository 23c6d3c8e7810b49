"""One scheduled kernel's way to CUDA: its grids, their source, and a cubin."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from opreg import dim
from opreg.backends.cuda import (
    barriers,
    bindings,
    butterflies,
    contractions,
    scans,
    sweeps,
    teams,
    toolchain,
    transposes,
    updates,
    windows,
)
from opreg.backends.cuda.grids import Grid, is_global
from opreg.backends.cuda.planes import tasks
from opreg.backends.cuda.source import write_source
from opreg.backends.memory import Memory
from opreg.dim import Extent
from opreg.errors import ScheduleError
from opreg.ir import loops, passes, stages
from opreg.ir.printing import text_of
from opreg.ir.recurrence import Recurrence
from opreg.ir.stages import Stage
from opreg.runtime.cuda.launch import CudaStep, Launch, Module
from opreg.runtime.cuda.report import CudaReport, Resources
from opreg.runtime.slot import Slot
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import mappings
from opreg.schedules.cuda.planes.panels import PanelMapping
from opreg.transforms.kernel import Kernel
from opreg.transforms.loop_shapes import is_elementwise
from opreg.transforms.sweeps import as_defined

_LOWERINGS: dict[type, Callable[..., list[Grid]]] = {
    mappings.Swept: sweeps.lower,
    mappings.Butterflies: butterflies.lower,
    mappings.Scanned: scans.lower,
    mappings.Teams: teams.lower,
    mappings.Transposed: transposes.lower,
    mappings.Windowed: windows.lower,
    mappings.Contraction: contractions.lower,
    mappings.Updates: updates.lower,
    PanelMapping: tasks.lower,
}
_WORTH_A_NOTE = 1 << 16


@attrs.frozen(eq=False)
class CudaCode:
    """A kernel's module and launches. Only one that is `in_place` may write over an input."""

    module: Module
    launches: tuple[Launch, ...]
    temporaries: tuple[Extent, ...]
    in_place: bool
    notes: tuple[str, ...]
    schedule: Callable[[], str]

    @property
    def binary(self) -> bytes:
        return (self.module.cubin or self.module.source.encode()) + repr(self.launches).encode()

    def step(self, kernel: Kernel, tensors: tuple[Slot, ...]) -> CudaStep:
        launches = tuple(launch.resized(kernel.sizes) for launch in self.launches)
        return CudaStep(self.module, launches, tensors, len(kernel.inputs), kernel.extent_values)

    def details(self, step: CudaStep) -> Mapping[str, Any]:
        return {"cuda": CudaReport(step, self.resources)}

    def resources(self) -> Mapping[str, Resources]:
        return toolchain.build(self.module.source, self.module.arch).resources

    def source(self, language: str) -> str:
        if language == "ptx":
            return toolchain.build(self.module.source, self.module.arch).ptx
        return self.schedule() if language == "tir" else self.module.source


def generate(s: Scheduler, kernel: Kernel, *, emulate: bool) -> CudaCode:
    """Return the code of `kernel`, as `s` has scheduled it."""
    if isinstance(first := kernel.stages[0], Recurrence) and not s.launches:
        s.launches.append(mappings.Swept(kernel.stages, as_defined(first), 1))
    grids, buffers = _mapped(s) if s.launches else bindings.read_grids(s)
    for grid in grids:
        passes.after("schedule", grid.body, grid.threads)
        _check_shared_memory(grid, s.machine.most_shared_bytes)
        barriers.check_uniform(grid)
    visible = [buffers[stage] for stage in (*kernel.inputs, *s.kernel.outputs)]
    touched = dict.fromkeys(b for grid in grids for b in loops.touched(grid.body))
    temporaries = tuple(b for b in touched if is_global(b) and b not in visible)
    # Elsewhere one thread may still be reading what another overwrites.
    in_place = bool(s.launches) and is_elementwise(kernel)
    source, launches = write_source(
        grids, [*visible, *temporaries], kernel.extents, distinct=not in_place
    )
    arch = s.machine.arch
    cubin = b"" if emulate else toolchain.build(source, arch).cubin
    halves = any(isinstance(m, mappings.Contraction) and m.warps for m in s.launches)
    halves |= any(isinstance(m, PanelMapping) and m.on_tensor_cores for m in s.launches)
    module = Module(source, arch, cubin, ("tensor cores",) * halves)
    notes = tuple(_slow_spots(s, launches))
    sizes = tuple(buffer.nbytes for buffer in temporaries)
    return CudaCode(module, launches, sizes, in_place, notes, functools.partial(_script, s))


def _mapped(s: Scheduler) -> tuple[list[Grid], Any]:
    memory, grids = Memory(), []
    readers = stages.readers(s.kernel.stages)
    for mapping in s.launches:
        stored: set[Stage] = set(s.kernel.outputs)
        # A stage that is not the kernel's is one that a later mapping asked for.
        stored.update(
            m for m in mapping.stages if not set(readers.get(m, [None])) <= set(mapping.stages)
        )
        grids += _LOWERINGS[type(mapping)](mapping, memory, stored)
    return grids, memory


def _script(s: Scheduler) -> str:
    if isinstance(s.kernel.stages[0], Recurrence):
        return text_of(s.kernel.stages)
    return str(s.tir.mod.script())


def _check_shared_memory(grid: Grid, most: int) -> None:
    if grid.shared_bytes > most:
        largest = max(grid.shared_offsets, key=lambda buffer: buffer.nbytes)
        raise ScheduleError(
            f"the schedule needs {grid.shared_bytes:,} bytes of shared memory, and a block has "
            f"{most:,}; make the tile of {largest.name!r} smaller, for example by "
            "computing it at an inner loop"
        )


def _slow_spots(s: Scheduler, launches: Sequence[Launch]) -> Iterator[str]:
    if max(map(stages.work, s.kernel.stages)) < _WORTH_A_NOTE:
        return
    if any(launch.block == (1, 1, 1) for launch in launches):
        yield "a launch has no loop bound to threads"
    elif all(dim.estimate(x * y * z) == 1 for x, y, z in (launch.tiles for launch in launches)):
        yield "it runs on one block"
