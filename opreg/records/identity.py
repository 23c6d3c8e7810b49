"""What records know a kernel and a device by. Changing any of it orphans users' logs."""

from __future__ import annotations

import hashlib
from typing import Any

from opreg import dim, dtypes, ir
from opreg.backends import backend_for
from opreg.dim import Extent
from opreg.ir import Node
from opreg.ir.recurrence import Member
from opreg.ir.stages import Defined, Stage
from opreg.records import versions
from opreg.records.record import Record
from opreg.target import Target
from opreg.transforms import access
from opreg.transforms.kernel import Kernel

DYNAMIC = -1


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def structure_of(kernel: Kernel) -> str:
    """Return a digest of what a kernel computes and along which axes it reads, for any extents.

    Strides, bounds tests and constants all follow from extents, so they are left out.
    """
    states = [state for stage in kernel.stages for state in getattr(stage, "states", ())]
    numbers = {stage: k for k, stage in enumerate((*kernel.inputs, *kernel.stages, *states))}
    stages = [_stage(stage, numbers) for stage in kernel.stages]
    return digest(stages, kernel.stored, len(kernel.shared), kernel.call and kernel.call.op.name)


def _stage(stage: Defined, numbers: dict[Stage, int]) -> tuple[Any, ...]:
    axes = (*stage.axes, *stage.inner_axes)
    names: dict[Node, str] = {}
    expressions = ir.rewrite(stage.expressions, _as_written)
    for node in ir.postorder(expressions, lambda n: n.args if n.reads else ()):
        if not node.reads:
            names[node] = "known"
        elif node.op == "load":
            place = access.position(node)
            moves = [
                (k, access.stride(place, a) == 1) for k, a in enumerate(axes) if a in place.axes
            ]
            moves = [(k, unit is True) for k, unit in moves]  # a dynamic stride gives a Condition
            names[node] = digest(
                numbers[node.data], dtypes.concrete(node.dtype), moves, place.reads
            )
        else:
            operands = [names[arg] for arg in node.args if arg.reads]
            if node.op == "select" and not node.args[0].reads and len(operands) == 1:
                names[node] = operands[0]  # padding, which only some extents need
            else:
                kind = node.data if node.op == "reduce" else None
                names[node] = digest(node.op, kind, node.dtype, sorted(operands))
    parts = [names[expression] for expression in expressions]
    return type(stage).__name__, stage.dtype, len(stage.axes), len(stage.inner_axes), parts


def _as_written(node: Node) -> Node:
    if node.op == "fma":
        return ir.apply("add", ir.apply("mul", *node.args[:2]), node.args[2])
    return node.args[0] if node.op == "fence" else node


def version_of(kernel: Kernel, target: Target, rule: str) -> str:
    if kernel.call is None:
        return versions.of_rule(target.kind, rule)
    return versions.of_hook(kernel.call.op.hooks[f"schedule:{target.kind}"])


def blank(kernel: Kernel, target: Target, rule: str) -> Record:
    """Return a record of `kernel` under `rule` that holds no measurement yet."""

    def actual(extent: Extent) -> int:
        size = dim.evaluate(extent, kernel.sizes)
        return size if isinstance(size, int) else DYNAMIC

    tensors = (*kernel.inputs, *kernel.outputs)
    looping = [stage for stage in kernel.stages if not isinstance(stage, Member)]
    axes = dict.fromkeys(axis for s in looping for axis in (*s.axes, *s.inner_axes))
    device, family, threads = backend_for(target).device()
    return Record(
        format=1,
        operators=" + ".join(dict.fromkeys(o for s in kernel.stages for o in s.owners)) or "copy",
        structure=structure_of(kernel),
        shapes=tuple(tuple(map(actual, stage.shape)) for stage in tensors),
        dtypes=tuple(dtypes.concrete(stage.dtype) for stage in tensors),
        loops=tuple(actual(axis.extent) for axis in axes),
        device=device,
        family=family,
        threads=threads,
        rule=rule,
        version=version_of(kernel, target, rule),
        status="default",
        knobs={},
    )
