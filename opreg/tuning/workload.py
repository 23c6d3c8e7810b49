"""The distinct kernels of a function, each cut out as a program of its own."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import optree

from opreg import dim, dtypes
from opreg.backends import backend_for
from opreg.compiler import kernels
from opreg.compiler.kernels import Compiled
from opreg.compiler.options import Choices
from opreg.dim import Extent
from opreg.ir import stages
from opreg.ir.stages import Stage
from opreg.records import identity
from opreg.runtime import bound, control
from opreg.runtime.arrays import Array
from opreg.runtime.control import StepLoop
from opreg.runtime.executable import Executable
from opreg.runtime.slot import Slot
from opreg.schedules.context import Scheduler
from opreg.spec import Spec
from opreg.transforms.kernel import Kernel
from opreg.tuning.job import Place, Subject
from opreg.tuning.space import Declaration, Values, to_knobs

_WHILE_TURNS = 16  # a guess, by which to share out the trials


class _Steered(Scheduler):
    """Takes the options nearest to those `wanted`, and reports each choice as it is made."""

    wanted: Values
    declared: Callable[[Declaration, str], None]

    def knob(self, name: str, options: Sequence[Any], default: Any = None) -> Any:
        options = tuple(options)
        if name not in self.knobs:
            usual = super().knob(name, options, default)
            del self.knobs[name]
            declaration = Declaration.of(name, options, usual)
            value = declaration.choose(self.wanted)
            self.declared(declaration, value)
            self._chosen = to_knobs({name: value})
        return super().knob(name, options, default)


class Workload:
    """A program that was compiled with default knobs, at `place` in its job."""

    def __init__(self, whole: Executable, place: Place) -> None:
        self.whole, self.target = whole, whole.target
        found: dict[Any, Subject] = {}
        for step, count in _runs(self.whole.program.order):
            report = self.whole.kernels[step]
            blank = identity.blank(report.kernel, self.target, report.rule)
            declared = [
                Declaration.of(n, report.knob_options[n], v) for n, v in report.knobs.items()
            ]
            route = tuple((declaration, declaration.default) for declaration in declared)
            if "chosen" in report.knob_sources.values():  # no record applies to a pinned kernel
                continue
            work = sum(map(stages.work, report.kernel.stages))
            least = bound.total([step], {step: report.bound}) or None
            here = attrs.evolve(place, step=step)
            known = found.get(blank.task) or Subject(blank, here, 0, route, work, least)
            found[blank.task] = attrs.evolve(known, count=known.count + count)
        self.subjects = list(found.values())

    def kernel(self, step: int) -> Kernel:
        kernel: Kernel = self.whole.kernels[step].kernel
        return kernel

    def schedule(
        self, step: int, wanted: Values, declared: Callable[[Declaration, str], None]
    ) -> Scheduler:
        """Apply the kernel's rule, calling `declared` for each knob."""
        kernel, target = self.kernel(step), self.target
        s: _Steered = backend_for(target).scheduler(kernel, kind=_Steered)
        s.wanted, s.declared = wanted, declared
        s.as_written = True  # each candidate's results are compared
        passed = self.whole.kernels[step].declined
        rules = kernels.rules_for(kernel, target)
        if rule := next((rules[name] for name in rules if name not in passed), None):
            try:
                rule(s)
            except Exception as error:
                raise kernels.schedule_error(error) from error
        return s

    def build(self, step: int, s: Scheduler) -> tuple[Executable, str]:
        """Return the kernel alone as `s` has scheduled it, and a digest of its binary."""
        compiled = kernels.lower(self.kernel(step), s, self.whole.kernels[step].rule, {})
        return self._alone(step, compiled), hashlib.sha256(compiled.code.binary).hexdigest()

    def reference(self, step: int) -> Executable:
        """Return what candidates must agree with. A user's default may be as wrong as any."""
        kernel = self.kernel(step)
        general = kernels.DECIDED_AGAINST in self.whole.kernels[step].declined.values()
        choices = Choices(scheduled=kernel.call is None, logs=None, general=general)
        return self._alone(step, kernels.compile_kernel(kernel, self.target, choices))

    def _reads(self, step: int) -> list[tuple[Slot, Spec]]:
        kernel, slots = self.kernel(step), self.whole.program.steps[step].tensors
        return [(slot, _flat(kernel, s)) for slot, s in zip(slots, kernel.inputs, strict=False)]

    def _alone(self, step: int, compiled: Compiled) -> Executable:
        kernel = self.kernel(step)
        inputs: list[Spec] = []
        reads = []
        for slot, spec in self._reads(step):
            reads.append(slot if slot.kind == "constant" else Slot("input", len(inputs)))
            inputs += [] if slot.kind == "constant" else [spec]
        outputs = [_flat(kernel, stage) for stage in kernel.outputs]
        writes = [Slot("output", k) for k in range(len(outputs))]
        scratch = {
            Slot("temporary", k): dim.evaluate(size, kernel.sizes)
            for k, size in enumerate(compiled.code.temporaries)
        }
        only = compiled.code.step(kernel, (*reads, *writes, *scratch))
        return self._executable([only], (0,), inputs, outputs, scratch, {})

    def operands(self, step: int, arguments: Sequence[Array]) -> list[Array]:
        """Return what the kernel reads when the whole function is called on `arguments`."""
        program = self.whole.program
        cursors = {c.slot: c for loop in control.loops_in(program.order) for c in loop.cursors}

        def place(slot: Slot, offset: Any = 0) -> control.Place:
            cursor = cursors.get(slot)  # a carry's first memory has a likely value at any time
            return place(cursor.start, offset + cursor.offset) if cursor else (slot, offset)

        reads = [(place(slot), spec) for slot, spec in self._reads(step) if slot.kind != "constant"]
        arrays = {Slot("input", k): array for k, array in enumerate(arguments)}
        arrays |= {Slot("constant", k): array for k, array in enumerate(program.constants)}
        if made := dict.fromkeys(slot for (slot, _), _ in reads if slot not in arrays):
            sizes = {Slot("temporary", k): size for k, size in enumerate(program.temporaries)}
            for k, spec in enumerate(program.outputs):
                sizes[Slot("output", k)] = spec.size * dtypes.itemsize(spec.dtype)
            specs = [Spec((sizes[slot],), "uint8") for slot in made]
            kept = {slot: Slot("output", k) for k, slot in enumerate(made)}
            scratch = {slot: size for slot, size in sizes.items() if slot not in made}
            order = _before(program.order, step)
            before = self._executable(program.steps, order, program.inputs, specs, scratch, kept)
            arrays.update(zip(made, before.call_flat(arguments), strict=True))
        return [
            np.frombuffer(arrays[slot].tobytes(), dtypes.to_numpy(spec.dtype), spec.size, at).copy()
            for (slot, at), spec in reads
        ]

    def _executable(
        self,
        steps: Sequence[Any],
        order: Sequence[int | StepLoop],
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        scratch: Mapping[Slot, Extent],
        moved: Mapping[Slot, Slot],
    ) -> Executable:
        """Make a program of `order`, with just the constants and the `scratch` that it uses."""
        program = self.whole.program
        numbers = [item for item in control.nested(order) if isinstance(item, int)]
        used = dict.fromkeys(slot for slots in control.uses(steps, order) for slot in slots)
        constants = [slot for slot in used if slot.kind == "constant"]
        temporaries = [slot for slot in used if slot in scratch]
        slots = {slot: Slot("constant", k) for k, slot in enumerate(constants)}
        slots |= {slot: Slot("temporary", k) for k, slot in enumerate(temporaries)} | dict(moved)

        def renumbered(item: int | StepLoop) -> int | StepLoop:
            if isinstance(item, int):
                return numbers.index(item)
            new: Any = lambda slot: slots.get(slot, slot)
            return attrs.evolve(
                item,
                cursors=tuple(attrs.evolve(c, start=new(c.start)) for c in item.cursors),
                head=tuple(map(renumbered, item.head)),
                body=tuple(map(renumbered, item.body)),
                count=new(item.count),
                test=new(item.test),
            )

        part = attrs.evolve(
            program,
            input_names=tuple(f"x{k}" for k in range(len(inputs))),
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            requirements=(),
            steps=tuple(
                attrs.evolve(steps[k], tensors=tuple(slots.get(s, s) for s in steps[k].tensors))
                for k in numbers
            ),
            constants=tuple(program.constants[slot.number] for slot in constants),
            temporaries=tuple(scratch[slot] for slot in temporaries),
            overlaps={},
            control=tuple(map(renumbered, order)) if control.loops_in(order) else (),
        )
        flat: list[Any] = [(0,) * len(specs) for specs in (inputs, outputs)]
        taken, given = (optree.tree_structure(leaves) for leaves in flat)
        return Executable(part, self.target, (), taken, given)


def _runs(order: Sequence[int | StepLoop], count: Any = 1) -> Iterator[tuple[int, int]]:
    """Yield each step, and how often a call runs it."""
    for item in order:
        if isinstance(item, int):
            yield item, count
        else:
            turns = _WHILE_TURNS if isinstance(item.count, Slot) else item.count
            yield from _runs((*item.head, *item.body), count * turns)


def _before(order: Sequence[int | StepLoop], step: int) -> tuple[int | StepLoop, ...]:
    """Return what runs before `step` first does."""
    k = next(k for k, item in enumerate(order) if step in control.nested([item]))
    if isinstance(loop := order[k], int):
        return tuple(order[:k])
    body = _before((*loop.head, *loop.body), step)
    return (*order[:k], StepLoop(loop.name, 1, loop.cursors, (), body))


def _flat(kernel: Kernel, stage: Stage) -> Spec:
    return Spec((dim.evaluate(stage.size, kernel.sizes),), dtypes.concrete(stage.dtype))
