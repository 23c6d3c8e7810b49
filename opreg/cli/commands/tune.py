"""`opreg tune`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import opreg
from opreg.cli import options, printing, warning

_TRIALS = 64
_INTERRUPTED = 130


def command(
    operator: options.Operator,
    words: options.Words = None,
    log: Annotated[Path, typer.Option(help="The log to resume and add to.")] = Path("tuning.jsonl"),
    logs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Another log whose winners are tried first; repeatable."),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(help="Candidates to try, with those in the log. 64 if there is no --seconds."),
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="How long this run may take.")] = None,
    gradient: Annotated[bool, typer.Option("--gradient", help="Tune the gradient.")] = False,
    target: Annotated[str, typer.Option(help="llvm or cuda.")] = "llvm",
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Measure on this Ray cluster.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for a candidate's build or run.")] = 10.0,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Search for a faster structure and knob values, and add them to a tuning log."""
    from opreg.cli import invocation
    from opreg.tuning import tuner

    try:
        with contextlib.redirect_stdout(sys.stderr), warning.in_one_line():
            call = invocation.parse(operator, words, seed, abstract=True)
            fn: Any = call.op
            inputs = list(call.inputs)
            if gradient:
                while inputs and inputs[-1] is None:
                    inputs.pop()
                forward = opreg.compile(fn, *inputs)
                inputs.append(forward.result_structure.unflatten(forward.outputs))
                fn = opreg.backprop(fn)
            budget = tuner.budget_of(_TRIALS if trials is seconds is None else trials, seconds)
            job = tuner.job_of(fn, inputs, target, timeout)
            report = tuner.search(job, budget, log, logs, ray=ray, seed=seed)
    except KeyboardInterrupt:
        warning.note(f"interrupted; the same command resumes from {log}")
        raise typer.Exit(_INTERRUPTED) from None
    if json:
        printing.as_json(call.describe() | report.to_dict())
    else:
        printing.text(str(report))
