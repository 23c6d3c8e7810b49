"""`PlaneModel`: what the search for planes needs to know about a target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from opreg.ir import Node
from opreg.ir.stages import Compute
from opreg.transforms.planes import costs
from opreg.transforms.planes.regions import Region
from opreg.transforms.planes.visits import Visit


class PlaneModel:
    """What one visit to a plane can do, and what it costs. The answers here are a CPU's.

    Attributes:
        streams: Whether a panel of rows has nothing but registers. It then makes one pass over the
            columns, and no sink combines the terms of different panels.
        multiplies_halves: Whether a contraction is far faster if both operands are of a half type.
    """

    streams: ClassVar[bool] = False
    multiplies_halves: ClassVar[bool] = False

    def fits(self, visit: Visit, products: Mapping[Node, Compute]) -> bool:
        """Say whether one kernel has room for `visit`."""
        return True

    def verdict(
        self, region: Region, products: Mapping[Node, Compute], visits: Sequence[Visit]
    ) -> tuple[bool, str]:
        """Say whether tiles are better than storing the plane, and why."""
        return costs.verdict(region, products, visits)
