"""An executable against its expected results, in each way that a user may call it."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import opreg
from benchmarks.gpu.case import leaves
from benchmarks.gpu.machines import Gpu
from opreg.runtime import arrays, control

_STREAMED = ("side stream", "graph")
WAYS = ("plain", "again", "out=", "misaligned", *_STREAMED, "numpy", "cupy")
_REPEATS = 5


def tensor(x: Any) -> Tensor:
    """Return an array of any kind as a tensor."""
    if isinstance(x, np.ndarray) and x.dtype.name == "bfloat16":
        return torch.as_tensor(x.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(x)


def difference(actual: Sequence[Any], expected: Sequence[Tensor], tolerance: float) -> str | None:
    """Say how the results differ from those expected, if by more than `tolerance`."""
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        got = tensor(got).to(wanted.device)
        if got.shape != wanted.shape:
            return f"result {number} has shape {tuple(got.shape)}, not {tuple(wanted.shape)}"
        rtol, atol = 0.0, float(int(tolerance))
        got, wide = got.double(), wanted.double()
        if wanted.is_floating_point() and wanted.numel():
            finite = wide.nan_to_num(0.0, 0.0, 0.0)
            rtol, atol = tolerance, tolerance * float(finite.square().mean().sqrt())
        wrong = ~torch.isclose(got, wide, rtol, atol, equal_nan=True)
        if count := int(wrong.sum()):
            first = f"{float(got[wrong][0]):.9g} for {float(wide[wrong][0]):.9g}"
            return f"{count} of {wrong.numel()} in result {number} are wrong, first {first}"
    return None


def poisoned(x: Tensor, offset: int = 0) -> Tensor:
    """Return a tensor like `x` that holds no answer, `offset` elements past an aligned address."""
    poison = torch.nan if x.is_floating_point() else 113
    return x.new_full((x.numel() + offset,), poison)[offset:].view(x.shape)


class _Ways:
    """Calls an executable on tensors, with any numbers among its inputs left as they are."""

    def __init__(self, exe: opreg.Executable, given: Sequence[Any], machine: Gpu) -> None:
        self.exe, self.given, self.machine = exe, given, machine
        self.tensors = [x for x in given if isinstance(x, Tensor)]
        self.first = self.call(self.tensors)

    def call(self, tensors: Sequence[Any], out: Any = None) -> list[Any]:
        swapped = iter(tensors)
        flat = [next(swapped) if isinstance(x, Tensor) else x for x in self.given]
        return leaves(self.exe.call_flat(flat, out and self.exe.result_structure.unflatten(out)))

    def fill(self, targets: Sequence[Tensor]) -> list[Tensor]:
        return [target.copy_(x) for target, x in zip(targets, self.tensors, strict=True)]

    def plain(self) -> list[Any]:
        return self.first

    def again(self) -> list[Any]:
        """Take the shortcuts and the graphs that only a repeated call gets."""
        for _ in range(_REPEATS):
            results = leaves(self.exe(*self.exe.argument_structure.unflatten(self.given)))
            copies = [y.clone() for y in results]
            for y in results:
                y.copy_(poisoned(y))
            del results, y  # so that the next may be at the same addresses
        return copies

    def out(self) -> list[Any]:
        return self.call(self.tensors, [poisoned(y) for y in self.first])

    def misaligned(self) -> list[Any]:
        shifted = self.fill([poisoned(x, 1) for x in self.tensors])
        return self.call(shifted, [poisoned(y, 1) for y in self.first])

    def side_stream(self) -> list[Any]:
        late = [poisoned(x) for x in self.tensors]
        with self.machine.side_stream():
            return self.call(self.fill(late))

    def graph(self) -> Any:
        late = [poisoned(x) for x in self.tensors]
        replay = self.machine.captured(lambda: self.call(late))
        self.fill(late)
        return replay()

    def numpy(self) -> list[Any]:
        return self.call([arrays.to_numpy(x.cpu()) for x in self.tensors])

    def cupy(self) -> list[Any]:
        import cupy

        results = self.call([cupy.from_dlpack(x) for x in self.tensors])
        return [torch.from_dlpack(y) for y in results]


def waits(exe: opreg.Executable) -> bool:
    """Say whether a call waits for the device, so that no CUDA graph can capture it."""
    return any(loop.reads for loop in control.loops_in(exe.program.order))


def _possible(way: str, exe: opreg.Executable, machine: Gpu) -> bool:
    if way == "cupy":
        halves = any(spec.dtype == "bfloat16" for spec in (*exe.inputs, *exe.outputs))
        return not (machine.emulated or halves) and importlib.util.find_spec("cupy") is not None
    if way == "again":
        return not machine.emulated
    return way != "graph" or not waits(exe)


def check(
    exe: opreg.Executable,
    inputs: Sequence[Any],
    expected: Sequence[Tensor],
    tolerance: float,
    machine: Gpu,
    ways: Sequence[str] = WAYS,
) -> dict[str, Any]:
    """Return the ways of calling that `passed`, what went wrong in others, and what is open."""
    given = [machine.put(x) if isinstance(x, Tensor) else x for x in inputs]
    calls = _Ways(exe, given, machine)
    found = {
        way: difference(getattr(calls, way.strip("=").replace(" ", "_"))(), expected, tolerance)
        for way in ways
        if _possible(way, exe, machine)
    }
    features = {feature for k in exe.kernels if k.cuda for feature in k.cuda.unverified}
    unverified = [*_STREAMED, *sorted(features)] if machine.emulated else []
    return {
        "passed": [way for way, why in found.items() if not why and way not in unverified],
        "errors": [f"{way}: {why}" for way, why in found.items() if why],
        "not_verified": unverified,
    }
