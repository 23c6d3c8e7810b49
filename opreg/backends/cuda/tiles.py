"""What is done with each element of a tile, once its operands are in reach."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from opreg.backends.memory import Memory
from opreg.ir import Node
from opreg.ir.loops import Block
from opreg.ir.stages import Defined, Stage


def pointwise(
    members: Sequence[Defined],
    memory: Memory,
    stored: Collection[Stage],
    places: dict[Node, Node],
    held: dict[Stage, Node],
) -> Block:
    """Return the stores of stages that need only each other's element at one point."""
    held = dict(held)
    for stage in members:
        if stage not in held:
            held[stage] = memory.at(stage.body, places, held)
    return tuple(
        memory.store(stage, [places[axis] for axis in stage.axes], held[stage])
        for stage in members
        if stage in stored
    )
