"""One kernel's way to machine code: its tuning record, its schedule, and then its back end."""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Mapping
from typing import Any

import attrs
from tvm import s_tir

from opreg.backends import backend_for
from opreg.backends.backend import Backend, KernelCode, Rule
from opreg.backends.tvm import blame, legality
from opreg.backends.tvm.blame import schedule_error
from opreg.backends.unheeded import unheeded
from opreg.compiler.options import Choices
from opreg.errors import OpregError, ScheduleError, blaming
from opreg.ir import passes
from opreg.ir.fingerprint import fingerprint
from opreg.ir.recurrence import holds_recurrence
from opreg.ir.stages import Compute
from opreg.records import files, library, selection
from opreg.records.record import Record
from opreg.runtime.decision import Decision
from opreg.schedules.context import Declined, Knob, Scheduler, spellings
from opreg.target import Target
from opreg.transforms import access
from opreg.transforms.decisions import Decisions
from opreg.transforms.kernel import Kernel

DECIDED_AGAINST = "it was decided against"

_KEPT_KERNELS = 2048
_OTHER_RULE = "the rule"  # which is no fault of a record's, since a decision can change the rule


@attrs.frozen(eq=False)
class Compiled:
    """A kernel's code, and how it came to be scheduled so."""

    code: KernelCode
    rule: str
    knobs: Mapping[str, Knob]
    declined: Mapping[str, str]
    notes: tuple[str, ...]
    record: str = ""  # the tuning record that was used, or why none was


_recent: collections.OrderedDict[Any, Compiled] = collections.OrderedDict()


def decided(kernel: Kernel, target: Target, choices: Choices, decisions: Decisions) -> Compiled:
    """Return the code for `kernel`, with the rule and any knobs that have been pinned or tuned."""
    last, rules = kernel.stages[-1], backend_for(target).rules
    options = ("first that fits", rules[-1].__name__)
    plain = all(type(s) is Compute and not access.is_contraction(s) for s in kernel.stages)
    free = plain and choices.scheduled and kernel.call is None and kernel.plane is None
    general = free and decisions.asks("rule", options[1], last)
    suffix, pins = decisions.knobs(last)
    pins.pop("rule", None)
    choices = attrs.evolve(choices, general=general)
    compiled = compile_kernel(
        kernel, target, attrs.evolve(choices, knobs={**choices.knobs, **pins})
    )
    taken = {name for name, knob in compiled.knobs.items() if knob.source == "chosen"}
    if pins and taken.isdisjoint(pins):  # idle pins must not hide a record
        compiled = compile_kernel(kernel, target, choices)
    if general or (free and len(compiled.declined) < len(rules) - 1):
        decisions.choose("rule", last, options, options[0], compiled.rule, beside=kernel.stages)
    for name, knob in compiled.knobs.items():
        if knob.source == "tuned" or name in pins:
            spelt = tuple(map(json.loads, spellings(knob.options)))
            value, key = spelt[knob.options.index(knob.value)], name + suffix
            decisions.settings.append(Decision(key, spelt, value, knob.source))
    return compiled


def compile_kernel(kernel: Kernel, target: Target, choices: Choices) -> Compiled:
    """Return the code for `kernel`, with the knobs of the best tuning record that is valid."""
    untuned = attrs.evolve(choices, logs=None, as_written=choices.as_written and bool(kernel.call))
    if choices.logs is None or choices.knobs or not choices.scheduled:
        return _cached(kernel, target, untuned)
    found, why = selection.matches(kernel, target, choices.tiers or library.tiers(choices.logs))
    for match in found:
        tuned = _as_recorded(kernel, target, match.record, untuned)
        if isinstance(tuned, Compiled):
            return attrs.evolve(tuned, record=str(match))
        why = f"{match.place}: {tuned}"
        if not match.shipped and not match.differences and not tuned.startswith(_OTHER_RULE):
            files.warn(f"{match.place}: skipped a record, because {tuned}")
    compiled = _cached(kernel, target, untuned)
    return attrs.evolve(compiled, record=f"none; {why}") if compiled.knobs else compiled


def _as_recorded(
    kernel: Kernel, target: Target, record: Record, untuned: Choices
) -> Compiled | str:
    """Return the code with just the rule and knob values of `record`, or why there is none."""
    try:
        compiled = _cached(kernel, target, attrs.evolve(untuned, knobs=record.knobs))
    except OpregError as error:
        return f"its knob values are illegal: {error}"
    if compiled.rule != record.rule:
        why = compiled.declined.get(record.rule, f"the rule {compiled.rule!r} takes the kernel")
        return f"{_OTHER_RULE} {record.rule!r} does not apply: {why}"
    for name, value in record.knobs.items():
        if name not in compiled.knobs:
            return f"the schedule has no knob {name!r}"
        if compiled.knobs[name].source != "chosen":
            return f"{value!r} is not an option of the knob {name!r}"
    tuned = {name: attrs.evolve(compiled.knobs[name], source="tuned") for name in record.knobs}
    return attrs.evolve(compiled, knobs={**compiled.knobs, **tuned})


def _cached(kernel: Kernel, target: Target, choices: Choices) -> Compiled:
    """Compile `kernel` only if no kernel of its structure has been, with these choices."""
    backend = backend_for(target)
    lanes = backend.machine.lanes("float32")
    structure = fingerprint(
        kernel.inputs, kernel.stages, kernel.stored, kernel.shared, kernel.plane, lanes=lanes
    )
    key = (structure, backend.specialisation(kernel), target, repr(choices), kernel.call)
    if key not in _recent or passes.is_watched():
        with blaming(" + ".join(kernel.stages[-1].owners[-3:]) or "kernel"):
            _recent[key] = _first_that_lowers(kernel, backend, choices)
        if len(_recent) > _KEPT_KERNELS:
            _recent.popitem(last=False)
    _recent.move_to_end(key)
    return _recent[key]


def rules_for(kernel: Kernel, target: Target) -> dict[str, Rule]:
    """Return the schedules to try on `kernel`, in order and by name."""
    if (call := kernel.call) is None:
        return {rule.__name__: rule for rule in backend_for(target).rules}

    def own(s: Scheduler) -> None:
        call.op.run_hook(f"schedule:{target.kind}", call.attrs, s, target=target)

    return {"own schedule": own}


def _first_that_lowers(kernel: Kernel, backend: Backend, choices: Choices) -> Compiled:
    """Apply the first rule that takes `kernel`. With none, it is plain loops, which always work."""
    declined: dict[str, str] = {}
    for name, rule in rules_for(kernel, backend.target).items() if choices.scheduled else ():
        if choices.general and rule is not backend.rules[-1]:
            declined[name] = DECIDED_AGAINST
            continue
        s = backend.scheduler(kernel, choices.knobs)
        s.as_written = choices.as_written
        if kernel.call is not None:
            if holds_recurrence(kernel.stages):
                raise ScheduleError(
                    "a recurrence, a scan of tuples, a dsl.reduce or a tuple of tensors that share "
                    "work has no loops in TVM, and is left to the rules; remove the schedule"
                )
            try:
                rule(s)
            except Exception as error:
                raise schedule_error(error) from error
            return lower(kernel, s, name, declined)
        # Any other exception is a bug in the rule, which a slower one must not hide.
        try:
            return lower(kernel, s, rule(s) or name, declined)
        except Declined as why:
            declined[name] = str(why)
        except (ScheduleError, s_tir.ScheduleError) as error:
            declined[name] = f"its schedule was refused: {blame.reason(error)}"
    plain = lower(kernel, backend.scheduler(kernel), "none", declined)
    return attrs.evolve(plain, notes=("no rule fits, so it runs as written", *plain.notes))


def lower(kernel: Kernel, s: Scheduler, rule: str, declined: Mapping[str, str]) -> Compiled:
    """Return the code of `kernel` as `rule` has scheduled it in `s`."""
    backend = backend_for(s.target)
    code = backend.generate(kernel, s) if kernel.call is None else _own(kernel, s, backend)
    if isinstance(code, ScheduleError):
        same = lambda earlier: str(_own(kernel, earlier, backend.rehearsing())) == str(code)
        step = blame.first_step(s, same)
        raise step.failed(str(code)) if step else code
    notes = [] if kernel.call is None else unheeded(s, backend)
    for note in notes:
        asks = functools.partial(lambda note, earlier: note in unheeded(earlier, backend), note)
        if step := blame.first_step(s, asks):
            step.warn(note)
    return Compiled(code, rule, s.knobs, declined, (*notes, *code.notes))


def _own(kernel: Kernel, s: Scheduler, backend: Backend) -> KernelCode | ScheduleError:
    """Return the code of a user's schedule, or why it has none."""
    try:
        legality.verify(s)
        return backend.generate(kernel, s)
    except ScheduleError as error:
        return error
    except (OpregError, OSError):
        raise
    except Exception as error:  # TVM's passes raise every kind, on loops that its own steps made
        refusal = ScheduleError(f"it cannot be lowered: {blame.reason(error)}")
        refusal.__cause__ = error
        return refusal
