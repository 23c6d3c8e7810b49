"""Strided accesses that together cover whole runs, done as plain ones and shuffles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from opreg import ir
from opreg.backends.cpu.addresses import WIDEST_STRIDE, run
from opreg.backends.cpu.arithmetic import Code, integer, lanes_of, shuffle, spread
from opreg.backends.cpu.memory import fenced, for_memory
from opreg.backends.cpu.values import Values
from opreg.ir import Node, algebra, loops
from opreg.ir.algebra import Form
from opreg.ir.loops import Block, Buffer, Store

_FEW_PARTS = 4


def _strided(index: Node, lane: Node) -> tuple[Form, Form, int] | None:
    """Split `index` into the lanes' stride, a base, and a constant."""
    parts = algebra.linear(algebra.address_form(index), lane)
    return None if parts is None else (parts[0], parts[1] - parts[1].offset, parts[1].offset)


def _transposed(values: Values, rows: Sequence[Code]) -> list[Code]:
    """Transpose a square of vectors by swapping ever smaller blocks, as the hardware likes."""
    rows, count = list(rows), len(rows)
    size = count // 2
    while size:
        low = [k + (count - size if k & size else 0) for k in range(count)]
        high = [k + (count if k & size else size) for k in range(count)]
        for k in (k for k in range(count) if not k & size):
            pair = [rows[k], rows[k + size]]
            rows[k], rows[k + size] = (values.writer.hold(shuffle(pair, p)) for p in (low, high))
        size //= 2
    return rows


def load_squares(values: Values, block: Block) -> None:
    """Where `block` reads as many neighbouring columns as it has lanes, read rows and transpose."""
    lane, count = values.lanes.axis, values.lanes.count
    if lane is None or values.lanes.mask is not None or count < 4 or count & (count - 1):
        return
    stores = [statement for statement in block if isinstance(statement, Store)]
    changed = loops.written(block)
    columns: dict[Any, dict[int, Node]] = {}
    for load in ir.find("load", *[store.value for store in stores]) if len(stores) > 1 else ():
        parts = _strided(load.args[1], lane)
        plain = load.args[0] is ir.TRUE and not load.args[1].reads and load.dtype != "bool"
        if not parts or not plain or load.data in changed or load in values.known:
            continue
        if not parts[0].is_constant or abs(parts[0].offset) > WIDEST_STRIDE:
            columns.setdefault((load.data, *parts[:2]), {})[parts[2]] = load
    for (buffer, stride, base), found in columns.items():
        first = min(found)
        if all(first + k in found for k in range(count)):
            starts = [algebra.from_form(base + stride * k + first) for k in range(count)]
            reads = [
                tirx.BufferLoad(values.buffers[buffer], [run(values.code(s), count)])
                for s in starts
            ]
            for k, column in enumerate(_transposed(values, list(map(values.writer.hold, reads)))):
                values.known[found[first + k]] = column


def store_together(values: Values, block: Block) -> bool:
    """If `block` only fills a run, like the channels of pixels, write it at once and say so."""
    lane, count = values.lanes.axis, values.lanes.count
    stores = [s for s in block if isinstance(s, Store) and not (s.combine or s.running)]
    if lane is None or values.lanes.mask is not None or not 1 < len(stores) == len(block):
        return False
    buffer, first = stores[0].buffer, _strided(stores[0].index, lane)
    if first is None or any(n.data is buffer for n in ir.find("load", *[s.value for s in stores])):
        return False
    stride, base, offset = first
    for k, store in enumerate(stores):
        if store.buffer is not buffer or _strided(store.index, lane) != (stride, base, offset + k):
            return False
    if not stride.is_constant or stride.offset != len(stores):
        return False
    parts = [for_memory(spread(values.held(store.value), count), buffer) for store in stores]
    start = tirx.Add(values.code(algebra.from_form(base)), integer(offset))
    woven, places = _woven(values, parts, buffer), run(start, count * len(parts))
    values.writer.add(tirx.BufferStore(values.buffers[buffer], woven, [places]))
    return True


def _woven(values: Values, parts: Sequence[Code], buffer: Buffer) -> Code:
    """Return a lane of each of `parts` in turn.

    A shuffle takes two vectors, so LLVM would spend one less than there are parts on each result.
    Many parts are therefore woven in pairs first, which halves their number at one shuffle each.
    """
    count, half = lanes_of(parts[0]), len(parts) // 2
    if len(parts) > _FEW_PARTS and len(parts) % 2 == 0:
        pairs = (_woven(values, parts[k::half], buffer) for k in range(half))
        return _woven(values, [values.writer.hold(fenced(p, buffer)) for p in pairs], buffer)
    return shuffle(parts, [k * count + lane for lane in range(count) for k in range(len(parts))])
