"""The `torch.library` operators, their autograd formula, and the short way round both.

`opreg::call` runs a function with one result, and `opreg::call_many` one with several. An eager
call on plain tensors, which nothing is watching, skips PyTorch's dispatcher: that would cost
several times the call itself. It has the same formula.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from opreg.interop.torch import extents
from opreg.interop.torch.function import Function, Numbers, Tensor
from opreg.interop.torch.keys import function_of, key_of

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})

_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_transforms = torch._C._are_functorch_transforms_active
_script_tracer = torch._C._is_tracing
_functorch = torch._C._functorch
_VMAP = _functorch.TransformType.Vmap


def is_watched() -> bool:
    """Say whether a mode, a transform or a tracer has to see each call."""
    watched = _dispatch_modes() or _function_modes() or _transforms() or _script_tracer()
    return bool(watched or forward_ad._current_level >= 0)


def is_transformed() -> bool:
    """Say whether a transform of `torch.func`, or forward mode, is on."""
    return bool(_transforms() or forward_ad._current_level >= 0)


def apply(function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the results of `function`, with their history."""
    needs_gradient = False
    for x in tensors:
        if type(x) not in PLAIN or not (x.is_cpu or x.is_cuda):
            break
        needs_gradient = needs_gradient or x.requires_grad
    else:
        if not is_watched():
            if needs_gradient and _is_grad_enabled():
                wanted = needing(tensors)
                results = apply_direct((function.saving(wanted), wanted, None, None), *tensors)
                return results[: len(function.outputs)]
            return function.run(tensors)
    if _transforms() and _functorch.peek_interpreter_stack().key() == _VMAP:
        return _on_a_batch(function, tensors)
    if _transforms() or any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        return _Transformed.apply(function, *tensors)
    return node(key_of(function), len(function.outputs), tensors)


def _on_a_batch(function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Do what `_Transformed.vmap` does, without the 100 microseconds that reaching it takes."""
    level = _functorch.current_level()
    pairs = [_functorch._unwrap_batched(x, level) for x in tensors]
    stacks, axes = [x for x, _ in pairs], tuple([axis for _, axis in pairs])
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        if axes.count(None) == len(axes):
            return apply(function, stacks)
        results = apply(function.mapped(axes), stacks)
    finally:
        _functorch.push_dynamic_layer_stack(layer)
    return [_functorch._add_batch_dim(y, 0, level) for y in results]


def node(key: str, results: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Call the operator that stands in PyTorch's graphs."""
    if results == 1:
        return [torch.ops.opreg.call.default(key, list(tensors))]
    return list(torch.ops.opreg.call_many.default(key, list(tensors)))


def _save(
    ctx: Any,
    function: Function,
    wanted: Numbers,
    tensors: Sequence[Tensor],
    results: Sequence[Tensor],
) -> None:
    saved, operands = function.saved(wanted), (*tensors, *results)
    sizes = None
    if function.extents:
        found = extents.sizes(function.specs, tensors)
        sizes = (0, *[found[name] for name in function.extents])
    ctx.call = function, saved, wanted, sizes
    ctx.save_for_backward(*[operands[k] for k in saved])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, wanted: Numbers, cotangents: Sequence[Tensor]) -> list[Tensor]:
    """Return the gradient of each input that is `wanted`, and None for the others."""
    function, saved, _, sizes = ctx.call
    found = [None] * len(function.specs)
    given = tuple([k for k in function.floats if cotangents[k] is not None])
    if given and wanted:
        # The function that `torch.func.vjp` returns runs after its transform has ended.
        operands = list(map(_functorch.unwrap_if_dead, ctx.saved_tensors))
        for k in given:  # an embedding's gradient may be sparse
            operands.append(cotangents[k].to_dense() if cotangents[k].is_sparse else cotangents[k])
        backward = function.gradient(saved, wanted, given)
        if len(backward.specs) > len(operands):
            shape = sizes or backward.specs[-1].shape
            operands.append(operands[-1].new_empty(shape, dtype=torch.uint8))
        gradients = apply(backward, operands)
        for k, gradient in zip(wanted, gradients, strict=True):
            found[k] = gradient
    return found


def needing(tensors: Sequence[Tensor]) -> Numbers:
    """Return the positions of the tensors that require a gradient."""
    return tuple([k for k, x in enumerate(tensors) if x.requires_grad])


def _is_asked_for(following: Any) -> bool:
    """Say whether this backward pass goes on to a node, which `inputs=` may have left out."""
    try:
        return bool(torch._C._will_engine_execute_node(following))
    except RuntimeError:  # how PyTorch answers for a leaf that `autograd.grad` is to return
        return True


class _Direct(torch.autograd.Function):
    """Autograd for the calls that skip the dispatcher."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        function, wanted, launch, pointers = call  # a shortcut has checked and read the tensors
        results = launch(pointers) if launch else function.run(tensors)
        _save(ctx, function, wanted, tensors, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, ...]:
        wanted = ctx.call[2]
        if len(wanted) > 1:
            following = ctx.next_functions
            wanted = tuple([k for k in wanted if _is_asked_for(following[k][0])])
        return None, *_gradients(ctx, wanted, cotangents)


# `Function.apply` spends microseconds on the transforms that `is_watched` has ruled out.
apply_direct: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _Direct).apply


class _Transformed(torch.autograd.Function):
    """For `torch.func` and forward mode, which do not accept a formula from `torch.library`."""

    @staticmethod
    def forward(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(node(key_of(function), len(function.outputs), tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        wanted = tuple(k for k, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
        if wanted:
            _save(ctx, inputs[0], wanted, inputs[1:], output)
        ctx.function = inputs[0]
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        function = ctx.function
        moving = tuple(k for k, t in enumerate(tangents) if t is not None)
        operands = [*ctx.saved_tensors, *[tangents[k] for k in moving]]
        found = apply(function.tangent(moving), operands) if function.floats else ()
        results = dict(zip(function.floats, found, strict=True))
        return tuple(map(results.get, range(len(function.outputs))))

    @staticmethod
    def vmap(info: Any, axes: Any, function: Function, *tensors: Tensor) -> tuple[Any, int]:
        return tuple(apply(function.mapped(tuple(axes[1:])), tensors)), 0

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, ...]:
        return None, *_gradients(ctx, ctx.call[2], cotangents)


def _register(name: str, *, several: bool) -> None:
    def packed(results: list[Any]) -> Any:
        return results if several else results[0]

    def unpacked(results: Any) -> Any:
        return results if several else [results]

    def run(key: str, tensors: list[Tensor]) -> Any:
        return packed(function_of(key).run(tensors))

    def fake(key: str, tensors: list[Tensor]) -> Any:
        function = function_of(key)
        sizes = extents.sizes(function.specs, tensors)
        home = next((x for x in tensors if x.device.type != "cpu"), tensors[0])
        shapes = [(extents.evaluated(shape, sizes), dtype) for shape, dtype in function.outputs]
        return packed([home.new_empty(shape, dtype=dtype) for shape, dtype in shapes])

    def setup_context(ctx: Any, inputs: tuple[str, list[Tensor]], output: Any) -> None:
        key, tensors = inputs
        _save(ctx, function_of(key), needing(tensors), tensors, unpacked(output))

    def backward(ctx: Any, cotangents: Any) -> tuple[None, list[Tensor]]:
        return None, _gradients(ctx, ctx.call[2], unpacked(cotangents))

    def batched(info: Any, axes: Any, key: str, tensors: list[Tensor]) -> tuple[Any, Any]:
        function = function_of(key).mapped(tuple(axes[1]))
        count = len(function.outputs)
        return packed(node(key_of(function), count, tensors)), packed([0] * count)

    full_name = f"opreg::{name}"
    schema = f"(str function, Tensor[] inputs) -> Tensor{'[]' * several}"
    torch.library.define(full_name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(full_name, "CompositeExplicitAutograd", run)
    torch.library.register_fake(full_name, fake)
    torch.library.register_autograd(full_name, backward, setup_context=setup_context)
    torch.library.register_vmap(full_name, batched)


_register("call", several=False)
_register("call_many", several=True)
