"""What `Executable.kernels` and `explain()` say about a compiled function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from opreg.dim import Extent
from opreg.runtime.bound import OneCore
from opreg.runtime.control import StepLoop
from opreg.runtime.cpu.threads import thread_count
from opreg.runtime.cuda.report import CudaReport
from opreg.runtime.decision import Decision, pasteable
from opreg.runtime.program import Program
from opreg.target import Target
from opreg.timing import duration


@attrs.frozen(eq=False)
class KernelReport:
    """One kernel.

    Attributes:
        operators: The operators whose work it does.
        layouts: The layouts that those operators work in.
        rule: The schedule rule, `"own schedule"` or `"none"`.
        knobs: The value of each knob; `knob_options` and `knob_sources` say from what and where.
        declined: Why each earlier rule did not take it.
        notes: What makes it slower than it might be.
        bytes_moved: The sizes of the tensors that it reads and writes.
        cuda: For a cuda target, its launches, and what the emulator did and did not establish.
        record: The tuning record that gave the knobs, or why none did.
        describe: Gives `kernel`. Like `source`, it compiles if the program came from the cache.
        bound: On a CPU, the seconds that one core needs for its memory, and for its arithmetic.
    """

    operators: tuple[str, ...]
    stages: tuple[str, ...]
    layouts: tuple[str, ...]
    rule: str
    knobs: Mapping[str, Any]
    knob_options: Mapping[str, tuple[Any, ...]] = attrs.field(repr=False)
    knob_sources: Mapping[str, str] = attrs.field(repr=False)
    declined: Mapping[str, str] = attrs.field(repr=False)
    notes: tuple[str, ...]
    bytes_moved: Extent
    source: Callable[[str], str] = attrs.field(repr=False)
    cuda: CudaReport | None = attrs.field(default=None, repr=False)
    record: str = attrs.field(default="", repr=False)
    describe: Callable[[], Any] = attrs.field(default=lambda: None, repr=False)
    bound: OneCore | None = attrs.field(default=None, repr=False)

    @property
    def kernel(self) -> Any:
        """The compiler's own description, for the tuner. A loaded executable has none."""
        return self.describe()


def in_units(count: Extent) -> str:
    """Return a number of bytes as text."""
    if not isinstance(count, int) or count < 1 << 10:
        return f"{count} bytes"
    return f"{count / (1 << 20):,.1f} MiB" if count >= 1 << 20 else f"{count / (1 << 10):.1f} KiB"


def _bound(kernel: KernelReport) -> str:
    if kernel.bound is None:
        return ""
    threads = thread_count()
    times = sorted(zip(kernel.bound, ("memory", "arithmetic"), strict=True), reverse=True)
    first, second = (f"{duration(seconds / threads)} by {cause}" for seconds, cause in times)
    guessed = "" if isinstance(kernel.bytes_moved, int) else ", at a guess of the dynamic extents"
    return f"{first} ({second}) on {threads} thread{'s' * (threads != 1)}{guessed}"


def _loops(order: Sequence[int | StepLoop], indent: str) -> Iterator[str]:
    for loop in order:
        if isinstance(loop, StepLoop):
            parts = (*loop.head, *loop.body)
            numbers = [str(part) for part in parts if isinstance(part, int)]
            turns = "while its condition holds" if loop.test else f"{loop.count} times"
            kernels = f"kernel{'s' * (len(numbers) != 1)} {', '.join(numbers)}"
            yield f"{indent}{loop.name} runs {kernels if numbers else 'its loops'} {turns}"
            yield from _loops(parts, indent + "  ")


def explain(
    program: Program,
    target: Target,
    kernels: Sequence[KernelReport],
    decisions: Sequence[Decision],
    record: str = "",
) -> str:
    """Return the report on a program as text."""
    pairs = zip(program.input_names, program.inputs, strict=True)
    inputs = ", ".join(f"{name}: {spec}" for name, spec in pairs)
    lines = [
        f"{program.name}({inputs}) -> {', '.join(map(str, program.outputs))}",
        f"target {target}, {len(kernels)} kernel{'s' * (len(kernels) != 1)}",
    ]
    lines += _loops(program.order, "")
    lines += [f"record {record}"] * bool(record)
    lines += pasteable(decisions)
    for number, kernel in enumerate(kernels):
        reasons: dict[str, list[str]] = {}
        for rule, why in kernel.declined.items():
            reasons.setdefault(why, []).append(rule)
        knobs = [f"{k}={v} ({kernel.knob_sources[k]})" for k, v in kernel.knobs.items()]
        rows = [
            ("stages", ", ".join(kernel.stages)),
            ("layouts", ", ".join(kernel.layouts)),
            ("rule", kernel.rule),
            ("knobs", ", ".join(knobs)),
            ("record", kernel.record),
            ("moves", in_units(kernel.bytes_moved)),
            ("bound", _bound(kernel)),
            *(kernel.cuda.rows() if kernel.cuda else ()),
            *[("slow", note) for note in kernel.notes],
            *[("declined", f"{', '.join(rules)}: {why}") for why, rules in reasons.items()],
        ]
        lines += ["", f"kernel {number}: {', '.join(kernel.operators) or 'copy'}"]
        lines += [f"  {label:<9}{text}" for label, text in rows if text]
    return "\n".join(lines)
