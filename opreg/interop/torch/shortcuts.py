"""The quickest repeat of a call: flat, contiguous tensors and numbers.

Each attribute of a tensor costs a call into PyTorch, so this reads each once, in one pass.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opreg.interop.torch.function import Function
from opreg.interop.torch.leaves import as_tensor
from opreg.interop.torch.library import PLAIN, apply_direct, is_watched, needing
from opreg.runtime.cpu import native
from opreg.runtime.cuda import shortcuts as gpu_shortcuts

Shortcut = Callable[[Sequence[Any], list[Any]], Any]
Launch = Callable[[list[Any]], list[Any]]

_pointer: Callable[[int], Any] = native.pointer
_is_grad_enabled = torch.is_grad_enabled


def read(args: Sequence[Any], variant: Any) -> tuple[Any, list[Any]]:
    """Return a key for the call and the launcher's inputs, or no key if it has no shortcut."""
    key: list[Any] = [variant]
    pointers: list[Any] = []
    if is_watched():
        return None, pointers
    try:
        for x in args:
            kind = type(x)
            if kind in PLAIN:
                if not x.is_cpu:
                    on_gpu, values = gpu_shortcuts.read(args, PLAIN)
                    return on_gpu and (variant, on_gpu), values
                address = x.data_ptr()
                if not address or address % x.itemsize or not x.is_contiguous() or x.is_neg():
                    return None, pointers
                key += (x.shape, x.dtype, x.requires_grad and _is_grad_enabled())
                pointers.append(_pointer(address))
                continue
            if kind is float:
                pointers.append(ctypes.c_double(x))
            elif kind is int and abs(x) < 1 << 63:
                pointers.append(ctypes.c_int64(x))
            elif x is not None:
                return None, pointers
            key.append(kind)
    except RuntimeError:  # a sparse or a nested tensor has no address or no shape
        return None, pointers
    return tuple(key), pointers


def make(function: Function, args: Sequence[Any]) -> Shortcut | None:
    """Return `call(args, pointers)` for the arguments that `read` gives the same key as these."""
    tensors = [as_tensor(x) for x in args if x is not None]
    wanted = needing(tensors) if _is_grad_enabled() else ()
    saving, count = function.saving(wanted) if wanted else function, len(function.outputs)
    nested, mixed = function.nested, not all(map(torch.is_tensor, args))

    def with_history(launch: Launch, args: Sequence[Any], pointers: list[Any]) -> Any:
        if mixed:  # autograd saves only tensors
            args = [as_tensor(x) for x in args if x is not None]
        return nested(apply_direct((saving, wanted, launch, pointers), *args)[:count])

    if not all(x.is_cpu for x in tensors):
        queue = any(x.is_cuda for x in tensors) and gpu_shortcuts.make(saving.executable, args)
        if not queue:
            return None
        if wanted:
            return functools.partial(with_history, queue)
        return lambda args, values: nested(queue(values))
    if (plan := saving.plan) is None:
        return None
    run, allocate = plan.run, function.allocators[0]

    def one_result(args: Sequence[Any], pointers: list[Any]) -> Any:
        result = allocate()
        run((*pointers, _pointer(result.data_ptr())))
        return result

    def results(args: Sequence[Any], pointers: list[Any]) -> Any:
        return nested(function.launch(plan, pointers))

    if wanted:
        return functools.partial(with_history, functools.partial(saving.launch, plan))
    return one_result if function.single else results
