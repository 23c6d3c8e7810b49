import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import Spec, ops


def softmax(x):
    e = ops.exp(x * 1.7 - ops.max(x * 1.7, axis=-1, keepdims=True))
    return e / ops.sum(e, axis=-1, keepdims=True)


@pytest.mark.parametrize("rows", [8, 4096, "n"])
def test_an_experts_kernel_is_one_kernel(rows):
    x, row = Spec((rows, 1024)), Spec((1024,))
    assert len(opreg.compile(lambda x, b, r: ops.gelu(x + b) + r, x, row, x).kernels) == 1
    assert len(opreg.compile(softmax, x).kernels) == 1
    assert len(opreg.compile(lambda x: ops.sqrt(ops.sum(x * x, axis=1)) + 1, x).kernels) == 1


def test_a_fused_softmax_survives_huge_values(rng):
    x = rng.standard_normal((4, 50), np.float32) * 1e30
    assert_array_equal(opreg.jit(softmax)(x), x == x.max(1, keepdims=True))


def test_expensive_work_is_not_repeated_but_an_epilogue_joins_a_contraction():
    exe = opreg.compile(lambda a, b: ops.relu(ops.exp(a) @ b + 1), *[Spec((256, 256))] * 2)
    (product,) = [k for k in exe.kernels if k.rule == "contraction"]
    assert {"add", "relu"} <= set(product.operators) and "exp" not in product.operators


def test_half_precision_rounds_between_operators_even_when_fused():
    x = np.array([1, 3e4], "float16")
    assert_array_equal(opreg.jit(lambda x: (x + 4096) - 4096)(x), (x + 4096) - 4096, strict=True)


def test_elementwise_kernels_serve_every_size():
    sizes = [(n,) for n in range(1, 150)] + [(n, n + 1, 2) for n in range(1, 20)]
    kernels = {opreg.compile(ops.tanh, Spec(shape)).program.steps[0].code.data for shape in sizes}
    assert len(kernels) <= 3


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(600):
            x = (x ^ 5) + 3
        return x

    x = np.arange(40, dtype="int32")
    assert_array_equal(opreg.jit(chain)(x), chain(x))


@pytest.mark.parametrize(
    "twice",
    [lambda x: x * 0.5 + abs(x) * 0.25, lambda x: (x[1:] + x[:-1]) / 2, lambda x: x - x.T / 3],
)
def test_fifty_levels_of_reuse_do_not_blow_up(twice, rng):
    def deep(x):
        for _ in range(50):
            x = twice(x)
        return x

    x = rng.standard_normal((60, 60))
    assert_allclose(opreg.jit(deep)(x), deep(x), 1e-7)


def test_equal_scans_of_different_operators_run_once():
    twin, x = opreg.register(ops.cumsum.compute, attrs=ops.cumsum.attrs, name="twin"), np.arange(9)
    exe = opreg.compile(lambda x: ops.cumsum(x) * twin(x) - twin(x, reverse=True), x)
    assert_array_equal(exe(x), x.cumsum() ** 2 - x[::-1].cumsum()[::-1])
    assert (
        sum(stage in ("cumsum", "cumsum.2") for kernel in exe.kernels for stage in kernel.stages)
        == 2
    )
