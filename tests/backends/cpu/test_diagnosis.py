"""`explain()` gives each kernel's bound, and names what keeps the kernel from it."""

import pytest

import opreg
from opreg import Spec, Target, dsl, ops
from opreg.runtime import bound

V3 = Target(cpu="x86-64-v3")  # 32 bytes to a vector, and caches of 1 and 32 MiB
IMAGE = Spec((1024, 1024), "uint8")


def test_a_map_is_bound_by_its_bytes_and_a_product_by_its_multiply_adds():
    executable = opreg.compile(ops.relu, Spec((1 << 20,)), target=V3)
    assert executable.kernels[0].bound[0] == pytest.approx((8 << 20) / bound.LAST_CACHE)
    assert " by memory (" in executable.explain() and "slow" not in executable.explain()
    executable = opreg.compile(ops.matmul, Spec((256, 256)), Spec((256, 256)), target=V3)
    assert executable.kernels[-1].bound[1] == pytest.approx(256**3 / 8 / bound.INSTRUCTIONS, 0.05)
    assert " by arithmetic (" in executable.explain()


def test_a_few_rows_of_a_large_table_count_only_as_those_rows():
    executable = opreg.compile(ops.take, Spec((1 << 16, 64)), Spec((8,), "int64"), target=V3)
    assert executable.kernels[0].bound[0] < 1e-6


def scaled(x, dtype):
    return dsl.compute(x.shape, lambda i, j: dsl.cast(dsl.cast(x[i, j], dtype) * 0.3, "uint8"))


def counted(x):
    zeros = dsl.compute((256,), lambda _: dsl.const(0, "int32"))
    return dsl.scatter(zeros, x.shape, lambda i, j: (x[i, j],), lambda i, j: 1)


def crossed(x):
    roots = dsl.compute(x.shape, lambda i, j: dsl.exp(dsl.cast(x[i, j], "float32")), name="roots")
    return dsl.compute(x.shape, lambda i, j: roots[i, j] + roots[1023 - i, 1023 - j])


SLOW = {
    "a gather reads 'x'": lambda x: dsl.compute(x.shape, lambda i, j: x[x[i, j], j]),
    "a scalar loop": counted,
    "computes in float64": lambda x: scaled(x, "float64"),
    "stores 'roots', of 4.0 MiB": crossed,
}
FAST = {
    "float32": lambda x: scaled(x, "float32"),
    "stride": lambda x: dsl.compute((512, 512), lambda i, j: x[2 * i, dsl.maximum(2 * j - 1, 0)]),
}


@pytest.mark.parametrize("name", [*SLOW, *FAST])
def test_each_cause_is_named_just_where_it_holds(name):
    text = opreg.compile(opreg.register((SLOW | FAST)[name], name="f"), IMAGE, target=V3).explain()
    assert [cause for cause in SLOW if cause in text] == [name] * (name in SLOW)
    assert ("  slow " in text) == (name in SLOW)


def test_the_bound_leaves_out_the_terms_that_a_border_masks():
    @opreg.register
    def lower_sums(x):
        k = dsl.reduce_axis(x.shape[1])
        return dsl.compute(x.shape[:1], lambda i: dsl.sum(dsl.where(k < i, x[i, k], 0), axis=k))

    spec = opreg.Spec((200, 200))
    half, whole = (opreg.compile(fn, spec).kernels[0] for fn in (lower_sums, ops.sum.bind(axis=1)))
    assert half.bound[1] == pytest.approx(whole.bound[1] / 2, rel=0.02)
