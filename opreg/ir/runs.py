"""Reads conditions as the runs of an axis on which they hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from opreg import ir
from opreg.ir import Node, algebra
from opreg.ir.planes import Plane, Span


def bounds_of(condition: Node, axis: Node) -> tuple[list[Node], list[Node]] | None:
    """Return starts and stops of the run of `axis` on which a linear comparison holds."""
    starts, stops = [], []
    margins = algebra.margins(condition)
    for margin in margins:
        parts = algebra.linear(algebra.undivided(margin, axis), axis)
        if parts is None or not parts[0].is_constant or not parts[0].offset:
            return None
        slope, rest = parts[0].offset, parts[1]
        if any(algebra.interval(atom)[0] < -(1 << 60) for atom in rest.atoms()):
            # An index from data may be anything: keep the sums below from wrapping around.
            if len(rest.atoms()) > 1 or max(map(len, rest.terms)) > 1 or abs(slope) > 1:
                return None
            atom = next(iter(rest.atoms()))
            tame = ir.apply("min", ir.apply("max", atom, ir.const(-(1 << 50))), ir.const(1 << 50))
            rest = algebra.form(tame) * rest.terms[atom,] + rest.offset
        edge = algebra.simplified(
            ir.apply("floordiv", algebra.from_form(rest), ir.const(abs(slope)))
        )
        if slope > 0:
            starts.append(algebra.from_form(-algebra.form(edge)))
        else:
            stops.append(algebra.from_form(algebra.form(edge) + 1))
    return (starts, stops) if margins else None


def extreme(op: str, first: Node, others: Sequence[Node]) -> Node:
    for other in others:
        first = algebra.simplified(ir.apply(op, first, other))
    return first


@attrs.frozen
class Runs:
    """A plane's mask, whose `settled` conditions hold from all `starts` to below all `stops`."""

    extent: Node
    starts: tuple[Node, ...]
    stops: tuple[Node, ...]
    settled: tuple[Node, ...]
    others: tuple[Node, ...]

    @classmethod
    def of(cls, plane: Plane, along: Span) -> Runs:
        """Return the runs `along` some of the columns' axes, which are the same for the rest."""
        extent = algebra.from_extent(along.extent)
        found: dict[Node, tuple[list[Node], list[Node]]] = {}
        for condition in plane.mask:
            own = [axis for axis in plane.columns.axes if axis in condition.axes]
            if not own:
                found[condition] = [], [ir.select(condition, extent, ir.ZERO)]
            elif len(own) == 1 and own == list(along.axes) and (ends := bounds_of(condition, *own)):
                found[condition] = ends
        starts, stops = (tuple(end for ends in found.values() for end in ends[k]) for k in (0, 1))
        others = tuple(condition for condition in plane.mask if condition not in found)
        return cls(extent, starts, stops, tuple(found), others)

    def at(self, in_row: Callable[[Node], Node]) -> tuple[Node, Node]:
        """Return the start and the stop of one row, in which `in_row` evaluates an expression."""
        start = extreme("max", ir.ZERO, list(map(in_row, self.starts)))
        stop = extreme("min", self.extent, list(map(in_row, self.stops)))
        return extreme("min", start, [self.extent]), extreme("max", stop, [ir.ZERO])


def holding(conditions: Sequence[Node]) -> dict[Node, Node]:
    """Return the replacements that take the tests of `conditions` out of a term."""
    known = dict.fromkeys(conditions, ir.TRUE)
    return known | {ir.apply("not", condition): ir.FALSE for condition in conditions}
