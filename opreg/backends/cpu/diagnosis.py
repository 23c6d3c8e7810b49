"""How fast a kernel could be, and what in its final loops keeps it from that."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

from opreg import dim, dtypes, ir
from opreg.backends.cpu import function, permutes
from opreg.backends.cpu.addresses import address
from opreg.ir import Node, algebra, loops, operations, stages
from opreg.ir.loops import Block, Buffer, Loop, Statement, Store, Vector
from opreg.ir.stages import Compute, Defined, Scatter
from opreg.ir.tabulate import is_known, tabulate
from opreg.runtime import bound
from opreg.schedules.machine import Cpu
from opreg.transforms import access
from opreg.transforms.kernel import Kernel

_SMALL = 4096  # points, which take no time however they are run
_MOST_TESTED = 1 << 16
_NOTABLE = 8  # a store counts if it runs an eighth as often as the busiest
_FREE = ("const", "load", "axis", "dim", "checked", "tuple", "get", "state", "word")
_MULTIPLYING = ("mul", "fma", "dot")


def least_time(kernel: Kernel, machine: Cpu) -> bound.OneCore:
    """Return the seconds that one core needs to move a kernel's tensors, and for its arithmetic."""
    guess = lambda extent: dim.estimate(dim.evaluate(extent, kernel.sizes))
    points = {stage: guess(_points(stage)) for stage in kernel.stages}
    reads: collections.Counter[object] = collections.Counter()
    for stage, count in points.items():
        for load in stage.loads:  # an index may pick only a little of its table
            reads[load.data] += (1 << 62 if access.is_ragged(stage) else count) * _size(load)
    traffic = sum(min(guess(source.nbytes), reads[source] or 1 << 62) for source in kernel.inputs)
    traffic += sum(guess(output.nbytes) for output in kernel.outputs)
    rate = bound.LAST_CACHE if traffic <= machine.l3 else bound.MEMORY
    rate = bound.SECOND_CACHE if traffic <= machine.l2 else rate
    work = sum(count * _unmasked(stage) * _bytes_computed(stage) for stage, count in points.items())
    return traffic / rate, work / machine.vector_bytes / bound.INSTRUCTIONS


def _points(stage: Defined) -> dim.Extent:
    """Count only one term of a sum whose length data decides."""
    ragged = any(axis.extent == ir.UNBOUNDED for axis in stage.inner_axes)
    return stage.size if ragged else stage.points


def _unmasked(stage: Defined) -> float:
    """Return the share of a reduction's terms that pass its tests of indices, as at a border."""
    if not isinstance(stage, Compute) or not stage.is_reduction:
        return 1
    tests: dict[frozenset[Node], list[Node]] = {}
    for test in filter(is_known, ir.conjuncts(access.masked_term(stage)[0])):
        if 0 < stages.count(test.axes) <= _MOST_TESTED:
            tests.setdefault(test.axes, []).append(test)
    return math.prod(float(tabulate(ir.all_of(t), list(axes)).mean()) for axes, t in tests.items())


def _size(node: Node) -> int:
    return 0 if node.dtype == ir.TUPLE else dtypes.itemsize(dtypes.computing(node.dtype))


def _bytes_computed(stage: Defined) -> float:
    """Return the work at one point. Simple operations have twice the units that products have."""
    total = 0.0
    roots = stage.expressions[1:] if isinstance(stage, Scatter) else stage.expressions
    if isinstance(stage, Compute) and stage.is_reduction:
        tests, term = access.masked_term(stage)
        if not tests.reads:  # they can be bounds of loops
            roots = (ir.reduce(stage.body.data, term, stage.inner_axes),)
    for node in ir.postorder(roots, lambda n: () if n.op == "load" else n.args):
        if node.op in _FREE or not node.reads or not (node.axes or node.op == "reduce"):
            continue
        row = operations.OPERATIONS.get(node.op)
        weight = 1 if node.op in _MULTIPLYING else row.cost / 2 if row else 0.5
        fused = node.op == "reduce" and node.args[0].op in _MULTIPLYING
        share = 1.0
        if isinstance(stage, Compute) and node.op != "reduce":  # what is repeated need not be
            share = 1 / max(stages.count({*stage.axes, *stage.inner_axes} - node.axes), 1)
        total += 0 if fused else weight * _size(node) * share
    return total


def slow_spots(phases: Sequence[Block], kernel: Kernel, machine: Cpu) -> Iterator[str]:
    """Yield what makes the loops of a kernel slower than its bound."""
    everything = [statement for phase in phases for statement in loops.statements(phase)]
    nodes = list(ir.walk(*[s.value for s in everything if isinstance(s, Store)]))
    rare = {n for node in nodes if node.op == "rarely" for n in ir.walk(node.args[1])}
    if calls := sorted({n.op for n in nodes if n.op in operations.MATHS and n not in rare}):
        yield f"{', '.join(calls)}: one call of the C library for each element"
    if not kernel.sizes and max(map(stages.work, kernel.stages)) < _SMALL:
        return
    runs = [run for phase in phases for run in _stores(phase, 1, None)]
    most = max([count for _, count, _ in runs], default=0)
    busy = [(store, vector) for store, count, vector in runs if count * _NOTABLE >= most]
    if not any(isinstance(statement, Vector) for statement in everything):
        yield "no loop is vectorised"
    else:
        wide = {(store.buffer, bool(store.combine)) for store, _, vector in runs if vector}
        for store, vector in busy:
            if vector is None and (store.buffer, bool(store.combine)) not in wide:
                yield f"a scalar loop computes {_name(store.buffer)}"
    # A transposition reads whole squares. Only the ragged tile at its end is gathered.
    squares = {s.buffer for s, _, v in runs if v and len(v.body) >= int(v.lane.extent)}
    for store, vector in busy:
        if vector is not None and vector.count is None and store.buffer not in squares:
            yield from _lane_by_lane(store, vector, machine)
    yield from _wide_types(kernel)
    if not any(function.parallel_nest(phase)[0] for phase in phases):
        marked = any(isinstance(s, Loop) and s.kind == "parallel" for s in everything)
        yield (
            "only outermost loops can be parallel"
            if marked
            else "no loop is shared between threads"
        )


def _name(buffer: Buffer) -> str:
    return "a running result" if buffer.name == "register" else repr(buffer.name)


def _stores(
    block: Sequence[Statement], count: int, vector: Vector | None
) -> Iterator[tuple[Store, int, Vector | None]]:
    """Yield each store, about how many elements it writes, and the vector that it is in."""
    for statement in block:
        if isinstance(statement, Store):
            yield statement, count, vector
        elif isinstance(statement, Vector):
            yield from _stores(statement.body, count * int(statement.lane.extent), statement)
        elif isinstance(statement, Loop):
            span = algebra.simplified(ir.apply("sub", statement.stop, statement.start))
            steps = min(dim.estimate(statement.axis.extent), algebra.interval(span)[1])
            steps = _NOTABLE if statement.stop.reads else max(steps, 1)
            yield from _stores(statement.body, count * steps, vector)
        else:
            yield from _stores(getattr(statement, "body", ()), count, vector)


def _lane_by_lane(store: Store, vector: Vector, machine: Cpu) -> Iterator[str]:
    lane, together = vector.lane, len(vector.body)
    step = address(store.index, lane, machine).step
    if step not in (0, 1, together):
        yield f"a scatter writes {_name(store.buffer)} one lane at a time"
    for load in ir.find("load", store.value, store.index):
        where = address(load.args[1], lane, machine)
        if where.step not in (0, 1) and not permutes.serves(
            load.data, where, load.args[0], lane, machine
        ):
            yield f"a gather reads {_name(load.data)} one lane at a time"


def _wide_types(kernel: Kernel) -> Iterator[str]:
    """Name 64-bit arithmetic where all that goes in and out is narrower."""
    ends = [*kernel.inputs, *kernel.outputs]
    if any(dtypes.itemsize(stage.dtype) == 8 for stage in ends if stage.size != 1):
        return
    most = max(map(stages.work, kernel.stages))
    roots = [s.body for s in kernel.stages if stages.work(s) * _NOTABLE >= most]
    nodes = ir.postorder(roots, lambda n: () if n.op == "load" else n.args)
    used = {n.dtype for n in nodes if n.reads and n.op in ("add", "mul", "fma", "div", "floordiv")}
    if "float64" in used:
        yield "it computes in float64, which fills a vector half as well; cast to float32 first"
    if used & {"int64", "uint64"}:
        yield "it computes in 64-bit integers, since no narrower range could be proved"
