"""Reads at places from data, a 32-bit word for each lane. A pixel's channels share one word."""

from __future__ import annotations

from tvm import tirx

from opreg import dtypes, ir
from opreg.backends.cpu import arithmetic
from opreg.backends.cpu.addresses import Address, run
from opreg.backends.cpu.arithmetic import Code, convert, integer, shuffle, spread
from opreg.backends.cpu.lanes import Evaluator
from opreg.ir import algebra
from opreg.ir.loops import Buffer
from opreg.transforms.narrowing import narrowed


def load(values: Evaluator, buffer: Buffer, where: Address, mask: Code | None) -> Code | None:
    """Return the code for a read, with 0 where `mask` is off, if it can be gathered as words."""
    size, count = dtypes.itemsize(buffer.dtype), values.lanes.count
    packed = 4 // size
    if where.offsets is None or not where.offsets.reads:
        return None
    if not packed or not isinstance(buffer.size, int) or not packed <= buffer.size < 1 << 29:
        return None
    word, hold = lambda k: spread(integer(k, "int32"), count), values.writer.hold
    low, high = algebra.interval(where.offsets)
    if packed == 1 and mask is None and -(1 << 31) <= low <= high < 1 << 31:
        # Neighbouring reads differ only in their base, and so share the unpacking of the offsets.
        offsets = hold(spread(values.code(narrowed(ir.cast(where.offsets, "int32"))), count))
        start = hold(values.code(where.base))
        at = [tirx.Add(start, convert(shuffle([offsets], [k]), ir.INDEX)) for k in range(count)]
        reads = [tirx.BufferLoad(values.buffers[buffer], [place]) for place in at]
        return shuffle(reads, range(count))
    base = algebra.form(where.base)
    channel = base.offset % packed
    first = ir.apply("add", algebra.from_form(base - channel), where.offsets)
    wanted = hold(spread(values.code(narrowed(ir.cast(first, "int32"))), count))
    places = wanted
    if packed > 1:
        places = hold(tirx.Min(tirx.Max(wanted, word(0)), word(buffer.size - packed)))
    if mask is not None:
        places = hold(tirx.Select(mask, places, word(0)))
    words = [_word(values, buffer, shuffle([places], [k])) for k in range(count)]
    bits = hold(shuffle(words, range(count)))
    if mask is not None:
        bits = tirx.Select(mask, bits, spread(integer(0, "uint32"), count))
    if packed > 1:
        shift = tirx.Mul(tirx.Add(tirx.Sub(wanted, places), word(channel)), word(8 * size))
        shift = arithmetic.reinterpret(tirx.BitwiseAnd(shift, word(31)), "uint32")
        bits = convert(tirx.RShift(bits, shift), f"uint{8 * size}")
    return arithmetic.reinterpret(bits, "uint8" if buffer.dtype == "bool" else buffer.dtype)


def _word(values: Evaluator, buffer: Buffer, place: Code) -> Code:
    """Read one word. On some processors the instruction for a gather is slower than such loads."""
    start = convert(arithmetic.reinterpret(place, "uint32"), ir.INDEX)
    read = tirx.BufferLoad(values.buffers[buffer], [run(start, 4 // dtypes.itemsize(buffer.dtype))])
    return tirx.reinterpret("uint32", read)
