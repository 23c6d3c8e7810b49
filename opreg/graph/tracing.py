"""Runs a Python function on values, and records the operators that it calls."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import optree

from opreg import dim, dsl, dtypes, ir
from opreg.attrs import Attrs
from opreg.dim import Dim
from opreg.dsl.expr import to_expr
from opreg.errors import DefinitionError, blaming
from opreg.graph.value import CallNode, Value
from opreg.ir.definition import Definition
from opreg.ir.stages import Compute, Input, Table
from opreg.layout import Layout
from opreg.registry.call import Call, Specs, plan
from opreg.registry.names import built_in
from opreg.registry.op import Op
from opreg.runtime.arrays import to_numpy
from opreg.spec import Spec
from opreg.target import Target

Planner = Callable[[Op, Attrs, Specs, Target], Call]
Origin = tuple[object, int]  # a value's source, and which of its outputs it is


@attrs.define(eq=False)
class Trace:
    """One recording. Repeated calls and constants are looked up here, and recorded once."""

    target: Target
    planner: Planner = plan
    plans: dict[tuple[Op, Attrs, Specs], Call] = attrs.Factory(dict)
    calls: dict[Any, tuple[Value, ...]] = attrs.Factory(dict)
    constants: dict[int, tuple[Any, Value]] = attrs.Factory(dict)


@attrs.frozen(eq=False)
class Graph:
    """A function from `inputs` to `outputs`, which `structure` nests as the function did.

    The last few outputs may be `residuals`, which were added for a backward pass to read.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    structure: optree.PyTreeSpec
    residuals: int = 0

    @property
    def nodes(self) -> list[CallNode]:
        """The calls that the outputs depend on, each after those it reads."""
        return nodes_before(self.outputs)

    @property
    def calls(self) -> list[Call]:
        """The calls of the nodes, and those in the steps of loops too."""
        found = []
        for node in self.nodes:
            definition = node.call.definition
            found += [
                node.call,
                *(definition.body.calls if isinstance(definition, HoldsGraph) else ()),
            ]
        return found

    @property
    def narrowed(self) -> dict[int, list[str]]:
        """For each input that is a Python integer, the narrower types that it must fit in."""
        numbers = {value.source: k for k, value in enumerate(self.inputs)}
        found: dict[int, list[str]] = {}
        for node in self.nodes:
            for position, dtype in node.call.definition.narrowed:
                if (value := node.inputs[position]) is not None and value.source in numbers:
                    found.setdefault(numbers[value.source], []).append(dtype)
        return found


@attrs.frozen(eq=False, kw_only=True)
class HoldsGraph(Definition):
    """The definition of a call that runs `body`. Its own stages only give types and shapes."""

    body: Graph


def nodes_before(values: Sequence[Value | None]) -> list[CallNode]:
    """Return the calls that `values` depend on, each after those it reads."""

    def sources(values: Sequence[Value | None]) -> list[CallNode]:
        return [v.source for v in values if v is not None and isinstance(v.source, CallNode)]

    return list(ir.postorder(sources(values), lambda node: sources(node.inputs)))


_active: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)
active = _active.get


@contextlib.contextmanager
def recording(target: Target, planner: Planner = plan) -> Iterator[Trace]:
    """Record the operators called on values in a new trace."""
    trace = Trace(target, planner)
    token = _active.set(trace)
    try:
        yield trace
    finally:
        _active.reset(token)


@dim.own
def trace(
    name: str,
    function: Callable[..., Any],
    names: Sequence[str],
    specs: Sequence[Spec],
    target: Target,
    planner: Planner = plan,
) -> Graph:
    """Return the graph of `function`, called with a value for each of `specs`."""
    with recording(target, planner):
        inputs = tuple(placeholder(*pair) for pair in zip(names, specs, strict=True))
        try:
            with dim.strict_equality():
                leaves, structure = optree.tree_flatten(function(*inputs))
        except TypeError as error:
            if "'Value' does not support ufuncs" not in str(error):
                raise
            raise DefinitionError(
                f"{name}: NumPy's functions cannot take a traced value; use those of opreg.ops"
            ) from error
        with blaming(name):
            if not leaves:
                raise DefinitionError("the function returned no tensor")
            graph = Graph(name, inputs, tuple(map(to_value, leaves)), structure)
            _require_closed(graph)
            return graph


def _require_closed(graph: Graph) -> None:
    given = {value.source for value in graph.inputs}
    for value in (*graph.outputs, *[x for node in graph.nodes for x in node.inputs]):
        if value is not None and isinstance(value.source, Input) and value.source not in given:
            raise DefinitionError(
                f"a value has leaked out of a loop's step, from its {value.source.name} "
                f"{value.spec}: return it from the step rather than keeping it"
            )


def placeholder(name: str, spec: Spec) -> Value:
    """Return a new input in the current trace."""
    return Value(spec, Input(name, spec.shape, dtypes.concrete(spec.dtype)), 0, active())


def swaps(old: Sequence[Value], new: Sequence[Value]) -> dict[Origin, Value]:
    """Return what makes `replayed` put each of `new` for its partner in `old`."""
    return {(a.source, a.index): b for a, b in zip(old, new, strict=True)}


def replayed(values: Sequence[Value], swapped: Mapping[Origin, Value]) -> list[Value]:
    """Return copies of `values` in the current trace, with the swaps made in all that they read."""
    nodes: dict[object, CallNode] = {}

    def moved(value: Value) -> Value:
        swap = swapped.get((value.source, value.index))
        if swap is not None:
            return Value(value.spec, swap.source, swap.index, active())
        return Value(value.spec, nodes.get(value.source, value.source), value.index, active())

    for node in nodes_before(values):
        nodes[node] = CallNode(node.call, tuple(v if v is None else moved(v) for v in node.inputs))
    return list(map(moved, values))


def to_value(x: Any) -> Value:
    """Return a value of the current trace as it is, and anything else as a constant."""
    current = active()
    if current is None or (isinstance(x, Value) and x.trace is not current):
        raise DefinitionError(
            f"{x!r} has leaked out of the traced function that made it: return it from that "
            "function rather than keeping it"
        )
    if isinstance(x, Value):
        return x
    if isinstance(x, bool | int | float | np.generic | Dim | dsl.Expr):
        number = to_expr(x)
        stage = Compute.of("constant", (), ir.cast(number.node, dtypes.concrete(number.dtype)))
        key = ("number", number.dtype, stage.body)
        return current.calls.setdefault(key, (Value(Spec((), number.dtype), stage, 0, current),))[0]
    array = to_numpy(x)
    _, known = current.constants.get(id(x), (None, None))
    # The same object may have been changed since it was last used.
    if known is None or not _same(known.source, array):
        table = Table.of("constant", array)
        known = Value(Spec(table.shape, table.dtype), table, 0, current)
        current.constants[id(x)] = (x, known)
    return known


def _same(table: Any, array: np.ndarray[Any, Any]) -> bool:
    kept = table.values
    return bool((kept.shape, kept.dtype) == (array.shape, array.dtype)) and (
        kept.tobytes() == array.tobytes()
    )


def record(call: Call, inputs: Sequence[Value | None]) -> tuple[Value, ...]:
    """Add a call to the current trace, unless it is there already, and return its outputs."""
    current = active()
    assert current is not None
    key = (call.op, call.attrs, call.outputs, call.op.hooks.revision, *map(id, inputs))
    if key not in current.calls:
        node = CallNode(call, tuple(inputs))
        current.calls[key] = tuple(Value(s, node, k, current) for k, s in enumerate(call.outputs))
    return current.calls[key]


def results_of(node: CallNode) -> list[Value]:
    """Return the outputs of a call, as values of the current trace."""
    return [Value(spec, node, k, active()) for k, spec in enumerate(node.call.outputs)]


def in_layout(value: Value, layout: Layout | None) -> Value:
    """Return a value that carries a layout, transformed to `layout` if that is another."""
    if value.layout is None or layout is None or value.layout == layout:
        return value
    result: Value = built_in("layout_transform")(value, src=value.layout, dst=layout)
    return result


@dim.own
def apply(op: Op, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Record a call of `op` as its caller wrote it."""
    arguments, params = op.arguments(inputs, keywords)
    with blaming(op.name):
        values = [None if x is None else to_value(x) for x in arguments]
    return apply_checked(op.unbound, params, values)


@dim.own
def apply_checked(op: Op, params: Attrs, values: Sequence[Value | None]) -> Any:
    """Record a call of `op`, with the layout transforms that it needs before and after."""
    current = active()
    if current is None:
        raise DefinitionError(f"{op.name}: no function is being traced")
    specs = tuple(None if value is None else value.spec for value in values)
    call = current.plans[op, params, specs] = current.planner(op, params, specs, current.target)
    for position, dtype in call.definition.narrowed:
        source = getattr(values[position], "source", None)
        if isinstance(source, Compute) and source.body.op == "const":
            with blaming(op.name):
                dtypes.check_fits(source.body.data, dtype)
    taken = [
        None if v is None else in_layout(v, to) for v, to in zip(values, call.layouts, strict=True)
    ]
    outputs = zip(record(call, taken), call.expected(specs), strict=True)
    results = tuple(in_layout(value, spec.layout) for value, spec in outputs)
    return results if call.definition.returns_tuple else results[0]
