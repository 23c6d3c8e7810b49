"""Has other processes fill `torch.compile`'s disk cache, while this one runs the checks."""

import multiprocessing
import os
import time
from collections.abc import Sequence

from benchmarks.gpu import races
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.machines import Gpu

_MOST_WORKERS = 14


def _compile(name: str, kind: type[Gpu]) -> None:
    case, machine = CASES[name], kind()
    try:
        for peer in races.compiled_peers(case).values():
            peer(*case.data(machine.size, machine.device))
    finally:
        machine.tidy()


class Warming:
    """Compiles the peers of the cases `names`, in that order, until it is stopped."""

    def __init__(self, names: Sequence[str], machine: Gpu) -> None:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each worker would start a pool
        self._started = time.monotonic()
        cores = len(os.sched_getaffinity(0))
        workers = max(min(len(names), cores - 2, _MOST_WORKERS), 1)
        self._pool = multiprocessing.get_context("spawn").Pool(workers)
        self._jobs = {n: self._pool.apply_async(_compile, (n, type(machine))) for n in names}

    def stop(self, seconds: float = 0) -> set[str]:
        """End the workers, at the latest `seconds` after they began, and return the cases left."""
        for job in self._jobs.values():
            job.wait(max(self._started + seconds - time.monotonic(), 0))
        self._pool.terminate()
        self._pool.join()
        return {name for name, job in self._jobs.items() if not job.ready()}
