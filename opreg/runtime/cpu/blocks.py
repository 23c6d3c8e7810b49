"""Memory for large results and workspaces, which is used again once nothing refers to it.

The C library gives a block this large straight back to the system, which must then clear every page
at the next call. That takes as long as a kernel that is bound by memory does.
"""

from __future__ import annotations

import collections
import contextlib
import math
import mmap
import weakref
from typing import Any

import numpy as np

from opreg.runtime.arrays import Array

LARGE = 32 << 20  # bytes; glibc keeps smaller blocks itself
_LARGEST = 1 << 29
_SLACK = 1.25

_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=4)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an array whose elements may be anything."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if not LARGE <= size <= _LARGEST or (block := _take(size)) is None:
        return np.empty(shape, dtype)
    flat = np.frombuffer(block, np.uint8, size)  # which every view of the result keeps alive
    weakref.finalize(flat, _give_back, block).atexit = False
    return flat.view(dtype).reshape(shape)


def _take(size: int) -> mmap.mmap | None:
    for block in reversed(tuple(_spare)):
        if size <= len(block) <= _SLACK * size:
            with contextlib.suppress(ValueError):  # another thread has taken it
                _spare.remove(block)
                return block
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError:
        _spare.clear()
        return None
    _advise(block, "MADV_HUGEPAGE")
    return block


def _give_back(block: mmap.mmap) -> None:
    _advise(block, "MADV_FREE")  # so that the system may still take the pages if it needs them
    _spare.append(block)


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system has each
        block.madvise(getattr(mmap, advice))
