"""Stages and loops as text. A value with several uses gets a name, and is written once."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from opreg import ir
from opreg.ir import Node, loops
from opreg.ir.recurrence import Recurrence
from opreg.ir.stages import Defined, Scan, Scatter, Stage

_DEEPEST = 12


class Printer:
    """Writes lines, in which axes, tensors and shared values keep their names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Any, str] = {}
        self._taken: collections.Counter[str] = collections.Counter()

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def _fresh(self, word: str) -> str:
        self._taken[word] += 1
        count = self._taken[word]
        return f"{word}{count - 1}" if word in "iv" else word if count == 1 else f"{word}.{count}"

    def _name(self, item: Node | Stage) -> str:
        if item not in self._names:
            self._names[item] = self._fresh("i" if isinstance(item, Node) else item.name)
        return self._names[item]

    def _line(self, depth: int, text: str) -> None:
        self.lines.append("  " * depth + text)

    def _values(self, depth: int, *roots: Node) -> list[str]:
        """Return the text of `roots`, having written a line for each value that they share."""
        order = list(ir.walk(*roots))
        uses = collections.Counter([*roots, *[arg for node in order for arg in node.args]])
        names: dict[Any, str] = {}
        heights: dict[Node, int] = {}
        for node in order:
            heights[node] = 1 + max([heights[arg] for arg in node.args], default=0)
            if node.op == "axis":
                names[node] = self._name(node)
            elif node.op == "load":
                names[node.data] = self._name(node.data)
            shared = uses[node] > 1 and node.reads and node.op != "load"
            if node.args and (shared or heights[node] > _DEEPEST):
                text, names[node] = ir.describe(node, names, _DEEPEST + 1), self._fresh("v")
                self._line(depth, f"{names[node]} = {text}")
                heights[node] = 0
        return [ir.describe(root, names, _DEEPEST + 1) for root in roots]

    def _ranges(self, axes: Sequence[Node]) -> str:
        extents = ("?" if axis.extent == ir.UNBOUNDED else axis.extent for axis in axes)
        return ", ".join(f"{self._name(a)} < {n}" for a, n in zip(axes, extents, strict=True))

    def stage(self, stage: Stage) -> None:
        kind, name = type(stage).__name__.lower(), self._name(stage)
        if not isinstance(stage, Defined):
            reads = "".join(f" {self._name(source)}" for source in stage.sources)
            self._line(
                0, f"{kind} {name}: {stage.dtype}{list(stage.shape)}{reads and ' of' + reads}"
            )
            return
        head = f"{kind} {name}: {stage.dtype}[{self._ranges(stage.axes)}]"
        if isinstance(stage, Scan):
            head += f" {'backwards ' * stage.reverse}along {self._name(stage.axes[stage.along])}"
        if isinstance(stage, Recurrence) and stage.reverse:
            head += (
                f" backwards along {', '.join(self._name(stage.axes[d]) for d in stage.reverse)}"
            )
        self._line(
            0, head + (f" over {self._ranges(stage.inner_axes)}" if stage.inner_axes else "")
        )
        body, *rest = self._values(1, *stage.expressions)
        self._line(1, f"= {body}")
        if isinstance(stage, Scan):
            self._line(1, f"from {rest[0]}")
        elif isinstance(stage, Scatter):
            self._line(1, f"{stage.combine} {rest[0]} at [{', '.join(rest[2:])}] if {rest[1]}")

    def block(self, block: loops.Block, depth: int = 0) -> None:
        for statement in block:
            parts = self._values(depth, *loops.own_expressions(statement))
            self._line(depth, " ".join(self._words(statement, parts)))
            self.block(getattr(statement, "body", ()), depth + 1)

    def _words(self, statement: loops.Statement, parts: list[str]) -> Iterator[str]:
        if isinstance(statement, loops.Store):
            yield f"{self._name(statement.buffer)}[{parts[0]}]"
            yield f"{statement.combine or ''}= {parts[1]}"
            yield from (f"streamed by {shift}" for shift in parts[2:])
        elif isinstance(statement, loops.Loop):
            yield f"{statement.kind} {self._name(statement.axis)} in {parts[0]} .. {parts[1]}"
            yield from [f"by {statement.lanes}"] * (statement.kind == "vector")
        elif isinstance(statement, loops.While):
            yield f"while {parts[0]}, counting {self._name(statement.axis)}"
        elif isinstance(statement, loops.Vector):
            yield f"lanes {self._ranges([statement.lane])}"
            yield from (f"below {count}" for count in parts)
        elif isinstance(statement, loops.Intrinsic):
            yield from (statement.name, *map(self._name, statement.buffers), *parts)
        else:
            yield type(statement).__name__.lower()
            yield from [self._name(statement.buffer)] if hasattr(statement, "buffer") else ()
            yield from parts


def text_of(items: Sequence[Any]) -> str:
    """Return stages, or statements, as text."""
    printer = Printer()
    for item in items:
        printer.stage(item) if isinstance(item, Stage) else printer.block((item,))
    return str(printer)
