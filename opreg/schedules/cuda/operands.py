"""An operand of a product as a matrix, and how its tiles can best reach shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from opreg import dtypes, ir
from opreg.ir import Node, algebra, operations
from opreg.ir.bounds import guarded
from opreg.ir.stages import Compute
from opreg.runtime.cuda.launch import VECTOR_BYTES
from opreg.schedules.cuda import lanes
from opreg.transforms import access

BYTES = ("int8", "uint8")
_LEAST_COPY = 4  # bytes


def core(value: Node) -> tuple[Node, Node]:
    """Return a condition and the narrowest value, such that `value` is that value, or else zero."""
    tests = []
    while True:
        zero = ir.const(0, value.dtype)
        if value.op == "select" and zero in value.args[1:]:
            test, value, other = value.args
            value, test = (value, test) if other is zero else (other, ir.apply("not", test))
            tests.append(test)
        elif value.op == "cast" and operations.is_exact(value.args[0].dtype, value.dtype):
            value = value.args[0]
        else:
            return algebra.as_inequalities(ir.all_of(tests)), value


def tensor_core_types(left: Node, right: Node) -> tuple[str, str] | None:
    """Return types that tensor cores multiply and that hold two factors exactly, if there are."""
    types = core(left)[1].dtype, core(right)[1].dtype
    if left.dtype in ("int32", "uint32"):
        return types if set(types) <= set(BYTES) else None
    halves = set(types) - {*BYTES, "bool"}
    if left.dtype != "float32" or len(halves) != 1 or not halves <= set(dtypes.HALVES):
        return None
    return (*halves, *halves)  # type: ignore[return-value]


def as_copy(value: Node, lane: Node) -> Node | None:
    """Return the first lane's load, if the lanes of `value` are an aligned run under one guard."""
    test, load = core(value)
    if load.op != "load" or load.dtype != value.dtype:
        return None
    guard = ir.all_of([test, load.args[0]])
    if lane.extent != 1 and not (
        lanes.is_packed(access.position(load), lane) and _is_uniform(guard, lane)
    ):
        return None
    first = ir.load(load.data, load.args[1:], guard)
    return ir.rewrite([first], algebra.simplified, {lane: ir.ZERO})[0]


def _starts_run(slope: algebra.Form, rest: algebra.Form, lane: Node) -> bool:
    aligned = all(factor % lane.extent == 0 for factor in rest.terms.values())
    return slope.is_constant and slope.offset == 1 and aligned


def _is_uniform(guard: Node, lane: Node) -> bool:
    def holds_alike(test: Node) -> bool:
        margins = algebra.margins(test)
        parts = algebra.linear(margins[0], lane) if len(margins) == 1 else None
        if parts is None:
            return False
        return _starts_run(*parts, lane) or _starts_run(-parts[0], parts[1] + 1, lane)

    return all(holds_alike(test) for test in ir.conjuncts(guard) if lane in test.axes)


@attrs.frozen(eq=False)
class Matrix:
    """`value` over the axes `side` and `depth`, and zero past their ends. It may have others."""

    value: Node
    side: Node
    depth: Node

    @classmethod
    def of(
        cls, value: Node, side: Sequence[Node], depth: Sequence[Node], dtype: str | None = None
    ) -> Matrix:
        """Take each group of axes as one, in row-major order. `dtype` must hold `value` exactly."""
        if dtype not in (None, value.dtype):
            test, narrow = core(value)
            value = ir.select(test, ir.cast(narrow, dtype), ir.const(0, dtype))
        flat = ir.axis(lanes.size(side)), ir.axis(lanes.size(depth))
        places = lanes.spread(flat[0], side) | lanes.spread(flat[1], depth)
        return cls(ir.rewrite([value], algebra.simplified, places)[0], *flat)

    @property
    def dtype(self) -> str:
        return self.value.dtype

    def at(self, side: Node, depth: Node, others: Mapping[Node, Node] | None = None) -> Node:
        """Return an element, which reads no memory if it lies past an end."""
        places = {self.side: side, self.depth: depth}
        tests = [ir.apply("lt", at, algebra.from_extent(a.extent)) for a, at in places.items()]
        inside = ir.all_of(map(algebra.simplified, tests))
        value = ir.rewrite([self.value], algebra.simplified, {**(others or {}), **places})[0]
        return ir.select(inside, guarded(value, inside, every_load=True), ir.const(0, self.dtype))

    def copied_lanes(self, along_depth: bool) -> int:
        """Return how many elements one asynchronous copy can move in a direction, or 0."""
        size = dtypes.itemsize(self.dtype)
        run = self.depth if along_depth else self.side
        count = VECTOR_BYTES // size
        while count * size >= max(_LEAST_COPY, size):
            pack, lane = ir.axis(run.extent // count + 2), ir.axis(count)
            place = algebra.flatten([pack, lane], (pack.extent, count))
            value = self.at(self.side, place) if along_depth else self.at(place, self.depth)
            if as_copy(value, lane) is not None:
                return count
            count //= 2
        return 0

    @property
    def lies_along_depth(self) -> bool:
        """Whether the memory that it reads is contiguous along the depth, if along anything."""
        first = lambda axis: ir.rewrite(
            map(access.position, lanes.major(ir.find("load", self.value))),
            algebra.simplified,
            {axis: ir.axis(2)},
        )
        unit = lambda axis: any(
            access.stride(place, step) == 1
            for place in first(axis)
            for step in place.axes - self.value.axes
        )
        return not unit(self.side) or (unit(self.depth) and self.copied_lanes(True) > 1)

    def tiles_along_depth(self, *, tensor_cores: bool) -> bool:
        """Say whether its tiles should be contiguous along the depth, or else along the side."""
        deep, wide = self.copied_lanes(True), self.copied_lanes(False)
        if tensor_cores and (self.dtype in BYTES or not (deep or wide)):
            return True  # tensor cores transpose only halves
        return deep > wide if deep != wide else self.lies_along_depth

    def packed(self, name: str, along_depth: bool) -> tuple[Compute, Matrix]:
        """Return a stage that holds it in rows of whole packs, and the matrix that reads that."""
        count = VECTOR_BYTES // dtypes.itemsize(self.dtype)
        run, lines = (self.depth, self.side) if along_depth else (self.side, self.depth)
        padded = ir.axis((run.extent + count - 1) // count * count)
        side, depth = (lines, padded) if along_depth else (padded, lines)
        batch = sorted(self.value.axes - {run, lines}, key=lambda axis: axis.order)
        stage = Compute.of(name, (*batch, lines, padded), self.at(side, depth))
        return stage, Matrix(ir.load(stage, stage.axes), side, depth)
