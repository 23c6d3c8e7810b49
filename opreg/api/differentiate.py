"""`backprop`, `jacobian`, `grad`, `value_and_grad` and `jvp`.

Each returns a jitted function, which is inlined when it is called inside another traced function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import optree

from opreg import dim, dtypes
from opreg.api.dispatch import Jitted, transformed
from opreg.api.signatures import name_of
from opreg.autodiff.forward import push_forward
from opreg.autodiff.graphs import pull_back
from opreg.errors import DefinitionError, DTypeError, ShapeError, blaming
from opreg.graph.derived import conformed, filled, variable
from opreg.graph.tracing import to_value
from opreg.graph.value import Value
from opreg.runtime.arrays import check_memory
from opreg.transforms.jacobians import jacobians

Function = Callable[..., Any]


def backprop(fn: Function) -> Jitted:
    """Return the function from `fn`'s arguments and a cotangent to a tuple of their gradients.

    The cotangent comes last, and is nested and shaped like the result. An argument that holds
    integers has None for its gradient.
    """

    def backward(*args: Any, **keywords: Any) -> Any:
        with blaming(backward.__name__):
            if len(args) < 2:
                raise DTypeError(
                    f"takes the inputs and then a cotangent; got {len(args)} argument(s)"
                )
            inputs = _Variables(args[:-1])
        results, structure = optree.tree_flatten(
            dim.call_back(fn, *inputs.arguments, **keywords), none_is_leaf=True
        )
        with blaming(backward.__name__):
            results = [None if result is None else to_value(result) for result in results]
            cotangents, nesting = optree.tree_flatten(args[-1], none_is_leaf=True)
            if nesting != structure:
                raise ShapeError(
                    f"the cotangent must be nested like the result, {structure}; got {nesting}"
                )
            seeds = [
                (result, conformed(to_value(cotangent), result.spec, "the cotangent"))
                for result, cotangent in zip(results, cotangents, strict=True)
                if cotangent is not None and _is_float(result)
            ]
        return inputs.nested(pull_back(inputs.floats, seeds))

    vars(backward)["differentiates"] = fn
    return transformed("backprop", fn, backward)


def differentiated(fn: Function) -> Function | None:
    """Return the function that `backprop` made `fn` of, if it did."""
    return getattr(fn._fn, "differentiates", None) if isinstance(fn, Jitted) else None


def jacobian(fn: Function) -> Jitted:
    """Return the function from `fn`'s arguments to a tuple of its derivatives by each.

    The derivative of `y` by `x` has shape `y.shape + x.shape`. It is None if either holds
    integers. If the result is nested, then so is the derivative by each argument.
    """

    def derivatives(*args: Any, **keywords: Any) -> Any:
        with blaming(derivatives.__name__):
            inputs = _Variables(args)
        results, structure = _flattened(dim.call_back(fn, *inputs.arguments, **keywords))
        with blaming(derivatives.__name__):
            if not any(map(_is_float, results)):
                raise DTypeError(f"the result must hold floats; got {results[0].dtype}")
            _require_room(inputs.floats, list(filter(_is_float, results)))
        blocks = [
            jacobians(inputs.floats, result) if _is_float(result) else [None] * len(inputs.floats)
            for result in results
        ]
        return inputs.nested([structure.unflatten(parts) for parts in zip(*blocks, strict=True)])

    return transformed("jacobian", fn, derivatives)


def grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Jitted:
    """Return the gradient of `fn`, whose result is one float.

    Args:
        argnums: The position of the argument to differentiate by, or several, which give a tuple.
        has_aux: `fn` returns `(result, aux)`, and the new function `(gradient, aux)`.
    """
    both = _with_gradient("grad", fn, argnums, has_aux)

    def gradient(*args: Any, **keywords: Any) -> Any:
        value, found = both(args, keywords)
        return (found, value[1]) if has_aux else found

    return transformed("grad", fn, gradient)


def value_and_grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Jitted:
    """Return the function that gives both what `fn` returns and its gradient, as in `grad`."""
    both = _with_gradient("value_and_grad", fn, argnums, has_aux)
    return transformed("value_and_grad", fn, lambda *args, **keywords: both(args, keywords))


def jvp(fn: Function) -> Jitted:
    """Return the function from tuples of arguments and tangents to `(result, its tangent)`.

    A tangent is nested and shaped like its primal. An integer's is None, which is also a zero.
    """

    def forward(primals: Any, tangents: Any, **keywords: Any) -> Any:
        with blaming(forward.__name__):
            if not all(isinstance(part, tuple | list) for part in (primals, tangents)):
                raise DTypeError("takes a tuple of arguments, and a tuple of their tangents")
            inputs = _Variables(primals)
            seeds = inputs.paired(tuple(tangents))
        results, structure = _flattened(dim.call_back(fn, *inputs.arguments, **keywords))
        results, found = push_forward(results, seeds)
        dense = [t if _is_float(y) else None for y, t in zip(results, found, strict=True)]
        return structure.unflatten(results), structure.unflatten(dense)

    return transformed("jvp", fn, forward)


def _with_gradient(kind: str, fn: Function, argnums: Any, has_aux: bool) -> Function:
    name, several = f"{kind}({name_of(fn)})", isinstance(argnums, tuple | list | range)
    numbers = list(argnums) if several else [argnums]
    if not numbers or any(type(number) is not int for number in numbers):
        raise DefinitionError(f"{name}: argnums takes a position, or several; got {argnums!r}")

    def both(args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, Any]:
        with blaming(name):
            for number in numbers:
                _require_floats(args, number)
            chosen = {number % len(args) for number in numbers}
            inputs = _Variables([x if k in chosen else None for k, x in enumerate(args)])
        result = dim.call_back(
            fn, *[inputs.arguments[k] if k in chosen else x for k, x in enumerate(args)], **keywords
        )
        with blaming(name):
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise DefinitionError(
                    f"with has_aux, the function must return a pair (result, aux); got {result!r}"
                )
            result, *aux = result if has_aux else [result]
            if not optree.tree_is_leaf(result):
                raise ShapeError(
                    f"the result must be one scalar; got {type(result).__name__}"
                    + ("" if has_aux else ", so pass has_aux=True if the rest is to come out too")
                )
            result = to_value(result)
            if result.shape:
                raise ShapeError(
                    f"the result must be a scalar; got shape {result.shape}, so sum it, or use "
                    "opreg.backprop or opreg.jacobian"
                )
            if not _is_float(result):
                raise DTypeError(f"the result must be a float; got {result.dtype}")
        found = inputs.nested(pull_back(inputs.floats, [(result, filled(result.spec, 1))]))
        gradients = tuple(found[number] for number in numbers) if several else found[argnums]
        return (result, *aux) if has_aux else result, gradients

    return both


def _require_floats(args: Sequence[Any], number: int) -> None:
    if not -len(args) <= number < len(args):
        raise DefinitionError(f"argnums names argument {number}; got {len(args)} by position")
    for leaf in optree.tree_leaves(args[number]):
        if not _is_float(leaf):
            came = leaf.dtype if isinstance(leaf, Value) else "a static argument"
            raise DTypeError(f"argument {number} must hold floats to have a gradient; got {came}")


def _require_room(inputs: Sequence[Value], results: Sequence[Value]) -> None:
    needed = sum(y.size * x.size * dtypes.itemsize(x.dtype) for x in inputs for y in results)
    if isinstance(needed, int):
        check_memory(needed, "the Jacobian", "opreg.backprop gives its product with a cotangent")


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Value) and dtypes.is_float(leaf.dtype)


def _flattened(result: Any) -> tuple[list[Value], optree.PyTreeSpec]:
    leaves, structure = optree.tree_flatten(result)
    if not leaves:
        raise DefinitionError("the function to differentiate returned no tensor")
    return [to_value(leaf) for leaf in leaves], structure


class _Variables:
    """Nested arguments, in which each float has become a variable of its own."""

    def __init__(self, args: Sequence[Any]) -> None:
        nested: Any = tuple(args)
        leaves, self._structure = optree.tree_flatten(nested)
        self._leaves: list[Any] = [variable(x) if _is_float(x) else x for x in leaves]
        self.floats: list[Value] = list(filter(_is_float, self._leaves))
        if not self.floats:
            raise DTypeError("no argument holds floats, so there is no gradient")
        self.arguments: Any = self._structure.unflatten(self._leaves)

    def paired(self, tangents: Any) -> list[tuple[Value, Value]]:
        """Return each of `floats` that has a tangent, with that."""
        given, outline = optree.tree_flatten(tangents, none_is_leaf=True)
        primals: Any
        try:
            primals = outline.flatten_up_to(self.arguments)
        except ValueError:
            primals = None
        pairs = [(x, t) for x, t in zip(primals or (), given, strict=False) if t is not None]
        if primals is None or not all(isinstance(x, Value) for x, _ in pairs):
            raise ShapeError(
                f"the tangents must be nested like the arguments, {self._structure}; got {outline}"
            )
        for x, _ in pairs:
            if not _is_float(x):
                raise DTypeError(f"the tangent of {x.spec} must be None, since it holds no floats")
        return [(x, conformed(to_value(t), x.spec, "a tangent")) for x, t in pairs]

    def nested(self, gradients: Sequence[Any]) -> Any:
        """Put something for each of `floats` in its place, and None in the others."""
        found = iter(gradients)
        return self._structure.unflatten(
            next(found) if _is_float(x) else None for x in self._leaves
        )
