"""A scheduled kernel as plain loops over flat buffers, with its arithmetic back in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from opreg import ir
from opreg.dtypes import is_float
from opreg.ir import Node, algebra
from opreg.ir.stages import Stage, Table


@attrs.frozen(eq=False, repr=False)
class Buffer(Stage):
    """Flat memory. A `private` one belongs to a task; the others are the kernel's arguments.

    For a constant table of integers, `limits` bounds its values, and `reach` says how far any
    vector of neighbouring entries lies below and above the first of them.
    """

    private: bool = False
    limits: tuple[int, int] | None = None
    reach: tuple[int, int] | None = None


def reach(table: Stage, lanes: int) -> tuple[int, int] | None:
    """Return `Buffer.reach` for a table whose neighbouring entries are near each other."""
    if not isinstance(table, Table) or table.dtype not in ("int32", "int64") or table.size < lanes:
        return None
    values = table.values.reshape(-1)
    if max(map(abs, table.limits)) >= 1 << 31 or values.size > 1 << 20:
        return None
    windows = np.lib.stride_tricks.sliding_window_view(values.astype(np.int64), lanes)
    offsets = windows - windows[:, :1]
    below, above = -int(offsets.min()), int(offsets.max())
    return (below, above) if below + above < 8 * lanes else None


@attrs.frozen(eq=False)
class Running:
    """A running `kind` of values along a vector loop. `carry` has the latest of each channel."""

    kind: str
    carry: Buffer

    @property
    def neutral(self) -> Node:
        dtype = self.carry.dtype
        return ir.const(-0.0, dtype) if self.kind == "add" else ir.identity(self.kind, dtype)


@attrs.frozen(eq=False)
class Store:
    """Writes `value`, or with `combine` folds it in. Colliding lanes take effect in order.

    One with a `shift` is streamed, and keeps only the lanes that it shares with a vector so many
    elements further on. One that is `running` writes what all values so far combine to.
    """

    buffer: Buffer
    index: Node
    value: Node
    combine: str | None = None
    shift: Node | None = None
    running: Running | None = None

    @property
    def is_multiply_add(self) -> bool:
        """Whether it adds products that one instruction takes into the accumulator, unrounded."""
        value = self.value
        product = value.op == "dot" or (value.op == "mul" and is_float(value.dtype))
        return self.combine == "add" and product

    @property
    def updated(self) -> Node:
        """The value that a store with a `combine` leaves in its place."""
        assert self.combine is not None
        old = ir.load(self.buffer, [self.index])
        if self.is_multiply_add and self.value.op == "dot":
            return ir.dot(self.value.data, self.value.args[0], self.value.args[1], old)
        if self.is_multiply_add:
            return ir.apply("fma", *self.value.args, old)
        return ir.apply(self.combine, old, self.value)


@attrs.frozen(eq=False)
class Check:
    """Evaluates `value` for the bounds checks in it."""

    value: Node


@attrs.frozen(eq=False)
class Prefetch:
    """Asks for an element in the cache of this `level`. It may lie outside the buffer."""

    buffer: Buffer
    index: Node
    level: int


@attrs.frozen(eq=False)
class If:
    condition: Node
    body: Block


@attrs.frozen(eq=False)
class Loop:
    """Runs `axis` from `start` to below `stop`. `kind` is serial, parallel, unrolled or vector.

    A `lockstep` loop is outermost, and all threads end each iteration before any starts the next.
    `prefetch`, `prefetch_next` and `stream` are what the steps of those names asked for.
    """

    axis: Node
    start: Node
    stop: Node
    body: Block
    kind: str = "serial"
    lanes: int = 1
    prefetch: int = 0
    prefetch_next: bool = False
    stream: int | None = None


@attrs.frozen(eq=False)
class Vector:
    """Runs `body` for all values of `lane` at once; with `count`, only for those below it."""

    lane: Node
    body: Block
    count: Node | None = None


@attrs.frozen(eq=False)
class While:
    """Runs `body` for `axis` from 0, for as long as `condition` holds in any lane."""

    axis: Node
    condition: Node
    body: Block


@attrs.frozen(eq=False)
class Together:
    """Stores whose values are all computed before any is written."""

    body: tuple[Store, ...]


@attrs.frozen(eq=False)
class Barrier:
    """Waits for the other threads of a GPU block."""


@attrs.frozen(eq=False)
class Intrinsic:
    """Calls a function of the target's, which writes at most the first of `buffers`.

    Attributes:
        operands: A tuple: a place in each of `buffers`, and then any values.
        definition: Its source, if the back end's headers lack it.
    """

    name: str
    buffers: tuple[Buffer, ...]
    operands: Node
    definition: str = ""


Statement: TypeAlias = (
    Store | Check | Prefetch | If | Loop | Vector | While | Together | Barrier | Intrinsic
)
Block: TypeAlias = tuple[Statement, ...]

_EXPRESSIONS = {
    Store: ("index", "value", "shift"),
    Check: ("value",),
    Prefetch: ("index",),
    If: ("condition",),
    Loop: ("start", "stop"),
    Vector: ("count",),
    While: ("condition",),
    Together: (),
    Barrier: (),
    Intrinsic: ("operands",),
}


def _fields(statement: Statement) -> dict[str, Node]:
    values = {name: getattr(statement, name) for name in _EXPRESSIONS[type(statement)]}
    return {name: value for name, value in values.items() if value is not None}


def statements(block: Sequence[Statement]) -> Iterator[Statement]:
    """Yield every statement in `block`, outer ones first."""
    for statement in block:
        yield statement
        yield from statements(getattr(statement, "body", ()))


def own_expressions(statement: Statement) -> list[Node]:
    """Return the expressions of `statement`, without those of its body."""
    return list(_fields(statement).values())


def expressions(block: Sequence[Statement]) -> list[Node]:
    """Return every expression in `block`."""
    return [node for statement in statements(block) for node in own_expressions(statement)]


def written(block: Sequence[Statement]) -> frozenset[Buffer]:
    return frozenset(buffer for s in statements(block) for buffer in _buffers(s)[:1])


def _buffers(statement: Statement) -> tuple[Buffer, ...]:
    if isinstance(statement, Intrinsic):
        return statement.buffers
    return (statement.buffer,) if isinstance(statement, Store) else ()


def touched(block: Sequence[Statement]) -> list[Buffer]:
    """Return the buffers that `block` reads or writes."""
    named = [buffer for s in statements(block) for buffer in _buffers(s)]
    return list(dict.fromkeys([*named, *[n.data for n in ir.find("load", *expressions(block))]]))


def rewrite(
    block: Sequence[Statement],
    replace: Mapping[Node, Node],
    rule: Callable[[Node], Node] = algebra.simplified,
) -> Block:
    """Return `block` with `ir.rewrite` applied to its expressions, and settled tests removed."""
    old = expressions(block)
    new = dict(zip(old, ir.rewrite(old, rule, replace), strict=True))

    def rebuilt(block: Sequence[Statement]) -> Iterator[Statement]:
        for statement in block:
            changes: dict[str, object] = {k: new[v] for k, v in _fields(statement).items()}
            if isinstance(statement, If | Loop | Vector | While | Together):
                changes["body"] = tuple(rebuilt(statement.body))
            result = attrs.evolve(statement, **changes)  # type: ignore[arg-type]
            if isinstance(result, If) and result.condition.op == "const":
                yield from result.body if result.condition is ir.TRUE else ()
            else:
                yield result

    return tuple(rebuilt(block))


def transform(
    block: Sequence[Statement], step: Callable[[Statement], Sequence[Statement]]
) -> Block:
    """Replace each statement by `step` of it, inner ones first."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, If | Loop | Vector | While | Together):
            statement = attrs.evolve(statement, body=transform(statement.body, step))  # type: ignore[arg-type]
            if not statement.body:
                continue
        result += step(statement)
    return tuple(result)


def loop_axis(stop: Node) -> Node:
    """Return a new axis for a loop that ends at `stop`, which outer loops or data may decide."""
    extent = algebra.to_extent(stop)
    return ir.axis(max(algebra.interval(stop)[1], 0) if extent is None else extent)
