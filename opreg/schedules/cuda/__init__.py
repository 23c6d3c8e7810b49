"""Schedules for GPUs: the rules, in the order they are tried.

A rule here does not reshape loops with `s.tir`. It adds to `s.launches` a mapping for each launch,
which says how threads share the stages, and the compiler writes the loops from that.
"""

from collections.abc import Callable, Sequence

from opreg.ir import passes
from opreg.ir.stages import Stage
from opreg.schedules.cuda import (
    butterflies,
    columns,
    contraction,
    factors,
    maps,
    planes,
    recurrence,
    scans,
    scatter,
)
from opreg.transforms import borders, inline, routing
from opreg.transforms.decisions import Decisions

__all__ = ["RULES", "prepare"]

RULES = (
    planes.plane,
    butterflies.butterflies,
    recurrence.recurrence,
    scatter.scatter,
    scans.scan,
    contraction.contraction,
    columns.rows_and_columns,
    maps.transpose,
    maps.tiled,
)


def _block_rows(usual: int) -> int:
    """Return a contraction's tile for one expert: large, but with little padding in a group."""
    return max(rows for rows in (16, 32, 64, 128) if rows == 16 or 2 * rows <= usual)


def prepare(outputs: Sequence[Stage], decisions: Decisions) -> list[Stage]:
    """Put stages in the forms that the rules are fastest on."""
    steps: dict[str, Callable[[Sequence[Stage]], list[Stage]]] = {
        "inline_light_maps": lambda outputs: inline.inline_light_maps(outputs, decisions),
        "carry_states": scans.carry_states,
        "group_rows": lambda outputs: routing.group_rows(outputs, decisions, _block_rows),
        "mask_operands": borders.mask_operands,
        "store_halves": factors.store_halves,
        "multiply_bytes": lambda outputs: factors.multiply_bytes(outputs, decisions),
        "lay_out_windows": lambda outputs: factors.lay_out_windows(outputs, decisions),
    }
    return passes.run(steps, list(outputs))
