"""`Plane`: the space of a contraction's results, which a kernel visits in tiles and never stores.

The kernel's stages are plain maths over the plane's axes, and each reads another only at that
one's own axes. A stage is one of these:

| | Keeps | Reduces |
|---|---|---|
| a product | rows and columns | a depth of its own |
| a row sink | rows | columns |
| a column sink | columns | rows |
| a plane sink, which is stored | rows and columns | some of the batch, or nothing |
| an epilogue of row sinks | rows | nothing |

A sink with one more axis, its `width`, is a second contraction.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import attrs

from opreg import dtypes, ir
from opreg.dim import Extent
from opreg.ir import Node, algebra
from opreg.ir.stages import Compute


@attrs.frozen(eq=False, repr=False)
class InOrder(Compute):
    """A product whose terms are taken in order, so that it has the same bits in every program."""


def half_of(value: Node) -> str | None:
    """Return the half type that a float32 `value` is widened from, if it is."""
    source = value.args[0].dtype if value.op == "cast" else None
    return source if source in dtypes.HALVES and value.dtype == "float32" else None


@attrs.frozen
class Span:
    """Some axes, taken as one in row-major order."""

    axes: tuple[Node, ...]

    @property
    def extent(self) -> Extent:
        return math.prod(axis.extent for axis in self.axes)

    def at(self, index: Node) -> dict[Node, Node]:
        """Return the value of each axis at `index`."""
        digits = algebra.unflatten(index, tuple(axis.extent for axis in self.axes))
        return dict(zip(self.axes, digits, strict=True))

    def meets(self, axes: Iterable[Node]) -> bool:
        return not set(self.axes).isdisjoint(axes)


@attrs.frozen
class Plane:
    """Its axes, and what may be done on the way through it.

    Attributes:
        mask: Conditions. Where any fails, every sink's term is nothing, and may be skipped.
        guarded: Whether that holds only in rows that are not wholly masked.
        rescaled: Whether all sinks share one pass, with sums that follow a running `max`.
        in_order: Whether another kernel computes the products too, and must get the same bits.
        provisos: Conditions on one side's stored values, such as that a row's `max` is finite.
            Where they all hold, so does what `mask` says, but for sums that are `rescaled`.
        coarse: Whether its sums are rounded to a half type on their way to every result.
    """

    batch: tuple[Node, ...]
    rows: Span
    columns: Span
    mask: tuple[Node, ...] = ()
    guarded: bool = False
    rescaled: bool = False
    in_order: bool = False
    provisos: tuple[Node, ...] = ()
    coarse: bool = False

    @property
    def axes(self) -> tuple[Node, ...]:
        return (*self.batch, *self.rows.axes, *self.columns.axes)

    def flipped(self) -> Plane:
        return attrs.evolve(self, rows=self.columns, columns=self.rows)

    def spans(self, node: Node) -> bool:
        """Say whether `node` varies with both the row and the column."""
        return self.is_spanned_by(node.axes)

    def is_spanned_by(self, axes: Collection[Node]) -> bool:
        return self.columns.meets(axes) and (self.rows.meets(axes) or not self.rows.axes)

    def beyond(self, axes: Iterable[Node]) -> Span:
        """Return those of `axes` that are not the plane's: a depth, or a width."""
        return Span(tuple(axis for axis in axes if axis not in self.axes))

    def is_product(self, stage: Compute) -> bool:
        return bool(self.beyond(stage.inner_axes).axes)

    def is_row_sink(self, stage: Compute) -> bool:
        return self.columns.meets(stage.inner_axes)

    def is_column_sink(self, stage: Compute) -> bool:
        return self.rows.meets(stage.inner_axes)

    def is_epilogue(self, stage: Compute) -> bool:
        return not self.columns.meets((*stage.axes, *stage.inner_axes))

    def operands(self, term: Node, along: Span) -> list[Node]:
        """Return the largest parts of a contraction's `term` that its inner loop need not compute.

        Each lacks the rows, or the columns, or the depth or the width that it runs `along`.
        """

        def is_operand(node: Node) -> bool:
            return not all(span.meets(node.axes) for span in (along, self.columns)) or (
                node.op == "load" if not self.rows.axes else not self.rows.meets(node.axes)
            )

        parts = ir.postorder([term], lambda node: () if is_operand(node) else node.args)
        return [node for node in parts if is_operand(node) and (node.axes or node.reads)]
