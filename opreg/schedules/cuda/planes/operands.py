"""A plane's contractions: the operands that each stages, and whether tensor cores can take it."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from opreg import dtypes, ir
from opreg.ir import Node, algebra
from opreg.ir.planes import Plane, Span
from opreg.ir.stages import Compute
from opreg.schedules.cuda.operands import BYTES, core, tensor_core_types
from opreg.transforms.planes.rescaling import score_and_peak

_EXACT_PARTS = {"bfloat16": 3, "float16": 2}  # halves that add up to a float32, or nearly


@attrs.frozen(eq=False)
class Contracted:
    """A product of `term` along a depth, or a sink of it along a width.

    Attributes:
        left: A product's operands that lack the columns, or a sink's weights, which lack the width.
        right: The operands that lack the rows.
        is_plain: Whether it sums the products of one of each, so that zeros can pad them.
        half: The type in which tensor cores multiply those, if they can.
        parts: Into how many halves each weight is then split.
        is_scaled: Whether each row's weights must first be brought into that type's range.
    """

    term: Node
    along: Span
    is_sink: bool
    left: tuple[Node, ...]
    right: tuple[Node, ...]
    is_plain: bool
    half: str | None = None
    parts: int = 1
    is_scaled: bool = False

    @classmethod
    def of(
        cls, plane: Plane, kind: str | None, term: Node, along: Span, is_sink: bool
    ) -> Contracted:
        def is_left(node: Node) -> bool:
            if is_sink:
                return not along.meets(node.axes)
            return along.meets(node.axes) and not plane.columns.meets(node.axes)

        def is_right(node: Node) -> bool:
            spans = along.meets(node.axes) and plane.columns.meets(node.axes)
            return spans and not plane.rows.meets(node.axes)

        if kind == "add" and term.op == "mul":
            for a, b in (term.args, term.args[::-1]):
                if is_left(a) and is_right(b):
                    return cls(term, along, is_sink, (a,), (b,), True)._on_tensor_cores(plane)
        parts = [node for node in plane.operands(term, along) if node.reads]
        left, right = (tuple(filter(test, parts)) for test in (is_left, is_right))
        return cls(term, along, is_sink, left, right, False)

    def _on_tensor_cores(self, plane: Plane) -> Contracted:
        (a,), (b,) = self.left, self.right
        if self.term.dtype != "float32":
            return self
        types = tensor_core_types(a, b)
        if types and (not self.is_sink or core(a)[1].dtype == types[0]):
            return attrs.evolve(self, half=types[0])
        half = core(b)[1].dtype
        half = "bfloat16" if half in BYTES and plane.coarse else half
        if not self.is_sink or half not in dtypes.HALVES:
            return self
        in_range = plane.coarse and running_peak(a) is not None
        parts = 1 if plane.coarse else _EXACT_PARTS[half]
        return attrs.evolve(
            self, half=half, parts=parts, is_scaled=half == "float16" and not in_range
        )

    @property
    def extent(self) -> int:
        return int(self.along.extent)

    def staged_type(self, operand: Node) -> str:
        return self.half or core(operand)[1].dtype

    def key(self, operand: Node) -> tuple[Node, str]:
        """Return what is equal for operands that can share a tile."""
        same = {axis: ir.numbered_axis(k, axis.extent) for k, axis in enumerate(self.along.axes)}
        return ir.rewrite([operand], algebra.simplified, same)[0], self.staged_type(operand)


def running_peak(node: Node) -> Compute | None:
    """Return the kernel's own `max` of `s`, if `node` is a weight `exp(s - max(s))`."""
    pair = score_and_peak(node)
    peak = pair[1].data if pair and pair[1].op == "load" else None
    return peak if isinstance(peak, Compute) and peak.body.data == "max" else None


def line_bytes(contractions: Iterable[Contracted]) -> tuple[int, int]:
    """Return about how much shared memory each row takes, and each column."""
    rows: dict[object, int] = {}
    columns: dict[object, int] = {}
    for each in contractions:
        for side, operands in ((rows, each.left * (not each.is_sink)), (columns, each.right)):
            for key in map(each.key, operands):
                side[key] = each.extent * dtypes.itemsize(key[1])
    return sum(rows.values()), sum(columns.values())
