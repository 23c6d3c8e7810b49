"""Prepares a plane for tensor cores, which multiply only values of a half type."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import attrs

from opreg import dtypes, ir
from opreg.ir import Node, operations
from opreg.ir.planes import Plane, Span, half_of
from opreg.ir.stages import Compute, Stage
from opreg.transforms.planes.coordinates import Sink
from opreg.transforms.planes.regions import StageGraph, expanded, is_map
from opreg.transforms.planes.rescaling import is_peak

_BYTES = ("int8", "uint8")


def with_bare_halves(
    plane: Plane, products: Mapping[Node, Compute], sinks: Sequence[Sink]
) -> tuple[dict[Node, Compute], list[Sink]]:
    """Take scales off the halves that contractions multiply, as in `sum(q * scale * k)`.

    A product's scale is applied to its result, and that of a sink's operand to the weights.
    """
    bare, scaled = dict(products), {}
    for read, stage in products.items():
        halves, scales = _factors(stage.value, Span(stage.inner_axes))
        kinds = set(map(_narrow_type, halves)).difference(_BYTES)
        if stage.body.data == "add" and len(halves) == 2 and len(kinds) == 1 and None not in kinds:
            body = ir.reduce("add", _product(halves), stage.inner_axes)
            bare[read], scaled[read] = attrs.evolve(stage, body=body), _product([read, *scales])

    def regrouped(sink: Sink) -> Sink:
        term = sink.term
        halves, scales = _factors(term, plane.beyond(sink.kept))
        if sink.kind == "add" and len(halves) == 1 and _narrow_type(halves[0]) and scales:
            term = _product([*scales, *halves])
        return attrs.evolve(sink, term=ir.substitute(term, scaled))

    return bare, list(map(regrouped, sinks))


def _narrow_type(node: Node) -> str | None:
    """Return the type that `node` is widened from, if a half holds each of its values."""
    is_byte = node.op == "cast" and node.args[0].dtype in _BYTES and node.dtype == "float32"
    return node.args[0].dtype if is_byte else half_of(node)


def _product(factors: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(ir.apply, "mul"), factors)


def _factors(node: Node, along: Span) -> tuple[list[Node], list[Node]]:
    """Return the factors of `node` that vary `along` a depth or a width, and the others."""
    if not along.meets(node.axes):
        return [], [node]
    if node.dtype != "float32":
        return [node], []
    if node.op == "mul":
        (a, b), (c, d) = (_factors(arg, along) for arg in node.args)
        return a + c, b + d
    if node.op == "div" and not along.meets(node.args[1].axes):
        varying, others = _factors(node.args[0], along)
        return varying, [*others, ir.apply("div", ir.const(1, node.dtype), node.args[1])]
    if node.op == "load" and is_map(node.data):
        varying, others = _factors(expanded(node, lambda load: load is node), along)
        if len(varying) == 1 and _narrow_type(varying[0]) and len(ir.find("load", *varying)) == 1:
            return varying, others
    return [node], []


def is_coarse(graph: StageGraph, plane: Plane, sinks: Sequence[Sink]) -> bool:
    """Say whether errors of a half's last place are lost in the rounding of the results."""
    sums = [s for s in sinks if plane.beyond(s.kept).axes or plane.is_spanned_by(s.kept)] or sinks
    exact = ir.postorder(graph.results, _unrounded_sources)
    if not {sink.stage for sink in sums if sink.stage.dtype not in dtypes.HALVES}.isdisjoint(exact):
        return False
    # A value that may be tested for being the greatest must be the same wherever it is computed.
    tested = [s.term for s in sinks if s.kind in ("max", "min") and not is_peak(s, sinks)]
    for node in ir.walk(*[sink.term for sink in sinks]):
        is_test = node.op in ("eq", "lt", "le") and dtypes.is_float(node.args[0].dtype)
        if is_test and len({arg for arg in node.args if arg.op != "const"}) + (node.op == "eq") > 1:
            tested += node.args if node.args[0] is not node.args[1] else ()
    return not any(
        node.op in (*operations.MATHS, "div") and plane.spans(node) for node in ir.walk(*tested)
    )


def _unrounded_sources(stage: Stage) -> list[Stage]:
    """Return the stages whose values reach `stage` without being rounded to a half type."""
    if not isinstance(stage, Compute):
        return stage.sources
    nodes = ir.postorder([stage.body], lambda n: () if n.dtype in dtypes.HALVES else n.args)
    return [node.data for node in nodes if node.op == "load" and node.dtype not in dtypes.HALVES]
