"""Lowers a TVM schedule to loops, and puts each stage's arithmetic back into them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from opreg import dtypes, ir
from opreg.backends.tvm.te_export import ARITHMETIC, EVAL, Payload
from opreg.dim import Extent, Shape
from opreg.errors import ScheduleError
from opreg.ir import Node, algebra, loops
from opreg.ir.bounds import guarded
from opreg.ir.loops import Block, Buffer, Check, If, Loop, Running, Statement, Store, reach
from opreg.ir.stages import Scan, Scatter, Stage, Table
from opreg.schedules.context import Scheduler
from opreg.schedules.steps import LANES, MOST_LANES, PREFETCH, PREFETCH_NEXT, STREAM

_OPS = {kind: op for op, kind in ARITHMETIC.items()}
_OPS |= {tirx.LT: "lt", tirx.LE: "le", tirx.EQ: "eq", tirx.And: "and", tirx.Or: "or"}
_KINDS = {
    tirx.ForKind.SERIAL: "serial",
    tirx.ForKind.PARALLEL: "parallel",
    tirx.ForKind.UNROLLED: "unrolled",
    tirx.ForKind.VECTORIZED: "vector",
}
_WIDEST_LOOP = 64
_LINE = 64
_PASSES = (
    s_tir.transform.LowerInitBlock,
    s_tir.transform.PlanAndUpdateBufferAllocationLocation,
    s_tir.transform.ConvertBlocksToOpaque,
    s_tir.transform.CompactBufferAllocation,
    s_tir.transform.LowerMatchBuffer,
    s_tir.transform.LowerOpaqueBlock,
)


@attrs.frozen
class Ring:
    """The latest `rows` along a `dimension`, at one place on the first `depth` dimensions."""

    depth: int
    dimension: int
    rows: int


def read_schedule(
    s: Scheduler, serial: Collection[int] = (), rings: Mapping[Any, Ring] | None = None
) -> tuple[Block, dict[Stage, Buffer]]:
    """Return the loops of a scheduled kernel, and the buffer of each input and output.

    The loops whose variables have the handles `serial` do not run in parallel. For each stage in
    `rings`, a task keeps only that ring.
    """
    function = lowered(s)
    reader = Reader(s, function, serial)
    reader.rings = {
        name: rings[m] for (m, _), name in s.export.blocks.items() if rings and m in rings
    }
    return tuple(reader.block(function.body)), reader.arguments


def lowered(s: Scheduler) -> Any:
    """Return a scheduled kernel as a PrimFunc of plain loops and compact buffers."""
    module = separated(s.tir).mod
    for make_pass in _PASSES:
        module = make_pass()(module)
    return module["main"]


def separated(schedule: Any) -> Any:
    """Return a copy of a schedule with each reduction's initialiser as a block of its own.

    TVM starts a reduction inside its first iteration, which an empty reduction never has.
    """
    schedule = schedule.copy()
    found: list[Any] = []
    tvm_ffi.structural_walk(schedule.mod["main"].body, (s_tir.SBlockRealize, found.append))
    for realize in found:
        if realize.block.init is None:
            continue
        pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        reduced = [value for var, value in pairs if var.iter_type == tirx.IterVar.CommReduce]
        used: set[Any] = set()
        tvm_ffi.structural_walk(reduced, (tirx.Var, used.add))
        block = schedule.get_sblock(realize.block.name_hint)
        first = next(
            (a for a in schedule.get_loops(block) if schedule.get(a).loop_var in used), None
        )
        if first is not None:
            schedule.decompose_reduction(block, first)
    return schedule


@attrs.frozen
class ShapedBuffer:
    buffer: Buffer
    shape: Shape
    strides: Shape | None = None  # where `storage_align` has padded it
    home: Node | None = None  # the loop that it is allocated in
    ring: int | None = None  # the dimension that wraps around


def _as_ring(name: str, shape: Shape, dtype: str, ring: Ring) -> ShapedBuffer:
    """Return the buffer of a ring, each of whose rows starts a line of the cache."""
    d, line = ring.dimension, _LINE // dtypes.itemsize(dtype)
    shape = (*shape[:d], ring.rows, *shape[d + 1 :])
    within = [math.prod(shape[k + 1 :]) for k in range(d, len(shape))]
    row = (within[0] + line - 1) // line * line
    size, *outer = (row * math.prod(shape[k : d + 1]) for k in range(ring.depth, d + 2))
    strides = (*[0] * ring.depth, *outer, *within[1:])
    return ShapedBuffer(Buffer(name, (size,), dtype, private=True), shape, strides, ring=d)


class Reader:
    """Turns the statements of a `lowered` function into loops."""

    def __init__(self, s: Scheduler, function: Any, serial: Collection[int] = ()) -> None:
        self.serial, self.by_rule = serial, s.kernel.call is None
        self.payloads = s.export.payloads
        self.native = s.machine.lanes("float32")
        self.tensors: dict[int, ShapedBuffer] = {}
        self.rings: Mapping[str, Ring] = {}
        self.variables: dict[int, Node] = {}
        self.arguments: dict[Stage, Buffer] = {}
        self.open: list[tuple[Node, str]] = []  # the loops around the current statement
        self.reversed: dict[Node, bool] = {}  # for the axis of each scan
        for stage, parameter in zip(s.export.tensors, function.params, strict=False):
            if stage is not None:
                indexes = isinstance(stage, Table) and dtypes.is_integer(stage.dtype)
                buffer = Buffer(
                    stage.name,
                    (stage.size,),
                    stage.dtype,
                    limits=stage.limits if indexes else None,
                    reach=reach(stage, self.native),
                )
                self.arguments[stage] = buffer
                self.tensors[parameter.__chandle__()] = ShapedBuffer(buffer, stage.shape)
        for name, parameter in zip(
            s.export.extents, function.params[len(s.export.tensors) :], strict=True
        ):
            self.variables[parameter.__chandle__()] = ir.leaf("dim", ir.INDEX, name)

    def block(self, statement: Any) -> Iterator[Statement]:
        if isinstance(statement, tirx.SeqStmt):
            for part in statement.seq:
                yield from self.block(part)
        elif isinstance(statement, tirx.For):
            yield self._loop(statement)
        elif isinstance(statement, tirx.IfThenElse):
            condition = self.expression(statement.condition)
            yield If(condition, tuple(self.block(statement.then_case)))
            if statement.else_case is not None:
                yield If(ir.apply("not", condition), tuple(self.block(statement.else_case)))
        elif isinstance(statement, tirx.BufferStore):
            yield from self._store(statement)
        elif isinstance(statement, tirx.AllocBuffer):
            self._allocate(statement.buffer)
        elif isinstance(statement, tirx.Bind):
            self.variables[statement.var.__chandle__()] = self.expression(statement.value)
        elif isinstance(statement, tirx.AttrStmt):
            if statement.attr_key in ("thread_extent", "virtual_thread"):
                raise ScheduleError("a loop is bound to a GPU thread, but the target is llvm")
            yield from self.block(statement.body)
        elif not (
            isinstance(statement, tirx.Evaluate) and isinstance(statement.value, tirx.IntImm)
        ):
            raise ScheduleError(f"opreg cannot lower a {type(statement).__name__}")

    def _allocate(self, variable: Any) -> None:
        shape = tuple(self._extent(self.expression(extent)) for extent in variable.ty.shape)
        dtype = str(variable.ty.dtype.dtype)
        if ring := self.rings.get(variable.name):
            self.tensors[variable.__chandle__()] = _as_ring(variable.name, shape, dtype, ring)
            return
        strides = tuple(self._extent(self.expression(step)) for step in variable.ty.strides)
        size = shape[0] * strides[0] if strides else math.prod(shape)
        buffer = Buffer(variable.name, (size,), dtype, private=bool(self.open))
        home = self.open[-1][0] if self.open else None
        self.tensors[variable.__chandle__()] = ShapedBuffer(buffer, shape, strides or None, home)

    @staticmethod
    def _extent(size: Node) -> Extent:
        extent, most = algebra.to_extent(size), algebra.interval(size)[1]
        if most < 1 << 32:
            return max(most, 0)
        if extent is None:
            raise ScheduleError(f"a tile's size, {size}, changes from one iteration to the next")
        return extent

    def _loop(self, loop: Any) -> Loop:
        if loop.kind not in _KINDS:
            raise ScheduleError("a loop is bound to a GPU thread, but the target is llvm")
        stop, kind = self.expression(loop.extent), _KINDS[loop.kind]
        lanes = (
            int(stop.data) if stop.op == "const" and 0 < stop.data <= _WIDEST_LOOP else self.native
        )
        if loop.loop_var.__chandle__() in self.serial:
            kind = "serial"
        if LANES in loop.annotations:
            kind, lanes = "vector", int(loop.annotations[LANES])
            if not 1 <= lanes <= MOST_LANES:
                raise ScheduleError(f"a vector has 1 to {MOST_LANES} lanes; got {lanes}")
        axis = loops.loop_axis(stop)
        self.variables[loop.loop_var.__chandle__()] = ir.apply(
            "add", axis, self.expression(loop.min)
        )
        self.open.append((axis, kind))
        body = tuple(self.block(loop.body))
        self.open.pop()
        if self.reversed.get(axis):
            body = loops.rewrite(body, {axis: ir.apply("sub", ir.apply("sub", stop, ir.ONE), axis)})
        asked = {k: int(v) for k, v in loop.annotations.items() if k in (PREFETCH, STREAM)}
        hints = asked.get(PREFETCH, 0), PREFETCH_NEXT in loop.annotations, asked.get(STREAM)
        return Loop(axis, ir.ZERO, stop, body, kind, lanes, *hints)

    def _store(self, store: Any) -> Iterator[Statement]:
        value = store.value
        payload = self._payload(value)
        if payload is not None and payload.role in ("check", "scatter"):
            parts = self._expand(value)
            if payload.role == "check":
                checks = tuple(map(Check, parts[1:]))
                yield from checks if parts[0] is ir.TRUE else [If(parts[0], checks)]
                return
            assert isinstance(payload.stage, Scatter)
            target, combine = self.expression(value.args[-1]), payload.stage.combine
            if target.op != "load" or target.data is not self.arguments[payload.stage]:
                raise ScheduleError("the tensor that a scatter updates cannot be cached or inlined")
            update = Store(
                target.data, target.args[1], parts[0], None if combine == "set" else combine
            )
            yield update if parts[1] is ir.TRUE else If(parts[1], (update,))
            return
        tensor = self._tensor(store.buffer)
        index = self._position(tensor, store.indices)
        if payload is not None and payload.role == "scan":
            yield from self._scan_step(payload, store, tensor, index)
            return
        node, old = self.expression(value), ir.load(tensor.buffer, [index])
        if node.op in ("add", "mul", "min", "max") and old in node.args:
            yield Store(tensor.buffer, index, node.args[1 - node.args.index(old)], node.op)
        else:
            yield Store(tensor.buffer, index, node)

    def _tensor(self, buffer: Any) -> ShapedBuffer:
        if buffer.__chandle__() not in self.tensors:
            raise ScheduleError("a scatter updates its tensor in place, so that cannot be cached")
        return self.tensors[buffer.__chandle__()]

    def _scan_step(self, payload: Payload, store: Any, tensor: ShapedBuffer, index: Node) -> Block:
        scan = payload.stage
        assert isinstance(scan, Scan)
        step, start, along = self._expand(store.value)
        length = scan.shape[scan.along]
        if length == 1:
            return (Store(tensor.buffer, index, ir.substitute(step, {scan.previous: start})),)
        if (running := self._running(scan, step, start, along)) is not None:
            return (Store(tensor.buffer, index, running[0], running=running[1]),)
        in_order = (along, "serial") in self.open or (along, "unrolled") in self.open
        # A private buffer keeps its contents between iterations, so a step can replace the last.
        in_place = scan.carried and tensor.home is along and along not in index.axes
        indices = zip(map(self.expression, store.indices), tensor.shape, strict=True)
        places = [(i, extent) for i, extent in indices if along in i.axes]
        kept = places == [(along, length)] or tensor.ring is not None
        others = [a for d, a in enumerate(self.domain(store.value)) if d != scan.along]
        if not (
            in_order
            and (in_place or kept)
            and (along.extent == length or not scan.reverse)
            and all(along not in other.axes for other in others)
        ):
            raise ScheduleError(
                f"the scan {scan.name!r} needs its axis as one serial loop, inside any tile of it"
            )
        if self.reversed.setdefault(along, scan.reverse) != scan.reverse:
            raise ScheduleError("scans that run in opposite directions cannot share their loop")
        if scan.reverse:
            begun = ir.apply("lt", along, algebra.from_extent(length - 1))
        else:
            begun = ir.apply("lt", ir.ZERO, along)
        if scan.accumulator != scan.dtype and (carry := self._carry(scan, along)):
            previous = ir.select(begun, carry, ir.cast(start, carry.dtype))
            total = attrs.evolve(scan, body=step).step(previous)
            stored = ir.cast(carry, scan.dtype)
            return Store(carry.data, carry.args[1], total), Store(tensor.buffer, index, stored)
        last = ir.apply("add" if scan.reverse else "sub", along, ir.ONE)
        (before,) = ir.rewrite([index], algebra.simplified, {along: last})
        previous = ir.select(begun, ir.load(tensor.buffer, [before], begun), start)
        return (Store(tensor.buffer, index, ir.substitute(step, {scan.previous: previous})),)

    def _running(
        self, scan: Scan, step: Node, start: Node, along: Node
    ) -> tuple[Node, Running] | None:
        """Return a scan as terms that combine along the vectors, into which its channels merge."""
        axis, kind = self.open[-1] if self.open else (None, "")
        merged = along.op == "floordiv" and along.args[1].op == "const"
        position, channels = (along.args[0], along.args[1].data) if merged else (along, 1)
        if not self.by_rule or kind != "vector" or position is not axis:
            return None
        if (fold := attrs.evolve(scan, body=step).fold) is None:
            return None
        (kind, term), begun = fold, ir.apply("lt", ir.ZERO, along)
        carry = Buffer(f"{scan.name}_carry", (channels,), scan.accumulator, private=True)
        return ir.select(begun, term, ir.apply(kind, start, term)), Running(kind, carry)

    def _carry(self, scan: Scan, along: Node) -> Node | None:
        """Return a read of the place that keeps a running sum wide from one step to the next."""
        axes = [axis for axis, _ in self.open]
        inner = axes[axes.index(along) + 1 :]
        shape = tuple(axis.extent for axis in inner)
        buffer = Buffer(f"{scan.name}_carry", (math.prod(shape),), scan.accumulator, private=True)
        return ir.load(buffer, [algebra.flatten(inner, shape)])

    def _payload(self, value: Any) -> Payload | None:
        if isinstance(value, tvm.ir.Call) and value.op.name == EVAL:
            return self.payloads[value.args[0].value]
        return None

    def domain(self, call: Any) -> tuple[Node, ...]:
        """Return the value of each axis of a scan, or of a scatter's domain."""
        payload = self.payloads[call.args[0].value]
        if payload.role not in ("scan", "scatter"):
            return ()
        axes = payload.stage.domain if isinstance(payload.stage, Scatter) else payload.stage.axes
        return tuple(self.expression(call.args[1 + payload.operands.index(a)]) for a in axes)

    def _expand(self, call: Any) -> list[Node]:
        payload = self.payloads[call.args[0].value]
        values: dict[Node, Node] = {}
        for operand, argument in zip(payload.operands, list(call.args)[1:], strict=False):
            value = self.expression(argument)
            if operand.op == "load" and operand.args[0] is not ir.TRUE:
                guard = ir.rewrite([operand.args[0]], algebra.simplified, values)[0]
                if isinstance(argument, tvm.ir.TensorLoad):
                    value = ir.load(value.data, value.args[1:], guard)
                else:  # the schedule has inlined the stage that was read
                    safe = guarded(value, guard, every_load=True)
                    value = ir.select(guard, safe, ir.const(0, value.dtype))
            values[operand] = value
        return ir.rewrite(payload.expressions, algebra.simplified, values)

    def _position(self, tensor: ShapedBuffer, indices: Sequence[Any]) -> Node:
        nodes = [self.expression(index) for index in indices]
        if (d := tensor.ring) is not None:
            nodes[d] = algebra.simplified(ir.apply("mod", nodes[d], ir.const(tensor.shape[d])))
        if tensor.strides is None:
            return algebra.flatten(nodes, tensor.shape)
        strides = [algebra.form(algebra.from_extent(stride)) for stride in tensor.strides]
        terms = [algebra.form(node) * stride for node, stride in zip(nodes, strides, strict=True)]
        return algebra.simplified(algebra.from_form(sum(terms[1:], terms[0])))

    def expression(self, value: Any) -> Node:
        kind = type(value)
        if kind in _OPS:
            return algebra.simplified(
                ir.apply(_OPS[kind], self.expression(value.a), self.expression(value.b))
            )
        if kind is tirx.Var:
            if value.__chandle__() not in self.variables:
                raise ScheduleError(f"TVM has left a use of {value.name!r} outside its loop")
            return self.variables[value.__chandle__()]
        if kind in (tirx.IntImm, tirx.FloatImm):
            return _constant(value)
        if kind is tvm.ir.TensorLoad:
            tensor = self._tensor(value.source)
            return ir.load(tensor.buffer, [self._position(tensor, value.indices)])
        if (payload := self._payload(value)) is not None:
            if payload.role != "value":
                what = "scan" if payload.role == "scan" else "scatter"
                raise ScheduleError(f"a {what} cannot be inlined, or stored as another type")
            return self._expand(value)[0]
        if kind in (tirx.GT, tirx.GE, tirx.NE):
            opposite = {tirx.GT: tirx.LE, tirx.GE: tirx.LT, tirx.NE: tirx.EQ}[kind]
            return ir.apply("not", self.expression(opposite(value.a, value.b)))
        if kind is tirx.Div:  # rounds towards zero; TVM uses it for the region of a reversed read
            a, b = self.expression(value.a), self.expression(value.b)
            if b.op == "const" and abs(b.data) == 1:
                return algebra.simplified(ir.apply("mul", a, b))
            sizes = [ir.apply("max", x, ir.apply("sub", ir.ZERO, x)) for x in (a, b)]
            size, signs = ir.apply("floordiv", *sizes), [ir.apply("lt", x, ir.ZERO) for x in (a, b)]
            return ir.select(ir.apply("eq", *signs), size, ir.apply("sub", ir.ZERO, size))
        if kind is tirx.Not:
            return ir.apply("not", self.expression(value.a))
        if kind is tirx.Cast:
            return ir.cast(self.expression(value.value), str(value.ty.dtype))
        if kind is tirx.Select:
            return ir.select(
                *map(self.expression, (value.condition, value.true_value, value.false_value))
            )
        if kind is tvm.ir.Call and value.op.name.endswith("large_uint_imm"):
            return ir.const(value.args[0].value | value.args[1].value << 32, "uint64")
        what = value.op.name if kind is tvm.ir.Call else kind.__name__
        raise ScheduleError(f"opreg cannot lower {what}")


def _constant(value: Any) -> Node:
    dtype, number = str(value.ty.dtype), value.value
    # A user's constants are in the payloads. This is TVM's finite start for a max or a min.
    with contextlib.suppress(ValueError):
        if dtypes.is_float(dtype) and abs(number) >= np.finfo(dtype).max:
            number = math.copysign(math.inf, number)
    return ir.const(number, dtype)
