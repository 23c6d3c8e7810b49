"""Tune the benchmarks' usual shapes and common model shapes, and write this machine's shipped log.

The log is written after each workload. The awkward shapes are not tuned. They show what a record
does to the nearby shapes that it also serves.
"""

import argparse
import re
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import attrs

import opreg
from benchmarks import contenders, workloads
from opreg.backends import backend_for
from opreg.records import files, identity
from opreg.records.record import Record, standing
from opreg.runtime.decision import Decision
from opreg.tuning import logbook, tuner
from opreg.tuning.job import Place
from opreg.tuning.programs import Programs

_CHECK_SHARE = 0.15  # of a workload's time, for timing it whole
_LEAST_GAIN, _LEAST_NEARBY = 1.05, 0.95


def winners(records: Sequence[Record], tasks: set[object], keep_default: bool) -> list[Record]:
    """Return the winner of each of these searches, or the default as its last final timed it."""
    found = []
    for search in logbook.searches(record for record in records if record.task in tasks):
        defaults = [r for r in search if r.is_final and not r.knobs]
        if keep_default:
            found += [attrs.evolve(record, status="winner") for record in defaults[-1:]]
        else:
            found += standing(search)[:1]
    return found


def objection(gain: float, nearby: float, decisions: Sequence[Decision]) -> str | None:
    """Return why records that have these gains should not ship, if they should not."""
    if any((d.kind, d.value, d.source) == ("plane", "stored", "tuned") for d in decisions):
        return "it stores a plane, and only a user can spend that memory"
    if nearby < _LEAST_NEARBY:
        return f"it is {nearby:.2f}x at a nearby shape"
    return "that is too little" if gain < _LEAST_GAIN else None


def gain_of(problem: workloads.Problem, log: Path, seconds: float) -> float:
    fn, inputs = problem
    tuned, default = (opreg.compile(fn, *inputs, logs=logs) for logs in ([log, "none"], "none"))
    if not workloads.is_tuned(tuned):
        return 1.0
    times = workloads.timed({"default": default, "tuned": tuned}, inputs, seconds)
    return times["default"] / times["tuned"]


def tune(workload: workloads.Workload, seconds: float, log: Path) -> list[Record]:
    """Return the records to ship: the defaults, unless the gain shows again in this process."""
    fn, inputs = workload.make()
    budget = seconds * (1 - _CHECK_SHARE)
    report = opreg.tune(
        fn, *inputs, trials=None, seconds=budget, log=log, logs="none", progress=False
    )
    tuned = opreg.compile(fn, *inputs, logs=[log, "none"])
    gain = gain_of((fn, inputs), log, seconds - budget)
    nearby = gain_of(workload.nearby(), log, seconds - budget) if gain >= _LEAST_GAIN else 1.0
    against = objection(gain, nearby, tuned.decisions)
    verdict = f"{gain:.2f}x as a whole; {against or 'it ships'}"
    failures = [why for kernel in report.kernels for why in kernel.failures]
    print(f"{workload.name}: {report!r}; {verdict}", *failures[:3], sep="\n  failed: ", flush=True)
    tasks = {identity.blank(k.kernel, tuned.target, k.rule).task for k in tuned.kernels if k.knobs}
    tasks.add(Programs(tuner.job_of(fn, inputs, None)).survey(Place()).whole.blank.task)
    return winners(files.read(log).records, set(tasks), keep_default=bool(against))


def ship(records: Sequence[Record], shipped: Path) -> None:
    """Put records in the shipped log, in place of any that it had for the same searches."""
    with files.rewriting(shipped) as (old, kept):
        kept += {record.task: record for record in (*old.records, *records)}.values()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.records", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="tune only the workloads whose names contain one of these")
    add("--seconds", type=float, default=1320, help="the time for all of it")
    add("--trials-log", type=Path, default=Path("build/records.jsonl"), help="for resuming")
    add("--output", type=Path, default=Path(__file__).parents[1] / "tuning_logs", help="a folder")
    arguments = parser.parse_args()
    deadline, log = time.monotonic() + arguments.seconds, arguments.trials_log
    if not (chosen := workloads.named(arguments.names, sizes=["usual"])):
        parser.error(f"no workload's name contains {' or '.join(map(repr, arguments.names))}")
    for folder in (log.parent, arguments.output):
        folder.mkdir(parents=True, exist_ok=True)
    contenders.level_the_field()
    device, _, threads = backend_for(opreg.Target()).device()
    shipped = arguments.output / f"{re.sub('[^a-z0-9]+', '-', device.lower())}-{threads}.jsonl"
    # Small spaces are used up early, and what they leave goes to the large ones.
    chosen.sort(key=lambda workload: workload.share)
    failed = False
    for position, workload in enumerate(chosen):
        part = workload.share / sum(later.share for later in chosen[position:])
        try:
            ship(tune(workload, max((deadline - time.monotonic()) * part, 1), log), shipped)
        except Exception:  # the others are still worth their time
            print(f"{workload.name} failed:\n{traceback.format_exc()}", file=sys.stderr)
            failed = True
    print(f"the records are in {shipped}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
