"""What the shipped records cover: the benchmark cases, and shapes from common models."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from benchmarks import suites
from benchmarks.case import Case, normal
from opreg import Executable, ops
from opreg.timing import side_by_side

Problem = tuple[Callable[..., Any], Sequence[np.ndarray]]

# Rows, depth and columns in MiniLM and in BERT-base, at 128 tokens.
_PROJECTIONS = [(128, k, n) for d in (384, 768) for k, n in ((d, d), (d, 4 * d), (4 * d, d))]
# Channels, filters, side and window in ResNet-18 and ResNet-50.
_CONVOLUTIONS = [(128, 128, 28, 3), (256, 256, 14, 3), (512, 512, 7, 3)]
_CONVOLUTIONS += [(64, 256, 56, 1), (1024, 256, 14, 1)]
_LONG = 14  # a window or a side that is shorter stays as it is in a nearby shape


@attrs.frozen
class Workload:
    """A maker of a function and its inputs, and its `share` of the time for tuning.

    `nearby` makes the same at another shape, which its records would serve too.
    """

    name: str
    share: float
    make: Callable[[], Problem]
    nearby: Callable[[], Problem]


def _case(case: Case, size: str) -> Problem:
    problem = case.at(size)
    fixed = {**problem.constants, **problem.params}
    return lambda *xs: case.opreg(*xs, **fixed), list(problem.inputs.values())


def _projection(rows: int, depth: int, columns: int) -> Problem:
    rng = np.random.default_rng(0)
    weight = normal(rng, depth, columns)
    return lambda x: x @ weight, [normal(rng, rows, depth)]


def _convolution(channels: int, filters: int, side: int, window: int) -> Problem:
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 1, channels, side, side), normal(rng, filters, channels, window, window)
    return lambda x: ops.conv(x, weight, padding=window // 2), [x]


def _all(sizes: Sequence[str]) -> Iterator[Workload]:
    for suite, cases in suites.load().items():
        for case, size in ((case, size) for case in cases if case.traced for size in sizes):
            share = 14 if suite == "models" else 2.5 if case.flops else 1
            name = f"{suite}/{case.name}/{size}"
            make, nearby = (functools.partial(_case, case, at) for at in (size, "awkward"))
            yield Workload(name, share, make, nearby)
    makers: list[tuple[str, Callable[..., Problem], Sequence[tuple[int, ...]]]]
    makers = [("matmul", _projection, _PROJECTIONS), ("conv", _convolution, _CONVOLUTIONS)]
    for kind, maker, shapes in makers:
        for shape in shapes:
            name = f"shapes/{kind}/{'x'.join(map(str, shape))}"
            other = [n - 3 if n >= _LONG else n for n in shape]
            yield Workload(name, 1, *(functools.partial(maker, *at) for at in (shape, other)))


def named(parts: Sequence[str], sizes: Sequence[str]) -> list[Workload]:
    """Return the workloads whose names contain one of `parts`, or all if there are none."""
    return [each for each in _all(sizes) if any(part in each.name for part in parts or [""])]


def is_tuned(executable: Executable) -> bool:
    return any(decision.source == "tuned" for decision in executable.decisions)


def timed(
    executables: Mapping[str, Executable], inputs: Sequence[np.ndarray], seconds: float
) -> dict[str, float]:
    """Time builds of one function side by side, on the same inputs and outputs."""
    out = next(iter(executables.values()))(*inputs)
    calls = {name: functools.partial(run, *inputs, out=out) for name, run in executables.items()}
    return side_by_side(calls, min(seconds, 4), rounds=9)
