"""Stages as TVM tensor expressions, for scheduling.

TVM simplifies floats as if they were real numbers, and copies a value for each use. So it is
shown only what a schedule needs, the loops and the reads: each body is a call
`opreg.eval(number, operands...)`, and the arithmetic waits in `Export.payloads` until the loops
are final. A scan looks like a plain compute, and a scatter like two or three.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import tvm
import tvm_ffi
from tvm import te, tirx

from opreg import dtypes, ir
from opreg.dim import Extent
from opreg.ir import Node, algebra
from opreg.ir.stages import Compute, Defined, Scan, Scatter, Stage
from opreg.transforms.kernel import Kernel

EVAL = "opreg.eval"
tvm.ir.register_op_attr(EVAL, "TCallEffectKind", 1)  # pure
tvm.ir.register_op_attr(EVAL, "TScriptPrinterName", "opreg_eval")

ARITHMETIC = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "floordiv": tirx.FloorDiv,
    "mod": tirx.FloorMod,
    "min": tirx.Min,
    "max": tirx.Max,
}


def index(value: int) -> Any:
    """Return a TVM constant of the index type."""
    return tirx.IntImm(ir.INDEX, value)


@attrs.frozen
class Payload:
    """Expressions over `operands`, which stand for the arguments of the call.

    `role` says what the store that holds the call really does:

    - `value`: it stores the one expression.
    - `scan`: the expressions are the step, its start and the position along the scan.
    - `scatter`: the last argument is the element to update; they are the value and the guard.
    - `check`: where the first holds, it only evaluates the rest, for their bounds checks.
    """

    role: str
    expressions: tuple[Node, ...]
    operands: tuple[Node, ...]
    stage: Defined


class Export:
    """The PrimFunc for some stages. Its parameters are `tensors` and then `extents`.

    No schedule will ask which part of the `unplaced` tensors a tile reads. So TVM is not shown
    their indices that divide, over hundreds of which it would spend minutes.
    """

    def __init__(
        self,
        inputs: Sequence[Stage],
        stages: Sequence[Defined],
        outputs: Sequence[Stage],
        extents: Sequence[str],
        unplaced: Collection[Stage] = (),
    ) -> None:
        self._unplaced = unplaced
        self.payloads: list[Payload] = []
        self.blocks: dict[tuple[Stage, str], str] = {}
        self.extents = {name: tirx.Var(f"n{k}", ir.INDEX) for k, name in enumerate(extents)}
        self.tensors: list[Stage | None] = list(inputs)
        self._te: dict[Stage, Any] = {
            stage: te.placeholder(
                self._shape(stage.shape), stage.dtype, _identifier("in", k, stage)
            )
            for k, stage in enumerate(inputs)
        }
        parameters = list(self._te.values())
        for stage in stages:
            # TVM would drop or shrink a tensor whose real use it cannot see, unless a parameter.
            for role, tensor in self._define(stage):
                if role in ("check", "scatter") or stage in outputs or isinstance(stage, Scatter):
                    parameters.append(tensor)
                    self.tensors.append(None if role in ("check", "scatter") else stage)
        self.function = te.create_prim_func([*parameters, *self.extents.values()])

    @classmethod
    def of(cls, kernel: Kernel) -> Export:
        unplaced = () if kernel.call else kernel.inputs  # a user's schedule may cache an input
        return cls(kernel.inputs, kernel.stages, kernel.outputs, kernel.extents, unplaced)

    def _define(self, stage: Defined) -> list[tuple[str, Any]]:
        if isinstance(stage, Scan):
            parts = (stage.body, stage.init, stage.axes[stage.along])
            self._te[stage] = self._compute(stage, "scan", stage.axes, parts)
            return [("scan", self._te[stage])]
        if not isinstance(stage, Scatter):
            self._te[stage] = self._compute(stage, "value", stage.axes, (stage.body,))
            return [("value", self._te[stage])]
        found = []
        # Checking first keeps the base whole when it is updated in place.
        nodes = ir.postorder(
            stage.expressions[1:], lambda n: () if n.op in ("fold", "get") else n.args
        )
        checks = [n for n in nodes if n.op in ("checked", "fold", "get") and ir.find("checked", n)]
        if checks and ir.find("load", stage.body):
            tests = (stage.guard, *checks)
            found.append(("check", self._compute(stage, "check", stage.domain, tests)))
        self._te[stage] = self._compute(stage, "value", stage.axes, (stage.body,))
        update = (stage.value, stage.guard, ir.load(stage, stage.index))
        scatter = self._compute(stage, "scatter", stage.domain, update)
        return [*found, ("value", self._te[stage]), ("scatter", scatter)]

    def _compute(
        self, stage: Defined, role: str, axes: Sequence[Node], parts: Sequence[Node]
    ) -> Any:
        name = _identifier(role, len(self.blocks), stage)
        self.blocks[stage, role] = name

        def body(*indices: Any) -> Any:
            scope = dict(zip(axes, indices, strict=True))
            if role != "value" or not isinstance(stage, Compute) or not stage.is_reduction:
                return self._call(role, parts, scope, stage)
            inner = [
                te.reduce_axis((index(0), *self._shape([a.extent])), "k") for a in stage.inner_axes
            ]
            scope |= {axis: loop.var for axis, loop in zip(stage.inner_axes, inner, strict=True)}
            value = self._call(role, [stage.value], scope, stage)
            return _reducer(stage.body.data)(value, axis=inner)

        return te.compute(self._shape([axis.extent for axis in axes]), body, name)

    def _shape(self, extents: Sequence[Extent]) -> list[Any]:
        return [self._index(algebra.from_extent(extent), {}, None) for extent in extents]

    def _call(self, role: str, parts: Sequence[Node], scope: dict[Node, Any], stage: Any) -> Any:
        """Return the call that stands for `parts`, with their reads and axes as its arguments."""
        target = parts[-1:] if role == "scatter" else ()
        parts = parts[: len(parts) - len(target)]
        leaves = ir.postorder(parts, lambda n: n.args[:1] if n.op == "load" else n.args)
        operands = [node for node in leaves if node.op == "load" or node in scope]
        if role in ("scan", "scatter"):  # their order matters, so a schedule must not hide an axis
            operands += [axis for axis in scope if axis not in operands]
        self.payloads.append(Payload(role, tuple(parts), tuple(operands), stage))
        number = index(len(self.payloads) - 1)
        arguments = [
            scope[node] if node.op == "axis" else self._read(node, scope, stage)
            for node in (*operands, *target)
        ]
        dtype = tvm.ir.PrimType(parts[0].dtype if role in ("value", "scan") else "int8")
        return tvm.ir.Call(EVAL, [number, *arguments], ret_ty=dtype)

    def _read(self, load: Node, scope: dict[Node, Any], stage: Any) -> Any:
        indices = [
            self._call("value", [node], scope, stage)
            if load.data in self._unplaced and ir.find("floordiv", node)
            else self._index(node, scope, stage)
            for node in load.args[1:]
        ]
        return tvm_ffi.convert(self._te[load.data](*indices))

    def _index(self, node: Node, scope: dict[Node, Any], stage: Any) -> Any:
        if node.op == "const":
            return index(node.data)
        if node in scope or node.op == "dim":
            return scope[node] if node.op == "axis" else self.extents[node.data]
        plain = node.op in ARITHMETIC and (node.op in ("min", "max") or not algebra.may_wrap(node))
        if plain and (
            node.op not in ("floordiv", "mod")
            or algebra.interval(node.args[1])[0] > 0
            or stage is None
        ):
            return ARITHMETIC[node.op](*[self._index(arg, scope, stage) for arg in node.args])
        return self._call("value", [node], scope, stage)


def _identifier(kind: str, number: int, stage: Stage) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', stage.name)[:32]}_{kind}{number}".lstrip("_0123456789")


def _reducer(kind: str) -> Callable[..., Any]:
    if kind != "mul":
        reducer: Callable[..., Any] = {"add": te.sum, "max": te.max, "min": te.min}[kind]
        return reducer
    one = lambda dtype: tirx.const(1.0 if dtypes.is_float(str(dtype)) else 1, dtype)
    product: Callable[..., Any] = te.comm_reducer(lambda a, b: a * b, one, "prod")
    return product
