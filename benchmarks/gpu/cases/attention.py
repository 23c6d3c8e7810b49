"""Attention and its relatives. `torch.compile` gets the plain maths; fused kernels are peers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.case import Case, Function, backward, by_batch, defined, typed, widened

_WINDOW, _CAP, _DOCUMENT = 512, 30.0, 700
# A weight is rounded to a half. The first rows of a causal result mix a few values, and so err by
# a half's last place of those, which are many times the result's root mean square.
_TOLERANCE = {torch.bfloat16: 1e-1, torch.float16: 1.25e-2, torch.float32: 1e-4}

_ours = functools.partial(defined, "benchmarks.gpu.cases._attention")
_sdpa = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)


def _heads(batch: int, heads: int, groups: int, length: int, depth: int) -> list[Tensor]:
    return [torch.randn(batch, n, length, depth) for n in (heads, groups, groups)]


def _plain(adjust: Function) -> Function:
    """Return attention whose scores are `adjust(scores, distance, *more)`."""

    def attend(q: Tensor, k: Tensor, v: Tensor, *more: Tensor) -> Tensor:
        grouped = q.unflatten(1, (k.shape[1], -1)).flatten(2, 3)
        scores = (grouped @ k.mT * q.shape[3] ** -0.5).view(*q.shape[:3], -1)
        i, j = (torch.arange(n, device=q.device) for n in scores.shape[2:])
        weights = adjust(scores, i[:, None] - j, *more).softmax(-1).to(v.dtype)
        return (weights.view(*grouped.shape[:3], -1) @ v).view(q.shape)

    return attend


def _causal(scores: Tensor, distance: Tensor) -> Tensor:
    return scores.masked_fill(distance < 0, -math.inf)


def _alibi(scores: Tensor, distance: Tensor) -> Tensor:
    slopes = torch.exp2(torch.arange(1, scores.shape[1] + 1, device=scores.device) * -0.5)
    return _causal(scores - slopes[:, None, None] * distance, distance)


def _within_documents(scores: Tensor, distance: Tensor, ids: Tensor) -> Tensor:
    apart = ids[:, None, :, None] != ids[:, None, None]
    return _causal(scores.masked_fill(apart, -math.inf), distance)


def _flex(reach: float, score_mod: Function | None = None) -> dict[str, Function]:
    """Return FlexAttention over the latest `reach` keys. Making its mask is not timed."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    @torch.compiler.disable
    @functools.cache
    def blocks(length: int, device: Any) -> Any:
        seen = lambda b, h, i, j: (j <= i) & (i - j < reach)
        return create_block_mask(seen, None, None, length, length, device)

    return {
        "flex": lambda q, k, v: flex_attention(q, k, v, score_mod, blocks(q.shape[2], q.device))
    }


def _attention(
    name: str,
    ours: Function,
    adjust: Function,
    full: tuple[int, ...] = (4, 16, 16, 4096, 128),
    seen: Callable[[int], float] = lambda length: length / 2,
    dtype: torch.dtype = torch.bfloat16,
    inputs: Callable[..., list[Tensor]] = _heads,
    **more: Any,
) -> Case:
    def flops(batch: int, heads: int, groups: int, length: int, depth: int) -> int:
        return int(4 * batch * heads * length * seen(length) * depth)

    small, theirs = (1, 2, 2 * full[2] // full[1] or 1, 72, 16), _plain(adjust)
    wide = torch.float64 if dtype == torch.float32 else torch.float32
    case = Case(name, inputs, full, small, ours, theirs, flops=flops, **more)
    case = attrs.evolve(case, reference=by_batch(widened(theirs, wide)))
    return typed(case, dtype, _TOLERANCE[dtype])


def _with_documents(batch: int, heads: int, groups: int, length: int, depth: int) -> list[Tensor]:
    ids = (torch.rand(batch, length) < 1 / _DOCUMENT).cumsum(1).int()
    return [*_heads(batch, heads, groups, length, depth), ids]


def _cache(batch: int, heads: int, groups: int, length: int, depth: int) -> list[Tensor]:
    return [torch.randn(batch, heads, 1, depth), *_heads(batch, 1, groups, length, depth)[1:]]


def _vocabulary(tokens: int, width: int, words: int) -> list[Tensor]:
    w = torch.randn(words, width) / width**0.5
    return [torch.randn(tokens, width), w, torch.randint(words, (tokens,))]


_causal_case = functools.partial(
    _attention,
    ours=_ours("attention"),
    adjust=_causal,
    peers={"sdpa": functools.partial(_sdpa, is_causal=True)},
)
_unmasked = functools.partial(_attention, adjust=lambda s, distance: s, peers={"sdpa": _sdpa})
_GROUPED = _causal_case("grouped_causal", full=(4, 32, 8, 2048, 64))
_SINGLE = _causal_case("causal", full=(2, 16, 16, 2048, 64), dtype=torch.float32)

CASES = [
    _causal_case("causal"),
    backward(_GROUPED),
    _attention(
        "capped",
        functools.partial(_ours("attention"), cap=_CAP),
        lambda s, distance: _causal(_CAP * torch.tanh(s / _CAP), distance),
        compiled_peers=lambda: _flex(math.inf, lambda s, *_: _CAP * torch.tanh(s / _CAP)),
    ),
    attrs.evolve(
        _unmasked("decode", _ours("attention"), full=(8, 32, 8, 8192, 128), inputs=_cache),
        flops=None,
        memory_bound=True,
    ),
    _SINGLE,
    _unmasked(
        "encoder", _ours("encoder"), full=(32, 12, 12, 512, 64), seen=float, dtype=torch.float16
    ),
    _attention(
        "window",
        functools.partial(_ours("attention"), window=_WINDOW),
        lambda s, distance: _causal(s.masked_fill(distance >= _WINDOW, -math.inf), distance),
        seen=lambda length: min(_WINDOW, length),
        compiled_peers=lambda: _flex(_WINDOW),
    ),
    _GROUPED,
    _attention("alibi", _ours("alibi_attention"), _alibi),
    _attention(
        "documents",
        _ours("document_attention"),
        _within_documents,
        seen=lambda length: min(_DOCUMENT, length / 2),
        inputs=_with_documents,
    ),
    typed(
        Case(
            "linear_loss",
            _vocabulary,
            (8192, 512, 32768),
            (72, 32, 200),
            _ours("linear_loss"),
            lambda x, w, labels: F.cross_entropy(x @ w.mT, labels),
            flops=lambda tokens, width, words: 2 * tokens * width * words,
        ),
        torch.bfloat16,
        8e-3,
    ),
    Case(
        "nearest",
        lambda m, n, depth: [torch.randn(m, depth), torch.randn(n, depth)],
        (8192, 8192, 16),
        (72, 200, 16),
        _ours("nearest"),
        lambda x, y: ((x[:, None] - y) ** 2).sum(2).amin(1),
        flops=lambda m, n, depth: 3 * m * n * depth,
        peers={"cdist": lambda x, y: torch.cdist(x, y).amin(1) ** 2},
    ),
    backward(_SINGLE),
]
