"""A benchmark case at a GPU's sizes, and what the families in `cases/` build theirs from."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import opreg

Function = Callable[..., Any]


@attrs.frozen
class Case:
    """One computation, at the size that is timed and at one that the emulator can run.

    Attributes:
        inputs: Takes the extents, and returns random tensors on the default device.
        ours: The function for opreg, which only the builder calls.
        theirs: The same in PyTorch, which is timed as it is and under `torch.compile`.
        tolerance: The error allowed, relative to an element plus the result's root mean square.
        flops: For dense cases, takes the extents and counts the arithmetic.
        peers: More functions of the inputs to time, by name.
        compiled_peers: Gives those that run under `torch.compile`, which is slow to import.
        reference: Gives the expected results, where `theirs` in float64 would cost too much.
        compiles: False if `torch.compile` would take minutes, as it does to unroll a long loop.
        memory_bound: Whether it is held to the time of a copy of its inputs and results.
    """

    name: str
    inputs: Callable[..., list[Tensor]]
    full: tuple[int, ...]
    small: tuple[int, ...]
    ours: Function
    theirs: Function
    tolerance: float = 1e-5
    flops: Callable[..., int] | None = None
    peers: Mapping[str, Function] = attrs.field(factory=dict, kw_only=True)
    compiled_peers: Callable[[], Mapping[str, Function]] = attrs.field(default=dict, kw_only=True)
    reference: Function | None = attrs.field(default=None, kw_only=True)
    compiles: bool = attrs.field(default=True, kw_only=True)
    memory_bound: bool = attrs.field(kw_only=True)

    @memory_bound.default
    def _unless_dense(self) -> bool:
        return self.flops is None

    def data(self, size: str, device: str) -> list[Tensor]:
        """Return the seeded inputs at the `"full"` or the `"small"` size."""
        torch.manual_seed(0)
        with torch.device(device):
            return self.inputs(*getattr(self, size))

    def expected(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the results that opreg's are compared with."""
        return leaves((self.reference or widened(self.theirs))(*inputs))


def leaves(result: Any) -> list[Any]:
    """Return the arrays of a result, which may be nested in tuples and lists."""
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in leaves(part)]
    return [] if result is None else [result]


def widened(fn: Function, dtype: torch.dtype = torch.float64) -> Function:
    """Return `fn` on float inputs that have been cast to `dtype`."""
    return lambda *xs: fn(*[x.to(dtype) if x.is_floating_point() else x for x in xs])


def by_batch(fn: Function) -> Function:
    """Return `fn` on one index at a time of an axis that all inputs and results have first."""

    def joined(*xs: Tensor) -> list[Tensor]:
        parts = [leaves(fn(*own)) for own in zip(*[x.split(1) for x in xs], strict=True)]
        return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]

    return joined


def defined(module: str, name: str) -> Function:
    """Return an operator that is imported only when it is called."""
    return lambda *xs, **params: getattr(importlib.import_module(module), name)(*xs, **params)


def built_in(name: str, **params: Any) -> Function:
    return lambda *xs: getattr(opreg.ops, name)(*xs, **params)


def one(*shape: int) -> list[Tensor]:
    return [torch.randn(shape)]


def typed(case: Case, dtype: torch.dtype, tolerance: float) -> Case:
    """Return the case with its float inputs cast to `dtype`, which joins its name."""

    def inputs(*extents: int) -> list[Tensor]:
        return [x.to(dtype) if x.is_floating_point() else x for x in case.inputs(*extents)]

    name = f"{case.name}_{str(dtype).removeprefix('torch.')}"
    return attrs.evolve(case, name=name, inputs=inputs, tolerance=tolerance)


def pulled_back(fn: Function) -> Function:
    """Return the gradients of the float inputs of `fn`, given its result's cotangent last."""

    def gradients(*given: Tensor) -> Any:
        floats = [x for x in given[:-1] if x.is_floating_point()]

        def of_floats(*xs: Tensor) -> Any:
            swapped = iter(xs)
            (result,) = leaves(
                fn(*[next(swapped) if x.is_floating_point() else x for x in given[:-1]])
            )
            return result

        result, pull_back = torch.func.vjp(of_floats, *floats)[:2]
        return pull_back(given[-1].to(result.dtype))

    return gradients


def backward(forward: Case, tolerance: float | None = None, **changes: Any) -> Case:
    """Return the case of the gradients of the float inputs, given a cotangent as the last input.

    Each contender also runs as much of the forward pass as it needs. `changes` replace fields.
    """

    def inputs(*extents: int) -> list[Tensor]:
        xs = forward.inputs(*extents)
        with torch.device("meta"):
            result = forward.theirs(*[x.to("meta") for x in xs])
        return [*xs, torch.randn(result.shape).to(result.dtype)]

    def ours(*xs: Any) -> Any:
        return tuple(g for g in opreg.backprop(forward.ours)(*xs) if g is not None)

    flops, reference = forward.flops, forward.reference
    derive = lambda peers: {name: pulled_back(fn) for name, fn in peers.items()}
    derived: dict[str, Any] = {
        "name": f"{forward.name}_backward",
        "inputs": inputs,
        "ours": ours,
        "theirs": pulled_back(forward.theirs),
        "tolerance": tolerance or forward.tolerance,
        "flops": flops and (lambda *extents: 3 * flops(*extents)),
        "peers": derive(forward.peers),
        "compiled_peers": lambda: derive(forward.compiled_peers()),
        "reference": reference and widened(pulled_back(reference), torch.float32),
    }
    return attrs.evolve(forward, **derived | changes)
