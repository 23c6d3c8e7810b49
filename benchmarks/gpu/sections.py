"""What is done with an entry of the manifest, in each of its sections."""

import functools
import statistics
import time
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

import opreg
from benchmarks.gpu import checks, interop, races
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.machines import Call, Gpu
from benchmarks.gpu.shelf import FRONT_END, shelf

UNTIMED, TIMED = ("interop", "checks"), ("calls", "benchmarks", "tuning")
SECTIONS = (*UNTIMED, *TIMED)

Entry = dict[str, Any]

_OPTIONAL = ("cupy", "ml_dtypes", *FRONT_END)
_READING_SECONDS = 0.02


def _named(entry: Entry) -> Entry:
    return {key: entry[key] for key in ("name", "ticket") if key in entry}


def failure(entry: Entry, why: str) -> Entry:
    """Return the result of an entry that could not be finished."""
    report = _named(entry) | {"errors": [why]}
    if "candidates" in entry:
        knobs = entry["candidates"][0]["knobs"]
        report["candidates"] = [{"knobs": knobs, "ok": False, "error": why, "seconds": []}]
    return report


@attrs.define
class Examiner:
    """Runs entries. It has a method for each section, which returns the entry's result.

    Attributes:
        ways: How each executable is called, of `checks.WAYS`.
        uncompiled: The cases that are timed without `torch.compile`.
        stock_for: The target to compile programs for, while the bundle is being built.
    """

    folder: Path
    machine: Gpu
    ways: Sequence[str] = checks.WAYS
    uncompiled: Container[str] = ()
    stock_for: opreg.Target | None = None

    def examine(self, section: str, entry: Entry) -> Entry:
        """Return the result of an entry, whatever goes wrong in it."""
        start = time.monotonic()
        try:
            report = _named(entry) | getattr(self, section)(entry)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name in _OPTIONAL:
                return _named(entry) | {"errors": [], "lacks": error.name}
            report = failure(entry, f"{type(error).__name__}: {error}")
        return report | {"took": round(time.monotonic() - start, 2)}

    def interop(self, entry: Entry) -> Entry:
        torch.manual_seed(0)
        with shelf(self.folder, self.machine, self.stock_for):
            pairs = map(interop.flattened, getattr(interop, entry["name"])(self.machine))
            found = [checks.difference(*pair, interop.TOLERANCE) for pair in pairs]
        return {"errors": [f"comparison {k}: {why}" for k, why in enumerate(found) if why]}

    def checks(self, entry: Entry) -> Entry:
        exe = self.machine.load(self.folder / entry["file"])
        reports = [
            checks.check(exe, inputs, expected, entry["tolerance"], self.machine, self.ways)
            for inputs, expected in torch.load(self.folder / entry["data"])
        ]
        return max(reports, key=lambda report: len(report["errors"]))

    def _host_seconds(self, call: Call, count: int) -> float:
        self.machine.wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        self.machine.wait()
        return (time.perf_counter() - start) / count

    def calls(self, entry: Entry) -> Entry:
        with shelf(self.folder, self.machine, self.stock_for):
            clocks = {}
            for name, call in getattr(interop, entry["name"])(self.machine).items():
                call()
                if not self.machine.emulated:
                    once = min(self._host_seconds(call, 3) for _ in range(3))
                    count = int(_READING_SECONDS / once) + 1
                    clocks[name] = functools.partial(self._host_seconds, call, count)
            times = races.in_turns(clocks)
        return {"errors": [], "seconds": {name: statistics.median(t) for name, t in times.items()}}

    def benchmarks(self, entry: Entry) -> Entry:
        case, machine = CASES[entry["name"]], self.machine
        exe = machine.load(self.folder / entry["files"][machine.size])
        inputs = case.data(machine.size, machine.device)
        # At these sizes the copies to and from NumPy would take longer than all the rest.
        ways = [way for way in self.ways if way != "numpy"]
        report = checks.check(exe, inputs, case.expected(inputs), case.tolerance, machine, ways)
        report["inputs"] = list(map(str, exe.inputs))
        return report | races.race(case, exe, inputs, machine, entry["name"] not in self.uncompiled)

    def tuning(self, entry: Entry) -> Entry:
        found = races.candidates(self.folder, entry["candidates"], self.machine)
        errors = [f"{c['knobs']}: {c['error']}" for c in found if c["error"]]
        return {"candidates": found, "errors": errors}
