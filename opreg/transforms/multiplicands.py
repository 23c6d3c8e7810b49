"""Finds the narrow values in a product, and the instructions that can take them.

An integer factor is a narrow core plus an offset that the reduction does not move, such as a zero
point or the 128 that makes a signed byte unsigned.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

import attrs

from opreg import dtypes, ir
from opreg.ir import Node, algebra
from opreg.ir.bounds import guarded
from opreg.ir.instructions import WORD, DotProduct
from opreg.ir.stages import Compute
from opreg.transforms import masks

NO_OFFSET = ir.const(0, "int32")


@attrs.frozen
class Multiplicand:
    """The value `core + offset`, with `core` from `low` to `high`, the sum within `most` of 0."""

    core: Node
    offset: Node = NO_OFFSET
    low: int = 0
    high: int = 0
    most: int = 0

    def shift_into(self, dtype: str) -> int | None:
        """Return what to add to the core so that `dtype` holds it, if anything will do."""
        if dtypes.is_float(dtype) or dtypes.is_float(self.core.dtype):
            return 0 if dtype == self.core.dtype else None
        least, most = dtypes.limits(dtype)
        if self.high - self.low > most - least:
            return None
        return max(least - self.low, 0) + min(most - self.high, 0)

    def narrowed(self, dtype: str) -> Multiplicand:
        shift = self.shift_into(dtype)
        if not shift:
            return attrs.evolve(self, core=ir.cast(self.core, dtype))
        core = ir.apply("add", ir.cast(self.core, dtype), wrapped(shift, dtype))
        return Multiplicand(core, ir.apply("sub", self.offset, wrapped(shift, "int32")))


def instructions_for(
    factors: Sequence[Multiplicand], instructions: Sequence[DotProduct]
) -> Iterator[tuple[DotProduct, tuple[Multiplicand, Multiplicand]]]:
    """Yield the instructions that can take the two `factors`, each with them in its order."""
    for instruction, (a, b) in itertools.product(instructions, itertools.permutations(factors, 2)):
        if None not in (a.shift_into(instruction.left), b.shift_into(instruction.right)):
            yield instruction, (a, b)


def word_of(core: Node, axis: Node, words: Node, depth: int) -> Node:
    """Return the values of `core` for a step of `words`, with zeros past the end of `axis`."""
    parts = []
    for k in range(depth):
        place = algebra.flatten([words, ir.const(k)], (words.extent, depth))
        inside = algebra.simplified(ir.apply("lt", place, algebra.from_extent(axis.extent)))
        value = ir.rewrite([core], algebra.simplified, {axis: place})[0]
        parts.append(ir.select(inside, guarded(value, inside), ir.const(0, core.dtype)))
    if all(part.op == "add" and part.args[1].data in (128, -128) for part in parts) and depth == 4:
        # Adding 128 to a byte flips its top bit, which one instruction does to a whole word.
        bare = [part.args[0] for part in parts]
        bare = [
            x.args[0] if x.op == "cast" and dtypes.itemsize(x.args[0].dtype) == 1 else x
            for x in bare
        ]
        return ir.apply("xor", ir.word(bare), ir.const(0x80808080, WORD))
    return ir.word(parts)


def factors_of(term: Node, inner: Collection[Node]) -> tuple[Multiplicand, Multiplicand] | None:
    """Return the two factors of a term that is summed over `inner`, if it is their true product."""
    if dtypes.is_float(term.dtype):
        left, right = map(_as_bfloat16, term.args) if term.op == "mul" else (None, None)
        return (Multiplicand(left), Multiplicand(right)) if left and right else None
    size, casts = dtypes.itemsize(term.dtype), []
    while term.op == "cast" and dtypes.is_integer(term.args[0].dtype):
        casts.append(term := term.args[0])
    if term.op != "mul":
        return None
    a, b = (_split(x, frozenset(inner), size) for x in term.args)
    signed = min(algebra.interval(x)[0] for x in term.args) < 0
    for dtype in (node.dtype for node in casts if dtypes.itemsize(node.dtype) < size):
        least, most = dtypes.limits(dtype)
        if a.most * b.most > most or (signed and least == 0):  # the product may wrap around
            return None
    return a, b


def _as_bfloat16(value: Node) -> Node | None:
    """Return a float32 that only pads or moves bfloat16 values, as those."""
    if value.dtype != "float32":
        return None
    if value.op == "cast":
        return value.args[0] if value.args[0].dtype == "bfloat16" else None
    if value.op == "select" and value.args[2].op == "const" and value.args[2].data == 0:
        taken = _as_bfloat16(value.args[1])
        return taken and ir.select(value.args[0], taken, ir.cast(value.args[2], "bfloat16"))
    if masks.is_elementwise_read(value) and (body := _as_bfloat16(value.data.body)):
        source = Compute.of(value.data.name, value.data.axes, body, owners=value.data.owners)
        return ir.load(source, value.args[1:], value.args[0])
    return None


def _split(
    value: Node, inner: frozenset[Node], size: int, tests: Collection[Node] = ()
) -> Multiplicand:
    """Split an integer into a core and an offset.

    Only its low `size` bytes count, and only where `tests` hold.
    """
    value = ir.rewrite([value], lambda node: node if node.axes & inner else _uncast(node))[0]
    low, high = algebra.interval(value)
    whole = Multiplicand(value, NO_OFFSET, low, high, max(-low, high))
    if masks.is_elementwise_read(value) and set(ir.conjuncts(value.args[0])) <= set(tests):
        return _split_stage(value, inner, size)
    if value.op == "select" and value.args[2].op == "const" and value.args[0].axes & inner:
        # Padding takes the core that gives its value.
        tests = [*tests, *ir.conjuncts(value.args[0])]
        part = _split(_where(tests, value.args[1]), inner, size, tests)
        fill = ir.apply("sub", ir.cast(value.args[2], "int32"), part.offset)
        ends = (*algebra.interval(fill), part.low, part.high)
        least, most = dtypes.limits(part.core.dtype)
        if part.core.dtype == "bool" or min(ends) < least or max(ends) > most:
            return whole
        core = ir.select(value.args[0], part.core, ir.cast(fill, part.core.dtype))
        largest = max(part.most, abs(value.args[2].data))
        return Multiplicand(core, part.offset, min(ends), max(ends), largest)
    if value.op not in ("cast", "add", "sub") or not dtypes.is_integer(value.args[0].dtype):
        return whole
    if algebra.may_wrap(value) and (dtypes.itemsize(value.dtype) < size or size > 4):
        return whole
    if value.op == "cast":
        return _split(value.args[0], inner, size, tests)
    moving, fixed = value.args if value.args[0].axes & inner else value.args[::-1]
    if fixed.axes & inner or (value.op == "sub" and moving is not value.args[0]):
        return whole
    part, reach = _split(moving, inner, size, tests), max(map(abs, algebra.interval(fixed)))
    offset = ir.apply(value.op, part.offset, ir.cast(fixed, "int32"))
    return attrs.evolve(part, offset=offset, most=part.most + reach)


def _where(tests: Collection[Node], value: Node) -> Node:
    """Return `value` as it is where `tests` hold, so that its offset is free of them."""

    def taken(node: Node) -> Node:
        holds = node.op == "select" and set(ir.conjuncts(node.args[0])) <= set(tests)
        return node.args[1] if holds else node

    return masks.unguarded(ir.rewrite([value], taken)[0], ir.all_of(tests))


def _split_stage(read: Node, inner: frozenset[Node], size: int) -> Multiplicand:
    """Split the stage that is read, so that only its core is stored."""
    source, indices = read.data, read.args[1:]
    places = dict(zip(source.axes, indices, strict=True))
    part = _split(source.body, frozenset(a for a in places if places[a].axes & inner), size)
    if part.core is not source.body:
        source = Compute.of(source.name, source.axes, part.core, owners=source.owners)
    offset = masks.clamped(ir.rewrite([part.offset], algebra.simplified, places)[0])
    return attrs.evolve(part, core=ir.load(source, indices, read.args[0]), offset=offset)


def _uncast(read: Node) -> Node:
    """Return a read of a stage that only widens another as that cast, whose range is then known."""
    if not masks.is_elementwise_read(read) or read.args[0] is not ir.TRUE:
        return read
    body, places = read.data.body, dict(zip(read.data.axes, read.args[1:], strict=True))
    return ir.substitute(body, places) if body.op == "cast" and body.args[0].op == "load" else read


def wrapped(value: int, dtype: str) -> Node:
    least, most = dtypes.limits(dtype)
    return ir.const((value - least) % (most - least + 1) + least, dtype)
