"""The state of the definition that is being traced, and `require`."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import attrs

from opreg.dim import Condition, Requirement, truth_of
from opreg.errors import DefinitionError, ShapeError
from opreg.ir import Node
from opreg.ir.stages import Stage

MOST_OPERATIONS = 10_000


@attrs.define
class Tracing:
    """What one run of a compute function has stated so far."""

    operator: str
    largest_input: int = 0  # in elements, or a guess at that
    for_gpu: bool = False  # which only decides between definitions that give the same results
    requirements: list[Requirement] = attrs.Factory(list)
    reductions: dict[Node, Node] = attrs.Factory(dict)  # and the read of each one's stage
    tensors: list[Any] = attrs.Factory(list)  # every one that has been made, in order
    has_reducers: bool = False
    limited: set[Node] = attrs.Factory(set)  # the axes whose loops may end early
    narrowed: list[tuple[Stage, str]] = attrs.Factory(list)  # Python integers, and types they meet


_current: contextvars.ContextVar[Tracing | None] = contextvars.ContextVar("tracing", default=None)

law: contextvars.ContextVar[str | None] = contextvars.ContextVar("law", default=None)


@contextlib.contextmanager
def relying_on(name: str) -> Iterator[None]:
    """Trace each `dsl.reduce` in a form that is right only if its `combine` keeps one law.

    That is "commutative", "associative", or "neutral" for its `init`. `opreg.check` compares them.
    """
    token = law.set(name)
    try:
        yield
    finally:
        law.reset(token)


def current() -> Tracing:
    """Return the definition being traced; outside one, a state that nothing reads."""
    return _current.get() or Tracing("")


@contextlib.contextmanager
def tracing(operator: str, largest_input: int = 0, for_gpu: bool = False) -> Iterator[Tracing]:
    """Collect what the definition of `operator` states."""
    state = Tracing(operator, largest_input, for_gpu)
    token = _current.set(state)
    try:
        yield state
    finally:
        _current.reset(token)


def require(condition: Any, message: str) -> None:
    """State a condition on shapes: a `ShapeError` now, or at the call for dynamic extents."""
    if isinstance(condition, Condition):
        state = current()
        state.requirements.append(Requirement(condition, f"{state.operator}: {message}"))
    elif (known := truth_of(condition)) is None:
        raise DefinitionError(f"require takes a comparison of extents; got {condition!r}")
    elif not known:
        raise ShapeError(message)


def require_short(operations: int) -> None:
    """Refuse a stage of so many operations: LLVM and NVRTC take time quadratic in them."""
    if operations > MOST_OPERATIONS and _current.get() is not None:
        raise DefinitionError(
            f"a stage has more than {MOST_OPERATIONS:,} operations, since Python's loops are "
            "unrolled; use a dsl.reduce_axis or a dsl.scan, or several stages"
        )
