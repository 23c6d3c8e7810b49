"""Puts barriers in a user's schedule, and proves that every thread reaches each barrier."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from opreg import ir
from opreg.backends.cuda.grids import Grid, Local
from opreg.errors import ScheduleError
from opreg.ir import Node, loops
from opreg.ir.loops import Barrier, Block, Buffer, If, Loop, Statement, Store

Access = tuple[Buffer, Node]


def _accesses(statement: Statement) -> tuple[list[Access], list[Access]]:
    """Return what `statement` reads and writes of the memory that threads have in common."""
    reads = [(n.data, n.args[1]) for n in ir.find("load", *loops.expressions([statement]))]
    writes = [(s.buffer, s.index) for s in loops.statements([statement]) if isinstance(s, Store)]
    common = lambda accesses: [a for a in accesses if not isinstance(a[0], Local)]
    return common(reads), common(writes)


def _clash(first: Sequence[Access], second: Sequence[Access]) -> bool:
    return any(a is b for a, _ in first for b, _ in second)


def place(block: Block) -> Block:
    """Put a barrier wherever a statement may meet what other threads did since the last one."""
    result: list[Statement] = []
    reads: list[Access] = []
    writes: list[Access] = []
    for statement in block:
        if isinstance(statement, Barrier):
            reads, writes = [], []
        own_reads, own_writes = _accesses(statement)
        rewrites = [w for w in own_writes if w not in writes]  # a thread may rewrite its own place
        if _clash(writes, own_reads + rewrites) or _clash(reads, own_writes):
            result.append(Barrier())
            reads, writes = [], []
        stores = sum(isinstance(s, Store) for s in loops.statements([statement]))
        if isinstance(statement, Loop) and stores > 1:
            body = place(statement.body)
            again = _clash(own_reads, own_writes) and not statement.kind.startswith("blockIdx")
            statement = attrs.evolve(statement, body=body + (Barrier(),) * again)
        result.append(statement)
        reads, writes = reads + own_reads, writes + own_writes
    return tuple(result)


def check_uniform(grid: Grid) -> None:
    """A barrier or a shuffle that some threads skip would hang a GPU, or read rubbish."""
    for outer in loops.statements(grid.body):
        if not isinstance(outer, If | Loop) or getattr(outer, "kind", None) == "let":
            continue
        tests = [outer.condition] if isinstance(outer, If) else [outer.start, outer.stop]
        if not any(n in grid.threads or isinstance(n.data, Local) for n in ir.walk(*tests)):
            continue
        together = ("shuffle_xor", "shuffle_from")
        if any(isinstance(inner, Barrier) for inner in loops.statements(outer.body)) or any(
            node.op in together for node in ir.walk(*loops.expressions(outer.body))
        ):
            raise ScheduleError(
                "threads must wait for each other inside a loop whose length differs between "
                "them; compute the shared stage outside that loop"
            )
