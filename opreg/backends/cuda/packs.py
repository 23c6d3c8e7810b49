"""Writes a vector out lane by lane, and gathers its accesses into wide loads and stores."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import attrs

from opreg import dtypes, ir
from opreg.backends.cuda.grids import Local, Shared
from opreg.ir import Node, loops
from opreg.ir.loops import Buffer, Store, Vector
from opreg.schedules.cuda import lanes

_WORD = 4


@attrs.frozen(eq=False)
class Fetch:
    """Reads the elements of `buffer` from `start` on into `units`, or zeros if `guard` fails."""

    buffer: Buffer
    start: Node
    guard: Node
    units: Local


@attrs.frozen(eq=False)
class Put:
    """Writes `units` over the elements of `buffer` from `start` on."""

    buffer: Buffer
    start: Node
    units: tuple[Node, ...]


def written_out(vector: Vector) -> Iterator[Fetch | Put | Store]:
    """Yield the steps of a vector of stores: its wide loads, and then each store for all lanes."""
    numbers = map(ir.const, range(int(vector.lane.extent)))
    stores = [
        s for k in numbers for s in loops.rewrite(vector.body, {vector.lane: k}, lanes.in_grains)
    ]
    written = loops.written(stores)
    loads = [
        load
        for load in ir.find("load", *loops.expressions(stores))
        if not isinstance(load.data, Local)
        and written.isdisjoint(inner.data for inner in ir.find("load", load))
    ]
    swaps: dict[Node, Node] = {}
    for buffer, run in lanes.packed_reads(loads, lambda buffer: isinstance(buffer, Shared)):
        yield _fetch(buffer, run, swaps)
    stores = list(loops.rewrite(stores, swaps, lambda node: node))
    read = {load.data for load in ir.find("load", *loops.expressions(stores))}
    for first in range(len(vector.body)):
        copies = [s for s in stores[first :: len(vector.body)] if isinstance(s, Store)]
        buffer = copies[0].buffer
        apart = buffer not in read and len({store.index for store in copies}) == len(copies)
        if apart and copies[0].combine is None and not isinstance(buffer, Local):
            for pack in lanes.packs({store: store.index for store in copies}, buffer.dtype):
                yield Put(buffer, pack.start, _units([store.value for store in pack.members]))
                copies = [store for store in copies if store not in pack.members]
        yield from copies


def _fetch(buffer: Buffer, run: lanes.Pack[Node], swaps: dict[Node, Node]) -> Fetch:
    """Return the load of `run`, and add to `swaps` what then stands for each of its members."""
    guards = [ir.conjuncts(load.args[0]) for load in run.members]
    common = [test for test in guards[0] if all(test in guard for guard in guards)]
    own = [ir.all_of(test for test in guard if test not in common) for guard in guards]
    some = ir.all_of([*common, functools.reduce(functools.partial(ir.apply, "or"), own)])
    each = max(_WORD // dtypes.itemsize(buffer.dtype), 1)
    units = Local(buffer.name, (run.length // each,), "uint32" if each > 1 else buffer.dtype)
    start, guard, *own = ir.rewrite([run.start, some, *own], replace=swaps)
    for (load, offset), test in zip(run.members.items(), own, strict=True):
        value = ir.load(units, [ir.const(offset // each)])
        if each > 1:
            value = ir.apply("part", value, ir.const(offset % each), dtype=load.dtype)
        swaps[load] = ir.select(test, value, ir.const(0, load.dtype))
    return Fetch(buffer, start, guard, units)


def _units(values: Sequence[Node]) -> tuple[Node, ...]:
    each = _WORD // dtypes.itemsize(values[0].dtype)
    if each <= 1:
        return tuple(values)
    return tuple(_word(values[k : k + each]) for k in range(0, len(values), each))


def _word(parts: Sequence[Node]) -> Node:
    first = parts[0]
    if all(p.op == "part" and p.args == (first.args[0], ir.const(k)) for k, p in enumerate(parts)):
        return first.args[0]
    if all(part.op == "select" and part.args[0] is first.args[0] for part in parts):
        return ir.select(first.args[0], *[_word([p.args[k] for p in parts]) for k in (1, 2)])
    if first.dtype in dtypes.HALVES and all(part.op == "convert" for part in parts):
        return ir.apply(f"pair_of_{first.dtype}", *[p.args[0] for p in parts], dtype="uint32")
    return ir.word(parts)
