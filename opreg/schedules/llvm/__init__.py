"""Schedules for CPUs: the rules in the order they are tried, and what they need done first."""

from collections.abc import Callable, Sequence

from opreg.ir import passes
from opreg.ir.stages import Stage
from opreg.schedules.llvm import (
    contraction,
    dot_products,
    inner_products,
    maps,
    orientation,
    packing,
    planes,
    recurrence,
    reductions,
    scatter,
    sliding,
    windows,
)
from opreg.schedules.machine import Cpu
from opreg.transforms import borders, narrowing, routing
from opreg.transforms.decisions import Decisions

RULES = (
    planes.plane,
    recurrence.recurrence,
    scatter.scatter,
    sliding.sliding_window,
    reductions.scan,
    inner_products.inner_products,
    contraction.contraction,
    maps.transpose,
    maps.tiled,
)


def _block_rows(usual: int) -> int:
    """Return whole register tiles, of ten rows or of five, and about eight blocks to a group."""
    return 10 * min(max(usual // 80, 1), 8)


def prepare(outputs: Sequence[Stage], machine: Cpu, decisions: Decisions) -> list[Stage]:
    """Add the stages that fast schedules need: packed operands and partial results."""
    steps: dict[str, Callable[[Sequence[Stage]], list[Stage]]] = {
        "put_batch_last": recurrence.put_batch_last,
        "group_rows": lambda outputs: routing.group_rows(outputs, decisions, _block_rows),
        "orient": lambda outputs: orientation.orient(outputs, machine, decisions),
        "mask_operands": borders.mask_operands,
        "use_dot_products": lambda outputs: dot_products.use_dot_products(
            outputs, machine, decisions
        ),
        "store_windows": windows.store_windows,
        "pack_operands": lambda outputs: packing.pack_operands(outputs, machine, decisions),
        "split_long_reductions": reductions.split_long_reductions,
        "privatise": scatter.privatise,
        "narrow": narrowing.narrow,
    }
    return passes.run(steps, list(outputs))
