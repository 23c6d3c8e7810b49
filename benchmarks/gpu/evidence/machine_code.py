"""Reads a cubin's instructions through nvdisasm, and finds the path that does the work."""

import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import attrs

_LINE = re.compile(r"^(?:(\.L_\w+):|\s+/\*[0-9a-f]{4,}\*/\s+(@!?\w+\s+)?([\w.]+)(.*);)", re.M)
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "F64": 8, "128": 16}
_GLOBAL = ("LDG", "LDGSTS", "STG", "ATOMG", "RED", "REDG")


@attrs.frozen
class Instruction:
    """An opcode with its modifiers. `target` numbers the instruction that a branch goes to."""

    opcode: str
    conditional: bool = False
    target: int | None = None

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def is_mma(self) -> bool:
        # The assembler also uses HFMA2.MMA, to set a register.
        return self.name.endswith("MMA")

    @property
    def global_bytes(self) -> int:
        """What one thread moves to or from global memory with it."""
        widths = [_WIDTHS[part] for part in self.opcode.split(".") if part in _WIDTHS]
        return (widths or [4])[0] * (self.name in _GLOBAL)


@functools.cache
def disassembler() -> str | None:
    """Return the nvdisasm that pip has installed, or else the one on the path."""
    package = importlib.util.find_spec("nvidia")
    folders = (package.submodule_search_locations or ()) if package else ()
    found = [str(path) for folder in folders for path in Path(folder).glob("*/bin/nvdisasm")]
    return max(found, default=None) or shutil.which("nvdisasm")


@functools.cache
def disassembled(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(disassembler()), "--print-code", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def instructions(listing: str, entry: str) -> list[Instruction]:
    """Return those of an entry point."""
    text = listing.partition(f"\n.text.{entry}:")[2].partition("\n//----")[0]
    labels: dict[str, int] = {}
    lines = []
    for label, *parts in _LINE.findall(text):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(parts)
    found = []
    for guard, opcode, operands in lines:
        goal = re.search(r"\.L_\w+", operands) if opcode.startswith("BRA") else None
        conditional = bool(guard) or (goal is not None and "," in operands)
        found.append(Instruction(opcode, conditional, labels[goal[0]] if goal else None))
    return found


def loops(code: Sequence[Instruction]) -> list[range]:
    """Return the span of each loop."""
    ends = {x.target: k for k, x in enumerate(code) if x.target is not None and x.target <= k}
    return [range(start, end + 1) for start, end in ends.items()]


def busiest_path(
    code: Sequence[Instruction], span: range, work: Sequence[int]
) -> list[Instruction]:
    """Return the shortest of the ways once through `span` that do the most `work`.

    That leaves out what deals with an edge or with a rare value.
    """
    best: dict[int, tuple[int, int, int]] = {}  # work, minus the length, and where to go next
    for k in reversed(span):
        each, ways = code[k], [k + 1]
        if each.name == "EXIT" and not each.conditional:
            ways = [span.stop]
        elif each.target is not None and each.target > k:
            ways = [each.target] if not each.conditional else [k + 1, each.target]
        done, length, way = max((*best.get(way, (0, 0))[:2], way) for way in ways)
        best[k] = done + work[k], length - 1, way
    path, k = [], span.start
    while k in span:
        path.append(code[k])
        k = best[k][2]
    return path


def main_loop(code: Sequence[Instruction], work: Sequence[int]) -> list[Instruction]:
    """Return a turn of each loop that has the most `work`, of those that hold no other with any."""
    busy = {loop: total for loop in loops(code) if (total := sum(work[k] for k in loop))}
    inner = [a for a in busy if not any(b != a and b[0] in a and b[-1] in a for b in busy)]
    most = max(map(busy.__getitem__, inner), default=0)
    spans = [loop for loop in inner if busy[loop] == most] or [range(len(code))]
    both = [own + each.global_bytes for own, each in zip(work, code, strict=True)]
    return [each for span in spans for each in busiest_path(code, span, both)]
