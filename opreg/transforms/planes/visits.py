"""`Visit`: the sinks that one kernel computes on its way through a plane."""

from __future__ import annotations

import attrs

from opreg import dtypes, ir
from opreg.ir import Node
from opreg.ir.planes import Plane
from opreg.ir.stages import count
from opreg.transforms.planes.coordinates import Sink
from opreg.transforms.planes.rescaling import weighted


@attrs.frozen(eq=False)
class Visit:
    """One kernel's visit to a plane."""

    plane: Plane
    sinks: tuple[Sink, ...]

    @property
    def reads(self) -> dict[Node, Sink]:
        return {sink.read: sink for sink in self.sinks if sink.kind}

    @property
    def has_passes(self) -> bool:
        """Whether some sink needs the result of another."""
        return any(n in self.reads for sink in self.sinks for n in ir.find("load", sink.term))

    @property
    def can_rescale(self) -> bool:
        return all(weighted(sink, self.reads, self.plane) for sink in self.sinks)

    @property
    def column_bytes(self) -> int:
        """The size of the column sinks for one place in the batch."""
        sums = [sink for sink in self.sinks if not self.plane.rows.meets(sink.kept)]
        sizes = (
            count(set(s.kept).difference(self.plane.batch)) * dtypes.itemsize(s.term.dtype)
            for s in sums
        )
        return sum(sizes) if self.plane.rows.axes else 0
