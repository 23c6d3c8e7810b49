"""Timing: a case beside its peers, and a kernel's tuning candidates beside each other."""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import opreg
from benchmarks.gpu import checks
from benchmarks.gpu.case import Case, Function, leaves
from benchmarks.gpu.machines import Call, Gpu
from opreg import dtypes

TORCH_COMPILE = "torch.compile"
_ROUNDS = 9
_FEWEST_ROUNDS, _ENOUGH_SECONDS = 3, 1.0
_MOST_EMULATED = 1 << 20  # elements
_CANDIDATE_TOLERANCE = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-4, "float64": 1e-10}


def in_turns(clocks: Mapping[Any, Call]) -> dict[Any, list[float]]:
    """Read each clock once a round, so that a change in the GPU's speed meets them all alike."""
    readings: list[dict[Any, float]] = []
    spent = 0.0
    while len(readings) < (_ROUNDS if spent < _ENOUGH_SECONDS else _FEWEST_ROUNDS):
        readings.append({name: clock() for name, clock in clocks.items()})
        spent += sum(readings[-1].values())
    return {name: [reading[name] for reading in readings] for name in clocks}


def compiled_peers(case: Case) -> dict[str, Function]:
    """Return the contenders that `torch.compile` builds at their first call."""
    torch.compiler.reset()
    functions = {TORCH_COMPILE: case.theirs} if case.compiles else {}
    functions |= case.compiled_peers()
    # A choice that was timed on a crowded GPU, while the cache was warmed, must not be kept.
    options = {"autotune_local_cache": False}
    return {
        name: torch.compile(fn, dynamic=False, options=options) for name, fn in functions.items()
    }


def race(
    case: Case, exe: opreg.Executable, inputs: Sequence[Tensor], machine: Gpu, compiled: bool
) -> dict[str, Any]:
    """Return the median seconds of each contender. The emulator's mean nothing, and are dropped."""
    ours = functools.partial(exe, *inputs)
    moved = sum(x.nbytes for x in (*inputs, *leaves(ours())))
    report: dict[str, Any] = {"bytes": moved}
    clocks = {"opreg": machine.clock(ours, waits=checks.waits(exe))}
    peers = {"PyTorch": case.theirs, **case.peers}
    if compiled:
        peers |= compiled_peers(case)
    for name, fn in peers.items():
        try:
            clocks[name] = machine.clock(functools.partial(fn, *inputs))
        except Exception as error:  # a peer's failure is not opreg's
            report.setdefault("peer_errors", []).append(f"{name}: {error!r:.300}")
    if case.flops:
        report["flops"] = case.flops(*getattr(case, machine.size))
    if case.memory_bound:
        source = torch.rand(moved // 8 + 1, device=machine.device)
        target = torch.empty_like(source)
        clocks["copy"] = machine.clock(lambda: target.copy_(source))
    medians = {name: statistics.median(times) for name, times in in_turns(clocks).items()}
    return report | {"seconds": dict.fromkeys(medians) if machine.emulated else medians}


def _random(spec: Any, device: str) -> Tensor:
    """Return positive floats, which suit most maths, or integers that suit most indices."""
    name = dtypes.concrete(spec.dtype)
    if dtypes.is_float(name):
        values = torch.rand(spec.shape, device=device) + 0.5
    else:
        values = torch.randint(min(dtypes.limits(name)[1] + 1, 256), spec.shape, device=device)
    return values.to(getattr(torch, name))


def _difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    for got, wanted in zip(results, expected, strict=True):
        tolerance = _CANDIDATE_TOLERANCE.get(dtypes.name_of(got.dtype), 0)
        if why := checks.difference([got], [wanted], tolerance):
            return f"beside the default, {why}"
    return None


def candidates(folder: Path, offered: Sequence[Mapping[str, Any]], machine: Gpu) -> list[Any]:
    """Check each candidate against the first, which is the default, and time those that agree."""
    default = machine.load(folder / offered[0]["file"])
    specs = (*default.inputs, *default.outputs)
    if machine.emulated and any(math.prod(spec.shape) > _MOST_EMULATED for spec in specs):
        return []
    torch.manual_seed(0)
    inputs = [_random(spec, machine.device) for spec in default.inputs]
    expected = leaves(default.call_flat(inputs))
    reports: list[dict[str, Any]] = []
    clocks: dict[int, Call] = {}
    for number, candidate in enumerate(offered):
        try:
            exe = machine.load(folder / candidate["file"])
            outs = [checks.poisoned(y) for y in expected]
            exe.call_flat(inputs, exe.result_structure.unflatten(outs))
            if not (error := _difference(outs, expected)) and not machine.emulated:
                clocks[number] = machine.clock(functools.partial(exe.call_flat, inputs))
        except opreg.OpregError as failure:
            error = str(failure)
        reports.append({"knobs": candidate["knobs"], "ok": not error, "error": error})
    times = in_turns(clocks)
    return [report | {"seconds": times.get(k, [])} for k, report in enumerate(reports)]
