"""`Decision`: one choice of structure that the compiler has made."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

Option = str | int  # plain data, so that a cache or a log can hold it


@attrs.frozen
class Decision:
    """The `value` taken among `options`.

    Attributes:
        name: `kind:stage`, with `#2`, `#3` and so on where that would repeat.
        source: `"default"`, `"tuned"` if a record gave it, or `"chosen"` if it was pinned.
        why: What the default rests on.
        costs: The seconds of one core that the cost model expects of each option, if it can say.
        stages: Those whose kernels it bears on.
    """

    name: str
    options: tuple[Option, ...]
    value: Option
    source: str
    why: str = ""
    costs: tuple[float, ...] = attrs.field(default=(), repr=False)
    stages: tuple[str, ...] = attrs.field(default=(), repr=False)

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    def __str__(self) -> str:
        return f"{self.name} = {self.value} ({self._origin})"

    @property
    def _origin(self) -> str:
        return f"default: {self.why}" if self.why and self.source == "default" else self.source

    def entry(self) -> str:
        """Return a line of a Python dict that pins it."""
        others = " or ".join(_literal(o) for o in self.options if o != self.value)
        remark = " ".join(f"or {others} ({self._origin})".split())
        return f"{_literal(self.name)}: {_literal(self.value)},  # {remark}"


def _literal(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) and value.isascii() else repr(value)


def pasteable(decisions: Sequence[Decision]) -> Iterator[str]:
    """Yield the lines of the argument of `compile` or `jit` that makes these decisions."""
    if decisions:
        yield "decisions={"
        yield from (f"    {decision.entry()}" for decision in decisions)
        yield "}"
