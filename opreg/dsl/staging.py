"""Moves the reductions inside an expression to stages of their own, where they can have one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from opreg import dim, ir
from opreg.dim import Extent
from opreg.dsl import tracing
from opreg.errors import DefinitionError
from opreg.ir import Node, algebra
from opreg.ir.bounds import guarded
from opreg.ir.recurrence import Recurrence
from opreg.ir.stages import Compute, State, count

LARGEST_PADDED = 1 << 28  # elements of a stage that is sized for a loop's longest run
_FEW_RESULTS = 16
_GPU_THREADS, _WARP, _SECTOR = 1 << 17, 32, 8
_GPU_RUN = 32  # the fewest terms that repay a partial result's trip through memory


def as_stage(name: str, axes: Sequence[Node], body: Node) -> Compute:
    """Return the stage with this body, each reduction inside it moved to a stage of its own."""
    if body.op == "reduce":
        value = separated(name, (*axes, *body.args[1:]), [body.args[0]])[0]
        return Compute.of(name, axes, ir.reduce(body.data, value, body.args[1:]))
    return Compute.of(name, axes, separated(name, axes, [body])[0])


def separated(name: str, axes: Sequence[Node], values: Iterable[Node]) -> list[Node]:
    """Return `values`, which may use only `axes`, reading each reduction from its own stage.

    One stays in place if it reads a recurrence that is still being defined, or if its stage would
    be large only because it is sized for the longest run of a loop.
    """
    state = tracing.current()
    values, known = list(values), state.reductions
    if any(not value.axes <= set(axes) for value in values):
        raise DefinitionError(
            f"stage {name!r} uses an index that is not its own: a dsl.reduce_axis outside "
            "its reducer, or an index or a state of another stage or loop"
        )

    def separate(node: Node) -> Node:
        if node.op not in ("reduce", "reducer"):
            return node
        if ir.find("previous", node):
            raise DefinitionError(
                f"in the scan {name!r}, `previous` cannot be inside a reducer; use dsl.recurrence"
            )
        free = [axis for axis in axes if axis in node.axes]
        free += sorted(node.axes - set(axes), key=lambda axis: axis.order)
        spanned = [*free, *node.args[5:]] if node.op == "reducer" else free
        padded = count(spanned) > LARGEST_PADDED and not state.limited.isdisjoint(spanned)
        padded |= any(axis.extent == ir.UNBOUNDED for axis in spanned)
        if padded or any(isinstance(load.data, State) for load in ir.find("load", node)):
            return node if node.op == "reducer" else ir.fold(node.data, node.args[0], node.args[1:])
        if node not in known and node.op == "reducer":
            known[node] = _in_lanes(f"{name}_reduce", free, node)
        elif node not in known:
            word = {"add": "sum", "mul": "prod"}.get(node.data, node.data)
            known[node] = ir.load(Compute.of(f"{name}_{word}", free, node), free)
        return known[node]

    return ir.rewrite(values, separate)


def _in_lanes(name: str, free: Sequence[Node], node: Node) -> Node:
    """Return a reducer's result by way of partial ones, which get the vectors and the threads."""
    counter, init, inside, combined, values, *axes = node.args
    shape = tuple(axis.extent for axis in axes)
    total = math.prod(shape)
    chunks, lanes = (ir.axis(count) for count in _grouping(free, axes, values))
    width = int(chunks.extent) * int(lanes.extent)
    steps = ir.axis(dim.maximum((total + width - 1) // width, 1))
    digits = [ir.ZERO if axis.extent == 1 else axis for axis in (chunks, steps, lanes)]
    place = algebra.flatten(digits, (chunks.extent, steps.extent, lanes.extent))
    exists = algebra.simplified(ir.apply("lt", place, algebra.from_extent(total)))
    places = dict(zip(axes, algebra.unflatten(place, shape), strict=True))
    inside, values = ir.rewrite([inside, values], algebra.simplified, places)
    inside = ir.all_of([exists, guarded(inside, exists)])
    pairs = zip(ir.unpack(guarded(values, exists)), init.args, strict=True)
    terms = [ir.select(inside, value, start) for value, start in pairs]
    if width == 1:
        return _in_order(name, node, steps, free, terms)
    each = ir.axis(width)
    for_gpu = tracing.current().for_gpu and tracing.law.get() != "associative"
    others = [chunks, *free, lanes] if for_gpu else [*free, chunks, lanes]
    partials = _in_order(f"{name}_partial", node, steps, others, terms)
    where = algebra.unflatten(each, (chunks.extent, lanes.extent))
    partials = ir.substitute(partials, dict(zip((chunks, lanes), where, strict=True)))
    if for_gpu:  # there may be so many that they need partial results in their turn
        return _in_lanes(name, free, ir.reducer(counter, init, ir.TRUE, combined, partials, [each]))
    return _in_order(name, node, each, free, partials.args)


def _grouping(free: Sequence[Node], axes: Sequence[Node], values: Node) -> tuple[int, int]:
    """Return how many runs the terms are cut into, and how many are interleaved in each."""
    if tracing.law.get() == "associative":
        return 2, 3
    few = isinstance(math.prod(a.extent for a in free), int) and count(free) < _FEW_RESULTS
    depth = count(axes, 1 << 20 if few else 1024)
    lasts = [load.args[-1] for load in ir.find("load", values) if load.axes & set(axes)]
    along_memory = any(axes[-1] in index.axes for index in lasts) or count(free) < _FEW_RESULTS
    if tracing.current().for_gpu:
        wanted = max(_GPU_THREADS // max(count(free), 1), _WARP if along_memory else 1)
        width = 1 << max(min(wanted, depth // _GPU_RUN), 1).bit_length() - 1
        return (
            (1, width if width >= _SECTOR else 1)
            if along_memory
            else (width if width > 2 else 1, 1)
        )
    lanes = 1 if depth < 128 or not along_memory else 16 if depth < 1024 else 64
    return (16 if few and depth >= 1 << 16 else 1), lanes


def _in_order(
    name: str, reducer: Node, step: Node, others: Sequence[Node], terms: Sequence[Node]
) -> Node:
    """Return the last step of the recurrence that takes in `terms` one after another."""
    shape: tuple[Extent, ...] = tuple(axis.extent for axis in (step, *others))
    states = [State(name, shape, term.dtype) for term in terms]
    begun, before = ir.apply("lt", ir.ZERO, step), algebra.simplified(ir.apply("sub", step, ir.ONE))
    previous = [
        ir.select(begun, ir.load(state, [before, *others], begun), start)
        for state, start in zip(states, reducer.args[1].args, strict=True)
    ]
    stage = Recurrence.of(name, (step, *others), ir.combine(reducer, previous, terms), states)
    last = [algebra.from_extent(step.extent - 1), *others]
    return ir.pack(ir.load(stage.member(k), last) for k in range(len(terms)))
