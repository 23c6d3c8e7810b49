"""Traces an operator's compute into a `Definition`, and checks it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from opreg import dim, dtypes, ir
from opreg.dsl import tracing
from opreg.dsl.expr import Expr
from opreg.dsl.tensor import Tensor, compute
from opreg.errors import DefinitionError, ShapeError
from opreg.ir import stages
from opreg.ir.bounds import Checker
from opreg.ir.definition import Definition
from opreg.ir.recurrence import Recurrence
from opreg.ir.rounding import with_multiply_adds
from opreg.ir.stages import Compute, Defined, Input, Stage, State
from opreg.spec import Spec


def define(
    operator: str,
    function: Callable[..., Any],
    names: Sequence[str],
    specs: Sequence[Spec | None],
    parameters: Sequence[Any] = (),
    *,
    for_gpu: bool = False,
) -> Definition:
    """Run `function` on a tensor for each of `specs`, and check what it defines.

    It may use the dynamic extents of `specs`, and those among `parameters`.
    """
    inputs = [
        Input(name, spec.shape, dtypes.concrete(spec.dtype)) if spec else None
        for name, spec in zip(names, specs, strict=True)
    ]
    largest = max((dim.estimate(spec.size) for spec in specs if spec), default=0)
    with tracing.tracing(operator, largest, for_gpu) as state, dim.strict_equality():
        result = dim.call_back(
            function,
            *[Tensor(i, s.dtype) if i and s else None for i, s in zip(inputs, specs, strict=True)],
        )
        returns_tuple = isinstance(result, tuple | list)
        tensors = [_as_tensor(part) for part in (result if returns_tuple else [result])]
        for stage in stages.in_order(tensor.stage for tensor in tensors):
            nodes = ir.walk(*stage.expressions)
            tracing.require_short(sum(n.reads or dtypes.is_float(n.dtype) for n in nodes if n.args))
    if not tensors:
        raise DefinitionError("the compute function returned no tensor")
    known = dim.names(*parameters, *[extent for spec in specs if spec for extent in spec.shape])
    checker = Checker(operator, state.requirements)

    def finish(stage: Stage) -> Stage:
        if isinstance(stage, State):
            raise DefinitionError(
                f"return what dsl.recurrence gives, and not its argument {stage.name!r}"
            )
        if isinstance(stage, Input) and stage not in inputs:
            raise DefinitionError(f"the tensor {stage.name!r} belongs to another definition")
        if not isinstance(stage, Defined):
            return stage
        own = stage.states if isinstance(stage, Recurrence) else ()
        if stray := [
            n.data for n in stage.loads if isinstance(n.data, State) and n.data not in own
        ]:
            raise DefinitionError(
                f"stage {stage.name!r} reads the recurrence {stray[0].name!r} before it is "
                "defined; inside its function, read it in expressions and not from another stage"
            )
        axes = (*stage.axes, *stage.inner_axes, *ir.find("axis", *stage.expressions))
        used = dim.names(*[axis.extent for axis in axes])
        used.update(node.data for node in ir.find("dim", *stage.expressions))
        if unknown := used - known:
            raise ShapeError(f"no input gives the extent {min(unknown)!r} of {stage.name!r}")
        return attrs.evolve(with_multiply_adds(checker.secure(stage)), owners=(operator,))

    outputs = stages.transform([_stored(tensor) for tensor in tensors], finish)
    return Definition(
        tuple(inputs),
        tuple(outputs),
        tuple(Spec(tensor.shape, tensor.dtype) for tensor in tensors),
        returns_tuple,
        tuple(dict.fromkeys(checker.requirements)),
        tuple((k, to) for k, i in enumerate(inputs) for stage, to in state.narrowed if stage is i),
        state.has_reducers,
    )


def _as_tensor(result: Any) -> Tensor:
    if isinstance(result, Expr):
        return compute((), lambda: result)
    if not isinstance(result, Tensor):
        raise DefinitionError(
            f"the compute function must return tensors from dsl.compute; got {result!r}"
        )
    return result


def _stored(tensor: Tensor) -> Stage:
    """Return the stage of an output, rounded if it is of a half type."""
    stage, dtype = tensor.stage, dtypes.concrete(tensor.dtype)
    if stage.dtype == dtype:
        return stage
    if isinstance(stage, Compute) and not stage.is_reduction:
        return Compute.of(stage.name, stage.axes, ir.cast(stage.body, dtype))
    axes = [ir.axis(extent) for extent in stage.shape]
    return Compute.of(f"{stage.name}_rounded", axes, ir.cast(ir.load(stage, axes), dtype))
