"""The rule for planes: a block keeps a panel of rows, and streams the columns past it in tiles.

`operands` says what a plane's contractions stage, `sizes` chooses the `PanelMapping`, and `model`
tells the search for planes which of them are worth forming.
"""

from __future__ import annotations

from opreg.schedules.context import Scheduler
from opreg.schedules.cuda.planes import sizes


def plane(s: Scheduler) -> None:
    """Visit a plane in tiles that stay in registers."""
    if s.kernel.plane is None:
        s.decline("it is not a plane")
    s.launches.append(sizes.choose(s, s.kernel.plane))
