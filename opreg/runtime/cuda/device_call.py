"""A call on arrays in a GPU's memory. It queues work on the caller's stream, and does not wait."""

from __future__ import annotations

import itertools
import math
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg import dtypes
from opreg.errors import OpregError, ShapeError, TargetError, blaming
from opreg.runtime import arguments, arrays
from opreg.runtime.arrays import Array
from opreg.runtime.compiled import CompiledFunction
from opreg.runtime.cuda import driver
from opreg.runtime.cuda.driver import Device
from opreg.runtime.cuda.frameworks import Framework, framework_of
from opreg.runtime.cuda.launch import VECTOR_BYTES
from opreg.runtime.cuda.plan import GpuPlan
from opreg.runtime.program import Program


def call(
    compiled: CompiledFunction,
    leaves: Sequence[Any],
    outs: Sequence[Any] | None,
    places: Sequence[int | None],
) -> list[Any]:
    """Run, and return the flattened results. `places` has the GPU of each leaf, then each out."""
    everything = [*leaves, *(outs or ())]
    device = _device(compiled.program, everything, places)
    on_gpu = [x for x, place in zip(everything, places, strict=True) if place is not None]
    framework = framework_of(on_gpu)
    with framework.on_device(), device:
        stream = framework.stream()
        if all(map(framework.owns, on_gpu)):
            return _run(compiled, leaves, outs, places, framework, device, stream)
        # DLPack orders the lender's work before ours, but has no way to order ours before theirs.
        own = [
            x if place is None or framework.owns(x) else framework.module.from_dlpack(x)
            for x, place in zip(everything, places, strict=True)
        ]
        borrowed = None if outs is None else own[len(leaves) :]
        results = _run(compiled, own[: len(leaves)], borrowed, places, framework, device, stream)
        device.api.cuStreamSynchronize(stream)
        convert = None if framework.owns(on_gpu[0]) else arrays.importer(on_gpu[0])
        return list(map(convert, results)) if convert else results


def _device(program: Program, everything: Sequence[Any], places: Sequence[int | None]) -> Device:
    """Return the one GPU that the arrays are on. Only a 0-d input may be on the CPU instead."""
    ordinal = next(place for place in places if place is not None)
    for k, place in enumerate(places):
        if place != ordinal and not (
            place is None and k < len(program.inputs) and not getattr(everything[k], "shape", ())
        ):
            names = [f"the input {name!r}" for name in program.input_names]
            names += ["out="] * (len(places) - len(names))
            there = "the CPU" if place is None else f"cuda:{place}"
            raise TargetError(
                f"{names[places.index(ordinal)]} is on cuda:{ordinal}, but {names[k]} is on "
                f"{there}; move them to one device"
            )
    return driver.device(ordinal)


def _run(
    compiled: CompiledFunction,
    leaves: Sequence[Any],
    outs: Sequence[Any] | None,
    places: Sequence[int | None],
    framework: Framework,
    device: Device,
    stream: int,
) -> list[Any]:
    program, given = compiled.program, list(leaves)
    numbers: dict[int, Array] = {}
    for k, spec in enumerate(program.inputs):
        try:
            if places[k] is None:
                narrowed = compiled.narrowed.get(k, ())
                given[k] = numbers[k] = arguments.host_input(given[k], spec, narrowed)
            else:
                framework.check(given[k])
                arguments.check_dtype(given[k].dtype, spec)
        except OpregError:
            with blaming(f"the input {program.input_names[k]!r}"):
                raise
    plan = compiled.plan(tuple([x.shape for x in given]))
    assert isinstance(plan, GpuPlan)
    if outs is not None:
        _check_outs(outs, plan, framework)
    given = [
        x if k in numbers or framework.is_plain(x) else _copy(x, framework)
        for k, x in enumerate(given)
    ]
    allocate = framework.empty if outs is None else framework.temporary
    results = [
        outs[o]
        if outs is not None and framework.is_plain(outs[o])
        else allocate(shape, dtypes.concrete(program.outputs[o].dtype))
        for o, (shape, _) in enumerate(plan.results)
    ]
    if outs is not None:
        _copy_spoilt(program, given, results, numbers, framework)
    size = plan.workspace + VECTOR_BYTES * len(numbers)
    scratch = framework.temporary((size,), "uint8") if size else None
    workspace = 0 if scratch is None else framework.address(scratch)
    spare = itertools.count(workspace + plan.workspace, VECTOR_BYTES)
    addresses = [
        write_number(device, stream, next(spare), x) if k in numbers else framework.address(x)
        for k, x in enumerate(given + results)
    ]
    plan.launch(device, stream, addresses, workspace)
    for target, result in zip(outs or (), results, strict=False):
        if result is target:
            arrays.mark_written(target)
        else:
            framework.assign(target, result)
    return results


def write_number(device: Device, stream: int, address: int, number: Array) -> int:
    """Set memory rather than copy to it: that never waits, and a CUDA graph keeps the value."""
    data = arrays.plain(number).tobytes()
    for start in range(0, len(data), 4):
        word = int.from_bytes(data[start : start + 4], "little")
        device.api.cuMemsetD32Async(address + start, word, 1, stream)
    return address


def _copy(x: Any, framework: Framework) -> Any:
    copy = framework.temporary(x.shape, arrays.dtype_name(x.dtype))
    framework.assign(copy, x)
    return copy


def _check_outs(outs: Sequence[Any], plan: GpuPlan, framework: Framework) -> None:
    with blaming("out="):
        for target, (shape, _), spec in zip(outs, plan.results, plan.program.outputs, strict=True):
            framework.check(target)
            arguments.check_out(target, framework.strides(target), shape, spec)
    if any(_share_memory(a, b, framework) for a, b in itertools.combinations(outs, 2)):
        raise ShapeError(arguments.OUT_OVERLAPS)


def _share_memory(a: Any, b: Any, framework: Framework) -> bool:
    def outline(x: Any) -> Array:
        """Return an array at the same addresses, for NumPy to reason about and never to read."""
        interface = {
            "data": (framework.address(x), True),
            "shape": tuple(x.shape),
            "strides": tuple(framework.strides(x)),
            "typestr": f"<u{x.itemsize}",
            "version": 3,
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    return all((*a.shape, *b.shape)) and np.shares_memory(outline(a), outline(b))


def _copy_spoilt(
    program: Program,
    given: list[Any],
    results: Sequence[Any],
    numbers: dict[int, Array],
    framework: Framework,
) -> None:
    """Swap in a copy of any input that writing the results would spoil."""

    def span(x: Any) -> tuple[int, int]:
        start = framework.address(x)
        return start, start + math.prod(x.shape) * x.itemsize

    written = list(map(span, results))
    for k, x in enumerate(given):
        if k not in numbers:
            start, end = span(x)
            if any(
                start < high
                and low < end
                and arguments.spoils(program, o, k, same_start=low == start)
                for o, (low, high) in enumerate(written)
            ):
                given[k] = _copy(x, framework)
