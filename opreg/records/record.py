"""`Record`: one line of a tuning log."""

from __future__ import annotations

import json
import math
from typing import Annotated, Any, Literal

import attrs
import msgspec

FORMAT = 1
# In place of a rule, for a whole function: its decisions, and what its forward pass saves.
STRUCTURE, RESIDUALS = "structure", "residuals"

Status = Literal["default", "trial", "failed", "finalist", "winner"]
Seconds = Annotated[float, msgspec.Meta(gt=0)]


@attrs.frozen(kw_only=True)
class Record:
    """One measurement of one kernel, with one set of knob values, on one device.

    Or it is of a whole function, and its knobs are the decisions that depart from the defaults.

    Attributes:
        operators: Whose work the kernel does. This is for people, and is never matched.
        structure: A digest of the kernel's stages, in which no extent takes part.
        shapes: Of the kernel's inputs and then its outputs, as are `dtypes`.
        loops: The extent of each loop, by which shapes are near or far. A dynamic one is -1.
        family: What devices with the same best schedules have in common.
        version: Of the rule. Records of any other version are retired.
        status: A search measures the `default`, and each other candidate as a `trial` or as
            `failed`. The best are timed again, each as a `finalist` or as the one `winner`.
        default_seconds: The default's time, interleaved with a finalist's or a winner's.
        noise: The share of that time within which the two cannot be told apart.
        time: When it was measured, in seconds since 1970.
    """

    format: Literal[1]
    operators: str = ""
    structure: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    loops: tuple[int, ...]
    device: str
    family: str
    threads: int
    rule: str
    version: str
    status: Status
    knobs: dict[str, Any]
    seconds: Seconds | None = None
    default_seconds: Seconds | None = None
    noise: float | None = None
    error: str | None = None
    time: float = 0.0

    @property
    def task(self) -> tuple[Any, ...]:
        """What is equal for records of one search."""
        kernel = (self.structure, self.shapes, self.dtypes, self.loops)
        return (*kernel, self.device, self.family, self.threads, self.rule, self.version)

    @property
    def is_whole(self) -> bool:
        return self.rule in (STRUCTURE, RESIDUALS)

    @property
    def is_final(self) -> bool:
        return self.status in ("finalist", "winner")

    @property
    def gain(self) -> float:
        """The default's time over this one. It is infinite if the default does not work."""
        return (self.default_seconds or math.inf) / self.seconds if self.seconds else 0.0

    def line(self) -> bytes:
        fields = attrs.asdict(self, recurse=False, filter=lambda _, value: value is not None)
        return f"{json.dumps(fields, allow_nan=False)}\n".encode()


def knob_key(knobs: dict[str, Any]) -> str:
    """Return text that is equal for equal knob values, and tells 1 from true."""
    return json.dumps(knobs, sort_keys=True)


def standing(records: list[Record]) -> list[Record]:
    """Return the winners among one task's records that have not lost since, the best first."""
    finals = sorted(
        (r for r in records if r.is_final or r.status == "failed"), key=lambda record: record.time
    )
    latest = {knob_key(record.knobs): record for record in finals}
    winners = [record for record in latest.values() if record.status == "winner"]
    return sorted(winners, key=lambda record: (-record.gain, -record.time))
