"""From a graph to an executable: out of the cache of programs, or else through the pipeline."""

from __future__ import annotations

import functools

import attrs
import optree

from opreg.compiler import program_cache
from opreg.compiler.graph_digest import graph_digest
from opreg.compiler.options import Choices, Options
from opreg.compiler.recall import recall
from opreg.graph.drawing import draw
from opreg.graph.tracing import Graph
from opreg.records import library
from opreg.runtime.executable import Executable
from opreg.target import Target
from opreg.transforms.layouts import correct_layouts


def build(
    graph: Graph, target: Target, structure: optree.PyTreeSpec, options: Options
) -> Executable:
    """Return the executable of `graph`, whose arguments are nested as `structure`."""
    logs, tiers, strides = options.choices.logs, options.choices.tiers, options.strides
    pins, choices = options.decisions, Choices(logs=logs, tiers=tiers)
    usual = options == Options(choices=choices, decisions=pins, strides=strides)
    if logs is None or not usual or not program_cache.is_enabled():  # as in checking and tuning
        return _compiled(graph, target, structure, options)
    # This runs the last of the users' hooks, but for schedules, so the digest sees their effect.
    graph, tiers = correct_layouts(graph, target), tiers or library.tiers(logs)
    options = attrs.evolve(options, correct_layouts=False, choices=Choices(logs=logs, tiers=tiers))
    if (digest := graph_digest(graph, target)) is None:
        return _compiled(graph, target, structure, options)
    # An operator may have gained a schedule by the time that someone asks for the source.
    options = attrs.evolve(options, own_schedules=False)
    compile = functools.partial(_compiled, graph, target, structure, options)
    digest = f"{digest} {strides} {sorted(pins.items())}"
    executable = recall(digest, target, tiers, (structure, graph.structure), compile)
    executable.drawing = functools.partial(draw, graph)
    return executable


def _compiled(
    graph: Graph, target: Target, structure: optree.PyTreeSpec, options: Options
) -> Executable:
    from opreg.compiler import pipeline  # which imports TVM

    return pipeline.build(graph, target, structure, options)
