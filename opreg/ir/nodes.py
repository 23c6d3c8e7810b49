"""Scalar expressions as an interned graph.

Equal expressions are one object, so sharing is free, a value used twice is computed once, and
comparing is `is`. Nothing here changes a floating-point result.

| `op` | `args` | `data` |
|---|---|---|
| `const` | | the value |
| `axis` | | `(number, extent)`; it runs from 0 to below `extent` |
| `dim` | | the name of a dynamic extent |
| `load` | guard, indices | the stage; where the guard fails nothing is read, and the value is 0 |
| `reduce` | value, axes | `add`, `mul`, `max` or `min` |
| `fold` | value, axes | as for `reduce`; it is evaluated in place, and not by a stage |
| `loop` | counter, init, condition, next | none; a while loop, whose steps an axis counts |
| `reducer` | counter, init, condition, combined, terms, axes | none; a reduction of tuples |
| `state` | the counter of either | the place in its state, or in a reducer's two operands |
| `checked` | index, extent, guard, place | a `Site`; clamps the index, and reports a bad one |
| `previous` | | the running value of a scan |
| `operand` | | any label; it stands for a value that is supplied later |
| `tuple` | members | |
| `get` | a tuple | the position of the member |
| `shuffle_xor`, `shuffle_from` | operands | what the threads of a GPU's warp do together |
| `word` | narrow values | none; their bits side by side in 32, the first lowest |
| `part` | a word, a position | none; one of those values |
| `pair_of_*`, `rough_*`, `saturate` | operands | a GPU's instructions |
| `dot` | two words, an accumulator | the `DotProduct` that adds their values' products to it |
| any other | operands | see `opreg.ir.operations` |
"""

from __future__ import annotations

import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from opreg import dtypes
from opreg.dim import Extent
from opreg.ir import operations
from opreg.ir.instructions import WORD, DotProduct
from opreg.runtime.site import Site

T = TypeVar("T")

INDEX = "int64"
UNBOUNDED = 1 << 40  # the nominal extent of a loop that data will cut short
TUPLE = "tuple"  # the dtype of several values that are computed together
REDUCTIONS = ("reduce", "fold")
INNER_LOOPS = ("fold", "loop", "reducer")  # which run inside an expression
STRUCTURAL = (
    *("const", "axis", "dim", "load", "checked", "previous", "operand", "tuple", "get"),
    *("shuffle_xor", "shuffle_from", "word", "dot", "reduce", "state", *INNER_LOOPS),
    *("part", "pair_of_float16", "pair_of_bfloat16", "saturate"),
    *("rough_exp2", "rough_inverse", "rough_tanh"),
)
_NO_AXES: frozenset[Node] = frozenset()
_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_serials = itertools.count()
_FRESH = 1 << 20  # the lower numbers are for `numbered_axis`
_axis_numbers = itertools.count(_FRESH)


class Node:
    """One operation. Build nodes with the functions of this module, never directly."""

    __slots__ = (
        *("op", "args", "dtype", "data", "axes", "reads", "order", "serial", "facts"),
        "__weakref__",
    )
    op: str
    args: tuple[Node, ...]
    dtype: str
    data: Any
    axes: frozenset[Node]  # the axes that the value depends on
    reads: bool  # whether it depends on the contents of a tensor
    order: tuple[int, int, int]  # height first, so that an operand sorts before its user
    serial: int
    facts: dict[str, Any]  # what analyses have worked out

    @property
    def extent(self) -> Extent:
        """The extent of an axis."""
        extent: Extent = self.data[1]
        return extent

    def __repr__(self) -> str:
        return describe(self)


def _intern(op: str, args: tuple[Node, ...], dtype: str, data: Any = None) -> Node:
    # Keys hold no nodes or stages: freeing a long chain would recurse through them.
    label = id(data) if op == "load" else repr(data) if op == "const" else data
    key = (op, dtype, label, *[arg.serial for arg in args])
    node = _interned.get(key)
    if node is not None:
        return node
    node = Node()
    node.op, node.args, node.dtype, node.data = op, args, dtype, data
    node.serial, node.facts = next(_serials), {}
    node.reads = op in ("load", "previous", "operand", "state") or any(arg.reads for arg in args)
    axes = frozenset([node]) if op == "axis" else _NO_AXES
    for arg in args:
        axes = arg.axes if axes <= arg.axes else axes | arg.axes
    if op in REDUCTIONS:
        axes -= frozenset(args[1:])
    elif op in ("loop", "reducer"):
        axes -= {args[0], *args[5:]}
    node.axes = axes
    if op == "axis":
        node.order = (1, data[0], node.serial)
    else:
        own = zlib.crc32(f"{op}{label if op in ('const', 'dim') else ''}".encode())
        height = max([arg.order[0] for arg in args], default=-2) + 2
        # A fresh axis's number depends on all that went before, and a definition must not.
        marks = [min(a.order[1], _FRESH) if a.op == "axis" else a.order[1] for a in args]
        node.order = (height, hash((own, *marks)), node.serial)
    return _interned.setdefault(key, node)


def const(value: Any, dtype: str = INDEX) -> Node:
    """Return the constant nearest to `value` in `dtype`."""
    if dtypes.is_float(dtype):
        with np.errstate(all="ignore"):
            value = float(dtypes.to_numpy(dtype).type(value))
    else:
        value = bool(value) if dtype == "bool" else int(value)
    return _intern("const", (), dtype, value)


TRUE, FALSE, ZERO, ONE = const(True, "bool"), const(False, "bool"), const(0), const(1)


def axis(extent: Extent) -> Node:
    """Return a new axis."""
    return numbered_axis(next(_axis_numbers), extent)


def numbered_axis(number: int, extent: Extent) -> Node:
    """Return the axis of this number and extent, so that like stages come out identical."""
    return _intern("axis", (), INDEX, (number, extent))


def leaf(op: str, dtype: str, data: Any) -> Node:
    """Return a `dim`, a `previous`, or an `operand` that stands for a value supplied later."""
    return _intern(op, (), dtype, data)


def load(stage: Any, indices: Iterable[Node], guard: Node = TRUE) -> Node:
    """Return the element of `stage` at `indices`."""
    if guard is FALSE:
        return const(0, stage.dtype)
    return _intern("load", (guard, *indices), stage.dtype, stage)


def identity(kind: str, dtype: str) -> Node:
    """Return the value that a reduction of this kind starts from."""
    if kind in ("add", "mul"):
        return const(kind == "mul", dtype)
    low, high = (-np.inf, np.inf) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    return const(low if kind == "max" else high, dtype)


def reduce(kind: str, value: Node, axes: Iterable[Node]) -> Node:
    """Return `value` combined over `axes`."""
    axes = tuple(axes)
    if any(a.extent == 0 for a in axes):
        return identity(kind, value.dtype)
    if value.op == "reduce" and value.data == kind and not set(axes) & set(value.args[1:]):
        value, axes = value.args[0], axes + value.args[1:]
    return _intern("reduce", (value, *axes), value.dtype, kind) if axes else value


def fold(kind: str, value: Node, axes: Iterable[Node]) -> Node:
    """Return `value` combined over `axes` in place, by loops that are its own."""
    own = {old: axis(old.extent) for old in axes}
    if not own or any(a.extent == 0 for a in own):
        return reduce(kind, value, own)
    return _intern("fold", (substitute(value, own), *own.values()), value.dtype, kind)


def state(counter: Node, position: int, dtype: str) -> Node:
    """Return one place of the state of the loop or the reducer that has `counter`."""
    return _intern("state", (counter,), dtype, position)


def loop(counter: Node, init: Node, condition: Node, following: Node) -> Node:
    """Return the tuple that starts as `init`, and becomes `following` while `condition` holds."""
    return (
        init
        if condition is FALSE
        else _intern("loop", (counter, init, condition, following), TUPLE)
    )


def reducer(
    counter: Node, init: Node, condition: Node, combined: Node, terms: Node, axes: Iterable[Node]
) -> Node:
    """Return the tuple `terms` reduced over `axes`, by loops that are its own."""
    own = {old: axis(old.extent) for old in axes}
    if any(a.extent == 0 for a in own):
        return init
    condition, terms = rewrite([condition, terms], replace=own)
    return _intern("reducer", (counter, init, condition, combined, terms, *own.values()), TUPLE)


def combine(reducer: Node, first: Iterable[Node], second: Iterable[Node]) -> list[Node]:
    """Return what a `reducer` makes of two tuples."""
    operands = {state(reducer.args[0], k, x.dtype): x for k, x in enumerate((*first, *second))}
    return rewrite(reducer.args[3].args, replace=operands)


def checked(index: Node, extent: Node, guard: Node, place: Node, site: Site) -> Node:
    """Return `index` clamped to below `extent`, reporting it if it was outside."""
    return _intern("checked", (index, extent, guard, place), INDEX, site)


def word(parts: Iterable[Node]) -> Node:
    """Return the bits of narrow values as one word."""
    return _intern("word", tuple(parts), WORD)


def dot(instruction: DotProduct, left: Node, right: Node, total: Node) -> Node:
    """Return `total` plus the products of the values in two words."""
    return _intern("dot", (left, right, total), instruction.result, instruction)


def pack(members: Iterable[Node]) -> Node:
    """Return `members` as one value."""
    return _intern("tuple", tuple(members), TUPLE)


def types_of(value: Node) -> tuple[str, ...]:
    """Return the type of each member of a tuple."""
    members = (
        value.data.body if value.op == "load" else value.args[1] if value.op != "tuple" else value
    )
    return tuple(member.dtype for member in members.args)


def get(value: Node, position: int) -> Node:
    """Return one member of a tuple."""
    if value.op == "tuple":
        return value.args[position]
    return _intern("get", (value,), types_of(value)[position], position)


def unpack(value: Node) -> list[Node]:
    """Return the members of a tuple."""
    return [get(value, k) for k in range(len(types_of(value)))]


def cast(value: Node, dtype: str) -> Node:
    """Return `value` converted to `dtype`."""
    if value.dtype == dtype:
        return value
    if value.op == "cast" and operations.is_exact(value.args[0].dtype, value.dtype):
        inner = value.args[0]
        # By way of a float an integer saturates, where directly it would wrap around.
        saturates = dtypes.is_integer(inner.dtype) and dtypes.is_float(value.dtype)
        saturates &= dtypes.is_integer(dtype) and not operations.is_exact(inner.dtype, dtype)
        if inner.dtype == dtype or not (saturates or {inner.dtype, dtype} & set(dtypes.HALVES)):
            return cast(inner, dtype)
    if value.op == "select" and value.args[1].op == value.args[2].op == "const":
        return select(value.args[0], cast(value.args[1], dtype), cast(value.args[2], dtype))
    return apply("cast", value, dtype=dtype)


def select(condition: Node, a: Node, b: Node) -> Node:
    """Return `a` where `condition` holds, else `b`. Both are evaluated."""
    return apply("select", condition, a, b)


def widened(term: Node, dtype: str) -> Node:
    """Cast a reduction's term, leaving on top the tests of extents, which become loop bounds."""
    if term.op == "select" and term.args[2].op == "const":
        return select(term.args[0], widened(term.args[1], dtype), cast(term.args[2], dtype))
    return cast(term, dtype)


def all_of(conditions: Iterable[Node]) -> Node:
    """Return the conjunction of `conditions`, each taken once."""
    result = TRUE
    for part in dict.fromkeys(part for c in conditions for part in conjuncts(c)):
        result = apply("and", result, part)
    return result


def conjuncts(condition: Node) -> list[Node]:
    """Return the conditions whose conjunction `condition` is."""
    parts: dict[Node, None] = {}
    pending, seen = [condition], {TRUE}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if node.op == "and":
                pending += reversed(node.args)
            else:
                parts[node] = None
    return list(parts)


def apply(op: str, *args: Node, dtype: str | None = None) -> Node:
    """Return the operation `op` on `args`, folding what is exactly foldable."""
    if dtype is None:
        typing = operations.OPERATIONS[op].typing
        dtype = typing.result or args[typing.conditions].dtype
    if op != "fence" and all(arg.op == "const" for arg in args) and op not in STRUCTURAL:
        values = [np.asarray(arg.data, dtypes.to_numpy(arg.dtype)) for arg in args]
        return const(operations.evaluate(op, values, dtype), dtype)
    return _shortcut(op, args, dtype) or _intern(op, args, dtype)


def _shortcut(op: str, args: tuple[Node, ...], dtype: str) -> Node | None:
    a, b = args[0], args[-1]
    if op == "select":
        return args[1] if a is TRUE or args[1] is b else b if a is FALSE else None
    if op == "not" and a.op == "not":
        return a.args[0]
    if op == "not" and a.op in ("lt", "le") and not dtypes.is_float(a.args[0].dtype):
        return apply("le" if a.op == "lt" else "lt", a.args[1], a.args[0])
    if op == "neg" and a.op == "neg":
        return a.args[0]
    if op in ("and", "or", "min", "max") and a is b:
        return a
    if op in ("add", "mul", "and", "or") and a.op == "const":
        a, b = b, a
    if b.op != "const":
        return None
    if op in ("and", "or") and dtype == "bool":
        return a if b.data == (op == "and") else b
    if op in ("mul", "div") and b.data == 1:
        return a
    if dtypes.is_integer(dtype) and b.data == 0 and op in ("add", "sub", "mul", "shl", "shr"):
        return b if op == "mul" else a
    return None


def rebuild(node: Node, args: Iterable[Node]) -> Node:
    """Return `node` with other operands."""
    args = tuple(args)
    if args == node.args:
        return node
    if node.op == "load":
        return load(node.data, args[1:], args[0])
    if node.op == "reduce":
        return reduce(node.data, args[0], args[1:])
    if node.op == "get":
        return get(args[0], node.data)
    if node.op == "loop":
        return loop(*args)
    if node.op in ("checked", "fold", "tuple", "reducer", "state", "word", "dot"):
        return _intern(node.op, args, node.dtype, node.data)
    if node.op == "cast":
        return cast(args[0], node.dtype)
    return apply(node.op, *args, dtype=node.dtype)


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield everything reachable from `roots` once, children first, without recursing."""
    seen: set[T] = set()
    stack: list[tuple[Any, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            item = stack.pop()[0]
            if stack:
                yield item


def walk(*roots: Node) -> Iterator[Node]:
    """Yield each node under `roots` once, operands first."""
    return postorder(roots, lambda node: node.args)


def find(op: str, *roots: Node) -> list[Node]:
    """Return the nodes of one kind under `roots`."""
    return [node for node in walk(*roots) if node.op == op]


def rewrite(
    roots: Iterable[Node],
    rule: Callable[[Node], Node] = lambda node: node,
    replace: Mapping[Node, Node] | None = None,
) -> list[Node]:
    """Rebuild `roots` from the leaves up: swap what is in `replace`; apply `rule` to the rest."""
    roots, done = list(roots), dict(replace or {})
    for node in postorder(roots, lambda node: () if node in done else node.args):
        if node not in done:
            done[node] = rule(rebuild(node, [done[arg] for arg in node.args]))
    return [done[root] for root in roots]


def substitute(root: Node, replace: Mapping[Node, Node]) -> Node:
    """Return `root` with each key of `replace` swapped for its value, all at once."""
    return rewrite([root], replace=replace)[0]


_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"}
_SYMBOLS |= {"lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|"}


def describe(node: Node, names: Mapping[Any, str] | None = None, depth: int = 6) -> str:
    """Return `node` as text, cut off at `depth`, with `names` for some nodes and stages."""
    if names and node in names:
        return names[node]
    if not node.args:
        return (
            f"i{node.data[0] % _FRESH}"
            if node.op == "axis"
            else str(node.op if node.data is None else node.data)
        )
    if depth == 0:
        return "..."
    parts = [describe(arg, names, depth - 1) for arg in node.args]
    if node.op == "load":
        read = f"{(names or {}).get(node.data, node.data.name)}[{', '.join(parts[1:])}]"
        return read if node.args[0] is TRUE else f"({read} if {parts[0]})"
    if node.op in (*REDUCTIONS, "get", "state"):
        return f"{node.op}.{node.data}({', '.join(parts)})"
    if node.op in _SYMBOLS:
        a, b = (f"({p})" if n.op in _SYMBOLS else p for n, p in zip(node.args, parts, strict=True))
        return f"{a} {_SYMBOLS[node.op]} {b}"
    return f"{node.dtype if node.op == 'cast' else node.op}({', '.join(parts)})"
