"""The grammar of stages and loops, checked. A failure is a bug in the pass that made them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from opreg import ir
from opreg.ir import Node, loops
from opreg.ir.operations import OPERATIONS
from opreg.ir.stages import Compute, Defined, Scan, Scatter, Stage


class InvalidIR(AssertionError):
    """Stages or loops break the IR's grammar."""


def _require(holds: Any, why: str, where: Any) -> None:
    if not holds:
        raise InvalidIR(f"{why}, in {where!r}")


def verify(items: Sequence[Any], bound: Iterable[Node] = ()) -> None:
    """Check stages, or statements that may use the axes in `bound`."""
    seen: set[Node] = set()
    for item in items:
        _stage(item, seen) if isinstance(item, Stage) else _statement(item, frozenset(bound), seen)


def _expressions(roots: Sequence[Node], bound: Collection[Node], seen: set[Node]) -> None:
    for root in roots:
        _require(root.axes.issubset(bound), "an axis is used outside its loop", root)
    for node in ir.postorder(roots, lambda node: () if node in seen else node.args):
        if node not in seen:
            seen.add(node)
            _node(node)


def _node(node: Node) -> None:
    types = [arg.dtype for arg in node.args]
    if row := OPERATIONS.get(node.op):
        typing = row.typing
        _require(len(types) == row.arity, f"{node.op} takes {row.arity} operand(s)", node)
        conditions, operands = types[: typing.conditions], types[typing.conditions :]
        suited = len(set(operands)) == 1 and typing.accepts(operands[0])
        _require(suited and set(conditions) <= {"bool"}, f"{node.op} cannot take {types}", node)
        result = node.dtype if typing.result == "given" else typing.result or operands[0]
        _require(node.dtype == result, f"{node.op} of {types} is not {node.dtype}", node)
        return
    _require(node.op in ir.STRUCTURAL, f"{node.op!r} is no operation", node)
    if node.op == "load":
        wanted = ["bool", *[ir.INDEX] * len(node.data.shape)]
        _require(types == wanted, "a load takes a guard, and an index for each axis", node)
    elif node.op in ir.REDUCTIONS:
        axes = node.args[1:]
        distinct = len({axis for axis in axes if axis.op == "axis"}) == len(axes) > 0
        _require(distinct and types[0] == node.dtype, "a reduction takes a value and axes", node)
    elif node.op in ("loop", "reducer"):
        init, condition, *tuples = node.args[1:5]
        alike = all(ir.types_of(other) == ir.types_of(init) for other in tuples)
        _require(alike and condition.dtype == "bool", "a loop's state changes its type", node)
    elif node.op == "get":
        _require(node.dtype == ir.types_of(node.args[0])[node.data], "a member's type", node)


def _stage(stage: Stage, seen: set[Node]) -> None:
    if not isinstance(stage, Defined):
        return
    _require(stage.shape == tuple(a.extent for a in stage.axes), "axes differ from shape", stage)
    _require(stage.body.dtype == stage.dtype, f"the body is {stage.body.dtype}", stage)
    _expressions([stage.body], stage.axes, seen)
    inner = [stage.value] if isinstance(stage, Compute) else stage.expressions
    kinds = {node.op for node in ir.walk(*inner)}
    _require("reduce" not in kinds, "a reduction must be a whole body, or a fold", stage)
    _require("previous" not in kinds or isinstance(stage, Scan), "only a scan has previous", stage)
    if isinstance(stage, Scatter):
        _require(len(stage.index) == len(stage.shape), "it needs an index for each axis", stage)
        _require((stage.value.dtype, stage.guard.dtype) == (stage.dtype, "bool"), "types", stage)
        _expressions(stage.expressions[1:], stage.domain, seen)
    else:
        _expressions(stage.expressions[1:], stage.axes, seen)


def _statement(statement: loops.Statement, bound: frozenset[Node], seen: set[Node]) -> None:
    if isinstance(statement, loops.While):
        bound |= {statement.axis}
    _expressions(loops.own_expressions(statement), bound, seen)
    if isinstance(statement, loops.Store):
        types = (statement.index.dtype, statement.value.dtype)
        wanted = (ir.INDEX, statement.buffer.dtype)
        _require(types == wanted, f"it is given {types}", statement.buffer)
    elif isinstance(statement, loops.If):
        _require(statement.condition.dtype == "bool", "a test must be bool", statement.condition)
    elif isinstance(statement, loops.Loop):
        bound |= {statement.axis}
    elif isinstance(statement, loops.Vector):
        bound |= {statement.lane}
    for inner in getattr(statement, "body", ()):
        _statement(inner, bound, seen)
