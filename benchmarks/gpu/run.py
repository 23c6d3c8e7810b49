"""Check and time this bundle's kernels on the GPU; without one, check them in the emulator."""

import argparse
import json
import os
import statistics
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import torch

import opreg
from benchmarks.gpu import races
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.machines import Emulator, Gpu
from benchmarks.gpu.sections import SECTIONS, TIMED, Entry, Examiner, failure
from benchmarks.gpu.warming import Warming

MANIFEST = "bundle.json"
_UNCOMPILED = "OPREG_BUNDLE_UNCOMPILED"  # tells a restarted run that the cache is warm


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run.py", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="run only entries whose section/name contains one of these")
    add("--json", type=Path, default=Path("results.json"), metavar="FILE", help="for the results")
    add("--no-compile", action="store_true", help="leave out torch.compile, which starts slowly")
    add("--quick", action="store_true", help="as --no-compile, and check only into out= arrays")
    add(
        "--compile-seconds",
        type=float,
        default=120,
        metavar="S",
        help="leave torch.compile out of the cases that it has not compiled in this time",
    )
    add("--entry-seconds", type=float, default=45, metavar="S", help="fail an entry after this")
    add("--emulate", action="store_true", help="use the emulator even if there is a GPU")
    add("--resume", action="store_true", help="keep the results in FILE, and run the rest")
    arguments = parser.parse_args(words)
    if not arguments.json.parent.is_dir() or arguments.json.is_dir():
        parser.error(f"cannot write a file at {str(arguments.json)!r}")
    return arguments


def _line(report: Entry) -> str:
    if "lacks" in report:
        return f"left out: it needs {report['lacks']}"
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
    lacking = [report["lacks"] for report in reports if "lacks" in report]
    text = f"{len(reports) - len(failed) - len(lacking)} ok, {len(failed)} failed"
    text += ": " * bool(failed) + ", ".join(failed)
    if lacking:
        text += f"\n{len(lacking)} left out, for want of {', '.join(sorted(set(lacking)))}"
    if results["emulated"]:
        open_ = sorted({what for report in reports for what in report.get("not_verified", ())})
        return f"{text}\nEmulated, not on a GPU. Not verified: {', '.join(['speed', *open_])}"
    times = [r["seconds"] for r in results["benchmarks"] if "seconds" in r and not r["errors"]]
    for peer in ("PyTorch", races.TORCH_COMPILE, "copy"):
        if ratios := [t[peer] / t["opreg"] for t in times if peer in t]:
            text += f"\nspeed beside {peer}: {statistics.geometric_mean(ratios):.2f}x"
    return f"{text}\non {results['device']['name']}"


def _save(path: Path, results: Entry) -> None:
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(results) + "\n")
    draft.replace(path)


def _is_sound(machine: Gpu) -> bool:
    try:
        torch.rand(1, device=machine.device)  # which a capture that has failed leaves broken
        machine.wait()
    except RuntimeError:
        return False
    return True


class _Session:
    """Runs entries into `results`. After a kernel faults or hangs, a new process carries on."""

    def __init__(self, folder: Path, words: Sequence[str], machine: Gpu, results: Entry) -> None:
        self.asked, self.machine, self.results = parse(words), machine, results
        self.again = [sys.executable, str(folder / "run.py"), *words, "--resume"]
        self.examiner = Examiner(folder, machine, uncompiled=CASES)
        self.warming: Warming | None = None
        self.lock = threading.Lock()

    def note(self, section: str, report: Entry) -> None:
        self.results[section].append(report)
        _save(self.asked.json, self.results)
        print(f"{section}/{report['name']}: {_line(report)}", flush=True)

    def restart(self) -> None:
        if self.warming:
            self.warming.stop()
        os.execv(sys.executable, self.again)

    def give_up(self, section: str, entry: Entry) -> None:
        with self.lock:
            self.note(section, failure(entry, f"it took over {self.asked.entry_seconds:g} s"))
            self.restart()

    def examine(self, section: str, entry: Entry) -> None:
        watchdog = threading.Timer(self.asked.entry_seconds, self.give_up, (section, entry))
        if not self.machine.emulated:  # the emulator is slow, and cannot hang
            watchdog.start()
        try:
            report = self.examiner.examine(section, entry)
        finally:
            watchdog.cancel()
        with self.lock:
            self.note(section, report)
            if (report["errors"] or "peer_errors" in report) and not _is_sound(self.machine):
                self.restart()

    def run(self, entries: Sequence[tuple[str, Entry]]) -> None:
        asked, examiner, start = self.asked, self.examiner, time.monotonic()
        raced = [entry["name"] for section, entry in entries if section == "benchmarks"]
        if asked.quick:
            examiner.ways = ["out="]
        elif _UNCOMPILED in os.environ:
            examiner.uncompiled = json.loads(os.environ[_UNCOMPILED])
        elif raced and not asked.no_compile:
            self.warming = Warming(raced, self.machine)
        for section, entry in entries:
            if self.warming and section in TIMED:
                examiner.uncompiled = left = sorted(self.warming.stop(asked.compile_seconds))
                self.warming, os.environ[_UNCOMPILED] = None, json.dumps(left)
                seconds = time.monotonic() - start
                print(f"Timing begins after {seconds:.0f} s; {len(left)} cases are not compiled.")
            self.examine(section, entry)
            if section in TIMED:
                self.machine.tidy()


def main(folder: Path, words: Sequence[str], machine: Gpu | None = None) -> int:
    """Run the bundle in `folder`, and return the exit status."""
    arguments, start = parse(words), time.monotonic()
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
    done = {(section, report["name"]) for section in SECTIONS for report in results[section]}
    entries = [(section, e) for section, e in entries if (section, e["name"]) not in done]
    _Session(folder, words, machine, results).run(entries)
    print(f"{_summary(results)}\n{time.monotonic() - start:.0f} s")
    return int(any(report["errors"] for section in SECTIONS for report in results[section]))
