"""Software pipelining for a loop that must run in order: its reads start many steps early."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from opreg import dim, dtypes, ir
from opreg.backends.cuda.grids import Local, below, index, is_global, repeat
from opreg.ir import Node, algebra, loops
from opreg.ir.bounds import guarded
from opreg.ir.loops import Block, If, Loop, Statement, Store, Together, Vector
from opreg.schedules.cuda.lanes import size, spread
from opreg.transforms import access

_REGISTERS = 96  # for the reads of one batch of steps; as many again hold those of the next
_REGISTER_FILE = 1 << 16
_LONGEST_BATCH = 1600  # operations


@attrs.frozen
class _Read:
    """A load, with the test and the short loops that it lies in."""

    load: Node
    test: Node
    axes: tuple[Node, ...]


def prefetched(step: Node, body: Block, most: int, threads: int) -> Block:
    """Return a loop over `step` that reads its next batch of up to `most` steps during each.

    Where reads or writes run along the steps, those of a batch move as packs. `threads` are
    those that must fit on one processor.
    """
    reads = list(dict.fromkeys(_reads(body, step, loops.written(body), ir.TRUE, ())))
    words = sum(int(size(r.axes)) * max(dtypes.itemsize(r.load.dtype) // 4, 1) for r in reads)
    room = min(_REGISTERS, _REGISTER_FILE // threads // 4)
    if not reads or words > room or dim.estimate(step.extent) < 2:
        return repeat(step, *body, kind="rolled")
    operations = sum(1 for _ in ir.walk(*loops.expressions(body)))
    most = min(most, room // words, _LONGEST_BATCH // operations, dim.estimate(step.extent))
    count = 1 << max(most, 1).bit_length() - 1
    batch, within = ir.axis(step.extent // count), ir.axis(count)
    coming, current = (
        {r: Local(r.load.data.name, (count * size(r.axes),), r.load.dtype) for r in reads}
        for _ in range(2)
    )

    def fetch(number: Node) -> Iterator[Statement]:
        for axes in dict.fromkeys(read.axes for read in reads):
            lane = ir.axis(count * size(axes))
            places = spread(lane, (within, *axes))
            places[step] = index((number, count), places[within])
            stores = []
            for read in (read for read in reads if read.axes == axes):
                test, load = ir.rewrite([read.test, read.load], algebra.simplified, places)
                test = ir.all_of([below(number, batch.extent), test])
                stores.append(Store(coming[read], lane, guarded(load, test, every_load=True)))
            yield Vector(lane, tuple(stores))

    def advance(read: _Read) -> Block:
        slot = ir.axis(coming[read].size)
        return repeat(slot, Store(current[read], slot, ir.load(coming[read], [slot])))

    held = {
        r: ir.load(
            current[r], [algebra.flatten([within, *r.axes], (count, *[a.extent for a in r.axes]))]
        )
        for r in reads
    }
    now = {step: index((batch, count), within)}
    steps, writes = _deferred(loops.rewrite(_swapped(body, held, ir.TRUE, ()), now), within)
    whole = repeat(
        batch,
        *[statement for read in reads for statement in advance(read)],
        *fetch(index(batch, 1)),
        *repeat(within, *steps),
        *writes,
        kind="rolled",
    )
    rest = ir.axis(step.extent % count)
    last = loops.rewrite(body, {step: index(algebra.from_extent(batch.extent * count), rest)})
    return (
        *fetch(ir.ZERO),
        *whole,
        *(repeat(rest, *last, kind="rolled") if rest.extent != 0 else ()),
    )


def _inside(
    statement: Statement, test: Node, axes: tuple[Node, ...]
) -> tuple[Node, tuple[Node, ...]] | None:
    """Return the test and the loops that the body of `statement` lies in, if it can be foreseen."""
    if isinstance(statement, If) and not statement.condition.reads:
        return ir.all_of([test, statement.condition]), axes
    if isinstance(statement, Vector):
        return test, (*axes, statement.lane)
    if isinstance(statement, Loop) and statement.kind == "unrolled":
        return (test, (*axes, statement.axis)) if isinstance(statement.axis.extent, int) else None
    return (test, axes) if isinstance(statement, Together) else None


def _reads(
    block: Block, step: Node, written: frozenset[loops.Buffer], test: Node, axes: tuple[Node, ...]
) -> Iterator[_Read]:
    def is_known_early(node: Node) -> bool:
        if node.op != "load" or step not in node.axes:
            return False
        sources = [load.data for load in ir.find("load", node)]
        return all(map(is_global, sources)) and written.isdisjoint(sources)

    def operands(node: Node) -> tuple[Node, ...]:
        return () if is_known_early(node) or node.op in ir.INNER_LOOPS else node.args

    for statement in block:
        nodes = ir.postorder(loops.own_expressions(statement), operands)
        for node in filter(is_known_early, nodes):
            yield _Read(node, test, tuple(a for a in axes if a in node.axes | test.axes))
        if inner := _inside(statement, test, axes):
            yield from _reads(getattr(statement, "body", ()), step, written, *inner)


def _swapped(block: Block, held: dict[_Read, Node], test: Node, axes: tuple[Node, ...]) -> Block:
    swaps = {r.load: value for r, value in held.items() if r.test is test and {*r.axes} <= {*axes}}
    result: list[Statement] = []
    for statement in block:
        if inner := _inside(statement, test, axes):
            body = _swapped(getattr(statement, "body", ()), held, *inner)
            result.append(attrs.evolve(statement, body=body))  # type: ignore[arg-type]
        else:
            result += loops.rewrite([statement], swaps)
    return tuple(result)


def _deferred(block: Block, within: Node) -> tuple[Block, Block]:
    """Keep in registers what each step writes beside the last, and return the late writes."""
    read = {load.data for load in ir.find("load", *loops.expressions(block))}
    writes: list[Store] = []

    def kept(statement: Statement) -> Statement:
        if isinstance(statement, Together):
            return attrs.evolve(statement, body=tuple(map(kept, statement.body)))  # type: ignore[arg-type]
        if not isinstance(statement, Store) or not is_global(statement.buffer):
            return statement
        if statement.buffer in read or access.stride(statement.index, within) not in (1, -1):
            return statement
        value = statement.value
        # Halves are rounded as they are written, two at a time.
        value = value.args[0] if value.op == "cast" and value.dtype in dtypes.HALVES else value
        own = Local(statement.buffer.name, (within.extent,), value.dtype)
        late = ir.cast(ir.load(own, [within]), statement.value.dtype)
        writes.append(attrs.evolve(statement, value=late))
        return Store(own, within, value)

    steps = tuple(map(kept, block))
    return steps, (Vector(within, tuple(writes)),) * bool(writes)
