"""From a function and its arguments to a graph, and the cache of what those compile to."""

from __future__ import annotations

import functools
import importlib
import inspect
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import optree

from opreg import dim, records
from opreg.api import pins
from opreg.api.generic import Generic
from opreg.api.lengths import Lengths, Shapes
from opreg.api.pins import Pins
from opreg.compiler.building import build
from opreg.compiler.options import Choices, Options
from opreg.errors import DefinitionError, DTypeError, ShapeError, blaming
from opreg.graph import tracing
from opreg.graph.tracing import Planner
from opreg.graph.value import CallNode, Value
from opreg.registry.call import plan
from opreg.registry.op import torch_bridge
from opreg.runtime import arrays
from opreg.runtime.compiled import remember
from opreg.runtime.cpu import native
from opreg.runtime.executable import Executable, trimmed
from opreg.runtime.platforms import platform_of
from opreg.runtime.views import Strides, Variants
from opreg.spec import Spec, spec_of
from opreg.target import Target

KEPT_SIGNATURES = 1024

# Sorts a call's arguments into a function of the traced ones, those, and a key for the rest.
Split = Callable[[Sequence[Any], Mapping[str, Any]], tuple[Callable[..., Any], Any, Any]]


def traced(
    fn: Callable[..., Any], arguments: Sequence[Any], target: Target, planner: Planner = plan
) -> tuple[tracing.Graph, optree.PyTreeSpec]:
    if not callable(fn):
        raise DefinitionError(f"compile takes a function or an operator; got {fn!r}")
    names, specs, structure = described(fn, arguments)
    left_out = [None] * (len(arguments) - structure.num_children)
    flat = lambda *values: dim.call_back(fn, *structure.unflatten(values), *left_out)
    graph = tracing.trace(name_of(fn), flat, names, specs, target, planner)
    _require_given_extents(graph)
    return graph, structure


def _require_given_extents(graph: tracing.Graph) -> None:
    """Refuse a parameter that holds a dynamic extent which no call could supply."""
    given = dim.names(*[extent for value in graph.inputs for extent in value.shape])
    for call in graph.calls:
        params: Any = call.attrs.to_dict()
        if unknown := dim.names(*optree.tree_leaves(params)) - given:
            raise ShapeError(f"{call.op.name}: no input gives the extent {min(unknown)!r}")


@dim.own
def built(
    graph: tracing.Graph, structure: optree.PyTreeSpec, target: Target, options: Options
) -> Executable:
    with blaming(graph.name):
        executable = build(graph, target, structure, options)
    executable.narrowed = graph.narrowed
    return executable


def described(
    fn: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[list[str], list[Spec], optree.PyTreeSpec]:
    """Return the name and Spec of each array in `arguments`, and how they are nested."""
    leaves: list[Any]
    paths, leaves, structure = optree.tree_flatten_with_path(trimmed(arguments))
    labels = labels_of(fn, len(arguments))
    names = [labels[path[0]] + "".join(f"[{part!r}]" for part in path[1:]) for path in paths]
    specs = []
    for name, leaf in zip(names, leaves, strict=True):
        with blaming(name_of(fn)), blaming(f"the input {name!r}"):
            specs.append(_spec(leaf))
    return names, specs, structure


def name_of(fn: Callable[..., Any]) -> str:
    """Return what messages call `fn`."""
    inner = fn.func if isinstance(fn, functools.partial) else fn
    return str(getattr(inner, "__name__", type(inner).__name__))


def labels_of(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *[f"arg{k}" for k in range(len(names), count)]]


def _spec(leaf: Any) -> Spec:
    if isinstance(leaf, Spec | bool | int | float) and not isinstance(leaf, np.generic):
        return spec_of(leaf)
    if isinstance(leaf, Value):
        return tracing.to_value(leaf).spec
    return arrays.spec(leaf.detach() if arrays.is_torch(leaf) else leaf)


def exactly(params: Mapping[str, Any]) -> object:
    """Return a key that, unlike `==`, tells 1 from True and 0.0 from -0.0."""
    try:
        return pickle.dumps(params)
    except (pickle.PicklingError, TypeError, AttributeError):
        return object()


class Signatures:
    """Compiles once for each signature, and remembers the quickest way to repeat a call.

    Attributes:
        split: How its owner, an operator or a jit function, sorts the arguments of a call.
        static: The names of the arguments that are compiled in.
        staged: The functions that stand in JAX's programs.
        tensors: What serves the calls on PyTorch's tensors, once there has been one.
    """

    split: Split

    def __init__(
        self,
        target: Target | None = None,
        logs: records.Logs = None,
        kept: int = KEPT_SIGNATURES,
        decisions: Pins = None,
    ) -> None:
        self.decisions = pins.checked(decisions)
        self.target, self.logs, self._kept = target, records.named(logs), kept
        self.static: set[Any] = set()
        self.tensors: Any = None
        self.staged: dict[Any, Any] = {}
        self.executables: dict[Any, Executable] = {}
        self.shortcuts: dict[Any, Callable[..., Any]] = {}
        self._lengths: dict[Any, Lengths] = {}
        records.follow(self)

    def clear(self) -> None:
        """Forget what is compiled, because a tuning log or an operator has changed."""
        self.executables.clear()
        self.shortcuts.clear()
        self._lengths.clear()
        self.staged.clear()
        if self.tensors is not None:
            self.tensors.clear()

    def follow(self, graph: tracing.Graph) -> None:
        """Be cleared when an operator changes that was called while `graph` was traced."""
        trace: Any = graph.outputs[0].trace
        for first, *_ in trace.calls.values():
            if isinstance(first.source, CallNode):
                first.source.call.op.hooks.followers.add(self)

    def trace(
        self, fn: Callable[..., Any], arguments: Sequence[Any], target: Target, planner: Planner
    ) -> tracing.Graph:
        """Return the graph of `fn`, for a caller that differentiates it before it is built."""
        graph = traced(fn, arguments, target, planner)[0]
        self.follow(graph)
        return graph

    def build(
        self, graph: tracing.Graph, target: Target, structure: optree.PyTreeSpec | None = None
    ) -> Executable:
        """Compile `graph`, whose arguments are flat unless they have a `structure`."""
        if structure is None:
            structure = optree.treespec_tuple([optree.treespec_leaf()] * len(graph.inputs))
        options = Options(choices=Choices(logs=self.logs), decisions=self.decisions)
        nesting = structure

        def variant(strides: Strides) -> Executable:
            with native.lock:
                return built(graph, nesting, target, attrs.evolve(options, strides=strides))

        executable = variant(())
        pins.warn(graph.name, pins.misfits(self.decisions, executable.decisions))
        if platform_of(target).native:
            # Where lengths change, strides may change with them, and are not worth following.
            executable.variants = Variants(variant, 2 if _is_dynamic(executable.inputs) else 8)
        return executable

    def generic(
        self, graph: tracing.Graph, target: Target, structure: optree.PyTreeSpec | None = None
    ) -> Generic:
        """Return what lets `graph`, of dynamic extents, serve calls of static ones."""
        return Generic(graph, target, lambda: self.build(graph, target, structure), self.logs)

    def lengths(
        self,
        key: Any,
        specs: Sequence[Spec],
        target: Target,
        structure: optree.PyTreeSpec | None = None,
    ) -> Lengths:
        """Return the history of the calls that have `key`, and `specs` but for their extents."""
        key = (key, target, structure, *[(s.ndim, s.dtype, s.layout) for s in specs])
        found = self._lengths.get(key)
        if found is None:
            found = Lengths(lambda graph: self.generic(graph, target, structure))
            remember(self._lengths, key, found, self._kept)
        return found

    def tensor_calls(self) -> Any:
        """Return `tensors`, making it if need be."""
        if self.tensors is None:
            self.tensors = torch_bridge("calls").Calls(self)
        return self.tensors

    def on_tracers(self, args: Sequence[Any], keywords: Mapping[str, Any], out: Any) -> Any:
        """Make a call on JAX's tracers."""
        bridge = importlib.import_module("opreg.interop.jax.calls")  # a later, optional layer
        return bridge.call(self, *self.split(args, keywords), out)

    def executable(
        self,
        fn: Callable[..., Any],
        arguments: tuple[Any, ...],
        variant: Any,
        *,
        exact: bool = False,
    ) -> tuple[Executable, list[Any]]:
        """Return the executable for `arguments`, and their arrays. `variant` keys the rest.

        If it is `exact`, it has the very extents of `arguments`, and serves them from now on.
        """
        leaves: list[Any]
        leaves, structure = optree.tree_flatten(trimmed(arguments))
        try:
            specs = list(map(_spec, leaves))
        except DTypeError:
            specs = described(fn, arguments)[1]  # slower, but it says which argument is wrong
        target = self.target or arrays.target_of(leaves)
        key = (variant, structure, target, *specs)
        found = self.executables.get(key)
        if found is None or exact:
            with native.lock:
                found = self.executables.get(key)
                if exact and found is not None and _is_dynamic(found.inputs) > _is_dynamic(specs):
                    self.shortcuts.clear()
                    found = None
                if found is None:
                    found = self._compiled(fn, arguments, specs, variant, target, exact=exact)
                    remember(self.executables, key, found, self._kept)
        return found, leaves

    @dim.own
    def _compiled(
        self,
        fn: Callable[..., Any],
        arguments: tuple[Any, ...],
        specs: Sequence[Spec],
        variant: Any,
        target: Target,
        *,
        exact: bool,
    ) -> Executable:
        structure = optree.tree_structure(trimmed(arguments))
        left_out = [None] * (len(arguments) - structure.num_children)

        def trace(shapes: Shapes, planner: Planner) -> tracing.Graph:
            sized: Any = structure.unflatten(reshaped(specs, shapes))
            return self.trace(fn, (*sized, *left_out), target, planner)

        shapes = [spec.shape for spec in specs]
        lengths = self.lengths(variant, specs, target, structure)
        fit = None if exact else lengths.fit(shapes, trace)
        if fit and (found := fit.generic.executable(fit.sizes)):
            return found
        graph = trace(shapes, plan)
        lengths.note(shapes)
        executable = self.build(graph, target, structure)
        pins.warn(graph.name, pins.strays(self.decisions, executable))
        return executable

    def learn(self, key: Any, executable: Executable, inputs: Sequence[Any]) -> None:
        """Remember under `key` the quick way to repeat a call on `inputs`, if there is one."""
        if (shortcut := executable.shortcut(inputs)) is not None:
            remember(self.shortcuts, key, shortcut, KEPT_SIGNATURES)


def _is_dynamic(specs: Sequence[Spec]) -> bool:
    return bool(dim.names(*[extent for spec in specs for extent in spec.shape]))


def reshaped(specs: Sequence[Spec], shapes: Shapes) -> list[Spec]:
    """Return `specs` with other shapes."""
    return [attrs.evolve(spec, shape=shape) for spec, shape in zip(specs, shapes, strict=True)]


def holds_tensors(args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Say whether any argument is, or has in it, one of PyTorch's tensors."""
    given: Any = [args, keywords]
    return sys.modules.get("torch") is not None and any(
        map(arrays.is_torch, optree.tree_leaves(given))
    )


def holds_tracers(args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Say whether any argument is, or has in it, an array that JAX is tracing."""
    given: Any = [args, keywords]
    return "jax" in sys.modules and any(map(arrays.is_tracer, optree.tree_leaves(given)))
