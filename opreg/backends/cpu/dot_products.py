"""Takes an unrolled sum of narrow products, inside a vector, with the CPU's dot products."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from opreg import dtypes, ir
from opreg.ir import Node, algebra, loops
from opreg.ir.loops import Block, Loop, Statement, Store
from opreg.schedules.machine import Cpu
from opreg.transforms import multiplicands


def form_dot_products(block: Block, machine: Cpu) -> Block:
    """Return `block`, with the innermost loop of each microkernel as dot products, if any fit."""

    def step(vector: Statement) -> Sequence[Statement]:
        if not isinstance(vector, Loop) or vector.kind != "vector":
            return [vector]
        body = [part for inner in vector.body for part in _as_words(inner, vector.axis, machine)]
        return [attrs.evolve(vector, body=tuple(body))]

    return loops.transform(block, step)


def _as_words(loop: Statement, lane: Node, machine: Cpu) -> Sequence[Statement]:
    if not isinstance(loop, Loop) or loop.kind != "unrolled" or len(loop.body) > 1:
        return [loop]
    store, whole = loop.body[0], loop.start is ir.ZERO and loop.stop.op == "const"
    if not whole or not isinstance(store, Store) or store.combine != "add":
        return [loop]
    if loop.axis in store.index.axes or lane not in store.index.axes:
        return [loop]
    factors = multiplicands.factors_of(store.value, [loop.axis])
    for instruction, (a, b) in multiplicands.instructions_for(factors or (), machine.dot_products):
        depth = instruction.depth
        fits = dtypes.itemsize(store.buffer.dtype) <= 4 or depth * a.most * b.most < 1 << 31
        if loop.stop.data % depth or not fits:
            continue
        a, b = a.narrowed(instruction.left), b.narrowed(instruction.right)
        step = ir.axis(loop.stop.data // depth)
        word = functools.partial(multiplicands.word_of, axis=loop.axis, words=step, depth=depth)
        dot = functools.partial(ir.dot, instruction, total=ir.const(0, instruction.result))
        left, right, one = word(a.core), word(b.core), word(ir.const(1, instruction.left))
        terms = [dot(left, right)]
        if instruction.result == "int32":  # the share of the offsets
            counts = dot(one, right), dot(left, one), ir.const(depth, "int32")
            offsets = a.offset, b.offset, ir.apply("mul", a.offset, b.offset)
            terms += [ir.apply("mul", *pair) for pair in zip(counts, offsets, strict=True)]
        if store.buffer.dtype != instruction.result:
            total = functools.reduce(functools.partial(ir.apply, "add"), terms)
            terms = [ir.cast(total, store.buffer.dtype)]
        body = tuple(
            attrs.evolve(store, value=term) for term in terms if term.op != "const" or term.data
        )
        return [Loop(step, ir.ZERO, algebra.from_extent(step.extent), body, "unrolled")]
    return [loop]
