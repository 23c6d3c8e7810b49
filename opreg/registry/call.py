"""`Call`: an operator applied to Specs, with its hooks run and checked against its compute."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import optree

from opreg import dim, dtypes
from opreg.attrs import Attrs
from opreg.dsl.definition import define
from opreg.dsl.tracing import law
from opreg.errors import DefinitionError, DTypeError, LayoutError, OpregError, ShapeError, blaming
from opreg.ir.definition import Definition
from opreg.layout import Layout, Layouts
from opreg.spec import Spec, to_shape
from opreg.target import Target

if TYPE_CHECKING:
    from opreg.registry.op import Op

Specs = tuple[Spec | None, ...]


@attrs.frozen(eq=False)
class Call:
    """`op` takes `inputs` and gives `outputs`; `layouts` is what each input is taken to be in.

    `chose_blocks` says that the layout hook chose blocks for the results which nobody asked for.
    """

    op: Op
    attrs: Attrs
    inputs: Specs
    layouts: tuple[Layout | None, ...]
    outputs: tuple[Spec, ...]
    definition: Definition
    chose_blocks: bool = False

    def expected(self, arrived: Specs) -> tuple[Spec, ...]:
        """Return the outputs as a caller expects them: a layout that a hook forced is undone."""
        if self.chose_blocks:
            return tuple(moved(spec, _primal(spec)) for spec in self.outputs)
        forced = {
            taken.layout: given.layout
            for given, taken in reversed(list(zip(arrived, self.inputs, strict=True)))
            if given and taken and given.layout and given.layout != taken.layout
        }
        kept = {g.layout for g, t in zip(arrived[:1], self.inputs, strict=False) if g == t and g}
        results = []
        for spec in self.outputs:
            if spec.layout in forced and spec.layout not in kept:
                with contextlib.suppress(LayoutError):  # the block may not divide the result
                    spec = moved(spec, forced[spec.layout])
            results.append(spec)
        return tuple(results)


def moved(spec: Spec, layout: Layout | None) -> Spec:
    """Return `spec` as it is after a transform to `layout`."""
    if spec.layout is None or layout is None or spec.layout == layout:
        return spec
    if not spec.layout.same_axes(layout):
        raise LayoutError(f"needs the layout {layout}, but got {spec}, which has other axes")
    return Spec(layout.physical_shape(spec.layout.logical_shape(spec.shape)), spec.dtype, layout)


def _primal(spec: Spec) -> Layout | None:
    return spec.layout.primal if spec.layout else None


def plan(op: Op, params: Attrs, specs: Specs, target: Target) -> Call:
    """Work out what `op` needs and gives for inputs that arrive as `specs`."""
    return _plan(op, params, specs, target, (op.hooks.revision, law.get()))


@functools.lru_cache(maxsize=1024)
def _plan(op: Op, params: Attrs, specs: Specs, target: Target, variant: object) -> Call:
    with blaming(op.name), explaining(specs):
        if "correct_layout" not in op.hooks:
            return _default_call(op, params, specs, target)
        wanted = ask(op, params, specs, target)
        taken = tuple(s and moved(s, to) for s, to in zip(specs, wanted.inputs, strict=True))
        call = settle(op, wanted, taken, target)
        return attrs.evolve(call, chose_blocks=_chose_blocks(call, params, specs, target))


def _chose_blocks(call: Call, params: Attrs, specs: Specs, target: Target) -> bool:
    """Say whether the compute, as it was called, gives the results of `call` without blocks."""
    blocked = any(spec.layout != _primal(spec) for spec in call.outputs)
    if not blocked or call.attrs == params or call.inputs != specs:
        return False
    if any(spec and spec.layout != _primal(spec) for spec in specs):
        return False
    try:
        written = checked_definition(call.op, params, specs, target).specs
    except OpregError:
        return False
    return [s.shape for s in written] == [moved(s, _primal(s)).shape for s in call.outputs]


def ask(op: Op, params: Attrs, specs: Specs, target: Target) -> Layouts:
    """Return the layout hook's answer, with a layout or None for every input, and with attrs."""
    with dim.strict_equality(False):  # whichever layout it chooses, the result is the same
        wanted = op.run_hook("correct_layout", params, *specs, target=target)
    if not isinstance(wanted, Layouts):
        raise LayoutError(f"correct_layout must return opreg.Layouts; got {wanted!r}")
    if len(wanted.inputs) > len(specs):
        raise LayoutError(
            f"correct_layout gave {len(wanted.inputs)} layouts for {len(specs)} input(s)"
        )
    params = params if wanted.attrs is None else wanted.attrs
    if not isinstance(params, op.attrs):
        raise LayoutError(f"correct_layout must give attrs of {op.attrs.__name__}; got {params!r}")
    return Layouts((*wanted.inputs, *[None] * len(specs))[: len(specs)], wanted.outputs, params)


def settle(op: Op, wanted: Layouts, specs: Specs, target: Target) -> Call:
    """Return the call on `specs`, which are in the layouts that `ask` gave."""
    params: Any = wanted.attrs
    definition = checked_definition(op, params, specs, target)
    if len(wanted.outputs) not in (0, len(definition.specs)):
        raise LayoutError(
            f"correct_layout gave {len(wanted.outputs)} output layout(s), "
            f"but the compute gives {len(definition.specs)} output(s)"
        )
    labels = wanted.outputs or [None] * len(definition.specs)
    outputs = [attrs.evolve(s, layout=to) for s, to in zip(definition.specs, labels, strict=True)]
    return Call(op, params, specs, wanted.inputs, tuple(outputs), definition)


def _default_call(op: Op, params: Attrs, specs: Specs, target: Target) -> Call:
    """An elementwise compute takes its first input's layout; any other takes what it is given."""
    layout = next((spec.layout for spec in specs if spec and spec.layout), None)
    if layout is not None:
        with contextlib.suppress(OpregError):
            taken = tuple(spec and moved(spec, layout) for spec in specs)
            definition = checked_definition(op, params, taken, target)
            if definition.is_elementwise:
                layouts = tuple(layout if spec and spec.shape else None for spec in specs)
                outputs = tuple(attrs.evolve(spec, layout=layout) for spec in definition.specs)
                return Call(op, params, taken, layouts, outputs, definition)
    definition = checked_definition(op, params, specs, target)
    return Call(op, params, specs, (None,) * len(specs), definition.specs, definition)


def checked_definition(op: Op, params: Attrs, specs: Specs, target: Target) -> Definition:
    """Trace the compute, after the shape and type hooks, which must agree with it."""
    claims = {
        hook: op.run_hook(hook, params, *[s and getattr(s, field) for s in specs], target=target)
        for hook, (field, _, _) in _CLAIMS.items()
        if hook in op.hooks
    }
    compute = functools.partial(op.compute, *([params] if op.takes_attrs else []))
    given: Any = params.to_dict()
    names = op.input_names(len(specs))
    parameters, for_gpu = optree.tree_leaves(given), target.kind == "cuda"
    definition = define(op.name, compute, names, specs, parameters, for_gpu=for_gpu)
    for hook, claim in claims.items():
        field, normal, error = _CLAIMS[hook]
        actual = [normal(getattr(spec, field)) for spec in definition.specs]
        try:
            agree = [normal(c) for c in (claim if definition.returns_tuple else [claim])] == actual
        except (OpregError, TypeError):
            agree = False
        if not agree:
            found: Any = tuple(actual) if definition.returns_tuple else actual[0]
            raise error(f"{hook} gives {claim!r}, but the compute gives {found!r}")
    return definition


def _stored_type(dtype: Any) -> str:
    return dtypes.concrete(dtypes.name_of(dtype))


# For each hook: the field of a Spec that it predicts, that field's normal form, and the error.
_CLAIMS: dict[str, tuple[str, Callable[[Any], Any], type[OpregError]]] = {
    "infer_shape": ("shape", to_shape, ShapeError),
    "infer_type": ("dtype", _stored_type, DTypeError),
}


@contextlib.contextmanager
def explaining(specs: Sequence[Spec | None]) -> Iterator[None]:
    """Turn what a user's function raises into an opreg error that names the inputs."""
    try:
        yield
    except OpregError:
        raise
    except Exception as error:
        inputs = ", ".join(str(spec) for spec in specs if spec)
        reason = (str(error).strip().splitlines() or [""])[-1]
        if "values to unpack" in reason or "tuple index out of range" in reason:
            raise ShapeError(
                f"the inputs {inputs} have the wrong number of axes ({reason})"
            ) from error
        hint = next((f"; {advice}" for sign, advice in _ADVICE.items() if sign in reason), "")
        raise DefinitionError(
            f"failed on {inputs} with {type(error).__name__}: {reason}{hint}"
        ) from error


# What to say when these words are in an error of Python's or NumPy's.
_ADVICE = {
    "does not support ufuncs": "use the functions of opreg.dsl in place of NumPy's",
    "are valid indices": "to index a NumPy array by an expression, wrap it in dsl.const",
    "'Tensor' object does not support item assignment": "use dsl.compute or dsl.scatter",
    "no attribute 'astype'": "use dsl.cast",
}
