"""`Backend`: all that the compiler asks about a target, and `KernelCode`: what it gets back."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from opreg.backends.tvm.te_export import Export
from opreg.dim import Extent
from opreg.ir.stages import Stage
from opreg.runtime.bound import OneCore
from opreg.runtime.program import Program
from opreg.runtime.slot import Slot
from opreg.schedules.context import Scheduler
from opreg.target import Target
from opreg.transforms.decisions import Decisions
from opreg.transforms.kernel import Kernel
from opreg.transforms.planes.model import PlaneModel
from opreg.transforms.shared_passes import Sharing

# A rule schedules a kernel or declines it. One that serves several classes returns this one's name.
Rule = Callable[[Scheduler], str | None]


class KernelCode(Protocol):
    """A kernel's code, which takes its inputs, outputs and `temporaries`, and then its extents."""

    @property
    def temporaries(self) -> tuple[Extent, ...]:
        """The bytes of each."""

    @property
    def in_place(self) -> bool:
        """Whether its accesses keep their order, so that an output may lie over an input."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What makes it slower than it might be."""

    @property
    def binary(self) -> bytes:
        """What is equal for two schedules that run alike."""

    def source(self, language: str) -> str: ...

    def step(self, kernel: Kernel, tensors: tuple[Slot, ...]) -> Any:
        """Return the runtime's record of one run on `tensors`."""

    def details(self, step: Any) -> Mapping[str, Any]:
        """Return the target's own fields of the `KernelReport` for `step`."""


class Backend(abc.ABC):
    """A target's machine model, preparation, rules, code generator and loader.

    Attributes:
        rules: In the order that they are tried.
        loop_annotations: The keys that it heeds on a loop.
        fuses_prologues: Whether a contraction may compute its row operand a block at a time.
        keeps_rows: Whether a kernel may keep the latest rows of its intermediates in cache.
        sharing: How kernels that stream the same tensor may become one.
    """

    rules: ClassVar[Sequence[Rule]]
    loop_annotations: ClassVar[tuple[str, ...]]
    fuses_prologues: ClassVar[bool] = False
    keeps_rows: ClassVar[bool] = False
    sharing: ClassVar[Sharing | None] = None

    def __init__(self, target: Target) -> None:
        self.target = target

    @functools.cached_property
    @abc.abstractmethod
    def machine(self) -> Any:
        """The model of the processor, which schedules see as `s.machine`."""

    @property
    def planes(self) -> PlaneModel | None:
        """What its kernels that visit a `Plane` can do, if it has a rule for them."""
        return None

    @abc.abstractmethod
    def device(self) -> tuple[str, str, int]:
        """Return what tuning records know it by: its model, its family, and the threads used."""

    def bound(self, kernel: Kernel) -> OneCore | None:
        """Return the time that memory and that arithmetic allow a kernel, if there is a model."""
        return None

    def prepare(self, outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
        """Add the stages that the rules need, before fusion."""
        return list(outputs)

    @abc.abstractmethod
    def shape_loops(self, kernel: Kernel) -> Kernel:
        """Give a fused kernel the loops that suit the rules."""

    def specialisation(self, kernel: Kernel) -> str:
        """Return what the code of `kernel` depends on, beside its structure."""
        return ""

    def scheduler(
        self, kernel: Kernel, chosen: Mapping[str, Any] | None = None, kind: Any = Scheduler
    ) -> Any:
        """Return a `Scheduler`, or a subclass, for `kernel` with the knob values `chosen`."""
        return kind(kernel, self.target, self.machine, Export.of, chosen)

    @abc.abstractmethod
    def unheeded(self, s: Scheduler) -> Iterator[str]:
        """Yield a sentence for each request about the loops of `s` that it will pass over."""

    def rehearsing(self) -> Backend:
        """Return a back end that refuses the same schedules, and may be quicker."""
        return self

    @abc.abstractmethod
    def generate(self, kernel: Kernel, s: Scheduler) -> KernelCode:
        """Return the code of `kernel`, as `s` has scheduled it."""

    def link(self, program: Program) -> Program:
        """Return `program` with what the runtime needs to load it."""
        return program
