"""`tune`."""

from __future__ import annotations

import math
import numbers
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import optree

from opreg import records
from opreg.api import pins
from opreg.api.dispatch import name_of, pins_of
from opreg.api.pins import Pins
from opreg.errors import AttrError, blaming
from opreg.extras import need
from opreg.records import files, library
from opreg.runtime import arrays
from opreg.spec import Spec
from opreg.target import Target, to_target
from opreg.tuning import pools
from opreg.tuning.campaign import Budget
from opreg.tuning.job import Job, TuningError
from opreg.tuning.progress import shown
from opreg.tuning.report import TuningReport
from opreg.tuning.session import Session

_LONGEST_TIMEOUT = 100_000


def tune(
    fn: Callable[..., Any],
    *specs: Any,
    target: Target | str | None = None,
    trials: int | None = 64,
    seconds: float | None = None,
    log: str | os.PathLike[str] = "tuning.jsonl",
    logs: records.Logs = None,
    ray: str | None = None,
    timeout: float = 10.0,
    seed: int = 0,
    progress: bool = True,
    decisions: Pins = None,
) -> TuningReport:
    """Search a function's structure and its kernels' knobs, and add what is found to a log.

    Args:
        fn: An `Op`, a function of values, or a gradient such as `opreg.backprop(op)`.
        specs: A `Spec` or an example for each argument. Give examples where values affect speed.
        target: `"llvm"`, `"cuda"` or a `Target`. The default is the device of the examples.
        trials: How many candidates to try in all, counting those that `log` already has.
        seconds: How long this run may take. It stops at whichever limit comes first.
        log: The file to resume from and to append to.
        logs: Further logs whose winners are tried first, as are those that `compile` would read.
        ray: The address of a Ray cluster to measure on, in place of this machine.
        timeout: The seconds that a candidate may take to build, and to run.
        seed: For the search's random choices.
        progress: Whether to show progress, and print the table at the end.
        decisions: Choices of structure to pin, beside any that `fn` was jitted with.
    """
    budget = budget_of(trials, seconds)
    job = job_of(fn, specs, target, timeout, decisions)
    report = search(job, budget, log, logs, ray, seed, progress)
    if progress:
        print(report)
    return report


def search(
    job: Job,
    budget: Budget,
    log: str | os.PathLike[str],
    logs: records.Logs = None,
    ray: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> TuningReport:
    """Do the work of `tune`."""
    need("optuna", "tune")
    if not isinstance(seed, numbers.Integral):
        raise AttrError(f"tune: seed must be a whole number; got {seed!r}")
    others, path = records.named(logs), _writable(log)
    with blaming(name_of(job.fn)):
        with pools.here(job) if ray is None else pools.cluster(job, ray) as stations:
            pins.warn(name_of(job.fn), stations[0].survey.idle)
            files.append(path, [])
            session = Session(stations, path, others, budget, int(seed))
            with shown(progress) as show:
                session.run(show)
        for task in (task for campaign in session.campaigns for task in campaign.kernels):
            if task.default and task.default.error and task.winner is None:
                blank = task.subject.blank
                raise TuningError(
                    f"every trial of the kernel {blank.operators!r} failed; "
                    f"with default knobs: {task.default.error}"
                )
    return TuningReport.of(session.campaigns, Path(log), time.monotonic() - budget.start)


def job_of(
    fn: Callable[..., Any],
    specs: Sequence[Any],
    target: Target | str | None,
    timeout: float = 10.0,
    decisions: Pins = None,
) -> Job:
    """Return the job, with its examples in this process's memory."""
    if not (_is_positive(timeout) and timeout <= _LONGEST_TIMEOUT):
        raise AttrError(f"tune: timeout must be above 0 and at most 100,000 s; got {timeout!r}")

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Spec) or not hasattr(leaf, "__dlpack__"):
            return leaf
        return arrays.to_numpy(leaf.detach().cpu() if arrays.is_torch(leaf) else leaf)

    nested: Any = tuple(specs)
    chosen = arrays.target_of(optree.tree_leaves(nested)) if target is None else to_target(target)
    arguments: Any = optree.tree_map(plain, nested)
    return Job(fn, arguments, chosen, float(timeout), pins_of(fn, decisions))


def budget_of(trials: Any, seconds: Any) -> Budget:
    """Return the budget that starts now."""
    if trials is None and seconds is None:
        raise AttrError("tune: needs a limit on trials or on seconds")
    if trials is not None and not (isinstance(trials, numbers.Integral) and int(trials) > 0):
        raise AttrError(f"tune: trials must be a whole number above 0; got {trials!r}")
    if seconds is not None and not (_is_positive(seconds) and seconds < math.inf):
        raise AttrError(f"tune: seconds must be a number above 0; got {seconds!r}")
    return Budget(None if trials is None else int(trials), seconds)


def _is_positive(value: Any) -> bool:
    return isinstance(value, numbers.Real) and float(value) > 0


def _writable(log: Any) -> Path:
    if not isinstance(log, str | os.PathLike):
        raise files.LogError(f"tune: log= takes the path of one file; got {log!r}")
    if os.fspath(log) == library.NONE.name:
        raise files.LogError("tune: log= needs a file to write; 'none' is only for logs=")
    path = Path(log).expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise files.LogError(f"tune: the log {str(log)!r} must be a file in a folder that exists")
    if path.exists():
        files.require_log(library.load([path])[0])
    return path
