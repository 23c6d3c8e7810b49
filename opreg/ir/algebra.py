"""Integer indices as polynomials: their ranges, proofs about them, and their simplest form."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from opreg import dim, dtypes, ir
from opreg.dim import Dim, Extent, Shape
from opreg.ir import INDEX, Node
from opreg.ir.stages import Table
from opreg.polynomial import Polynomial

T = TypeVar("T")
Form: TypeAlias = Polynomial[Node]

_LARGEST_EXTENT = 1 << 56
_MOST_TERMS = 64
_PROOF_STEPS = 200
_ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "floordiv", "mod", "min", "max", "select")


def _fact(name: str, node: Node, derive: Callable[[Node], T]) -> T:
    """Return `derive(node)`, cached, having derived it for the integer operands first."""

    def pending(n: Node) -> Iterable[Node]:
        integers = (a for a in n.args if a.dtype != ir.TUPLE and not dtypes.is_float(a.dtype))
        return [a for a in integers if name not in a.facts]

    if name not in node.facts:
        for part in ir.postorder([node], pending):
            part.facts[name] = derive(part)
    result: T = node.facts[name]
    return result


@functools.lru_cache(maxsize=4096, typed=True)
def from_extent(extent: Extent) -> Node:
    """Return an extent as an expression."""
    if not isinstance(extent, Dim):
        return ir.const(extent)

    def factor(f: dim.Factor) -> Form:
        if f.args:
            return form(ir.apply(f.name, *map(from_extent, f.args)))
        return form(ir.leaf("dim", INDEX, f.name))

    total: Form = Polynomial({})
    for term, c in extent.polynomial.terms.items():
        product: Form = Polynomial({(): c})
        for f in term:
            product *= factor(f)
        total += product
    return from_form(total)


def to_extent(node: Node) -> Extent | None:
    """Return an expression as an extent, if it depends on nothing but extents."""
    functions: dict[str, Callable[..., Extent]] = {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul": lambda a, b: a * b,
        "neg": lambda a: -a,
        "floordiv": lambda a, b: a // b,
        "mod": lambda a, b: a % b,
        "min": dim.minimum,
        "max": dim.maximum,
    }
    values: dict[Node, Extent] = {}
    for part in ir.walk(node):
        if part.dtype != INDEX or part.op not in (*functions, "const", "dim"):
            return None
        if part.args:
            values[part] = functions[part.op](*[values[arg] for arg in part.args])
        else:
            values[part] = Dim(part.data) if part.op == "dim" else part.data
    return values[node]


def interval(node: Node) -> tuple[int, int]:
    """Return bounds on the value of an integer expression."""
    return _fact("interval", node, _interval)


def _interval(node: Node) -> tuple[int, int]:
    least, most = dtypes.limits(node.dtype)
    low, high = _unwrapped(node) or (least, most)
    if least <= low and high <= most:
        return low, high
    # Data may wrap around. Arithmetic on axes and extents cannot, since tensors fit in memory.
    if node.dtype == INDEX and is_positional(node):
        return max(low, least), min(high, most)
    return least, most


def is_positional(node: Node) -> bool:
    """Say whether `node` is plain index arithmetic on axes, extents and modest constants."""

    def derive(n: Node) -> bool:
        if n.op == "const":
            return bool(abs(n.data) <= 1 << 40)
        if n.op in ("axis", "dim", "checked") or (n.op == "load" and isinstance(n.data, Table)):
            return n.op != "load" or max(map(abs, n.data.limits)) <= 1 << 40
        if n.op in ("min", "max") and n.reads:
            return max(map(abs, _unwrapped(n) or ())) <= _LARGEST_EXTENT
        operands = n.args[1:] if n.op == "select" else n.args
        if n.op not in _ARITHMETIC or not all(a.facts.get("positional") for a in operands):
            return False
        # With static extents the bounds are real, and a hash of the position may overflow.
        return max(map(abs, _unwrapped(n) or (0,))) < 1 << 63 or _nominal_size(n) < 1 << 44

    return _fact("positional", node, derive)


def _nominal_size(node: Node) -> int:
    """Bound the magnitude of `node` as if each dynamic extent were 2."""

    def derive(n: Node) -> int:
        size = max(map(abs, _unwrapped(n) or dtypes.limits(n.dtype)))
        if n.op in ("axis", "dim", "checked") or (n.op in ("min", "max") and n.reads):
            dynamic = n.op == "axis" and isinstance(n.extent, Dim)
            return 2 if dynamic or size >= _LARGEST_EXTENT >> 24 else size
        if n.op not in _ARITHMETIC:
            return size
        a, b = (arg.facts["nominal"] for arg in (n.args[n.op == "select"], n.args[-1]))
        nominal = {"add": a + b, "sub": a + b, "mul": a * b, "floordiv": a, "mod": b}
        return min(size, int(nominal.get(n.op, max(a, b))))

    return _fact("nominal", node, derive)


def _unwrapped(node: Node) -> tuple[int, int] | None:
    """Bound `node` as if integers had no limit."""
    op = node.op
    if op == "const":
        return int(node.data), int(node.data)
    if op == "dim":
        return 0, _LARGEST_EXTENT
    if op == "axis":
        return 0, max(interval(from_extent(node.extent))[1] - 1, 0)
    if op == "checked":
        return 0, max(interval(node.args[1])[1] - 1, 0)
    if op == "load":
        low, high = stored_interval(node.data)
        return (low, high) if node.args[0] is ir.TRUE else (min(low, 0), max(high, 0))
    operands = node.args[1:] if op == "select" else node.args
    if (
        not operands
        or op in ("get", *ir.REDUCTIONS)
        or any(dtypes.is_float(a.dtype) for a in operands)
    ):
        return None
    (a, b), (c, d) = interval(operands[0]), interval(operands[-1])
    products = (a * c, a * d, b * c, b * d)
    if op == "floordiv" and c >= 0:
        quotients = [x // y if y else 0 for x in (a, b) for y in (c, max(c, 1), d)]
        return min(quotients), max(quotients)
    if op == "mod" and c >= 0:
        return 0, max(d - 1, 0) if a < 0 else min(b, max(d - 1, 0))
    if op == "and" and (a >= 0 or c >= 0):
        return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
    if op in ("or", "xor") and a >= 0 and c >= 0:
        return 0, (1 << max(b, d).bit_length()) - 1
    if op == "shl" and 0 <= c == d < 64:
        return a << c, b << c
    if op == "shr" and c == d >= 0:
        return a >> min(c, 64), b >> min(c, 64)
    return {
        "add": (a + c, b + d),
        "sub": (a - d, b - c),
        "mul": (min(products), max(products)),
        "neg": (-b, -a),
        "abs": (max(a, -b, 0), max(-a, b)),
        "min": (min(a, c), min(b, d)),
        "max": (max(a, c), max(b, d)),
        "select": (min(a, c), max(b, d)),
        "cast": (a, b),
    }.get(op)


def stored_interval(stage: Any) -> tuple[int, int]:
    """Return bounds on the elements of an integer stage or buffer."""
    limits: tuple[int, int] | None = getattr(stage, "limits", None)
    return limits or dtypes.limits(stage.dtype)


def may_wrap(node: Node) -> bool:
    """Say whether an integer operation can overflow its type."""
    least, most = dtypes.limits(node.dtype)
    low, high = _unwrapped(node) or (least, most)
    return (low < least or high > most) and not (node.dtype == INDEX and is_positional(node))


def form(node: Node) -> Form:
    """Return an index as a polynomial whose atoms are what is not a sum or product."""
    return _fact("form", node, _form) or Polynomial({(node,): 1})


def address_form(node: Node) -> Form:
    """Like `form`, but through sums that may wrap: right for an address, and not for a proof."""
    derive = functools.partial(_form, wrapping=True)
    return _fact("address form", node, derive) or Polynomial({(node,): 1})


def _form(node: Node, *, wrapping: bool = False) -> Form | None:
    if node.op == "const":
        return Polynomial({(): int(node.data)})
    if node.dtype != INDEX or node.op not in ("add", "sub", "mul", "neg"):
        return None
    if not wrapping and may_wrap(node):
        return None
    a, b = map(address_form if wrapping else form, (node.args[0], node.args[-1]))
    if len(a.terms) * len(b.terms) > _MOST_TERMS or max(map(len, [(), *a.terms, *b.terms])) > 32:
        return None
    if node.op == "mul":
        return a * b
    return -a if node.op == "neg" else a + b if node.op == "add" else a - b


def from_form(polynomial: Form) -> Node:
    """Return the expression for a polynomial, which like all integer arithmetic wraps around."""
    total = ir.ZERO
    for atoms, factor in polynomial.ordered():
        term = ir.const((factor + (1 << 63)) % (1 << 64) - (1 << 63))
        for atom in atoms:
            term = ir.apply("mul", atom, term)
        total = ir.apply("add", total, term)
    return total


def _fits(polynomial: Form) -> bool:
    """Say whether the expression for `polynomial` is known not to wrap around."""
    return form(from_form(polynomial)) == polynomial


def linear(polynomial: Form, axis: Node) -> tuple[Form, Form] | None:
    """Return `(a, b)` with `polynomial == a * axis + b` and both free of `axis`, if they exist."""
    slope, rest = polynomial.divided(form(axis))
    if any(axis in atom.axes for atom in slope.atoms() | rest.atoms()):
        return None
    return slope, rest


def margins(condition: Node) -> list[Form]:
    """Return polynomials that are non-negative whenever `condition` holds."""
    found = []
    for part in ir.conjuncts(condition):
        if part.op not in ("lt", "le", "eq"):
            continue
        if dtypes.is_integer(part.args[0].dtype) and part.args[0].dtype != "uint64":
            a, b = (form(ir.cast(arg, INDEX)) for arg in part.args)
            found += [b - a, a - b] if part.op == "eq" else [b - a - int(part.op == "lt")]
    return found


def as_inequalities(condition: Node) -> Node:
    """Return `condition` in a form with more `margins`, such as `0 < i` for `~((i == 0) | c)`."""

    def step(node: Node) -> Node:
        inner = node.args[0] if node.op == "not" and node.dtype == "bool" else node
        if inner is not node and inner.op == "or":
            parts = ir.postorder([inner], lambda n: n.args if n.op == "or" else ())
            return ir.all_of(step(ir.apply("not", part)) for part in parts if part.op != "or")
        if inner is not node and inner.op == "eq" and inner.args[0].dtype == INDEX:
            for low, high in (inner.args, inner.args[::-1]):
                if never_negative(form(high) - form(low)):
                    return ir.apply("lt", low, high)
        return node

    return ir.all_of(map(step, ir.conjuncts(condition)))


def never_negative(goal: Form, facts: Sequence[Form] = ()) -> bool:
    """Try to prove `goal >= 0`, given that each of `facts` is. False means no proof was found."""
    steps = iter(range(_PROOF_STEPS))

    def prove(goal: Form, facts: Sequence[Form]) -> bool:
        if _lowest(goal) >= 0:
            return True
        if goal.is_constant or next(steps, None) is None:
            return False
        atom = max(goal.atoms(), key=lambda a: (bool(a.axes), a.order))  # extents go last
        slope, rest = goal.divided(form(atom))
        for fact in facts:
            own = fact.terms.get((atom,), 0)
            if slope.is_constant and own * slope.offset > 0:
                others = [f for f in facts if f is not fact]
                if prove(goal * abs(own) - fact * abs(slope.offset) + (abs(own) - 1), others):
                    return True
        rising = _lowest(slope) >= 0
        if atom in slope.atoms() or not (rising or _lowest(-slope) >= 0):
            return False
        return any(
            all(prove(case, [*facts, *more]) for case, more in cases)
            for cases in _eliminate(atom, slope, rest, rising)
        )

    if _lowest(goal) >= 0:
        return True
    return prove(goal, [*facts, *nonempty(a for atom in goal.atoms() for a in atom.axes)])


def nonempty(axes: Iterable[Node]) -> list[Form]:
    """Return the facts that follow from being inside the loops over `axes`."""
    facts: dict[Form, None] = {}
    for axis in sorted(axes, key=lambda a: a.order):
        if isinstance(axis.extent, Dim):
            extent = form(from_extent(axis.extent))
            single = len(extent.terms) == 1 and all(interval(a)[0] >= 0 for a in extent.atoms())
            for part in map(form, next(iter(extent.terms))) if single else [extent]:
                facts[part - 1] = facts[undivided(part - 1)] = None
    return list(facts)


def undivided(margin: Form, axis: Node | None = None) -> Form:
    """Return a margin of the same sign, without its one division, or its one that `axis` is in."""
    atoms = [a for a in margin.atoms() if (axis in a.axes if axis else a.op == "floordiv")]
    if len(atoms) != 1 or atoms[0].op != "floordiv" or any(a.reads for a in margin.atoms()):
        return margin
    (value, size), (slope, rest) = atoms[0].args, margin.divided(form(atoms[0]))
    if size.op != "const" or size.data < 1 or not slope.is_constant or not slope.offset:
        return margin
    edge = simplified(ir.apply("floordiv", from_form(rest), ir.const(abs(slope.offset))))
    shift = form(edge) * size.data
    exact = form(value) + shift if slope.offset > 0 else shift + (size.data - 1) - form(value)
    return undivided(exact, axis) if axis or abs(slope.offset) == 1 else margin


def _lowest(polynomial: Form) -> int:
    total = 0
    for atoms, factor in polynomial.terms.items():
        low = high = factor
        for a, b in map(interval, atoms):
            products = (low * a, low * b, high * a, high * b)
            low, high = min(products), max(products)
        total += low
    return total


def _eliminate(
    atom: Node, slope: Form, rest: Form, rising: bool
) -> Iterator[list[tuple[Form, list[Form]]]]:
    """Yield ways to bound `slope * atom + rest` from below without `atom`.

    Each way is a list of goals that must all hold, with the extra facts that each may use.
    """

    def at(value: Form, facts: Iterable[Form] = ()) -> tuple[Form, list[Form]]:
        return slope * value + rest, list(facts)

    op, args = atom.op, atom.args
    if op == "axis":
        last = form(from_extent(atom.extent)) - 1
        yield [at(last * 0 if rising else last)]
        return
    if op in ("min", "max"):
        cases = [at(form(arg)) for arg in args]
        yield from [cases] if rising == (op == "min") else ([case] for case in cases)
    elif op == "select":
        opposite = ir.apply("not", args[0])
        yield [at(form(args[1]), margins(args[0])), at(form(args[2]), margins(opposite))]
    elif op in ("mod", "checked") and not rising and interval(args[1])[0] >= 0:
        yield [(form(args[1]) - 1, []), at(form(args[1]) - 1)]
    elif op == "floordiv" and interval(args[1])[0] >= 0:
        a, b = map(form, args)
        yield [(b - 1, []), (slope * (a - b + 1 if rising else a) + rest * b + b - 1, [b - 1])]
    yield [at(Polynomial({(): interval(atom)[0 if rising else 1]}))]


def within(index: Node, extent: Extent, facts: Sequence[Form] = ()) -> bool:
    """Try to prove `0 <= index < extent`."""
    if index.op == "axis" and index.extent == extent:
        return True
    value = form(index)
    last = form(from_extent(extent)) - 1
    return never_negative(value, facts) and never_negative(last - value, facts)


def simplify(node: Node) -> Node:
    """Return `node` with its index arithmetic in the simplest form."""
    return ir.rewrite([node], simplified)[0]


def simplified(node: Node) -> Node:
    """Simplify the top of `node`, whose operands are simple already. A rule for `ir.rewrite`."""
    if not node.args or node.args[-1].dtype != INDEX:
        return node
    if node.op in ("add", "sub", "mul", "neg"):
        return from_form(_rejoined(form(node)))
    if node.op == "abs" and is_positional(node.args[0]):
        value = form(node.args[0])
        signs = [part for part in (value, -value) if never_negative(part)]
        return from_form(signs[0]) if signs else node
    if node.op not in ("floordiv", "mod", "min", "max", "lt", "le", "eq"):
        return node
    a, b = map(form, node.args)
    if node.op in ("floordiv", "mod"):
        return _divided(node.op, a, b) if _is_size(node.args[1]) else node
    if node.op in ("min", "max"):
        for low, high in (node.args, node.args[::-1]):
            if never_negative(form(high) - form(low)):
                return low if node.op == "min" else high
        return node
    if node.op == "eq":
        differ = never_negative(a - b - 1) or never_negative(b - a - 1)
        return ir.TRUE if a == b else ir.FALSE if differ else node
    margin = b - a - int(node.op == "lt")
    return ir.TRUE if never_negative(margin) else ir.FALSE if never_negative(-margin - 1) else node


def _is_size(divisor: Node) -> bool:
    """Say whether `divisor` is positive, or an extent: with one of 0 there is nothing to index."""
    low = interval(divisor)[0]
    if divisor.op == "const":
        return low > 0
    return is_positional(divisor) and low >= bool(divisor.axes or divisor.reads)


def _divided(op: str, a: Form, b: Form) -> Node:
    """Return `a // b` or `a % b`, taking out the multiples of the size `b` and common factors."""
    divisor = from_form(b)
    whole, rest = a.divided(b)
    if b.is_constant:
        whole, rest = whole + rest.offset // b.offset, rest - rest.offset // b.offset * b.offset
    if not rest.terms or (never_negative(rest) and never_negative(b - rest - 1)):
        return from_form(whole if op == "floordiv" else rest)
    if not _fits(rest):
        return ir.apply(op, from_form(a), divisor)
    factors = sorted({math.gcd(c, b.offset) for c in rest.terms.values()} - {1, b.offset})
    for common in reversed(factors if b.is_constant else []):
        high, low = rest.divided(Polynomial({(): common}))
        if never_negative(low) and never_negative(-low + (common - 1)):
            part = form(_divided(op, high, Polynomial({(): b.offset // common})))
            return from_form(whole + part if op == "floordiv" else part * common + low)
    inner = from_form(rest)
    if op == "floordiv" and inner.op == "floordiv" and _is_size(inner.args[1]):
        product = form(inner.args[1]) * b
        if _fits(product):
            inner, divisor = inner.args[0], from_form(product)
    part = form(ir.apply(op, inner, divisor))
    return from_form(whole + part if op == "floordiv" else part)


def _rejoined(polynomial: Form) -> Form:
    """Turn `(x // n) * n + x % n` back into `x`."""
    for atom in sorted(polynomial.atoms(), key=lambda a: a.order, reverse=True):
        if atom.op != "mod" or not _is_size(atom.args[1]):
            continue
        x, n = map(form, atom.args)
        weight, rest = polynomial.divided(form(atom))
        joined = rest + weight * (x - form(_divided("floordiv", x, n)) * n)
        if _divisions(joined) < _divisions(polynomial) - 1:
            return _rejoined(joined)
        # `(x // n % m) * n + x % n` is `x % (n * m)`, as is `(x % (n * m) // n) * n + x % n`.
        for other in rest.atoms():
            if (whole := _remainder_divided(other, atom)) is not None:
                scale, remainder = rest.divided(form(other))
                if scale == weight * n:
                    return _rejoined(remainder + weight * form(whole))
            if other.op == "mod" and other.args[0] is _divided("floordiv", x, n):
                scale, remainder = rest.divided(form(other))
                period = n * form(other.args[1])
                if scale == weight * n and _is_size(other.args[1]) and _fits(period):
                    return _rejoined(remainder + weight * form(_divided("mod", x, period)))
    return polynomial


def _remainder_divided(node: Node, low: Node) -> Node | None:
    """If `low` is `x % n` and `node` is `x % m // n`, where `n` divides `m`, return `x % m`."""
    if node.op != "floordiv" or node.args[1] is not low.args[1] or node.args[0].op != "mod":
        return None
    (x, m), n = node.args[0].args, low.args[1]
    fits = x is low.args[0] and m.op == n.op == "const" and m.data > 0 and m.data % n.data == 0
    return node.args[0] if fits else None


def _divisions(polynomial: Form) -> int:
    return sum(node.op in ("floordiv", "mod") for node in ir.walk(*polynomial.atoms()))


def flatten(indices: Sequence[Node], shape: Shape) -> Node:
    """Return the row-major position of `indices` in `shape`."""
    total: Form = Polynomial({})
    for index, extent in zip(indices, shape, strict=True):
        total = total * form(from_extent(extent)) + form(index)
    return from_form(_rejoined(total))


def unflatten(position: Node, shape: Shape) -> list[Node]:
    """Return the indices of a row-major `position` in `shape`."""
    indices = []
    for extent in reversed(shape[1:]):
        size = from_extent(extent)
        indices.append(simplified(ir.apply("mod", position, size)))
        position = simplified(ir.apply("floordiv", position, size))
    return [position, *reversed(indices)] if shape else []
