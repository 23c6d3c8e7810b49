"""`CompiledFunction`: a function's program and plans. `Executable` adds the ways to call it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from opreg.errors import OpregError, blaming
from opreg.runtime import arguments
from opreg.runtime.arrays import Array
from opreg.runtime.decision import Decision
from opreg.runtime.nesting import Structure
from opreg.runtime.platforms import platform_of
from opreg.runtime.program import Plan, Program
from opreg.runtime.report import KernelReport, explain
from opreg.runtime.views import Variants
from opreg.spec import Spec
from opreg.target import Target

_KEPT_PLANS = 256


@attrs.define(eq=False, repr=False, slots=False)
class CompiledFunction:
    """A program with its description, which is what an exported file holds.

    Attributes:
        narrowed: For each input that is a Python integer, the types that it must fit in.
        decisions: The choices of structure that the compiler made, unless it has been loaded.
        record: The tuning record that gave them, or why none of this function's did.
        explanation: What `explain()` said when it was exported, if it has been loaded.
        variants: What compiles it again for inputs that are views, unless those must be copied.
        copied: The names of the large inputs that calls have had to copy.
    """

    program: Program
    target: Target
    kernels: tuple[KernelReport, ...]
    argument_structure: Structure
    result_structure: Structure
    drawing: Callable[[str], str] | None = None
    narrowed: Mapping[int, Sequence[str]] = attrs.field(kw_only=True, factory=dict)
    decisions: tuple[Decision, ...] = attrs.field(kw_only=True, default=())
    record: str = attrs.field(kw_only=True, default="")
    explanation: str | None = attrs.field(kw_only=True, default=None)
    variants: Variants | None = attrs.field(kw_only=True, default=None)
    copied: set[str] = attrs.field(init=False, factory=set)
    _plans: dict[Any, Plan] = attrs.field(init=False, factory=dict)

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """The Specs of the arrays that it takes, flattened."""
        return self.program.inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """The Specs of the arrays that it returns, flattened."""
        return self.program.outputs

    def host_inputs(self, leaves: Sequence[Any]) -> list[Array]:
        """Return the flattened arguments as NumPy arrays, having checked their types."""
        given: list[Array] = []
        try:
            for k, (leaf, spec) in enumerate(zip(leaves, self.inputs, strict=True)):
                given.append(arguments.host_input(leaf, spec, self.narrowed.get(k, ())))
        except OpregError:
            with blaming(f"the input {self.program.input_names[len(given)]!r}"):
                raise
        return given

    def plan(self, shapes: tuple[tuple[int, ...], ...]) -> Plan:
        """Return the plan for inputs of these shapes, having checked them."""
        plan = self._plans.get(shapes)
        if plan is None:
            plan = platform_of(self.target).plan(
                self.program, arguments.sizes_of(self.program, shapes)
            )
            remember(self._plans, shapes, plan)
        return plan

    def explain(self) -> str:
        """Describe the decisions, and each kernel: its rule, knobs and bound, and what slows it."""
        text = self.explanation or explain(
            self.program, self.target, self.kernels, self.decisions, self.record
        )
        names = ", ".join(map(repr, sorted(self.copied)))
        return (
            f"{text}\n\nslow: calls have copied {names} before the kernels ran" if names else text
        )


def remember(cache: dict[Any, Any], key: Any, value: Any, limit: int = _KEPT_PLANS) -> None:
    """Add to a cache that threads read without a lock, dropping its older half when it is full."""
    if len(cache) >= limit:
        for old in list(cache)[: limit // 2]:
            cache.pop(old, None)
    cache[key] = value
