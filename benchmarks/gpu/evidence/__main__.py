"""Tabulate what the compiler's output and the emulator say of each kernel of the GPU benchmark."""

import argparse
import sys
from collections.abc import Iterator, Sequence

import opreg
from benchmarks.gpu.case import Case
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.evidence import machine_code
from benchmarks.gpu.evidence.counts import Counts, count
from benchmarks.report import table
from opreg.runtime import arrays

MOST_BYTES = 1.1  # over those needed, where memory is the bound
MOST_CONFLICTS = 0.01  # an access in a main loop would add more

_HEADER = (
    "case",
    "bytes",
    "rule",
    "registers",
    "spilled",
    "occupancy",
    "conflicts",
    "instructions",
)


def misses(case: Case, launches: Sequence[Counts], moved: float) -> Iterator[str]:
    """Say where a case falls short."""
    if case.memory_bound and moved > MOST_BYTES:
        yield f"it moves {moved:.2f} times the bytes needed"
    for number, each in enumerate(launches):
        if each.spilled_bytes:
            yield f"launch {number} spills {each.spilled_bytes} bytes"
        if each.conflicts >= MOST_CONFLICTS:
            yield f"bank conflicts add {each.conflicts:.1%} to the passes of launch {number}"


def _cells(each: Counts) -> list[str]:
    work = "" if each.instructions is None else f"{each.instructions:.1f} per {each.unit}"
    counts = [str(each.registers), str(each.spilled_bytes)]
    return [each.rule, *counts, f"{each.occupancy:.0%}", f"{each.conflicts:.1%}", work]


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.evidence", description=__doc__)
    parser.add_argument("names", nargs="*", help="only cases whose family/name has one of these")
    parser.add_argument("--arch", default="sm_90", help="the architecture of the GPU")
    arguments = parser.parse_intermixed_args(words)
    chosen = [name for name in sorted(CASES) if any(w in name for w in arguments.names or [""])]
    if not chosen:
        parser.error(f"no case's name contains {' or '.join(map(repr, arguments.names))}")
    rows, missed = [], []
    for name in chosen:
        print(name, file=sys.stderr, flush=True)
        case = CASES[name]
        inputs = [arrays.to_numpy(x) for x in case.data("full", "cpu")]
        try:
            exe = opreg.compile(
                case.ours, *inputs, target=opreg.Target("cuda", arch=arguments.arch)
            )
            launches, moved = count(exe, inputs)
        except opreg.OpregError as error:
            missed.append(f"- {name}: {error}")
            continue
        lead = [name, f"{moved:.2f}x" if case.memory_bound else ""]
        rows += [[*(["", ""] if k else lead), *_cells(each)] for k, each in enumerate(launches)]
        missed += [f"- {name}: {miss}" for miss in misses(case, launches, moved)]
    print(f"{table(_HEADER, rows)}\n\nThese are counts for {arguments.arch}, and not times.")
    if machine_code.disassembler() is None:
        print("Counting instructions needs nvdisasm: `pip install nvidia-cuda-nvdisasm`.")
    print("\n".join(["\nMissed:\n", *missed]) if missed else "Nothing is missed.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
