"""The programs of a job, compiled with any decisions, and the data to run them on."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import optree

from opreg import dim, dtypes
from opreg.api import signatures
from opreg.api.differentiate import differentiated
from opreg.api.pins import misfits, strays
from opreg.compiler import pipeline
from opreg.compiler.options import Choices, Options
from opreg.errors import OpregError, ShapeError, blaming
from opreg.graph.tracing import Graph
from opreg.ir import stages
from opreg.ir.stages import Stage
from opreg.records import functions
from opreg.records.files import Log
from opreg.records.record import RESIDUALS, STRUCTURE, Record
from opreg.runtime import arrays
from opreg.runtime.arrays import Array
from opreg.runtime.cpu import native
from opreg.runtime.decision import Decision
from opreg.runtime.executable import Executable
from opreg.spec import Spec
from opreg.transforms import backward
from opreg.transforms.decisions import Decisions
from opreg.transforms.flatten import flatten
from opreg.transforms.layouts import correct_layouts
from opreg.transforms.saving import plan_saving
from opreg.tuning.job import Decided, Job, Place, Subject, Survey
from opreg.tuning.space import to_knobs
from opreg.tuning.workload import Workload

_KEPT = 16


@attrs.frozen(eq=False)
class _Pair:
    """The graphs that PyTorch runs when every float needs a gradient.

    Attributes:
        saved: Which of the forward inputs, and then outputs, the backward pass takes.
    """

    forward: Graph
    backward: Graph
    saved: tuple[int, ...]
    made: tuple[Decision, ...]


@attrs.frozen(eq=False)
class Run:
    """A program with its inputs. Only the first `results` are compared, if that is not None."""

    executable: Executable
    inputs: Sequence[Array]
    results: int | None = None


class Programs:
    """A traced job. It keeps what it has lately compiled."""

    def __init__(self, job: Job) -> None:
        self.job = job
        with native.lock:
            self._call = signatures.traced(job.fn, job.arguments, job.target)[0]
        if dynamic := dim.names(*[e for value in self._call.inputs for e in value.shape]):
            raise ShapeError(
                f"tuning needs a size for the extent {min(dynamic)!r}; give a usual one, and the "
                "records will serve the dynamic kernels too"
            )
        kept = functools.lru_cache(_KEPT)
        self._pair, self.compiled = kept(self._paired), kept(self._compiled)
        self.workload = kept(self._workload)
        self._given = functools.cache(self._arguments)

    def survey(self, place: Place) -> Survey:
        """Return what there is to tune in a program."""
        target, pins = self.job.target, self.job.pins
        free = any(decision.source != "chosen" for decision in self.decisions(place))
        if place.part == "pair":
            blank = functions.blank(self.opened(place), target, RESIDUALS, pins)
            return Survey(Subject(blank, place), (), free)
        blank = functions.blank(self.opened(place), target, STRUCTURE, pins)
        kernels = tuple(self.workload(place).subjects)
        trains = place.part == "call" and self._forward is not None
        compiled = self.compiled(place)
        # A whole kind may turn up later in the search, and a name in one of a gradient's passes.
        named = {key: value for key, value in pins.items() if ":" in key and not trains}
        idle = misfits(pins, compiled.decisions) | strays(named, compiled)
        return Survey(Subject(blank, place), kernels, free and bool(compiled.kernels), trains, idle)

    def opened(self, place: Place) -> list[Stage]:
        """Return the stages by which a compile, or a call under autograd, looks for its record."""
        target = self.job.target
        if place.part == "pair":
            assert self._forward is not None
            return flatten(self._forward, target, None)[0]
        return flatten(correct_layouts(self._graph(place), target), target, {})[0]

    def decisions(self, place: Place) -> tuple[Decision, ...]:
        if place.part == "pair":
            return self._pair(place.decisions).made
        return self.compiled(place).decisions

    def runs(self, place: Place, tame: bool) -> list[Run]:
        """Return what to run for `place`: its program, or the two of a pair."""
        if place.part != "pair":
            return [Run(self.compiled(place), self.arguments(place, tame))]
        assert self._forward is not None
        first, second = Place("forward", place.decisions), Place("backward", place.decisions)
        return [
            Run(self.compiled(first), self.arguments(first, tame), len(self._forward.outputs)),
            Run(self.compiled(second), self.arguments(second, tame)),
        ]

    def with_records(self, place: Place, records: Sequence[Record]) -> Executable:
        """Return a program as it would be if a log had `records`."""
        log = Log(Path("winners"), list(records), list(range(len(records))), [], "")
        return self._build(place, Choices(tiers=[[log]]))

    def arguments(self, place: Place, tame: bool) -> list[Array]:
        """Return a program's inputs. Those that are random are small and positive if `tame`."""
        given = self._given(tame)
        if place.part == "call":
            return given
        pair = self._pair(place.residuals)
        inputs = given[: len(pair.forward.inputs)]
        if place.part == "forward":
            return inputs
        operands = (*inputs, *self.compiled(Place("forward", place.residuals)).call_flat(inputs))
        rng, seeds = np.random.default_rng(1), pair.backward.inputs[len(pair.saved) :]
        return [*[operands[k] for k in pair.saved], *[_random(y.spec, rng, tame) for y in seeds]]

    def _arguments(self, tame: bool) -> list[Array]:
        rng = np.random.default_rng(0)
        nested: Any = self.job.arguments
        return [
            _random(x.spec, rng, tame)
            if isinstance(leaf, Spec)
            else arrays.plain(np.asarray(leaf, dtypes.to_numpy(x.spec.dtype)))
            for leaf, x in zip(optree.tree_leaves(nested), self._call.inputs, strict=True)
        ]

    @functools.cached_property
    def _forward(self) -> Graph | None:
        """The function that the job's is the gradient of, if it is one."""
        if (fn := differentiated(self.job.fn)) is not None:
            with contextlib.suppress(OpregError), native.lock:
                return signatures.traced(fn, self.job.arguments[:-1], self.job.target)[0]
        return None

    def _paired(self, residuals: Decided) -> _Pair:
        graph, target = self._forward, self.job.target
        assert graph is not None
        wanted, given = _floats(graph.inputs), _floats(graph.outputs)
        decisions = Decisions(self.job.pins, to_knobs(dict(residuals)))
        plan = plan_saving(graph, target, wanted, given, decisions)
        graph = plan.applied(graph, target) if plan.residuals else graph
        saved = backward.operands_read(graph, target, wanted, _floats(graph.outputs))
        gradients = backward.backward(graph, target, saved, wanted, given)
        return _Pair(graph, gradients, saved, tuple(decisions.made))

    def _graph(self, place: Place) -> Graph:
        if place.part == "call":
            return self._call
        pair = self._pair(place.residuals)
        return pair.forward if place.part == "forward" else pair.backward

    def _compiled(self, place: Place) -> Executable:
        return self._build(place, Choices(logs=None, as_written=True))

    def _workload(self, place: Place) -> Workload:
        return Workload(self.compiled(place), place)

    @dim.own
    def _build(self, place: Place, choices: Choices) -> Executable:
        graph, tuned = self._graph(place), {**self.job.start, **to_knobs(dict(place.decisions))}
        options = Options(choices=choices, decisions=self.job.pins, tuned=tuned)
        flat = lambda values: optree.treespec_tuple([optree.treespec_leaf()] * len(values))
        graph = attrs.evolve(graph, structure=flat(graph.outputs))
        with native.lock, blaming(graph.name):
            return pipeline.build(graph, self.job.target, flat(graph.inputs), options)


def precision(outputs: Sequence[Stage]) -> tuple[int, set[str]]:
    """Return how many terms the sums of a function have between them, and its types of float."""
    order = stages.in_order(outputs)
    depths = [stages.work(stage) // max(dim.estimate(stage.size), 1) for stage in order]
    types = {dtypes.concrete(stage.dtype) for stage in order if dtypes.is_float(stage.dtype)}
    return sum(depths), types


def _floats(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(
        k for k, x in enumerate(values) if dtypes.is_float(x.dtype) and not dtypes.is_weak(x.dtype)
    )


def _random(spec: Spec, rng: np.random.Generator, tame: bool) -> Array:
    shape: Any = spec.shape
    dtype = dtypes.concrete(spec.dtype)
    arrays.check_memory(8 * math.prod(shape), "a random input")
    values: Any
    if dtypes.is_float(dtype):
        values = rng.uniform(0.1, 0.9, shape) if tame else rng.standard_normal(shape, np.float32)
    else:
        values = rng.integers(0, 2 if tame else {"bool": 2, "uint8": 256}.get(dtype, 10), shape)
    return np.asarray(values, dtypes.to_numpy(dtype))
