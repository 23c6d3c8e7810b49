"""The definitions behind the attention family."""

import math
from collections.abc import Callable
from typing import Any

import opreg
from examples.attention import attention
from examples.cross_entropy import cross_entropy
from opreg import dsl, ops

__all__ = ["attention"]


def _attend(q: Any, k: Any, v: Any, adjust: Callable[..., Any]) -> Any:
    (batch, heads, rows, depth), columns = q.shape, k.shape[2]
    d, t = dsl.reduce_axis(depth), dsl.reduce_axis(columns)
    dot = lambda b, h, i, j: dsl.sum(q[b, h, i, d] * k[b, h, j, d], axis=d) * depth**-0.5
    scores = dsl.compute((batch, heads, rows, columns), lambda *i: adjust(dot(*i), *i))
    peak = dsl.compute(q.shape[:3], lambda *i: dsl.max(scores[(*i, t)], axis=t))
    weights = dsl.compute(scores.shape, lambda *i: dsl.exp(scores[i] - peak[i[:3]]))
    total = dsl.compute(peak.shape, lambda *i: dsl.sum(weights[(*i, t)], axis=t))
    mix = lambda b, h, i, c: dsl.sum(weights[b, h, i, t] * v[b, h, t, c], axis=t) / total[b, h, i]
    return dsl.compute(q.shape, lambda *i: dsl.cast(mix(*i), q.dtype))


@opreg.register
def alibi_attention(q: Any, k: Any, v: Any) -> Any:
    """Causal attention whose scores fall off with distance, at a rate for each head."""
    slopes = dsl.compute(q.shape[1:2], lambda h: dsl.exp2(dsl.cast(h + 1, "float32") * -0.5))

    def adjust(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return dsl.where(j <= i, s + slopes[h] * dsl.cast(j - i, "float32"), -math.inf)

    return _attend(q, k, v, adjust)


@opreg.register
def document_attention(q: Any, k: Any, v: Any, ids: Any) -> Any:
    """Causal attention within each of several documents that share a sequence."""
    seen = lambda b, i, j: (j <= i) & (ids[b, i] == ids[b, j])
    return _attend(q, k, v, lambda s, b, h, i, j: dsl.where(seen(b, i, j), s, -math.inf))


def encoder(q: Any, k: Any, v: Any) -> Any:
    return ops.softmax(q @ k.mT * q.shape[3] ** -0.5) @ v


def linear_loss(x: Any, w: Any, labels: Any) -> Any:
    return cross_entropy(x @ w.mT, labels)


def nearest(x: Any, y: Any) -> Any:
    return ops.min(ops.sum((x[:, None] - y) ** 2, axis=2), axis=1)
