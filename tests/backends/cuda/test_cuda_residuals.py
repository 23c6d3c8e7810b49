"""What a backward pass may read of a forward pass whose maps a GPU has approximated."""

import pytest

import opreg
from opreg import Spec, Target, dsl
from opreg.api.dispatch import traced
from opreg.transforms.backward import operands_read
from opreg.transforms.decisions import Decisions
from opreg.transforms.saving import plan_saving


@opreg.register
def capped_statistics(q, k):
    d, t = dsl.reduce_axis(q.shape[1]), dsl.reduce_axis(k.shape[0])
    score = lambda i, j: dsl.tanh(dsl.sum(q[i, d] * k[j, d], axis=d))
    scores = dsl.compute((q.shape[0], k.shape[0]), score)
    peak = dsl.compute(q.shape[:1], lambda i: dsl.max(scores[i, t], axis=t))
    total = dsl.compute(peak.shape, lambda i: dsl.sum(dsl.exp(scores[i, t] - peak[i]), axis=t))
    smooth = dsl.compute(peak.shape, lambda i: dsl.log(total[i]) + peak[i])
    return smooth, dsl.compute(peak.shape, lambda i: peak[i] * 2)


@pytest.mark.parametrize(("given", "unread"), [([0], 0), ([0, 1], 1)])
def test_a_saved_max_shifts_a_softmax_but_is_never_searched_for(given, unread):
    target, q = Target("cuda", arch="sm_90", emulate=True), Spec((2048, 32), "float16")
    graph, _ = traced(capped_statistics, (q, q), target)
    forward = plan_saving(graph, target, [0, 1], given, Decisions()).applied(graph, target)
    residuals = set(range(4, 2 + len(forward.outputs)))
    assert len(residuals) == 2
    assert len(residuals - set(operands_read(forward, target, [0, 1], given))) == unread
