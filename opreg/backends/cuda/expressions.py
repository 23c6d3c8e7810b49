"""Nodes as C expressions with NumPy's results, and the width that each index needs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opreg import dim, dtypes, ir
from opreg.backends.legalise import legalise
from opreg.backends.maths import special_unit
from opreg.backends.maths.values import Term
from opreg.dim import Extent
from opreg.ir import Node, algebra, operations

# Half types are held as their bits. `Index` is a template parameter: 32 bits, or 64.
C_TYPES = {
    **dict.fromkeys((*dtypes.HALVES, "uint16"), "unsigned short"),
    **{"float32": "float", "float64": "double", "bool": "bool"},
    **{"int8": "signed char", "int16": "short", "int32": "int", "int64": "long long"},
    **{"uint8": "unsigned char", "uint32": "unsigned", "uint64": "unsigned long long"},
}
WIDTHS = ("int", "Index", "long long")
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_LIBRARY = {name: name for name in (*operations.MATHS, "floor", "ceil", "trunc", "rint", "sqrt")}
_LIBRARY |= {"copysign": "copysign", "fma": "fma", "abs": "fabs"}
_HELPERS = {"max": "greater", "min": "lesser", "floordiv": "floor_div", "mod": "floor_mod"}
_INSTRUCTIONS = ("shuffle", "pair_of", "rough", "saturate")  # how their names start
_NATIVE = ("exp2", "tanh")  # which CUDA's library does well with the special function unit
_MOVES = ("load", "select", "cast", "bitcast", "detach", "shuffle_xor", "shuffle_from")


def lower(roots: Sequence[Node]) -> list[Node]:
    """Rewrite `roots` into the operations that `operation` can print."""
    return ir.rewrite(ir.rewrite(roots, _for_gpu), _legalised)


def _for_gpu(node: Node) -> Node:
    if node.op == "checked":
        last = ir.apply("sub", node.args[1], ir.ONE)
        return ir.apply("max", ir.apply("min", node.args[0], last), ir.ZERO)
    if not node.args or node.op in _MOVES:
        return node
    if node.args[0].dtype in dtypes.HALVES:
        wide = ir.apply(node.op, *[ir.cast(arg, "float32") for arg in node.args])
        return ir.cast(wide, node.dtype)
    return node


def _legalised(node: Node) -> Node:
    if node.dtype == "float32" and node.op in special_unit.EXPANSIONS:
        return special_unit.EXPANSIONS[node.op](Term(node.args[0])).node
    if node.dtype == "float32" and node.op in _NATIVE:
        return node
    source = node.args[0].dtype if node.op == "cast" else None
    if source in dtypes.HALVES:
        wide = _widened(node.args[0])
        return wide if node.dtype == "float32" else _legalised(ir.cast(wide, node.dtype))
    if source and node.dtype == "bfloat16" or source == "float32" and node.dtype == "float16":
        return ir.apply("convert", ir.cast(node.args[0], "float32"), dtype=node.dtype)
    return legalise(node)


def _widened(half: Node) -> Node:
    if half.op == "convert" and half.dtype == "bfloat16":  # rounded where it lies, as a top half
        pair = ir.apply("pair_of_bfloat16", ir.const(0, "float32"), *half.args, dtype="uint32")
        return ir.apply("bitcast", pair, dtype="float32")
    return ir.apply("convert", half, dtype="float32")


def magnitude(node: Node) -> Extent | None:
    """Bound the size of an index by the dynamic extents; None if data or a hash decides it."""
    for part in ir.postorder([node], lambda n: () if "magnitude" in n.facts else n.args):
        if "magnitude" not in part.facts:
            part.facts["magnitude"] = _magnitude(part) if part.dtype == ir.INDEX else None
    bound: Extent | None = node.facts["magnitude"]
    return bound


def _magnitude(node: Node) -> Extent | None:
    most = max(map(abs, algebra.interval(node)))
    if most < 1 << 31:
        return most
    if node.op == "dim":
        return dim.Dim(node.data)
    if node.op == "axis":
        return node.extent if isinstance(node.extent, dim.Dim) else None
    operands = node.args[1:] if node.op == "select" else node.args
    if node.op not in ("add", "sub", "mul", "neg", "floordiv", "mod", "min", "max", "select"):
        return None
    a, b = (operands[k].facts["magnitude"] for k in (0, -1))
    if a is None or b is None:
        return None
    bound: Extent = a * b if node.op == "mul" else b if node.op == "mod" else a + b
    if node.op == "floordiv":
        divisor = algebra.to_extent(node.args[1])
        positive = divisor is not None and algebra.interval(node.args[1])[0] >= 0
        bound = a // dim.maximum(divisor, 1) + 1 if positive and divisor is not None else a
    return bound if isinstance(bound, dim.Dim) and dim.estimate(bound, 1) < 1 << 30 else None


def c_type(node: Node) -> str:
    """Return the C type that holds `node`: for an index, the narrowest that does."""
    if node.dtype != ir.INDEX:
        return C_TYPES[node.dtype]
    bound = magnitude(node)
    return "long long" if bound is None else "int" if isinstance(bound, int) else "Index"


def constant(node: Node) -> str:
    value, dtype = node.data, node.dtype
    if dtype == "bool":
        return "true" if value else "false"
    if dtype in dtypes.HALVES:
        return f"(unsigned short){dtypes.to_numpy(dtype).type(value).view('uint16')}"
    if dtypes.is_float(dtype):
        if math.isfinite(value):
            shortest = np.format_float_scientific(dtypes.to_numpy(dtype).type(value))
            text = repr(float(shortest)) + "f" * (dtype == "float32")
            return f"({text})" if text.startswith("-") else text
        bits = dtypes.to_numpy(dtype).type(value).view(dtype.replace("float", "uint"))
        return f"bits_as<{C_TYPES[dtype]}>({bits:#x}{'u' if dtype == 'float32' else 'ull'})"
    if c_type(node) == "int" and abs(value) < 1 << 31:
        return f"({value})" if value < 0 else str(value)
    return f"({c_type(node)}){value % (1 << 64)}ull"


def operation(node: Node, args: Sequence[str]) -> str:
    """Return C for `node`, given the names of its operands. It is assigned to a `c_type(node)`."""
    op, dtype, first = node.op, node.dtype, node.args[0]
    if op == "fence":
        return args[0]
    if op in ("cast", "convert"):
        if "float16" in (dtype, first.dtype):
            return f"{'narrow' if dtype == 'float16' else 'widen'}({args[0]})"
        if dtype == "bfloat16":
            return f"pair_of_bfloat16({args[0]}, 0)"
        if first.dtype == "bfloat16":
            return f"bits_as<float>((unsigned){args[0]} << 16)"
        return f"({c_type(node)}){args[0]}"
    if op == "part":
        if dtype == "bfloat16":  # which the shift that widens it then cancels
            return f"{args[0]} >> 16 * {args[1]}"
        return f"{'byte' if dtypes.itemsize(dtype) == 1 else 'half'}_of({args[0]}, {args[1]})"
    if op == "word":
        if len(args) == 4:
            return f"four_bytes({', '.join(args)})"
        return f"(unsigned short){args[0]} | (unsigned){args[1]} << 16"
    if op == "bitcast":
        return f"bits_as<{C_TYPES[dtype]}>(({C_TYPES[first.dtype]}){args[0]})"
    if op == "select":
        return f"{args[0]} ? {args[1]} : {args[2]}"
    if op.startswith(_INSTRUCTIONS):
        return f"{op}({', '.join(args)})"
    if op == "not":
        return f"{'!' if dtype == 'bool' else '~'}{args[0]}"
    if not dtypes.is_float(first.dtype):
        return _integer(node, args)
    if op in _LIBRARY:
        return f"{_LIBRARY[op]}{'f' * (dtype == 'float32')}({', '.join(args)})"
    if op in _HELPERS:
        return f"{_HELPERS[op]}({', '.join(args)})"
    return f"-{args[0]}" if op == "neg" else f"{args[0]} {_SYMBOLS[op]} {args[1]}"


def _integer(node: Node, args: Sequence[str]) -> str:
    op, dtype = node.op, node.args[0].dtype
    kind = C_TYPES[dtype]
    if dtype == ir.INDEX and op not in ("shl", "shr"):
        kind = max((c_type(n) for n in (node, *node.args) if n.dtype == dtype), key=WIDTHS.index)
    elif dtype == "uint64" and op != "shl" and op != "shr":
        small = all(algebra.interval(n)[1] < 1 << 31 for n in (node, *node.args))
        kind = "unsigned" if small else kind
    wraps = op in ("neg", "abs", "shl") or (op in ("add", "sub", "mul") and algebra.may_wrap(node))
    plain_division = op in ("floordiv", "mod") and all(
        algebra.interval(arg)[0] >= 0 for arg in node.args
    )
    if wraps or plain_division:  # signed overflow is undefined, and signed division is slower
        wide = kind == "Index" or "long" in kind
        kind = "Count" if kind == "Index" else "unsigned long long" if wide else "unsigned"
    a, b = (
        arg if c_type(node.args[k]) == kind else f"({kind}){arg}"
        for k, arg in ((0, args[0]), (-1, args[-1]))
    )
    if op in ("neg", "abs"):
        return f"0 - {a}" if op == "neg" else f"{args[0]} < 0 ? 0 - {a} : {a}"
    if plain_division:
        text = f"{a} {'/' if op == 'floordiv' else '%'} {b}"
        return text if algebra.interval(node.args[1])[0] > 0 else f"{b} ? {text} : 0"
    return f"{_HELPERS[op]}<{kind}>({a}, {b})" if op in _HELPERS else f"{a} {_SYMBOLS[op]} {b}"
