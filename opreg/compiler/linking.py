"""Gives each stored stage its memory and each group its kernel, and lists them as a program."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

from opreg import dim, ir
from opreg.backends import backend_for
from opreg.compiler.kernels import Compiled, decided
from opreg.compiler.loops import LoopLinker, Order
from opreg.compiler.options import Choices
from opreg.compiler.overlaps import Overlaps, StepAccess
from opreg.compiler.storage import Storage
from opreg.dim import Extent, Requirement
from opreg.errors import ShapeError
from opreg.graph.tracing import Graph
from opreg.ir import passes
from opreg.ir.recurrence import Recurrence
from opreg.ir.stages import Compute, Defined, Input, Stage
from opreg.ir.tensor_loops import TensorLoop
from opreg.registry.call import Call
from opreg.runtime import control
from opreg.runtime.program import Program
from opreg.runtime.report import KernelReport
from opreg.runtime.slot import Slot
from opreg.schedules.context import Declined
from opreg.target import Target
from opreg.transforms import loop_shapes, pipelines
from opreg.transforms.aliasing import may_overwrite
from opreg.transforms.decisions import Decisions
from opreg.transforms.flatten import HandScheduled
from opreg.transforms.fusion import Group, fuse
from opreg.transforms.kernel import Kernel, extract, whole
from opreg.transforms.planes.kernels import PlaneResult
from opreg.transforms.shared_passes import SharedPass, share_passes


class Linker:
    """The program for `outputs`. `declined` says why each call gave up its own schedule.

    Its steps are `group`, `compile` and `program`, each of which builds on the last.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[Stage],
        target: Target,
        declined: Mapping[Call, str],
        decisions: Decisions,
    ) -> None:
        self.decisions = decisions
        self.graph, self.outputs, self.backend = graph, outputs, backend_for(target)
        self.reasons = {call.op.name: why for call, why in declined.items()}
        self.storage = Storage([value.source for value in graph.inputs], outputs)
        self.steps: list[Any] = []
        self.reports: list[KernelReport] = []
        self.accesses: list[StepAccess] = []
        self.order: Order = []
        self.layouts: dict[str, dict[str, None]] = {}
        for call in graph.calls:
            used = [*call.layouts, *[spec.layout for spec in call.outputs]]
            self.layouts.setdefault(call.op.name, {}).update(dict.fromkeys(filter(None, used)))

    def group(self, choices: Choices, *, together: bool) -> set[Stage]:
        """Share the stages out among kernels, and return the temporaries that pass between them."""
        self.choices = choices
        groups = fuse(
            self.outputs, self.decisions, together=together, prologues=self.backend.fuses_prologues
        )
        if together and choices.scheduled and self.backend.keeps_rows:
            groups = pipelines.joined(groups, self.outputs, self.decisions)
        home = {stage: group for group in groups for stage in group.stages}
        self.needed = {
            s for r, group in home.items() for s in r.sources if home.get(s) is not group
        }
        self.needed.update(self.outputs)
        self.groups: Sequence[Group | SharedPass] = groups
        if together and choices.scheduled and (sharing := self.backend.sharing):
            self.groups = share_passes(groups, self.outputs, self.needed, self.decisions, sharing)
        self.grouped = list(home)
        return self.needed.intersection(home).difference(self.outputs)

    def compile(self) -> dict[Call, str]:
        """Compile every kernel, and return the calls whose own schedules declined, with why."""
        self.declined: dict[Call, str] = {}
        self.siblings: dict[object, dict[int, Stage]] = {}
        for stage in self.grouped:
            if isinstance(stage, HandScheduled | PlaneResult):
                self.siblings.setdefault(_identity(stage), {})[stage.index] = stage
        self.order = self.block({stage for stage in self.grouped if not self.storage.depth[stage]})
        return self.declined

    def block(self, members: Collection[Stage]) -> Order:
        """Return the steps that compute `members`."""
        order: Order = []
        for group in self.groups:
            root = group.stages[-1]
            if root not in members:
                continue
            if isinstance(group, SharedPass):
                passes.after("fuse", group.kernel.outputs)
                order += self._kernel(self.backend.shape_loops(group.kernel), group.results)
            elif isinstance(root, TensorLoop):
                order += LoopLinker(root, self).link()
            elif isinstance(root, Defined):
                order += self._group(group, [s for s in group.stages if s in self.needed])
            elif isinstance(root, HandScheduled | PlaneResult) and (
                parts := self.siblings.pop(_identity(root), {})
            ):
                kernel = _kernel_of(root)
                order += self._kernel(kernel, [parts.get(k) for k in range(len(kernel.stored))])
        return order

    def _group(self, group: Group, results: Sequence[Stage]) -> Order:
        if all(stage.size == 0 for stage in results):
            return []
        kernel = self.backend.shape_loops(loop_shapes.coalesce(extract(group, results)))
        passes.after("fuse", kernel.outputs)
        return self._kernel(kernel, results)

    def _kernel(self, kernel: Kernel, results: Sequence[Stage | None]) -> Order:
        try:
            compiled = decided(kernel, self.backend.target, self.choices, self.decisions)
            self._add(kernel, results, compiled)
        except Declined as why:
            assert kernel.call is not None
            self.declined[kernel.call] = str(why).removeprefix(f"{kernel.call.op.name}: ")
            return []
        return [len(self.steps) - 1]

    def copy(self, source: Slot, target: Slot, like: Stage, owner: str) -> Order:
        """Return the step that copies a tensor `like` a stage."""
        axis, given = ir.axis(like.size), Input(like.name, (like.size,), like.dtype)
        copy = Compute.of("copy", [axis], ir.load(given, [axis]), owners=(owner,))
        self.storage.slots |= {given: source, copy: target}
        return self._group(fuse([copy], self.decisions)[0], [copy])

    def _add(self, kernel: Kernel, results: Sequence[Stage | None], compiled: Compiled) -> None:
        def actual(extent: Extent) -> Extent:
            return dim.evaluate(extent, kernel.sizes)

        reads = [self.storage.slot(kernel.bindings.get(stage, stage)) for stage in kernel.inputs]
        writes = [
            self.storage.slot(result) if result else self.storage.temporary(stage.nbytes)
            for result, stage in zip(results, kernel.outputs, strict=True)
        ]
        code = compiled.code
        scratch = [self.storage.temporary(actual(size)) for size in code.temporaries]
        in_place = _in_place(kernel, reads, writes) if code.in_place else ()
        self.accesses.append(StepAccess(reads, writes, set(in_place)))
        self.steps.append(step := code.step(kernel, (*reads, *writes, *scratch)))
        moved = actual(sum(stage.nbytes for stage in (*kernel.inputs, *kernel.outputs)))
        self.reports.append(
            attrs.evolve(self._report(kernel, compiled, moved), **code.details(step))
        )

    def _report(self, kernel: Kernel, compiled: Compiled, moved: Extent) -> KernelReport:
        operators = tuple(dict.fromkeys(o for stage in kernel.stages for o in stage.owners))
        own = "; ".join(self.reasons[name] for name in operators if name in self.reasons)
        return KernelReport(
            operators,
            tuple(stage.name for stage in kernel.stages if not isinstance(stage, Recurrence)),
            tuple(dict.fromkeys(layout for o in operators for layout in self.layouts.get(o, ()))),
            compiled.rule,
            {name: knob.value for name, knob in compiled.knobs.items()},
            {name: knob.options for name, knob in compiled.knobs.items()},
            {name: knob.source for name, knob in compiled.knobs.items()},
            {"own schedule": own, **compiled.declined} if own else compiled.declined,
            compiled.notes,
            moved,
            compiled.code.source,
            record=compiled.record,
            describe=lambda: kernel,
        )

    def _overlaps(self) -> Mapping[tuple[int, int], str]:
        overlaps = Overlaps(self.order, self.accesses)
        pairs = itertools.product(range(len(self.outputs)), range(len(self.graph.inputs)))
        rules = {(o, k): overlaps.allowed(Slot("output", o), Slot("input", k)) for o, k in pairs}
        return {pair: rule for pair, rule in rules.items() if rule}

    def program(self, requirements: Sequence[Requirement]) -> Program:
        graph = self.graph
        given = {e.name for v in graph.inputs for e in v.shape if isinstance(e, dim.Dim)}
        loops = control.loops_in(self.order)
        used = [e for v in graph.inputs for e in v.shape]
        used += [loop.count for loop in loops if not isinstance(loop.count, Slot)]
        if hidden := dim.names(*used) - given:
            raise ShapeError(
                f"{graph.name}: the extent {min(hidden)!r} must stand alone in some input"
            )
        program = Program(
            graph.name,
            tuple(value.source.name for value in graph.inputs if isinstance(value.source, Input)),
            tuple(value.spec for value in graph.inputs),
            tuple(value.spec for value in graph.outputs),
            tuple(requirements),
            tuple(self.steps),
            tuple(self.storage.constants),
            tuple(self.storage.temporaries),
            self._overlaps(),
            b"",
            control=tuple(self.order) if loops else (),
        )
        return self.backend.link(program)


def _in_place(
    kernel: Kernel, reads: Sequence[Slot], writes: Sequence[Slot]
) -> Iterator[tuple[Slot, Slot]]:
    """Yield each pair (written, read) of the caller's or a loop's that may be the same memory."""
    views: dict[Slot, list[Stage]] = {}
    for stage, slot in zip(kernel.inputs, reads, strict=True):
        views.setdefault(slot, []).append(stage)
    for output, written in zip(kernel.outputs, writes, strict=True):
        for read in views:
            shared = written.kind in ("output", "cursor") and read.kind in ("input", "cursor")
            if shared and all(may_overwrite(kernel, output, view) for view in views[read]):
                yield written, read


def _identity(stage: HandScheduled | PlaneResult) -> object:
    maker = stage.call if isinstance(stage, HandScheduled) else stage.kernel
    return maker, tuple(token.data for token in stage.operands)


def _kernel_of(stage: HandScheduled | PlaneResult) -> Kernel:
    operands = [token.data for token in stage.operands]
    if isinstance(stage, HandScheduled):
        return whole(stage.call, operands)
    bindings = dict(zip(stage.kernel.inputs, operands, strict=True))
    return attrs.evolve(stage.kernel, bindings=bindings)
