"""A compiled CUDA kernel as plain data, for the driver or the emulator to launch.

Every entry point of a step has the same parameters: a device pointer for each of `tensors`, then a
64-bit integer for each of `extents`. Launches run in order on one stream. Temporaries need no
initial contents.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import attrs

from opreg import dim
from opreg.dim import Extent
from opreg.runtime.slot import Slot

MOST_THREADS = 1024
MOST_BLOCK = (1024, 1024, 64)
MOST_GRID = (2**31 - 1, 65535, 65535)
STATIC_SHARED_BYTES = 48 << 10  # a kernel must ask for any more
WARP = 32
VECTOR_BYTES = 16


@attrs.frozen
class Variant:
    """An entry point, and what it takes for granted.

    Attributes:
        alignment: Every pointer is a multiple of this, beside being aligned for its elements.
        indices: Bounds on its 32-bit index arithmetic; each must be below 2**31.
    """

    entry: str
    alignment: int = 1
    indices: tuple[Extent, ...] = ()


@attrs.frozen
class Launch:
    """One grid of blocks.

    Attributes:
        variants: The fastest first. The last takes nothing for granted.
        tiles: The blocks that there is work for; `grid` holds them to the device's limits.
        shared_bytes: What a block uses.
        reproducible: False if atomic additions of floats let the order of threads show.
        dynamic_shared: Whether the launch provides the shared memory. If not, the code declares it.
    """

    variants: tuple[Variant, ...]
    tiles: tuple[Extent, Extent, Extent]
    block: tuple[int, int, int]
    shared_bytes: int = 0
    reproducible: bool = True
    dynamic_shared: bool = False

    @property
    def dynamic_bytes(self) -> int:
        """The shared memory that the launch must provide."""
        return self.shared_bytes * self.dynamic_shared

    def grid(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Return the blocks along x, y and z. With a 0 among them there is nothing to launch."""
        counts = (max(dim.evaluate(extent, sizes), 0) for extent in self.tiles)
        return tuple(map(min, counts, MOST_GRID))

    def entry(self, sizes: Mapping[str, int], addresses: Iterable[int]) -> str:
        """Return the name of the fastest entry point that suits these extents and pointers."""
        addresses = list(addresses)
        return next(
            variant.entry
            for variant in self.variants
            if all(address % variant.alignment == 0 for address in addresses)
            and all(dim.evaluate(bound, sizes) < 1 << 31 for bound in variant.indices)
        )

    def resized(self, sizes: Mapping[str, Extent]) -> Launch:
        """Return the launch with the kernel's own extents replaced by the program's."""

        def actual(extents: Iterable[Extent]) -> tuple[Extent, ...]:
            return tuple(dim.evaluate(extent, sizes) for extent in extents)

        x, y, z = actual(self.tiles)
        variants = tuple(attrs.evolve(v, indices=actual(v.indices)) for v in self.variants)
        return attrs.evolve(self, variants=variants, tiles=(x, y, z))


@attrs.frozen(eq=False)
class Module:
    """CUDA C that needs no headers, and its machine code for `arch`.

    Attributes:
        cubin: Empty if it was compiled only for the emulator.
        unverified: What it uses that a run in the emulator does not vouch for.
    """

    source: str = attrs.field(repr=False)
    arch: str
    cubin: bytes = attrs.field(repr=False)
    unverified: tuple[str, ...] = ()


@attrs.frozen(eq=False)
class CudaStep:
    """One kernel's run, in `Program.steps`. It only reads the first `reads` of its `tensors`."""

    module: Module
    launches: tuple[Launch, ...]
    tensors: tuple[Slot, ...]
    reads: int
    extents: tuple[Extent, ...]
