"""Which records suit a kernel, and why the others do not."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs

from opreg.records import identity, library
from opreg.records.files import Log
from opreg.records.record import Record, standing
from opreg.target import Target
from opreg.transforms.kernel import Kernel

_NEAR = 2  # no extent, and no thread count, may differ by a greater factor
_MOST_TRIED = 3  # each costs a schedule, and the more distant are unlikely to be better
# From the furthest miss to the closest, which is the one worth reporting.
_MISSES = (
    "no log has this kernel",
    "its records are for another device, such as {0.device}",
    "its records are for another number of threads, such as {0.threads}",
    "its records are for distant shapes, such as {0.loops}",
    "its records were retired by a change to the schedule or to the pins",
    "its search has no winner yet; tune again, or with more trials",
)


@attrs.frozen
class Match:
    """A winner that may suit a kernel. `differences` is empty if it was measured for just that."""

    record: Record
    place: str
    shipped: bool
    differences: tuple[str, ...]

    def __str__(self) -> str:
        gain = self.record.gain
        measured = f"{gain:.2f}x the default's speed" if gain < math.inf else "the default failed"
        outcome = measured if self.record.knobs else "nothing beat the default"
        return f"{self.place} ({'; '.join((outcome, *self.differences))})"


def distance(wanted: Record, record: Record) -> float:
    """Return how many doublings apart two kernels' loops are; a dynamic one is near anything."""
    if len(wanted.loops) != len(record.loops):
        return math.inf
    return sum(map(math.log2, _ratios(wanted, record)))


def _ratios(wanted: Record, record: Record) -> list[float]:
    pairs = zip(wanted.loops, record.loops, strict=False)
    return [_ratio(a, b) for a, b in pairs if a != identity.DYNAMIC]


def _ratio(a: int, b: int) -> float:
    return min(max(a, b, 1), 1 << 63) / min(max(min(a, b), 1), 1 << 63)


def _progress(wanted: Record, version_of: Callable[[str], str], record: Record) -> int:
    """Return the position in `_MISSES` of the first test that `record` fails."""
    if record.device != wanted.device and record.family != wanted.family:
        return 1
    serial = (wanted.threads == 1, record.threads == 1)
    if serial[0] != serial[1] or _ratio(wanted.threads, record.threads) > _NEAR:
        return 2
    if len(record.loops) != len(wanted.loops) or max(_ratios(wanted, record), default=1) > _NEAR:
        return 3
    return 4 if record.version != version_of(record.rule) else 5


def _differences(wanted: Record, record: Record) -> Iterator[str]:
    if (record.loops, record.shapes) != (wanted.loops, wanted.shapes):
        yield f"for the nearby loops {record.loops}"
    if record.device != wanted.device:
        yield f"on the like device {record.device}"
    if record.threads != wanted.threads:
        yield f"with {record.threads} threads"


def matches(kernel: Kernel, target: Target, tiers: Sequence[list[Log]]) -> tuple[list[Match], str]:
    """Return the winners worth trying for `kernel`, the best first, and why if there are none."""
    if not any(log.records for tier in tiers for log in tier):
        return [], "no records were read"
    version_of = functools.cache(functools.partial(identity.version_of, kernel, target))
    return suiting(identity.blank(kernel, target, ""), version_of, tiers)


def suiting(
    wanted: Record, version_of: Callable[[str], str], tiers: Sequence[list[Log]]
) -> tuple[list[Match], str]:
    """Do the same for whatever `wanted` is a blank record of, given each rule's version."""
    found: list[Match] = []
    closest, why = 0, _MISSES[0]
    for tier in tiers:
        tasks: dict[object, list[Record]] = {}
        places: dict[int, tuple[Log, int]] = {}
        for log in tier:
            for position in log.by_structure.get(wanted.structure, ()):
                record = log.records[position]
                tasks.setdefault(record.task, []).append(record)
                places[id(record)] = log, log.lines[position]
        suited = []
        for records in tasks.values():
            progress = _progress(wanted, version_of, records[0])
            if progress > closest:
                closest, why = progress, _MISSES[progress].format(records[0])
            for record in standing(records) if progress == len(_MISSES) - 1 else ():
                log, line = places[id(record)]
                shipped = log.path.parent == library.SHIPPED
                if shipped and identity.DYNAMIC in wanted.loops:
                    why = "shipped records are not used for dynamic extents"
                    continue
                place = f"{f'shipped {log.path.name}' if shipped else log.path}:{line}"
                suited.append(Match(record, place, shipped, tuple(_differences(wanted, record))))
        suited.sort(key=lambda m: (distance(wanted, m.record), len(m.differences), -m.record.gain))
        exact = [match for match in suited if not match.differences]
        found += [*exact, *[match for match in suited if match.differences][:_MOST_TRIED]]
    return found, why
