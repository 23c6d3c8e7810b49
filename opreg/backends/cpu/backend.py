"""The back end for CPUs, through LLVM."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import attrs

from opreg.backends.backend import Backend
from opreg.backends.cpu import diagnosis, lowering, objects, probe, requests
from opreg.backends.cpu.lowering import CpuCode
from opreg.ir.stages import Stage
from opreg.runtime.bound import OneCore
from opreg.runtime.cpu.processor import Processor
from opreg.runtime.cpu.threads import thread_count
from opreg.runtime.program import Program
from opreg.schedules import llvm, steps
from opreg.schedules.context import Scheduler
from opreg.schedules.llvm.words import read_whole_words
from opreg.schedules.machine import Cpu
from opreg.transforms import loop_shapes, shared_passes
from opreg.transforms.decisions import Decisions
from opreg.transforms.kernel import Kernel
from opreg.transforms.planes.model import PlaneModel


class CpuBackend(Backend):
    rules = llvm.RULES
    loop_annotations = (steps.LANES, steps.PREFETCH, steps.PREFETCH_NEXT, steps.STREAM)
    fuses_prologues = True
    keeps_rows = True
    sharing = shared_passes.BY_SLICES
    planes = PlaneModel()

    @functools.cached_property
    def machine(self) -> Cpu:
        return probe.describe(self.target.cpu)

    def device(self) -> tuple[str, str, int]:
        cpu = self.machine
        vectors = f"{cpu.vector_bytes * 8}-bit"
        family = f"{cpu.triple.partition('-')[0]} {vectors} L2={cpu.l2 >> 10}K"
        return f"{cpu.cpu} {vectors}", family, thread_count()

    def bound(self, kernel: Kernel) -> OneCore:
        return diagnosis.least_time(kernel, self.machine)

    def prepare(self, outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
        return llvm.prepare(outputs, self.machine, decisions)

    def shape_loops(self, kernel: Kernel) -> Kernel:
        return loop_shapes.tabulate_rows(loop_shapes.generalise(read_whole_words(kernel)))

    def unheeded(self, s: Scheduler) -> Iterator[str]:
        return requests.unheeded(s)

    def generate(self, kernel: Kernel, s: Scheduler) -> CpuCode:
        return lowering.generate(kernel, s)

    def link(self, program: Program) -> Program:
        cpu = self.machine
        return attrs.evolve(
            program,
            processor=Processor(cpu.triple, cpu.cpu, tuple(sorted(cpu.instruction_sets))),
            launcher=objects.runtime_code("launcher.ll", cpu.triple),
            gate=objects.runtime_code("gate.ll", cpu.triple),
            unrunnable=self._unrunnable(),
        )

    def _unrunnable(self) -> str | None:
        wanted, here = self.machine, probe.describe(None)
        missing = sorted(wanted.instruction_sets - here.instruction_sets)
        if wanted.triple == here.triple and not missing:
            return None
        lacks = f", which lacks {', '.join(missing[:4])}" if wanted.triple == here.triple else ""
        return f"it was compiled for {wanted.cpu}, and cannot run on this {here.cpu}{lacks}"
