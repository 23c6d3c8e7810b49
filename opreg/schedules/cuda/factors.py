"""Passes that bring the factors of a contraction to where tensor cores and copies can take them."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from opreg import dtypes, ir
from opreg.ir import Node, algebra, stages
from opreg.ir.bounds import guarded
from opreg.ir.stages import Compute, Stage
from opreg.schedules.cuda.contraction import order_of_depth
from opreg.schedules.cuda.operands import BYTES, core, tensor_core_types
from opreg.transforms import access, masks, narrow_sums
from opreg.transforms.decisions import Decisions
from opreg.transforms.inline import inline_again
from opreg.transforms.multiplicands import Multiplicand, factors_of

_PACK = 8


def store_halves(outputs: Sequence[Stage]) -> list[Stage]:
    """Store as halves the intermediates that only widen those, as a rounded cotangent does."""
    narrow: dict[Stage, Stage] = {}

    def widened(node: Node) -> Node:
        if node.op != "load" or node.data not in narrow:
            return node
        return ir.cast(ir.load(narrow[node.data], node.args[1:], node.args[0]), node.dtype)

    def step(stage: Stage) -> Stage:
        if not narrow.keys().isdisjoint(stage.sources):
            stage = stage.rewritten(widened)
        if isinstance(stage, Compute) and stage.dtype == "float32":
            test, half = core(stage.body)
            if half.dtype in dtypes.HALVES:
                body = ir.select(test, half, ir.const(0, half.dtype))
                narrow[stage] = attrs.evolve(stage, dtype=half.dtype, body=body)
        return stage

    return stages.transform(outputs, step)


def multiply_bytes(outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
    """Return `outputs`, with each contraction of values that bytes can hold as an int32 one."""

    def step(stage: Stage) -> Stage:
        narrow = _in_bytes(stage)
        taken = narrow is not stage and decisions.choose("dot_products", stage, [False, True], True)
        return narrow if taken else stage

    results = stages.transform(outputs, step)
    return results if results == list(outputs) else inline_again(results, decisions)


def _in_bytes(stage: Stage) -> Stage:
    if not (access.is_contraction(stage) and dtypes.is_integer(stage.dtype)):
        return stage
    assert isinstance(stage, Compute)
    term = access.masked_term(stage)[1]
    factors = factors_of(term, stage.inner_axes) if stage.body.data == "add" else None
    if factors is None or any(factor.shift_into("int8") is None for factor in factors):
        return stage
    if not narrow_sums.fits(stage, factors):
        return narrow_sums.in_chunks(stage, _in_bytes)
    a, b = map(_as_byte, factors)
    term = ir.apply("mul", ir.cast(a.core, "int32"), ir.cast(b.core, "int32"))
    return narrow_sums.with_offsets(stage, a, b, term, stage.inner_axes)


def _as_byte(factor: Multiplicand) -> Multiplicand:
    return factor.narrowed(min(BYTES, key=lambda dtype: abs(factor.shift_into(dtype) or 0)))


def lay_out_windows(outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
    """Have contractions read through padding, and tensor cores find a window's channels together.

    A tile's copy pads as it goes. But it moves halves and bytes only in aligned runs, which a
    sliding window has along its channels alone.
    """

    def step(stage: Stage) -> Stage:
        if not access.is_contraction(stage):
            return stage
        assert isinstance(stage, Compute)
        moved = [n for n in stage.loads if masks.is_elementwise_read(n) and _only_moves(n.data)]
        opened = stage.rewritten(replace={read: _opened(read) for read in moved})
        term = access.masked_term(opened)[1]
        if term.op != "mul" or not tensor_core_types(*term.args):
            return opened
        channel = order_of_depth(opened.inner_axes, term.args)[-1]
        apart = [n for n in opened.loads if _lies_apart(n, channel, opened)]
        if not apart or not decisions.choose("channels_last", stage, [False, True], True):
            return opened
        return opened.rewritten(replace={read: _channels_last(read, channel) for read in apart})

    return stages.transform(outputs, step)


def _only_moves(stage: Compute) -> bool:
    test, value = core(stage.body)
    plain = value.op == "load" and len(ir.find("load", value)) == 1 and not test.reads
    return plain and not (stage.stored or ir.find("checked", value))


def _opened(read: Node) -> Node:
    guard, *indices = read.args
    places = dict(zip(read.data.axes, indices, strict=True))
    value = ir.rewrite([read.data.body], algebra.simplified, places)[0]
    return ir.select(guard, guarded(value, guard, every_load=True), ir.const(0, read.dtype))


def _lies_apart(read: Node, channel: Node, stage: Compute) -> bool:
    """Say whether `read` slides a window along its rows, and has its channels elsewhere."""
    *outer, last = read.args[1:] or [ir.ZERO]
    slides = last.axes & set(stage.axes) and last.axes & set(stage.inner_axes)
    whole = isinstance(channel.extent, int) and channel.extent % _PACK == 0
    return bool(slides) and whole and access.dimension_of([*outer, last], channel) is not None


def _channels_last(read: Node, channel: Node) -> Node:
    source, indices = read.data, read.args[1:]
    order = sorted(range(len(indices)), key=lambda d: indices[d] is channel)
    axes = [ir.axis(extent) for extent in source.shape]
    turned = Compute.of(f"{source.name}_turned", [axes[d] for d in order], ir.load(source, axes))
    return ir.load(attrs.evolve(turned, stored=True), [indices[d] for d in order], read.args[0])
