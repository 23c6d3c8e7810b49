"""Repeating a call on NumPy arrays and numbers, without the checks that it has passed already."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.runtime import arrays
from opreg.runtime.compiled import CompiledFunction
from opreg.runtime.cpu import blocks
from opreg.runtime.cpu.gate import UNFIT, Gate
from opreg.runtime.nesting import Structure
from opreg.runtime.program import Plan

Shortcut = Callable[[tuple[Any, ...], Any], Any]
Attempt = Callable[[tuple[Any, ...], Any], bool]


def signature(inputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """Return a key for NumPy arrays and numbers that tells apart all that a call depends on."""
    key: tuple[Any, ...] = ()
    for x in inputs:
        kind = type(x)
        if kind is np.ndarray:
            key += (x.shape, x.dtype, x.flags.num)
        elif kind is float or x is None or (kind is int and abs(x) < 1 << 63):
            key += (kind,)
        else:
            return None
    return key


def never(inputs: tuple[Any, ...], out: Any) -> bool:
    """The attempt that suits no call."""
    return False


def is_flat(structure: Structure) -> bool:
    """Say whether `structure` is a tuple of arrays."""
    positions = tuple(range(structure.num_leaves))
    return structure.type is tuple and structure.unflatten(positions) == positions


def attempt(plan: Plan, gate: Gate | None, results: Structure) -> Attempt:
    """Return what runs `plan` into `out` if every array suits it, and says whether it did."""
    single, count = results.is_leaf(), results.num_leaves
    if gate is None or not (single or is_flat(results)):
        return never
    workspace = plan.workspace

    def into(inputs: tuple[Any, ...], out: Any) -> bool:
        if single:
            inputs += (out,)
        elif type(out) is tuple and len(out) == count:
            inputs += out
        else:
            return False
        status = gate(inputs + (plan.new_workspace(),) if workspace else inputs)
        if status and status != UNFIT:
            plan.raise_fault(status)
        return not status

    return into


def shortcut(
    compiled: CompiledFunction, inputs: Sequence[Any], general: Shortcut
) -> tuple[Shortcut, Attempt] | None:
    """Return the call for inputs with the signature of these, and its attempt at `out=`."""
    present = [x for x in inputs if x is not None]
    pairs = zip(present, compiled.inputs, strict=True)
    numbers = [(type(x).__name__, spec.dtype) for x, spec in pairs if type(x) in (int, float)]
    given = [np.asarray(x) for x in present]
    converted = compiled.narrowed or any(got != wanted for got, wanted in numbers)
    if converted or not all(map(arrays.is_plain, given)):
        return None
    plan, structure = compiled.plan(tuple(x.shape for x in given)), compiled.result_structure
    gate = plan.gate([(x.shape, x.dtype) for x in given])
    into, empty = attempt(plan, gate, structure), np.empty
    mixed = bool(numbers) or len(present) < len(inputs)
    simple = structure.is_leaf() and plan.result_bytes < blocks.LARGE
    direct = None if plan.workspace else gate
    shape, dtype = plan.results[0]

    def call(inputs: tuple[Any, ...], out: Any) -> Any:
        if mixed:
            inputs = tuple([np.asarray(x) for x in inputs if x is not None])
        if out is not None:
            return out if into(inputs, out) else general(inputs, out)
        if not simple:
            results = plan.allocate()
            plan.run(inputs + results)
            return structure.unflatten(results)
        out = empty(shape, dtype)
        inputs += (out,)
        status = direct(inputs) if direct else UNFIT
        if status == UNFIT:
            plan.run(inputs)
        elif status:
            plan.raise_fault(status)
        return out

    return call, never if mixed else into
