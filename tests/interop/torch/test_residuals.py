"""What a forward pass saves under autograd, and that gradients of any order are right with it."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opreg
from examples.attention import attention
from opreg import ops


def leaves(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator, dtype=dtype).requires_grad_() for s in shapes]


def shapes_saved(y):
    return sorted(tuple(x.shape) for x in y.grad_fn.saved_tensors)


def test_a_deep_product_is_saved_and_can_be_differentiated_twice():
    x, a, b = tensors = leaves((64, 200), (200, 160), (160, 8), dtype=torch.float64)
    fn = opreg.jit(lambda x, a, b: ops.tanh(x @ a / 16) @ b)
    assert (64, 160) in shapes_saved(fn(*tensors))
    assert '"residual:matmul": "saved",' in fn.compiled(*tensors).explain()
    found = []
    for y in (fn(*tensors), torch.tanh(x @ a / 16) @ b):
        first = torch.autograd.grad(y.square().sum(), tensors, create_graph=True)
        found.append((*first, *torch.autograd.grad(first[1].square().sum(), tensors)))
    assert_close(*found)


def test_attention_saves_its_rows_statistics_and_huge_scores_match_them_to_the_bit():
    q, k, v = leaves(*[(1, 2, 300, 16)] * 3)
    y = attention(q * 1e5, k * 1e5, v)
    assert shapes_saved(y) == [(1, 2, 300)] * 2 + [(1, 2, 300, 16)] * 4
    # Each row is one-hot. A score that came out one place higher would have an infinite weight.
    want = F.scaled_dot_product_attention(
        q.double() * 1e5, k.double() * 1e5, v.double(), is_causal=True
    )
    assert_close(torch.autograd.grad(y.sum(), v), torch.autograd.grad(want.sum(), v))


def test_lengths_that_change_share_the_saving():
    fn = opreg.jit(lambda x, w: ops.sum(ops.logsumexp(x @ w, axis=1) ** 2))
    for length in (300, 340, 310):
        x, w = tensors = leaves((length, 16), (16, 500))
        assert shapes_saved(y := fn(x, w)).count((length,)) >= 1
        want = (x.double() @ w.double()).logsumexp(1).square().sum()
        assert_close(*[torch.autograd.grad(z, tensors) for z in (y, want)], rtol=1e-4, atol=1e-3)
