"""What a tuner's worker does on a GPU, here in this process and on the mock driver."""

import opreg
from opreg import Spec, ops
from opreg.tuning.job import Job, Place
from opreg.tuning.programs import Programs
from opreg.tuning.trials import Trials


def test_a_structure_is_checked_and_timed_kernel_by_kernel(mock):
    centred = lambda x: x - ops.sum(x, axis=1, keepdims=True)
    programs = Programs(Job(centred, (Spec((4, 32)),), opreg.Target("cuda")))
    apart = {"fuse": '"apart"'}
    trials = Trials(programs, lambda message: None)
    outcome = trials.serve("structure", Place(), apart, {})
    assert outcome.error is None
    assert (len(outcome.rival.kernels), len(outcome.profile.kernels)) == (1, 2)
    assert all(kernel.seconds > 0 for kernel in outcome.profile.kernels)
    final = trials.serve("final", Place(), [{}, apart], 1.0)
    assert final.error is None and all(final.rounds)
