"""Repeating a call on PyTorch's GPU tensors and numbers, without the checks that it has passed."""

from __future__ import annotations

import math
import sys
from collections.abc import Container, Sequence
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
                address = x.data_ptr()  # PyTorch's lazy zeros have none
                if (not address and x.numel()) or not x.is_contiguous() or x.is_neg():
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


class Repeat:
    """Runs `plan` on the values that `read` gives, for arguments with the key of `given`."""

    def __init__(self, plan: GpuPlan, given: Sequence[Any], like: Any) -> None:
        program, framework = plan.program, Torch(like)
        self._plan, self._device = plan, driver.device(like.get_device())
        self._stream, self._new_scratch = framework.stream_reader(), framework.allocator("uint8")
        self._allocators = [
            (framework.allocator(dtypes.concrete(spec.dtype)), shape)
            for spec, (shape, _) in zip(program.outputs, plan.results, strict=True)
        ]
        self._numbers = [k for k, x in enumerate(given) if not arrays.is_torch(x)]
        self._scratch_bytes = plan.workspace + VECTOR_BYTES * len(self._numbers)
        sizes = [getattr(x, "nbytes", 0) for x in given]
        sizes += [math.prod(shape) * dtype.itemsize for shape, dtype in plan.results]
        # An output, an array before it, their sizes, and whether the two may be the same memory.
        self._hazards = [
            (o, k, sizes[o], sizes[k], rule == "exact")
            for o in range(len(given), len(sizes))
            for k in range(o)
            if k not in self._numbers
            and (rule := program.overlaps.get((o - len(given), k))) != "any"
        ]

    def __call__(self, values: list[Any]) -> list[Any]:
        """Return new tensors with the results, flattened."""
        results = []
        for allocate, shape in self._allocators:
            results.append(y := allocate(shape))
            values.append(y.data_ptr())
        self._launch(values)
        return results

    def into(self, values: list[Any]) -> bool:
        """Write to the addresses that follow the inputs', unless that needs a copy. Say if done."""
        for o, k, written, held, may_be_one in self._hazards:
            if -written < (gap := values[o] - values[k]) < held and (gap or not may_be_one):
                return False
        self._launch(values)
        return True

    def _launch(self, values: list[Any]) -> None:
        plan, device, stream = self._plan, self._device, self._stream()
        scratch = self._new_scratch(self._scratch_bytes) if self._scratch_bytes else None
        workspace = 0 if scratch is None else scratch.data_ptr()
        try:
            if not self._numbers and device.is_current():
                plan.launch(device, stream, values, workspace)
                return
            with device:
                for place, k in enumerate(self._numbers):
                    address = workspace + plan.workspace + VECTOR_BYTES * place
                    values[k] = write_number(device, stream, address, np.asarray(values[k]))
                plan.launch(device, stream, values, workspace)
        except OpregError:
            with blaming(plan.program.name):  # entering it costs too much to do at every call
                raise


def make(compiled: CompiledFunction, args: Sequence[Any]) -> Repeat | None:
    """Return the quick call for `args`, which `read` has a key for, if they need no conversion."""
    given = [x for x in args if x is not None]
    tensors = list(filter(arrays.is_torch, given))
    pairs = zip(given, compiled.inputs, strict=True)
    converted = any(type(x).__name__ != spec.dtype for x, spec in pairs if not arrays.is_torch(x))
    places = set(map(arrays.gpu_of, tensors))
    if converted or compiled.narrowed or len(places) != 1 or None in places:
        return None
    with blaming(compiled.program.name):
        plan = compiled.plan(tuple(getattr(x, "shape", ()) for x in given))
    return Repeat(plan, given, tensors[0]) if isinstance(plan, GpuPlan) else None
