"""Users' `schedule("cuda")` hooks: TVM's primitives, with barriers and reductions filled in."""

import re

import numpy as np
import pytest

import opreg
from examples.hand_scheduled import pixel_norm
from opreg import ScheduleError, Spec, Target, dsl, ir, schedules
from opreg.backends.cuda import barriers
from opreg.backends.cuda.grids import Grid
from opreg.ir.loops import Barrier, Loop


def scheduled(compute, hook):
    op = opreg.register(compute, name=compute.__name__)
    op.schedule("cuda")(hook)
    return op


def bind(s, loop, threads):
    blocks, inner = s.tir.split(loop, [None, threads])
    s.tir.bind(blocks, "blockIdx.x")
    s.tir.bind(inner, "threadIdx.x")
    return blocks, inner


def row_sums(x):
    k = dsl.reduce_axis(x.shape[1])
    twice = dsl.compute(x.shape, lambda i, j: 2 * x[i, j], name="twice")
    return dsl.compute(x.shape[:1], lambda i: dsl.sum(twice[i, k], axis=k), name="total")


def nothing(s):
    pass


def two_launches(s):
    bind(s, s.tir.fuse(*schedules.loops(s, "twice")), 64)
    bind(s, schedules.loops(s, "total")[0], 32)


def virtual_threads(s):
    s.tir.compute_inline(s.stage("twice"))
    nest = s.tir.split(schedules.loops(s, "total")[0], [None, 2, 4])
    for loop, tag in zip(nest, ("blockIdx.x", "vthread.x", "threadIdx.x"), strict=True):
        s.tir.bind(loop, tag)


def team_of(threads):
    def across_threads(s):
        s.tir.compute_inline(s.stage("twice"))
        rows, columns = schedules.loops(s, "total")
        steps, member = s.tir.split(columns, [None, threads])
        blocks, row = s.tir.split(rows, [None, 2])
        s.tir.reorder(member, steps)
        for loop, tag in [(blocks, "blockIdx.y"), (row, "threadIdx.y"), (member, "threadIdx.x")]:
            s.tir.bind(loop, tag)

    return across_threads


def row_in(scope):
    def staged_row(s):
        rows, _ = schedules.loops(s, "total")
        s.tir.compute_at(s.stage("twice"), rows)
        s.tir.set_scope(s.stage("twice"), 0, scope)
        s.tir.bind(rows, "blockIdx.x")
        for name in ("twice", "total"):
            s.tir.bind(s.tir.split(schedules.loops(s, name)[-1], [None, 64])[1], "threadIdx.x")

    return staged_row


DYNAMIC = [nothing, two_launches, virtual_threads, team_of(64), team_of(24), row_in("global")]


@pytest.mark.parametrize(
    ("hook", "shape"),
    [(hook, (11, 150)) for hook in (*DYNAMIC, team_of(8), row_in("shared"), row_in("local"))]
    + [(hook, ("rows", "columns")) for hook in DYNAMIC],
)
def test_row_sums(hook, shape, emulated, rng):
    x = rng.integers(-9, 9, (11, 150)).astype("float32")
    executable = emulated(scheduled(row_sums, hook), Spec(shape, "float32"), cubin=True)
    assert [kernel.rule for kernel in executable.kernels] == ["own schedule"]
    np.testing.assert_array_equal(executable(x), 2 * x.sum(1))


def product(a, b):
    k, shape = dsl.reduce_axis(a.shape[1]), (a.shape[0], b.shape[1])
    return dsl.compute(shape, lambda i, j: dsl.sum(a[i, k] * b[k, j], axis=k), name="c")


def shared_tiles(s, depth=8):
    c = s.stage("c")
    result = s.tir.cache_write(c, 0, "local")
    i, j, k = schedules.loops(s, c)
    (bi, ti, ri), (bj, tj, rj) = (s.tir.split(loop, [None, 8, 2]) for loop in (i, j))
    slices, k = s.tir.split(k, [None, depth])
    s.tir.reorder(bi, bj, ti, tj, slices, k, ri, rj)
    s.tir.reverse_compute_at(result, tj)
    tags = ("blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x")
    for loop, tag in zip((bi, bj, ti, tj), tags, strict=True):
        s.tir.bind(loop, tag)
    for operand in (0, 1):
        tile = s.tir.cache_read(c, operand, "shared")
        s.tir.compute_at(tile, slices)
        _, y, x = s.tir.split(s.tir.fuse(*schedules.loops(s, tile)[-2:]), [None, 8, 8])
        s.tir.bind(y, "threadIdx.y")
        s.tir.bind(x, "threadIdx.x")


@pytest.mark.parametrize(("m", "k", "n"), [(32, 16, 32), (19, 21, 35)])
def test_tiles_in_shared_memory_get_their_barriers(m, k, n, emulated, rng):
    a, b = (rng.integers(-9, 9, shape).astype("float32") for shape in [(m, k), (k, n)])
    executable = emulated(scheduled(product, shared_tiles), a, b, cubin=True)
    np.testing.assert_array_equal(executable(a, b), a @ b)
    assert executable.program.steps[0].launches[0].shared_bytes == 2 * 16 * 8 * 4


def doubled(x):
    return dsl.compute(x.shape, lambda i: 2 * x[i], name="y")


@pytest.mark.parametrize("extent", [1024, 1027, "n"])
def test_vectorize_gives_packs(extent, emulated):
    def packs(s):
        outer, lanes = s.tir.split(schedules.loops(s, "y")[0], [None, 4])
        bind(s, outer, 64)
        schedules.vectorize(s, lanes)

    x = np.arange(1027 if extent == "n" else extent, dtype="float32")
    executable = emulated(scheduled(doubled, packs), Spec([extent], "float32"))
    np.testing.assert_array_equal(executable(x), 2 * x)
    assert re.search(r"ld\.global\.nc\.(v4\.[bfu]32|v2\.[bu]64)", executable.source("ptx"))


def test_bound_scatters_are_atomic_and_scans_stay_in_order(emulated, rng):
    def counted(x, index):
        sums = dsl.scan(x.shape, 1, lambda *_: 0, lambda last, *i: last + x[i], name="sums")
        zeros = dsl.compute((5,), lambda _: dsl.const(0, "int32"))
        last = x.shape[1] - 1
        return dsl.scatter(
            zeros, index.shape, lambda i: (index[i],), lambda i: sums[i, last], name="bins"
        )

    def by_row(s):
        for name in ("sums", "bins"):
            bind(s, schedules.loops(s, name)[0], 32)

    x, index = rng.integers(0, 9, (70, 6), "int32"), rng.integers(0, 7, 70)
    executable = emulated(scheduled(counted, by_row), x, index, cubin=True)
    assert executable(x, index).tolist() == np.bincount(index, x.sum(1))[:5].tolist()
    assert "atom" in executable.source("ptx") or "red." in executable.source("ptx")


@pytest.mark.parametrize("knobs", [{}, {"pixels": 32, "team": 1}, {"pixels": 128, "team": 8}])
@pytest.mark.parametrize("shape", [(2, 13, 5, 37), ("n", "c", "h", "w")])
def test_the_example_with_its_knobs(shape, knobs, emulated, rng):
    x = rng.standard_normal((2, 13, 5, 37), "float32")
    executable = emulated(pixel_norm, Spec(shape, "float32"), cubin=True, **knobs)
    (kernel,) = executable.kernels
    assert kernel.rule == "own schedule" and len(kernel.cuda.step.launches) == 1
    assert kernel.cuda.step.launches[0].block == (kernel.knobs["pixels"], kernel.knobs["team"], 1)
    expected = x / np.sqrt((x.astype("float64") ** 2).mean(1, keepdims=True))
    np.testing.assert_allclose(executable(x), expected, 1e-6)


def rows_fused_with_columns(s):
    s.tir.compute_inline(s.stage("twice"))
    rows, columns = schedules.loops(s, "total")
    blocks, row = s.tir.split(rows, [None, 2])
    s.tir.bind(blocks, "blockIdx.x")
    s.tir.bind(s.tir.fuse(row, columns), "threadIdx.x")


def threads_within_threads(s):
    _, row = bind(s, schedules.loops(s, "total")[0], 4)
    s.tir.compute_at(s.stage("twice"), row)
    s.tir.bind(schedules.loops(s, "twice")[-1], "threadIdx.x")


def blocks_side_by_side(s):
    outer, row = s.tir.split(schedules.loops(s, "total")[0], [None, 4])
    s.tir.compute_at(s.stage("twice"), outer)
    for loop in (row, schedules.loops(s, "twice")[-1]):
        s.tir.bind(loop, "blockIdx.x")


def whole_loop_to(tag):
    return lambda s: s.tir.bind(schedules.loops(s, "y")[0], tag)


@pytest.mark.parametrize(
    ("compute", "hook", "shapes", "message"),
    [
        (doubled, whole_loop_to("threadIdx.x"), [(2048,)], r"\(2048, 1, 1\) threads .* split the"),
        (doubled, whole_loop_to("threadIdx.z"), [(128,)], "64 along z"),
        (doubled, whole_loop_to("threadIdx.x"), [("n",)], "dynamic extent; split it first"),
        (doubled, whole_loop_to("warp"), [(8,)], "warp"),
        (row_sums, row_in("shared"), [(4, 60000)], "240,256 bytes of shared memory.*smaller"),
        (row_sums, row_in("shared"), [(4, "n")], "needs a size that is not dynamic"),
        (row_sums, rows_fused_with_columns, [(8, 4)], "would update one element .* at once; bind"),
        (row_sums, threads_within_threads, [(8, 4)], "inside another .* leave the inner loop"),
        (row_sums, blocks_side_by_side, [(8, 4)], "blocks cannot wait .* compute it inside"),
    ],
)
def test_limits_and_races_are_errors_that_say_what_to_do(compute, hook, shapes, message):
    op, specs = scheduled(compute, hook), [Spec(shape, "float32") for shape in shapes]
    with pytest.raises(ScheduleError, match=f"{op.name}: .*{message}"):
        opreg.compile(op, *specs, target=Target("cuda", arch="sm_90"))


def test_a_barrier_that_some_threads_would_miss_is_refused():
    thread, step = ir.axis(64), ir.axis(64)
    barriers.check_uniform(Grid((Loop(step, ir.ZERO, ir.const(64), (Barrier(),)),), (thread,)))
    with pytest.raises(ScheduleError, match="whose length differs"):
        barriers.check_uniform(Grid((Loop(step, ir.ZERO, thread, (Barrier(),)),), (thread,)))


def test_a_hook_that_declines_leaves_the_operator_to_the_rules(emulated):
    op = scheduled(doubled, lambda s: s.decline("too small"))
    (kernel,) = emulated(op, Spec((8,), "float32")).kernels
    assert kernel.rule == "elementwise" and kernel.declined["own schedule"] == "too small"
