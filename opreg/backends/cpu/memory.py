"""Loads and stores, each in the cheapest way that its lanes' addresses allow."""

from __future__ import annotations

from typing import Any

from tvm import tirx

from opreg import dtypes, ir
from opreg.backends.cpu import arithmetic, gathers, permutes, scans
from opreg.backends.cpu.addresses import Address
from opreg.backends.cpu.addresses import address as address
from opreg.backends.cpu.addresses import run as run
from opreg.backends.cpu.arithmetic import Code, across, constant, convert, integer, shuffle, spread
from opreg.backends.cpu.lanes import Evaluator
from opreg.backends.cpu.writer import pointer, stored_type
from opreg.ir import Node
from opreg.ir.loops import Buffer, Prefetch, Store


def load(values: Evaluator, buffer: Buffer, index: Node, guard: Node = ir.TRUE) -> Code:
    """Return the elements at `index`, with 0 where `guard` fails."""
    where = address(index, values.lanes.axis, values.machine)
    code = permutes.load(values, buffer, where, guard)
    code = _load(values, buffer, where, guard) if code is None else code
    return convert(code, "bool") if buffer.dtype == "bool" else code


def _load(values: Evaluator, buffer: Buffer, where: Address, guard: Node) -> Code:
    memory, lanes, base = values.buffers[buffer], values.lanes, values.code(where.base)
    zero = constant(0, "uint8" if buffer.dtype == "bool" else buffer.dtype)
    test = None if guard is ir.TRUE else values.code(guard)
    if where.step == 0:
        read = tirx.BufferLoad(memory, [base])
        if test is None:
            return read
        wanted = across("or", test if lanes.mask is None else lanes.masked(test).mask)
        read = spread(tirx.if_then_else(wanted, read, zero), arithmetic.lanes_of(test))
        return tirx.Select(test, read, spread(zero, arithmetic.lanes_of(test)))
    count = lanes.count
    if test is not None:
        lanes = lanes.masked(test)
    if (gathered := gathers.load(values, buffer, where, lanes.mask)) is not None:
        return gathered
    if where.step == 1 and (lanes.mask is None or (lanes.only_tail and buffer.private)):
        return tirx.BufferLoad(memory, [run(base, count)])
    if lanes.mask is None:
        return tirx.BufferLoad(memory, [_indices(values, where, base)])
    mask = values.writer.hold(lanes.mask)
    if where.step == 1:
        kind = arithmetic.type_name(stored_type(buffer.dtype), count)
        read = tirx.op.masked_load(kind, memory, run(base, count), mask)
        if "avx512f" in values.machine.features:
            # LLVM would fold it into a user with the same mask, and may then unfold it with none.
            read = fenced(values.writer.hold(read), buffer)
    else:  # a lane that is off reads the first element, which any lane that is on proves to exist
        places = tirx.Select(mask, _indices(values, where, base), spread(integer(0), count))
        read = tirx.if_then_else(
            across("or", mask), tirx.BufferLoad(memory, [places]), spread(zero, count)
        )
    return tirx.Select(mask, read, spread(zero, count))


def fenced(code: Code, buffer: Buffer) -> Code:
    """Keep a vector of a buffer's elements from being folded into its users. This costs nothing."""
    size, count = dtypes.itemsize(buffer.dtype), arithmetic.lanes_of(code)
    lanes = max(1 << (count - 1).bit_length(), 16 // size)  # the fence takes whole float vectors
    words = lanes * size // 4
    wide = shuffle([code] * -(-lanes // count), range(lanes)) if lanes > count else code
    floats = tirx.reinterpret(arithmetic.type_name("float32", words), wide)
    floats = arithmetic.intrinsic("arithmetic.fence", "float32", words, floats)
    wide = tirx.reinterpret(arithmetic.type_name(stored_type(buffer.dtype), lanes), floats)
    return shuffle([wide], range(count)) if lanes > count else wide


def _indices(values: Evaluator, where: Address, base: Code) -> Code:
    count = values.lanes.count
    if where.offsets is None:
        return tirx.Ramp(base, integer(where.step or 0), count)
    return tirx.Add(spread(base, count), convert(values.code(where.offsets), ir.INDEX))


def prefetch(values: Evaluator, statement: Prefetch) -> None:
    """Write the hint, with integer arithmetic: LLVM would assume that an index is in bounds."""
    buffer = statement.buffer
    if buffer in values.addresses:
        offset = tirx.Mul(values.code(statement.index), integer(dtypes.itemsize(buffer.dtype)))
        place = pointer(tirx.Add(values.addresses[buffer], offset), "uint8")
        reading, locality, data = (integer(k, "int32") for k in (0, 4 - statement.level, 1))
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", place, reading, locality, data)
        values.writer.add(tirx.Evaluate(call))


def store(values: Evaluator, statement: Store) -> None:
    """Write the code for `statement`."""
    buffer, lanes, writer = statement.buffer, values.lanes, values.writer
    where = address(statement.index, lanes.axis, values.machine)
    code, memory = lambda node: spread(values.code(node), lanes.count), values.buffers[buffer]
    running = scans.advanced(values, statement) if statement.running else None
    if lanes.axis is not None and where.step != 1:
        _store_each(values, statement, where, code(statement.value) if running is None else running)
        return
    place = run(values.held(where.base), lanes.count)
    if running is not None:
        value = running
    elif statement.is_multiply_add:
        value = code(statement.updated)
    else:
        value = code(statement.value)
        if statement.combine:
            old = load(values, buffer, statement.index)
            if statement.combine in ("min", "max") or not dtypes.is_float(buffer.dtype):
                old, value = writer.hold(old), writer.hold(value)
            value = _combined(statement, old, value)
    value = for_memory(value, buffer)
    if lanes.mask is None:
        writer.add(tirx.BufferStore(memory, value, [place]))
    elif lanes.only_tail and buffer.private:
        merged = tirx.Select(lanes.mask, value, tirx.BufferLoad(memory, [place]))
        writer.add(tirx.BufferStore(memory, merged, [place]))
    else:  # a masked store is slow on many CPUs, even with every lane on
        value, mask = writer.hold(value), writer.hold(lanes.mask)
        partial = tirx.Evaluate(tirx.op.masked_store(memory, value, place, mask))
        writer.add(
            tirx.IfThenElse(across("and", mask), tirx.BufferStore(memory, value, [place]), partial)
        )


def _combined(statement: Store, old: Code, value: Code) -> Code:
    assert statement.combine is not None
    if statement.buffer.dtype == "bool":
        return (tirx.And if statement.combine == "min" else tirx.Or)(old, value)
    return arithmetic.combine(statement.combine, statement.buffer.dtype, old, value)


def for_memory(value: Code, buffer: Buffer) -> Code:
    return convert(value, "uint8") if buffer.dtype == "bool" else value


def _store_each(values: Evaluator, statement: Store, where: Address, value: Code) -> None:
    writer, lanes, buffer = values.writer, values.lanes, statement.buffer
    memory = values.buffers[buffer]
    value, base = writer.hold(value), values.held(where.base)
    places = None if where.step is not None else writer.hold(_indices(values, where, base))
    mask = None if lanes.mask is None else writer.hold(lanes.mask)
    for k in range(lanes.count):
        place = (
            tirx.Add(base, integer(k * (where.step or 0)))
            if places is None
            else shuffle([places], [k])
        )
        one: Any = shuffle([value], [k])
        if statement.combine:
            old = tirx.BufferLoad(memory, [place])
            one = _combined(statement, convert(old, "bool") if buffer.dtype == "bool" else old, one)
        write = tirx.BufferStore(memory, for_memory(one, buffer), [place])
        writer.add(write if mask is None else tirx.IfThenElse(shuffle([mask], [k]), write, None))
