"""Sorting, reducers, recurrences and experts."""

import torch
from torch import Tensor

from benchmarks.gpu.case import Case, built_in, defined, one, typed

_OWN = "benchmarks.gpu.cases._loops"


def gated_sum(x: Tensor, gate: Tensor) -> Tensor:
    totals = [x[:, 0]]
    for term, share in zip(x.unbind(1)[1:], gate.unbind(1)[1:], strict=True):
        totals.append(torch.addcmul(term, share, totals[-1]))
    return torch.stack(totals, 1)


def viterbi(emitted: Tensor, moves: Tensor) -> Tensor:
    best = emitted[0]
    for scores in emitted[1:]:
        best = scores + (best[:, :, None] + moves).amax(1)
    return best


def routed(tokens: int, count: int, width: int) -> list[Tensor]:
    weights = torch.randn(count, width, width) / width**0.5
    return [torch.randn(tokens, width), weights, torch.randint(count, (tokens,))]


def all_experts(x: Tensor, weights: Tensor, expert: Tensor) -> Tensor:
    """Without a trip to the host for the sizes of the groups, each expert takes every row."""
    return (x @ weights)[expert, torch.arange(len(x), device=x.device)]


def ordering(name: str, full: tuple[int, ...], small: tuple[int, ...]) -> Case:
    theirs = lambda x: x.argsort(stable=True)
    return Case(name, one, full, small, built_in("argsort"), theirs, 0, memory_bound=False)


CASES = [
    Case(
        "top_k",
        one,
        (256, 32000),
        (2, 60),
        lambda x: built_in("top_k", k=8)(x)[0],
        lambda x: x.topk(8).values,
    ),
    ordering("argsort_rows", (2048, 4096), (3, 40)),
    Case(
        "welford",
        one,
        (16384, 4096),
        (3, 600),
        defined("benchmarks.suites.loops", "welford"),
        lambda x: torch.var_mean(x, 1, correction=0),
    ),
    typed(
        Case(
            "experts",
            routed,
            (16384, 8, 1024),
            (100, 3, 64),
            defined("benchmarks.dense_operators", "experts"),
            all_experts,
            flops=lambda tokens, _, width: 2 * tokens * width**2,
        ),
        torch.bfloat16,
        8e-3,
    ),
    Case(
        "gated_sum",
        lambda *shape: [torch.randn(shape), torch.rand(shape)],
        (32, 512, 2048),
        (2, 40, 9),
        defined(_OWN, "gated_sum"),
        gated_sum,
        compiles=False,
    ),
    Case(
        "viterbi",
        lambda steps, batch, states: [
            torch.randn(steps, batch, states),
            torch.randn(states, states),
        ],
        (256, 64, 128),
        (9, 3, 20),
        defined(_OWN, "viterbi"),
        viterbi,
        compiles=False,
        memory_bound=False,
    ),
    ordering("argsort_long_rows", (64, 32000), (2, 100)),
]
