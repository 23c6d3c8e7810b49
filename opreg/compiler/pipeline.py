"""The one path from a graph to an executable."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import optree

from opreg.backends import backend_for
from opreg.backends.backend import Backend
from opreg.compiler.estimates import estimated
from opreg.compiler.linking import Linker
from opreg.compiler.options import Options
from opreg.errors import AllocationError
from opreg.graph.drawing import draw
from opreg.graph.tracing import Graph
from opreg.ir import passes, stages
from opreg.ir.stages import Stage
from opreg.records import functions, library
from opreg.records.record import STRUCTURE
from opreg.registry.call import Call
from opreg.runtime.executable import Executable
from opreg.target import Target
from opreg.transforms import simplify
from opreg.transforms.decisions import Decisions
from opreg.transforms.flatten import flatten
from opreg.transforms.inline import inline, inline_again
from opreg.transforms.layouts import correct_layouts
from opreg.transforms.phases import split_phases
from opreg.transforms.planes import fuse_planes
from opreg.transforms.recomputing import Spills
from opreg.transforms.separable import separate_windows
from opreg.transforms.sweeps import crop_members
from opreg.transforms.temporaries import lay_out
from opreg.transforms.unscatter import gather_windows
from opreg.transforms.views import read_in_place

_MOST_ELEMENTS = 1 << 56


def build(
    graph: Graph, target: Target, structure: optree.PyTreeSpec, options: Options | None = None
) -> Executable:
    """Compile `graph`, whose arguments are nested as `structure`."""
    options = options or Options()
    if options.correct_layouts:
        graph = correct_layouts(graph, target)
    declined: dict[Call, str] = {}  # the calls whose own schedules have declined, and why
    tuned, record, backend = options.tuned, "", backend_for(target)
    spills = Spills() if backend.keeps_rows else None
    while True:
        outputs, requirements = flatten(
            graph, target, declined if options.choices.scheduled and options.own_schedules else None
        )
        if tuned is None and options.choices.logs is not None:
            tiers = options.choices.tiers or library.tiers(options.choices.logs)
            tuned, record = functions.tuned(outputs, target, STRUCTURE, options.decisions, tiers)
        decisions = Decisions(options.decisions, tuned)
        strides: Any = {graph.inputs[k].source: steps for k, steps in options.strides}
        outputs, memory = read_in_place(outputs, strides) if strides else (outputs, {})
        outputs = passes.after("flatten", outputs)
        outputs = _optimised(outputs, backend, options, decisions, graph.residuals, spills)
        linker = Linker(graph, outputs, target, declined, decisions)
        linker.storage.slots |= {flat: linker.storage.slot(x) for x, flat in memory.items()}
        waiting = linker.group(options.choices, together=options.fuse)
        if spills and spills.learn(waiting, decisions):
            continue
        if not (newly := linker.compile()):
            break
        declined |= newly
    if record and (stale := decisions.passed_over()):
        record += f", but the function has no such choice as {', '.join(stale)}"
    program = linker.program(requirements)
    reports, drawing = tuple(estimated(linker)), functools.partial(draw, graph)
    more: dict[str, Any] = {"decisions": (*decisions.made, *decisions.settings), "record": record}
    return Executable(program, target, reports, structure, graph.structure, drawing, **more)


def _optimised(
    outputs: Sequence[Stage],
    backend: Backend,
    options: Options,
    decisions: Decisions,
    residuals: int,
    spills: Spills | None,
) -> list[Stage]:
    for stage in stages.in_order(outputs):
        if isinstance(stage.size, int) and stage.size > _MOST_ELEMENTS:
            raise AllocationError(f"{stage.name!r} would have {stage.size:,} elements")
    if not options.fuse:
        return simplify.own_outputs(outputs)
    planes = backend.planes if options.choices.scheduled else None
    steps: dict[str, Callable[[Sequence[Stage]], list[Stage]]] = {
        "fold_constants": lambda outputs: simplify.own_outputs(simplify.fold_constants(outputs)),
        "bare_loop_operands": simplify.bare_loop_operands,
        "gather_windows": lambda outputs: gather_windows(outputs, decisions),
        "split_phases": split_phases,
        "separate_windows": lambda outputs: (
            separate_windows(outputs, decisions) if backend.keeps_rows else list(outputs)
        ),
        "unroll_windows": lambda outputs: simplify.unroll_windows(outputs, decisions),
        "inline": lambda outputs: inline(outputs, decisions, spills),
        "share_reductions": simplify.share_reductions,
        "crop_members": crop_members,
        "fuse_planes": lambda outputs: (
            fuse_planes(outputs, planes, decisions, residuals) if planes else list(outputs)
        ),
        "split_divided_axes": simplify.split_divided_axes,
        "lay_out": lambda outputs: lay_out(outputs, decisions),
        "prepare": lambda outputs: (
            backend.prepare(outputs, decisions) if options.choices.scheduled else list(outputs)
        ),
        "fold_prepared": lambda outputs: simplify.own_outputs(
            simplify.fold_constants(outputs), through_views=False
        ),
        "inline_prepared": lambda outputs: inline_again(outputs, decisions),
    }
    return passes.run(steps, list(outputs))
