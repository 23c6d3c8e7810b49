"""Grids as one self-contained file of CUDA C."""

from __future__ import annotations

import collections
import contextlib
import importlib.resources
import itertools
import math
import re
from collections.abc import Iterator, Sequence

import attrs

from opreg import dim, dtypes, ir
from opreg.backends.cuda import expressions, packs
from opreg.backends.cuda.expressions import C_TYPES, c_type
from opreg.backends.cuda.grids import Grid, Local, Shared, is_global
from opreg.backends.inner_loops import Expander
from opreg.dim import Extent
from opreg.ir import Node, loops, passes
from opreg.ir.loops import (
    Barrier,
    Block,
    Buffer,
    If,
    Intrinsic,
    Loop,
    Statement,
    Store,
    Together,
    Vector,
    While,
)
from opreg.runtime.cuda.launch import MOST_GRID, VECTOR_BYTES, Launch, Variant

_UNROLLING = {"unrolled": "", "serial": " 4", "rolled": " 1"}
_ATOMICS = {
    **{("add", dtype): "atomicAdd" for dtype in ("float64", "int32", "uint32", "uint64")},
    **{("max", dtype): "atomicMax" for dtype in ("int32", "uint32", "int64", "uint64")},
    **{("min", dtype): "atomicMin" for dtype in ("int32", "uint32", "int64", "uint64")},
    ("add", "float32"): "add_exactly",
}


def write_source(
    grids: Sequence[Grid], tensors: Sequence[Buffer], extents: Sequence[str], *, distinct: bool
) -> tuple[str, tuple[Launch, ...]]:
    """Return the source and its launches. With `distinct`, no output lies over an input."""
    calls = [s for grid in grids for s in loops.statements(grid.body) if isinstance(s, Intrinsic)]
    folder = importlib.resources.files("opreg.backends.cuda")
    headers = ["prelude.cuh", "scalars.cuh", *["intrinsics.cuh"] * bool(calls)]
    parts = [(folder / name).read_text() for name in headers]
    parts += dict.fromkeys(call.definition for call in calls if call.definition)
    launches = []
    for number, grid in enumerate(grids):
        function = _Function(grid, tensors, extents)
        text, launch = function.write(f"launch{number}", distinct)
        parts.append(text)
        launches.append(launch)
    return "\n".join(parts), tuple(launches)


def _lane_by_lane(statement: Statement) -> Block:
    """A vector moves packs in and out around plain stores, so one that holds a loop is none."""
    if isinstance(statement, Vector):
        nodes = ir.walk(*loops.expressions(statement.body))
        if any(node.op in ir.INNER_LOOPS for node in nodes):
            stop = ir.const(statement.lane.extent)
            return (Loop(statement.lane, ir.ZERO, stop, statement.body, "unrolled"),)
    return (statement,)


def _explicit(statement: Statement) -> Block:
    """Spell out a combining store, so that its arithmetic is lowered like any other."""
    if not isinstance(statement, Store) or statement.combine not in ("add", "mul", "min", "max"):
        return (statement,)
    return (attrs.evolve(statement, value=statement.updated, combine=None),)


class _Function:
    """Prints one grid. A value is named where it is first needed, and reused within that scope."""

    def __init__(self, grid: Grid, tensors: Sequence[Buffer], extents: Sequence[str]) -> None:
        body = Expander(Local).block(loops.transform(grid.body, _lane_by_lane))
        body = loops.transform(body, _explicit)
        old = loops.expressions(body)
        self.grid, self.tensors, self.extents = grid, tensors, extents
        self.body = loops.rewrite(body, dict(zip(old, expressions.lower(old), strict=True)))
        passes.after("legalise", self.body, grid.threads)
        self.written = loops.written(self.body)
        self.names: dict[Buffer, str] = {}
        self.values: collections.ChainMap[Node, str] = collections.ChainMap()
        self.changing: set[Node] = set()  # values that a store may have made stale
        self.bounds: dict[Extent, None] = {}
        self.lines: list[str] = []
        self.numbers = itertools.count()
        self.depth, self.packed = 1, False

    def write(self, name: str, distinct: bool) -> tuple[str, Launch]:
        exchanged = self.exchanged()
        parameters = [
            f"{'const ' * (b not in self.written)}{C_TYPES[b.dtype]}*"
            f"{' __restrict__' * (distinct and b not in exchanged)} {self.name(b)}"
            for b in self.tensors
        ]
        parameters += [f"long long extent{k}" for k in range(len(self.extents))]
        self.declare()
        self.block(self.body)
        bounds = tuple(self.bounds)
        variants = [Variant(f"{name}_narrow", VECTOR_BYTES if self.packed else 1, bounds)]
        variants = (
            variants * bool(bounds) + [Variant(f"{name}_aligned", VECTOR_BYTES)] * self.packed
        )
        variants.append(Variant(f"{name}_general"))
        signature = ", ".join(parameters)
        arguments = ", ".join(parameter.split()[-1] for parameter in parameters)
        lines = [
            "template <bool aligned, class Index, class Count>",
            f"__device__ __forceinline__ void {name}({signature}) {{",
            *self.lines,
            "}",
        ]
        grid = self.grid
        limits = ", ".join(map(str, filter(None, (math.prod(grid.block), grid.resident))))
        for variant in variants:
            types = "int, unsigned" if variant.indices else "long long, unsigned long long"
            lines += [
                f'extern "C" __global__ void __launch_bounds__({limits})',
                f"{variant.entry}({signature}) {{",
                f"  {name}<{str(variant.alignment > 1).lower()}, {types}>({arguments});",
                "}",
            ]
        reorders = any(
            isinstance(s, Store)
            and (s.combine or "").startswith("atomic")
            and dtypes.is_float(s.buffer.dtype)
            for s in loops.statements(self.body)
        )
        shape = (grid.tiles, grid.block, grid.shared_bytes)
        launch = Launch(tuple(variants), *shape, not reorders, grid.dynamic_shared)
        return "\n".join([*lines, ""]), launch

    def exchanged(self) -> set[Buffer]:
        """Return the buffers through which threads may pass values to each other.

        These are not `__restrict__`, which would let the compiler move accesses past a barrier.
        """
        if not any(isinstance(s, Barrier) for s in loops.statements(self.body)):
            return set()
        read = {load.data for load in ir.find("load", *loops.expressions(self.body))}
        return read.intersection(self.written)

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.names:
            word = "_".join(re.findall(r"[A-Za-z0-9]+", buffer.name))[-24:].lstrip("_0123456789")
            self.names[buffer] = f"{word or 'tensor'}_{len(self.names)}"
        return self.names[buffer]

    def declare(self) -> None:
        offsets = self.grid.shared_offsets if self.grid.dynamic_shared else {}
        for buffer in loops.touched(self.body):
            if not is_global(buffer):
                array = f"{C_TYPES[buffer.dtype]}, {self.name(buffer)}, {max(int(buffer.size), 1)}"
                if isinstance(buffer, Shared) and offsets:
                    self.line(f"SHARED_AT({array}, {offsets[buffer]});")
                else:
                    self.line(f"{'SHARED' if isinstance(buffer, Shared) else 'LOCAL'}({array});")
        for axis, letter in zip(self.grid.threads, "xyz", strict=False):
            self.values[axis] = f"t{letter}"
            self.line(f"const int t{letter} = threadIdx.{letter};")

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextlib.contextmanager
    def scope(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self.depth, self.values = self.depth + 1, self.values.new_child()
        yield
        self.depth, self.values = self.depth - 1, self.values.parents
        self.line("}")

    def variable(self, node: Node, text: str | None, letter: str = "v") -> str:
        name = self.values[node] = f"{letter}{next(self.numbers)}"
        if c_type(node) == "Index":
            self.bounds[expressions.magnitude(node) or 0] = None
        if text is not None:
            self.line(f"{c_type(node)} {name} = {text};")
        return name

    def value(self, root: Node) -> str:
        def needed(node: Node) -> Sequence[Node]:
            return (
                () if node in self.values else node.args[::2] if node.op == "rarely" else node.args
            )

        for node in ir.postorder([root], needed):
            if node not in self.values:
                self.define(node)
        return self.values[root]

    def define(self, node: Node) -> None:
        if node.op == "const":
            self.values[node] = expressions.constant(node)
        elif node.op == "dim":
            self.variable(node, f"extent{self.extents.index(node.data)}")
        elif node.op == "load":
            text = self.element(node.data, self.values[node.args[1]], "READ")
            guard = node.args[0]
            self.variable(node, text if guard is ir.TRUE else f"{self.values[guard]} ? {text} : 0")
        elif node.op == "rarely":
            name = self.variable(node, self.values[node.args[2]])
            with self.scope(f"if ({self.values[node.args[0]]})"):
                self.line(f"{name} = {self.value(node.args[1])};")
        else:
            self.variable(node, expressions.operation(node, [self.values[a] for a in node.args]))
        if (node.op == "load" and node.data in self.written) or self.changing.intersection(
            node.args
        ):
            self.changing.add(node)

    def forget(self) -> None:
        for scope in self.values.maps:
            for node in self.changing.intersection(scope):
                del scope[node]

    def element(self, buffer: Buffer, index: str, macro: str) -> str:
        return f"{'OWN' if isinstance(buffer, Local) else macro}({self.name(buffer)}, {index})"

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Store):
                self.store(statement)
            elif isinstance(statement, If):
                condition = self.value(statement.condition)
                with self.scope(f"if ({condition})"):
                    self.block(statement.body)
            elif isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, Vector):
                self.vector(statement)
            elif isinstance(statement, Together):
                for root in loops.expressions(statement.body):
                    self.value(root)
                for store in statement.body:
                    self.store(store)
            elif isinstance(statement, While):
                self.forget()
                name = self.variable(statement.axis, None, "i")
                with self.scope(f"for (long long {name} = 0;; {name}++)"):
                    self.line(f"if (!{self.value(statement.condition)}) break;")
                    self.block(statement.body)
            elif isinstance(statement, Barrier):
                self.line("__syncthreads();")
            elif isinstance(statement, Intrinsic):
                self.call(statement)
            self.forget()

    def call(self, call: Intrinsic) -> None:
        values = [self.value(node) for node in call.operands.args]
        places = [f"{self.name(b)}, {at}" for b, at in zip(call.buffers, values, strict=False)]
        self.line(f"{call.name}({', '.join([*places, *values[len(places) :]])});")
        self.packed = self.packed or any(map(is_global, call.buffers))

    def store(self, store: Store) -> None:
        buffer, index = store.buffer, self.value(store.index)
        value, target = self.value(store.value), self.element(buffer, index, "WRITE")
        if store.combine is None:
            self.line(f"{target} = {value};")
            return
        kind, dtype = store.combine.removeprefix("atomic_"), buffer.dtype
        through = "uint64" if (kind, dtype) == ("add", "int64") else dtype
        if (kind, through) in _ATOMICS:
            own = C_TYPES[through]
            self.line(f"{_ATOMICS[kind, through]}(({own}*)&{target}, ({own}){value});")
            return
        word = C_TYPES["uint64" if dtypes.itemsize(dtype) == 8 else "uint32"]
        old, new = (ir.leaf("operand", dtype, name) for name in ("old", "new"))
        with self.scope(f"atomically<{word}>(&{target}, [&]({C_TYPES[dtype]} old)"):
            self.values[old], self.values[new] = "old", f"({C_TYPES[dtype]}){value}"
            result = self.value(expressions.lower([ir.apply(kind, old, new)])[0])
            self.line(f"return ({C_TYPES[dtype]}){result};")
        self.lines[-1] += ");"

    def loop(self, loop: Loop) -> None:
        axis, step = loop.axis, "1"
        kind = c_type(axis)
        if loop.stop.op == "const":  # the counter must be able to get there
            kind = max(kind, c_type(loop.stop), key=expressions.WIDTHS.index)
        start, stop = self.value(loop.start), self.value(loop.stop)
        self.forget()
        if loop.kind == "let":
            self.variable(axis, start)
            self.block(loop.body)
            return
        if loop.kind.startswith("blockIdx"):
            start, step = loop.kind, loop.kind.replace("blockIdx", "gridDim")
            most = MOST_GRID["xyz".index(loop.kind[-1])]
            if isinstance(axis.extent, int) and axis.extent <= most:
                self.variable(axis, start, "b")
                self.block(loop.body)
                return
            if kind == "Index":
                self.bounds[axis.extent * 2] = None
            elif dim.estimate(axis.extent, 1 << 31) >= 1 << 30:
                kind = "long long"
        elif loop.start is ir.ZERO and loop.stop is ir.ONE:
            self.values[axis] = "0"
            self.block(loop.body)
            return
        elif loop.start is not ir.ZERO:  # it may lie past the end, where the axis's type does not
            start = f"lesser<long long>({start}, {stop})"
        inner = [s for s in loops.statements(loop.body) if isinstance(s, Loop | Barrier)]
        if loop.kind in _UNROLLING and not (loop.kind == "serial" and inner):
            self.line(f"#pragma unroll{_UNROLLING[loop.kind]}")
        name = self.variable(axis, None, "i")
        with self.scope(f"for ({kind} {name} = {start}; {name} < {stop}; {name} += {step})"):
            self.block(loop.body)
            if step != "1" and any(isinstance(s, Barrier) for s in inner):
                self.line("__syncthreads();")  # the next tile reuses the shared memory

    def vector(self, vector: Vector) -> None:
        if not all(isinstance(statement, Store) for statement in vector.body):
            self.loop(
                Loop(vector.lane, ir.ZERO, ir.const(vector.lane.extent), vector.body, "unrolled")
            )
            return
        for step in packs.written_out(vector):
            if isinstance(step, packs.Fetch):
                self.fetch(step)
            elif isinstance(step, packs.Put):
                self.put(step)
            else:
                self.store(step)
            self.forget()

    def fetch(self, fetch: packs.Fetch) -> None:
        units, count = self.name(fetch.units), int(fetch.units.size)
        start, guard = self.value(fetch.start), self.value(fetch.guard)
        kind = f"Pack<{C_TYPES[fetch.units.dtype]}, {count}>"
        self.line(f"{kind} {units}_pack = {{}};")
        aligned, memory = self.aligned(fetch.buffer), self.name(fetch.buffer)
        read = f"FETCH({aligned}, {units}_pack, {memory}, {start});"
        self.line(read if fetch.guard is ir.TRUE else f"if ({guard}) {{ {read} }}")
        self.line(f"auto& {units} = {units}_pack.at;")

    def put(self, put: packs.Put) -> None:
        start, kind = self.value(put.start), C_TYPES[put.units[0].dtype]
        units = ", ".join(f"({kind}){self.value(unit)}" for unit in put.units)
        pack = f"(Pack<{kind}, {len(put.units)}>{{{{{units}}}}})"
        self.line(f"PUT({self.aligned(put.buffer)}, {pack}, {self.name(put.buffer)}, {start});")

    def aligned(self, buffer: Buffer) -> str:
        self.packed |= is_global(buffer)
        return "aligned" if is_global(buffer) else "true"
