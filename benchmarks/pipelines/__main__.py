"""Tune eight pipelines, and time the results beside Halide's autoschedulers.

Each search has a log in the output folder, and is not repeated while that is there. Besides the
default structure, it may start from a bad one: with every stage stored, or every stage inlined.
"""

import argparse
import functools
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import opreg
from benchmarks import contenders
from benchmarks.case import Problem
from benchmarks.pipelines.definitions import PIPELINES, Pipeline
from benchmarks.pipelines.languages import Halide
from opreg.api.dispatch import compile_with
from opreg.compiler.options import Choices, Options
from opreg.records import files, named
from opreg.records.record import standing
from opreg.timing import duration, side_by_side
from opreg.tuning import tuner

STARTS: dict[str, dict[str, str]] = {
    "default": {},
    "stored": {"inline": "stored", "fuse": "apart", "storage": "stored"},
    "inlined": {"inline": "inlined"},
}


def starting(pipeline: Pipeline, x: np.ndarray, start: str) -> dict[str, Any]:
    """Return a start by name, so that decisions which only arise later have their defaults."""
    if not STARTS[start]:
        return {}
    options = Options(choices=Choices(logs=None), tuned=STARTS[start])
    made = compile_with(pipeline.operator(), [x], opreg.Target(), options).decisions
    return {decision.name: decision.value for decision in made if decision.source == "tuned"}


def search(pipeline: Pipeline, x: np.ndarray, start: str, seconds: float, log: Path) -> None:
    job = attrs.evolve(
        tuner.job_of(pipeline.operator(), [x], None), start=starting(pipeline, x, start)
    )
    report = tuner.search(job, tuner.budget_of(None, seconds), log, "none", progress=False)
    print(f"{pipeline.define.__name__}, from {start}\n{report}\n", file=sys.stderr, flush=True)


def compiled(pipeline: Pipeline, x: np.ndarray, start: str, log: Path | None) -> Any:
    """Return the pipeline as it starts, or as the search in `log` left it."""
    winners = standing([r for r in files.read(log).records if r.is_whole]) if log else []
    tuned = {**starting(pipeline, x, start), **(winners[0].knobs if winners else {})}
    choices = Choices(logs=named([log, "none"]) if log else None)
    options = Options(choices=choices, tuned=tuned)
    return functools.partial(compile_with(pipeline.operator(), [x], opreg.Target(), options), x)


def in_halide(
    pipeline: Pipeline, x: np.ndarray, like: np.ndarray, folder: Path
) -> dict[str, Callable[[], Any]]:
    from benchmarks import halide_peer

    warnings.filterwarnings("ignore", ".*interpreted as a float32")
    definition = lambda x: [(pipeline.define(Halide(), x).tensor, like.shape)]
    calls = {}
    for name in halide_peer.AUTOSCHEDULERS:
        saved = folder / f"{pipeline.define.__name__}.{name}.hlpipe"
        (contender,) = halide_peer.halide(definition, name, dtype=like.dtype, saved=saved)
        try:
            call = contender.prepare(Problem({"x": x}))
            call()
            calls[name] = call
        except halide_peer.hl.HalideError as error:
            print(f"{name} failed: {str(error).strip()}", file=sys.stderr)
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipelines", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"any of {', '.join(PIPELINES)}; all by default")
    add("--starts", nargs="+", choices=STARTS, default=["default"], help="where searches begin")
    add("--halide", action="store_true", help="time Halide's three autoschedulers too")
    add("--seconds", type=float, default=30, help="for each search")
    add("--output", type=Path, default=Path("build/pipelines"), help="a folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(PIPELINES):
        parser.error(f"there is no pipeline {unknown.pop()!r}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    contenders.level_the_field()
    ratios = []
    for name in arguments.names or PIPELINES:
        pipeline, calls = PIPELINES[name], {}
        x = pipeline.image()
        for start in arguments.starts:
            if not (log := arguments.output / f"{name}.{start}.jsonl").exists():
                search(pipeline, x, start, arguments.seconds, log)
            calls[start] = compiled(pipeline, x, start, None)
            calls[f"tuned from {start}"] = compiled(pipeline, x, start, log)
        expected = next(iter(calls.values()))()
        peers = in_halide(pipeline, x, expected, arguments.output) if arguments.halide else {}
        slack = 0 if pipeline.mosaic else 1e-3 * np.abs(expected).max()
        for call in (calls | peers).values():  # rounding may tip a rare pixel into another bin
            wrong = np.abs(np.reshape(call(), expected.shape) - expected.astype(float)) > slack
            assert wrong.mean() < 1e-3, f"{name}: {wrong.mean():.1%} of the results differ"
        times = side_by_side(calls | peers, 0.5 * len(calls | peers))
        print(
            f"{name}: {', '.join(f'{key} {duration(t)}' for key, t in times.items())}", flush=True
        )
        if peers:
            ours = times[f"tuned from {arguments.starts[0]}"]
            ratios.append(min(times[key] for key in peers) / ours)
    if ratios:
        print(f"{statistics.geometric_mean(ratios):.2f}x Halide's best, in geometric mean")


if __name__ == "__main__":
    main()
