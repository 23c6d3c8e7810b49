"""The back end for NVIDIA's GPUs, through CUDA C."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence

import attrs
from tvm import tirx

from opreg import dtypes
from opreg.backends.backend import Backend
from opreg.backends.cuda import kernels
from opreg.backends.cuda.bindings import PACK_WIDTHS
from opreg.backends.cuda.identity import device_name
from opreg.backends.cuda.kernels import CudaCode
from opreg.backends.tvm.placements import found
from opreg.ir.recurrence import holds_recurrence
from opreg.ir.stages import Stage, Table
from opreg.runtime.cuda import driver
from opreg.schedules import cuda
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda.planes.model import GpuPlanes
from opreg.schedules.machine import Gpu
from opreg.schedules.steps import LANES
from opreg.transforms import column_sums, loop_shapes
from opreg.transforms.decisions import Decisions
from opreg.transforms.kernel import Kernel


class CudaBackend(Backend):
    rules = cuda.RULES
    loop_annotations = (LANES,)
    sharing = column_sums.BY_ROWS

    @functools.cached_property
    def machine(self) -> Gpu:
        return Gpu(self.target.arch or driver.default_arch())

    @property
    def planes(self) -> GpuPlanes:
        return GpuPlanes(self.machine)

    def device(self) -> tuple[str, str, int]:
        arch = self.machine.arch
        return device_name(self.target, arch), arch, 0

    def prepare(self, outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
        return cuda.prepare(outputs, decisions)

    def shape_loops(self, kernel: Kernel) -> Kernel:
        # A thread would have to divide by each dynamic extent but one.
        return loop_shapes.generalise(kernel) if len(kernel.shared) == 1 else kernel

    def specialisation(self, kernel: Kernel) -> str:
        """A network's steps are written out with their entries of the integer tables."""
        tables = (x for x in kernel.inputs if isinstance(x, Table) and dtypes.is_integer(x.dtype))
        read = tables if holds_recurrence(kernel.stages) else ()
        return hashlib.sha256(b"".join(table.values.tobytes() for table in read)).hexdigest()

    def unheeded(self, s: Scheduler) -> Iterator[str]:
        for loop in found(s.tir.mod["main"].body, tirx.For):
            if loop.kind == tirx.ForKind.PARALLEL:
                yield "a parallel loop is serial on cuda; bind it to blocks or threads"
            vector = loop.kind == tirx.ForKind.VECTORIZED or LANES in loop.annotations
            if vector and getattr(loop.extent, "value", None) not in (1, *PACK_WIDTHS):
                yield f"only a loop whose extent is one of {PACK_WIDTHS} is vectorised on cuda"

    def rehearsing(self) -> CudaBackend:
        return CudaBackend(attrs.evolve(self.target, emulate=True))  # which needs no cubin

    def generate(self, kernel: Kernel, s: Scheduler) -> CudaCode:
        return kernels.generate(s, kernel, emulate=self.target.emulate)
