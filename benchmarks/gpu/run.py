"""Check and time this bundle's kernels on the GPU; without one, check them in the emulator."""

import argparse
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import opreg
from benchmarks.gpu import checks, races
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.machines import Emulator, Gpu

MANIFEST = "bundle.json"
SECTIONS = ("checks", "benchmarks", "tuning")

Entry = dict[str, Any]


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run.py", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="run only entries whose section/name contains one of these")
    add("--json", type=Path, default=Path("results.json"), metavar="FILE", help="for the results")
    add("--no-compile", action="store_true", help="leave out torch.compile, which starts slowly")
    add("--quick", action="store_true", help="as --no-compile, and check only into out= arrays")
    add("--emulate", action="store_true", help="use the emulator even if there is a GPU")
    add("--resume", action="store_true", help="keep the results in FILE, and run the rest")
    arguments = parser.parse_args(words)
    if not arguments.json.parent.is_dir() or arguments.json.is_dir():
        parser.error(f"cannot write a file at {str(arguments.json)!r}")
    return arguments


def _sample(folder: Path, entry: Entry, machine: Gpu, ways: Sequence[str]) -> Entry:
    with np.load(folder / entry["data"]) as stored:
        data = [torch.tensor(stored[f"arr_{k}"]) for k in range(len(stored))]
    exe = machine.load(folder / entry["file"])
    inputs, expected = data[: len(exe.inputs)], data[len(exe.inputs) :]
    pairs = zip(inputs, exe.inputs, strict=True)
    inputs = [x.item() if spec.dtype in ("int", "float") else x for x, spec in pairs]
    return checks.check(exe, inputs, expected, entry["tolerance"], machine, ways)


def _benchmark(
    folder: Path, entry: Entry, machine: Gpu, ways: Sequence[str], compiled: bool
) -> Entry:
    case = CASES[entry["name"]]
    exe = machine.load(folder / entry["files"][machine.size])
    inputs = case.data(machine.size, machine.device)
    # At these sizes the copies to and from NumPy would take longer than all the rest.
    ways = [way for way in ways if way != "numpy" and not (case.waits and way == "graph")]
    report = checks.check(exe, inputs, case.expected(inputs), case.tolerance, machine, ways)
    report["inputs"] = list(map(str, exe.inputs))
    return report | races.race(case, exe, inputs, machine, compiled)


def examine(
    folder: Path, section: str, entry: Entry, machine: Gpu, asked: argparse.Namespace
) -> Entry:
    """Return the result of one entry of the manifest, whatever goes wrong in it."""
    report = {key: entry[key] for key in ("name", "ticket") if key in entry}
    ways = ["out="] if asked.quick else checks.WAYS
    compiled = not (asked.quick or asked.no_compile)
    try:
        if section == "checks":
            return report | _sample(folder, entry, machine, ways)
        if section == "benchmarks":
            return report | _benchmark(folder, entry, machine, ways, compiled)
        found = races.candidates(folder, entry["candidates"], machine)
        errors = [f"{c['knobs']}: {c['error']}" for c in found if c["error"]]
        return report | {"candidates": found, "errors": errors}
    except Exception as error:
        why = f"{type(error).__name__}: {error}"
        if section == "tuning":
            default = entry["candidates"][0]["knobs"]
            report["candidates"] = [{"knobs": default, "ok": False, "error": why, "seconds": []}]
        return report | {"errors": [why]}


def _line(report: Entry) -> str:
    text = f"FAILED {' '.join(report['errors'][0].split()):.300}" if report["errors"] else "ok"
    seconds = dict(report.get("seconds", {}))
    if ours := seconds.pop("opreg", None):
        rate = f" ({report['flops'] / ours / 1e12:.0f} TFLOP/s)" if "flops" in report else ""
        ratios = [f"{theirs / ours:.2f}x {name}" for name, theirs in seconds.items()]
        text += f"  {ours * 1e6:.1f} us{rate}; speed {', '.join(ratios)}"
    notes = list(report.get("peer_errors", ()))
    for candidate in report.get("candidates", ()):
        if candidate["seconds"]:
            knobs = " ".join(f"{name}={value}" for name, value in candidate["knobs"].items())
            notes.append(f"{statistics.median(candidate['seconds']) * 1e6:9.1f} us  {knobs}")
    return "\n    ".join([text, *notes])


def _summary(results: Entry) -> str:
    reports = [report for section in SECTIONS for report in results[section]]
    failed = [report["name"] for report in reports if report["errors"]]
    text = f"{len(reports) - len(failed)} ok, {len(failed)} failed" + ": " * bool(failed)
    text += ", ".join(failed)
    if results["emulated"]:
        open_ = sorted({what for report in reports for what in report.get("not_verified", ())})
        return f"{text}\nEmulated, not on a GPU. Not verified: {', '.join(['speed', *open_])}"
    times = [report["seconds"] for report in results["benchmarks"] if not report["errors"]]
    for peer in ("PyTorch", races.TORCH_COMPILE, "copy"):
        if ratios := [math.log(t[peer] / t["opreg"]) for t in times if peer in t]:
            text += f"\nspeed beside {peer}: {math.exp(sum(ratios) / len(ratios)):.2f}x"
    return f"{text}\non {results['device']['name']}"


def _save(path: Path, results: Entry) -> None:
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def _is_sound(machine: Gpu) -> bool:
    try:
        machine.wait()
    except RuntimeError:
        return False
    return True


def main(folder: Path, words: Sequence[str], machine: Gpu | None = None) -> int:
    """Run the bundle in `folder`, and return the exit status."""
    arguments = parse(words)
    manifest = json.loads((folder / MANIFEST).read_text())
    entries = [
        (section, entry)
        for section in SECTIONS
        for entry in manifest[section]
        if any(part in f"{section}/{entry['name']}" for part in arguments.names or [""])
    ]
    if not entries:
        sys.exit(f"no entry's name contains {' or '.join(map(repr, arguments.names))}")
    machine = (
        machine or (Gpu if torch.cuda.is_available() and not arguments.emulate else Emulator)()
    )
    results: Entry = {"format": "opreg-gpu-results", "version": 1, "emulated": machine.emulated}
    results |= {
        "device": machine.describe(),
        "opreg": opreg.__version__,
        "torch": torch.__version__,
    }
    earlier = {}
    if arguments.resume and arguments.json.exists():
        earlier = json.loads(arguments.json.read_text())
        if any(earlier.get(key) != value for key, value in results.items()):
            sys.exit(f"{arguments.json} is from another device or release, and cannot be resumed")
    results |= {section: earlier.get(section, []) for section in SECTIONS}
    where = "the emulator, in place of a GPU" if machine.emulated else results["device"]["name"]
    print(f"Using {where}.", flush=True)
    for section, entry in entries:
        if entry["name"] not in {report["name"] for report in results[section]}:
            start = time.monotonic()
            report = examine(folder, section, entry, machine, arguments)
            report["took"] = round(time.monotonic() - start, 2)
            results[section].append(report)
            _save(arguments.json, results)
            print(f"{section}/{entry['name']}: {_line(report)}", flush=True)
            if report["errors"] and not _is_sound(machine):
                # After a kernel faults, nothing else can run in its process.
                os.execv(sys.executable, [sys.executable, folder / "run.py", *words, "--resume"])
            machine.tidy()
    print(_summary(results))
    return int(any(report["errors"] for section in SECTIONS for report in results[section]))
