"""Repeating a call on PyTorch's GPU tensors and numbers, without the checks that it has passed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from opreg import dtypes
from opreg.errors import OpregError, blaming
from opreg.runtime import arrays
from opreg.runtime.compiled import CompiledFunction
from opreg.runtime.cuda import driver
from opreg.runtime.cuda.device_call import write_number
from opreg.runtime.cuda.frameworks import Torch
from opreg.runtime.cuda.launch import VECTOR_BYTES
from opreg.runtime.cuda.plan import GpuPlan

Shortcut = Callable[[list[Any]], list[Any]]


def read(args: Sequence[Any], kinds: Container[type]) -> tuple[Any, list[Any]]:
    """Return a key for the call, and each tensor's address or each number; or else no key.

    Each attribute of a tensor costs a call into PyTorch, so this reads each once.

    Args:
        kinds: The types of tensor whose attributes may be taken at their word.
    """
    key: list[Any] = []
    values: list[Any] = []
    try:
        for x in args:
            kind = type(x)
            if kind in kinds:
                if not (address := x.data_ptr()) or not x.is_contiguous() or x.is_neg():
                    return None, values
                history = x.requires_grad and sys.modules["torch"].is_grad_enabled()
                key += (kind, x.shape, x.dtype, x.device, history)
                values.append(address)
                continue
            if kind is float or (kind is int and abs(x) < 1 << 63):
                values.append(x)
            elif x is not None:
                return None, values
            key.append(kind)
    except RuntimeError:  # a sparse or a nested tensor has no address or no shape
        return None, values
    return tuple(key), values


def make(compiled: CompiledFunction, args: Sequence[Any]) -> Shortcut | None:
    """Return what takes the values that `read` gives for such `args`, and gives flat results."""
    given = [x for x in args if x is not None]
    tensors = list(filter(arrays.is_torch, given))
    numbers = [k for k, x in enumerate(given) if not arrays.is_torch(x)]
    converted = any(type(given[k]).__name__ != compiled.inputs[k].dtype for k in numbers)
    places = set(map(arrays.gpu_of, tensors))
    if converted or compiled.narrowed or len(places) != 1 or (ordinal := places.pop()) is None:
        return None
    with blaming(compiled.program.name):
        plan = compiled.plan(tuple(getattr(x, "shape", ()) for x in given))
    if not isinstance(plan, GpuPlan):
        return None
    framework, device = Torch(tensors[0]), driver.device(ordinal)
    current_stream, new_scratch = framework.stream_reader(), framework.allocator("uint8")
    allocators = [
        (framework.allocator(dtypes.concrete(spec.dtype)), shape)
        for spec, (shape, _) in zip(compiled.outputs, plan.results, strict=True)
    ]
    size, launch = plan.workspace + VECTOR_BYTES * len(numbers), plan.launch

    def call(values: list[Any]) -> list[Any]:
        results, stream, workspace = [], current_stream(), 0
        for allocate, shape in allocators:
            results.append(y := allocate(shape))
            values.append(y.data_ptr())
        if size:
            workspace = (scratch := new_scratch(size)).data_ptr()  # noqa: F841  (held until queued)
        try:
            if not numbers and device.is_current():
                launch(device, stream, values, workspace)
                return results
            with device:
                for place, k in enumerate(numbers):
                    address = workspace + plan.workspace + VECTOR_BYTES * place
                    values[k] = write_number(device, stream, address, np.asarray(values[k]))
                launch(device, stream, values, workspace)
        except OpregError:
            with blaming(compiled.program.name):  # entering it costs too much to do at every call
                raise
        return results

    return call
