"""How a benchmark is declared."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

Array = np.ndarray
Rng = np.random.Generator
Call = Callable[[], Any]


@attrs.frozen
class Problem:
    """The data of one case at one size. Contenders receive all three parts as keywords.

    Attributes:
        inputs: The arrays that are passed at each call.
        constants: Arrays that a contender may prepare ahead of time, such as weights.
        params: Plain values.
        in_place: How many of the first inputs each contender overwrites with its results.
    """

    inputs: Mapping[str, Array]
    constants: Mapping[str, Array] = attrs.field(factory=dict)
    params: Mapping[str, Any] = attrs.field(factory=dict)
    in_place: int = 0

    def __str__(self) -> str:
        first = next(iter(self.inputs.values()))
        return f"{first.dtype}[{','.join(map(str, first.shape))}]"


@attrs.frozen
class Contender:
    """One library's way of doing a case. Given several, a library is judged by its fastest.

    Attributes:
        prepare: Does what a user would do once, and returns the call to time.
    """

    library: str
    prepare: Callable[[Problem], Call]


@attrs.frozen
class Case:
    """One computation, at its usual size and at an awkward one.

    Attributes:
        problem: Takes a generator and the extents in `usual` or `awkward`.
        opreg: An operator, which is called directly, or a function, which is jitted.
        flops: For dense cases, takes the extents and counts the arithmetic.
        rtol, atol: How far each peer's answer may be from opreg's.
        traced: False if `opreg` is to be called as it is, since it goes through PyTorch.
    """

    name: str
    problem: Callable[..., Problem]
    usual: tuple[int, ...]
    awkward: tuple[int, ...]
    opreg: Callable[..., Any]
    peers: list[Contender]
    flops: Callable[..., int] | None = None
    rtol: float = 1e-5
    atol: float = 1e-5
    traced: bool = True

    def extents(self, size: str) -> tuple[int, ...]:
        return self.awkward if size == "awkward" else self.usual

    def at(self, size: str) -> Problem:
        """Return the seeded data for `"usual"` or `"awkward"`."""
        return self.problem(np.random.default_rng(0), *self.extents(size))


def normal(rng: Rng, *shape: int) -> Array:
    return rng.standard_normal(shape, dtype=np.float32)


def aligned(*shape: int, dtype: Any = "float32") -> Array:
    """Return an empty array that starts on a cache line."""
    count = math.prod(shape)
    room = np.empty(count + 64, dtype)
    return room[-room.ctypes.data % 64 // room.itemsize :][:count].reshape(shape)


def one_tensor(rng: Rng, *shape: int) -> Problem:
    return Problem({"x": normal(rng, *shape)})
