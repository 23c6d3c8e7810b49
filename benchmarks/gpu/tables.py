"""Turn a bundle's results into the manual's tables."""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.races import TORCH_COMPILE
from benchmarks.gpu.sections import SECTIONS, Entry
from benchmarks.report import table
from opreg.timing import duration

START, END = "<!-- GPU results -->", "<!-- end of GPU results -->"

_USUAL_PEERS = ("PyTorch", TORCH_COMPILE)


def _peers(seconds: dict[str, float]) -> dict[str, float]:
    return {name: time for name, time in seconds.items() if name not in ("opreg", "copy")}


def _speed(report: Entry) -> float | None:
    """Return opreg's speed over that of the fastest peer."""
    peers = _peers(report["seconds"])
    return min(peers.values()) / report["seconds"]["opreg"] if peers else None


def _row(report: Entry) -> list[str]:
    name, seconds = report["name"].partition("/")[2], report.get("seconds", {})
    if report["errors"]:
        return [name, "", "failed", *[""] * 5]
    ours, peers = seconds["opreg"], _peers(seconds)
    usual = [duration(peers.pop(peer)) if peer in peers else "" for peer in _USUAL_PEERS]
    others = ", ".join(f"{peer} {duration(time)}" for peer, time in peers.items())
    share = f"{seconds['copy'] / ours:.0%} of a copy" if "copy" in seconds else ""
    if "flops" in report:
        share = share or f"{report['flops'] / ours / 1e12:.0f} TFLOP/s"
    speed = f"{ratio:.2f}x" if (ratio := _speed(report)) else ""
    return [name, report["inputs"][0], duration(ours), *usual, others, speed, share]


def _family(name: str, reports: Sequence[Entry]) -> str:
    header = ["case", "first input", "opreg", *_USUAL_PEERS, "others", "vs fastest", "rate"]
    speeds = list(filter(None, [_speed(report) for report in reports if not report["errors"]]))
    title = f"**{name.capitalize()}**"
    if speeds:
        title += f": {statistics.geometric_mean(speeds):.2f}x the fastest peer, by geometric mean."
    return f"{title}\n\n{table(header, sorted(map(_row, reports)))}"


def _calls(reports: Sequence[Entry]) -> str:
    rows = [
        [r["name"].replace("_", " "), *[duration(r["seconds"][k]) for k in ("opreg", "PyTorch")]]
        for r in reports
    ]
    return f"**Eager calls**, by the host's clock.\n\n{table(['call', 'opreg', 'PyTorch'], rows)}"


def tables(results: dict[str, Any]) -> str:
    """Return Markdown for all that a run on a GPU found, its failures included."""
    if results.get("emulated") is not False:
        raise ValueError("these are not results from a GPU")
    ran = {name: [r for r in results.get(name, ()) if "lacks" not in r] for name in SECTIONS}
    every = [report for reports in ran.values() for report in reports]
    failed = [f"`{report['name']}`" for report in every if report["errors"]]
    device = results["device"]
    parts = [
        f"On an {device['name']}, with a driver for CUDA {device['driver']} and PyTorch "
        f"{results['torch']},\n{len(every) - len(failed)} of {len(every)} entries passed."
        + f" These failed: {', '.join(failed)}."
        * bool(failed)
    ]
    families: dict[str, list[Entry]] = {}
    for report in ran["benchmarks"]:
        families.setdefault(report["name"].partition("/")[0], []).append(report)
    parts += [_family(*family) for family in sorted(families.items())]
    if calls := [report for report in ran["calls"] if not report["errors"]]:
        parts.append(_calls(calls))
    return "\n\n".join(parts)


def main(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.tables", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--into", type=Path, metavar="PAGE", help=f"replace what follows {START}")
    arguments = parser.parse_args(words)
    try:
        text = tables(json.loads(arguments.results.read_text()))
        if arguments.into is None:
            print(text)
            return
        page, new = arguments.into.read_text(), f"{START}\n{text}\n{END}"
        page, count = re.subn(f"{START}.*?{END}", lambda _: new, page, flags=re.S)
        if count != 1:
            raise ValueError(f"{arguments.into} needs the lines {START} and {END}, once each")
        arguments.into.write_text(page)
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
