"""The least time that a program could take on a CPU, by its memory or by its arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from opreg.runtime.control import StepLoop
from opreg.runtime.cpu.threads import thread_count

# What one fast core does in a second. The figures are nominal, and on the hopeful side.
INSTRUCTIONS = 8e9  # vector multiply-adds
SECOND_CACHE, LAST_CACHE, MEMORY = 128e9, 64e9, 32e9  # bytes

OneCore = tuple[float, float]  # seconds for memory, and for arithmetic


def total(
    order: Sequence[int | StepLoop], bounds: Sequence[OneCore | None] | Mapping[int, OneCore | None]
) -> float:
    """Return the bound of kernels that run in `order`, with all of this process's threads."""
    return sum(max(bounds[k] or (0,)) * count for k, count in runs(order)) / thread_count()


def runs(order: Sequence[int | StepLoop]) -> Iterator[tuple[int, int]]:
    """Yield each step, and how often at least a call runs it."""
    for item in order:
        if isinstance(item, int):
            yield item, 1
        else:  # a loop that data may end counts once
            turns = item.count if isinstance(item.count, int) and not item.test else 1
            yield from ((k, count * turns) for k, count in runs((*item.head, *item.body)))
