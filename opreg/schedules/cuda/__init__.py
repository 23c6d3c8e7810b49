"""Schedules for GPUs: the rules, in the order they are tried.

A rule here does not reshape loops with `s.tir`. It adds to `s.launches` a mapping for each launch,
which says how threads share the stages, and the compiler writes the loops from that.
"""

from opreg.schedules.cuda import butterflies, contraction, maps, recurrence, scans, scatter, windows

__all__ = ["RULES", "windows"]

RULES = (
    butterflies.butterflies,
    recurrence.recurrence,
    scatter.scatter,
    scans.scan,
    contraction.contraction,
    maps.transpose,
    maps.tiled,
)
