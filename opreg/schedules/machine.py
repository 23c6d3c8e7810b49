"""What schedules need to know about a processor."""

from __future__ import annotations

from typing import Any

import attrs

from opreg import dtypes
from opreg.ir.instructions import DOT_PRODUCTS, DotProduct
from opreg.runtime.cuda.launch import STATIC_SHARED_BYTES, VECTOR_BYTES

_INSTRUCTION_SETS = (
    "sse",
    "ssse",
    "avx",
    "fma",
    "f16c",
    "bmi",
    "lzcnt",
    "gfni",
    "xop",
    "sve",
    "fullfp16",
    "dotprod",
    "bf16",
)


@attrs.frozen
class Cpu:
    """A CPU as LLVM knows it, with the sizes of its data caches in bytes."""

    triple: str
    cpu: str
    features: frozenset[str]
    l1: int
    l2: int
    l3: int = 32 << 20

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.triple.startswith("x86") and "avx512f" not in self.features else 32

    @property
    def instruction_sets(self) -> frozenset[str]:
        """The features that a kernel may use, as opposed to hints for tuning."""
        return frozenset(name for name in self.features if name.startswith(_INSTRUCTION_SETS))

    @property
    def dot_products(self) -> list[DotProduct]:
        return [instruction for instruction in DOT_PRODUCTS if instruction.feature in self.features]

    def lanes(self, dtype: str) -> int:
        """Return how many values of `dtype` a vector holds."""
        return self.vector_bytes // dtypes.itemsize(dtype)

    @property
    def options(self) -> dict[str, Any]:
        """The machine as a TVM target."""
        if not self.triple.startswith("x86"):
            return {"kind": "llvm", "mtriple": self.triple, "mcpu": self.cpu}
        # The features but not the model: for recent models LLVM unrolls a register tile's loop
        # until it spills, and no option stops that.
        features = [f"+{name}" for name in sorted(self.features)]
        return {"kind": "llvm", "mtriple": self.triple, "mcpu": "x86-64", "mattr": features}


@attrs.frozen
class Gpu:
    """An NVIDIA GPU of the architecture `arch`.

    Attributes:
        registers: The packs that a thread can hold while enough blocks still share a processor.
        shared_bytes: The shared memory that a block can have while several still share one.
        processors: About how many multiprocessors a large GPU has.
        resident_threads: Enough to keep a large GPU's memory busy.
        l1, l2, l3: The bytes of its caches. The second level is the last.
    """

    arch: str
    registers: int = 32
    shared_bytes: int = STATIC_SHARED_BYTES
    processors: int = 128
    resident_threads: int = 1 << 16
    l1: int = 128 << 10
    l2: int = 32 << 20
    l3: int = 32 << 20

    @property
    def most_shared_bytes(self) -> int:
        """What a block can have on every GPU that runs code for `arch`."""
        return (227 if self.arch in ("sm_90", "sm_100", "sm_103", "sm_110") else 99) << 10

    @property
    def has_warpgroups(self) -> bool:
        """Whether four warps can multiply tiles straight from shared memory, with `wgmma`."""
        return self.arch == "sm_90"

    def lanes(self, dtype: str) -> int:
        """Return how many values of `dtype` a thread moves in one instruction."""
        return VECTOR_BYTES // dtypes.itemsize(dtype)
