"""What lets one text define a pipeline both for opreg and for Halide.

A stage is a function over a box of coordinates, which need not start at 0. Only a pipeline's input
is ever clamped, as is usual in Halide, which infers the boxes for itself.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from opreg import dsl

Box = Sequence[range]
Formula = Callable[..., Any]


class _Shifted:
    def __init__(self, tensor: dsl.Tensor, box: Box) -> None:
        self.tensor, self._box = tensor, box

    def __getitem__(self, at: Any) -> Any:
        at = at if isinstance(at, tuple) else (at,)
        return self.tensor[tuple(i - span.start for i, span in zip(at, self._box, strict=True))]


def _over(box: Box, fn: Formula) -> Formula:
    return lambda *at: fn(*[i + span.start for i, span in zip(at, box, strict=True)])


class Opreg:
    clip, where, cast, floor, exp, sqrt, abs, minimum, maximum, power = map(
        staticmethod,
        (
            *(dsl.clip, dsl.where, dsl.cast, dsl.floor, dsl.exp),
            *(dsl.sqrt, dsl.abs, dsl.minimum, dsl.maximum, dsl.power),
        ),
    )

    def stage(self, name: str, box: Box, fn: Formula) -> Any:
        return _Shifted(dsl.compute(tuple(map(len, box)), _over(box, fn), name=name), box)

    def histogram(self, name: str, box: Box, side: int, bin_of: Formula, weight: Formula) -> Any:
        """Over axes `(c, z, y, x)`, add up `weight(c, y, x, p, q)` at `z = bin_of(y, x, p, q)`."""
        channels, bins, *cells = box
        zeros = dsl.compute(tuple(map(len, box)), lambda *_: dsl.const(0, "float32"), name="zeros")
        domain = (channels, *cells, range(side), range(side))

        def index(c: Any, y: Any, x: Any, p: Any, q: Any) -> tuple[Any, ...]:
            z = bin_of(y + cells[0].start, x + cells[1].start, p, q)
            return c, z - bins.start, y, x

        shape = tuple(map(len, domain))
        return _Shifted(dsl.scatter(zeros, shape, index, _over(domain, weight), name=name), box)


class _Reversed:
    def __init__(self, function: Any) -> None:
        self.tensor = function

    def __getitem__(self, at: Any) -> Any:
        return self.tensor[list(reversed(at if isinstance(at, tuple) else (at,)))]


class Halide:
    def __init__(self) -> None:
        import halide as hl  # type: ignore[import-untyped]

        self._hl, self._numbers = hl, itertools.count()
        self.clip, self.where, self.floor, self.exp = hl.clamp, hl.select, hl.floor, hl.exp
        self.sqrt, self.minimum, self.maximum, self.power = hl.sqrt, hl.min, hl.max, hl.pow

    def abs(self, value: Any) -> Any:
        return self._hl.cast(value.type(), self._hl.abs(value))

    def cast(self, value: Any, dtype: str) -> Any:
        kind = dtype.rstrip("0123456789")
        make = {"float": self._hl.Float, "int": self._hl.Int, "uint": self._hl.UInt}[kind]
        return self._hl.cast(make(int(dtype.removeprefix(kind))), value)

    def _function(self, name: str, box: Box) -> tuple[Any, list[Any]]:
        axes = [self._hl.Var(f"v{k}") for k in reversed(range(len(box)))]
        return self._hl.Func(f"{name}_{next(self._numbers)}"), axes

    def stage(self, name: str, box: Box, fn: Formula) -> Any:
        function, axes = self._function(name, box)
        function[axes[::-1]] = fn(*axes)
        return _Reversed(function)

    def histogram(self, name: str, box: Box, side: int, bin_of: Formula, weight: Formula) -> Any:
        function, (c, z, y, x) = self._function(name, box)
        cell = self._hl.RDom([self._hl.Range(0, side)] * 2)
        function[x, y, z, c] = self._hl.f32(0)
        function[x, y, bin_of(y, x, cell.y, cell.x), c] += weight(c, y, x, cell.y, cell.x)
        return _Reversed(function)
