"""Reductions that stream the same tensor run as one kernel, and give what they do apart."""

import numpy as np
import torch
from numpy.testing import assert_allclose

import opreg
from opreg import Target, ops
from opreg.api.dispatch import compile_with
from opreg.compiler.options import Options


def readers_of_everything(exe, x):
    return sum(kernel.bytes_moved >= x.nbytes for kernel in exe.kernels)


def test_the_backward_pass_of_a_norm_fetches_its_data_once(rng):
    x, dy = rng.standard_normal((2, 8, 256, 520), "float32")
    weight, bias = rng.standard_normal((2, 520), "float32")
    exe = opreg.compile(opreg.backprop(ops.layer_norm), x, weight, bias, dy)
    assert readers_of_everything(exe, x) == 1
    tensors = [torch.tensor(a).double().requires_grad_() for a in (x, weight, bias)]
    torch.nn.functional.layer_norm(tensors[0], (520,), *tensors[1:]).backward(torch.tensor(dy))
    for got, tensor in zip(exe(x, weight, bias, dy), tensors, strict=True):
        assert_allclose(got, tensor.grad, rtol=0, atol=1e-5 * float(tensor.grad.abs().max()))


def test_sums_over_the_batch_share_the_pass_by_channels(rng):
    def by_groups(x, weight, bias):
        groups = ops.reshape(x, shape=(4, 16, -1))
        centred = groups - ops.mean(groups, axis=2, keepdims=True)
        return ops.reshape(centred, shape=x.shape) * weight + bias

    x, dy = rng.standard_normal((2, 4, 32, 8200), "float32")
    weight, bias = rng.standard_normal((2, 32, 1), "float32")
    exe = opreg.compile(opreg.backprop(by_groups), x, weight, bias, dy)
    assert readers_of_everything(exe, x) == 1
    centred = lambda a: a - a.reshape(4, 16, -1).mean(2, dtype=float).repeat(2, 1)[..., None]
    sums = [part.sum((0, 2), float)[:, None] for part in (dy * centred(x), dy)]
    for got, want in zip(exe(x, weight, bias, dy), (centred(dy * weight), *sums), strict=True):
        assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


def test_a_reduction_that_needs_all_of_another_waits_for_it(rng):
    def statistics(x):
        return ops.max(x, axis=1), ops.min(x, axis=1), ops.sum(x * ops.sum(x, axis=0), axis=1)

    x = rng.standard_normal((2048, 520), "float32")
    for choice, passes in (("shared", 2), ("own", 4)):
        exe = compile_with(statistics, [x], Target(), Options(decisions={"pass": choice}))
        assert readers_of_everything(exe, x) == passes
        for got, want in zip(exe(x), (x.max(1), x.min(1), x @ x.sum(0, dtype=float)), strict=True):
            assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())
