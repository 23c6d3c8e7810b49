"""What a call needs from the framework that owns its GPU arrays: a stream, memory and copies.

Each framework's allocator knows the stream, so memory from it may be dropped as soon as the
launches that use it are queued. PyTorch's also keeps a captured graph's memory; CuPy's does not.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opreg import dtypes
from opreg.errors import DTypeError, TargetError
from opreg.runtime import arrays
from opreg.runtime.cuda import driver

_held_for_graphs: list[Any] = []


class Torch:
    """PyTorch, on the device of the tensor `like`."""

    def __init__(self, like: Any) -> None:
        self.module, self.like = sys.modules["torch"], like

    owns = staticmethod(arrays.is_torch)
    check = staticmethod(arrays.check_tensor)

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # each of its operations goes to its tensors' device

    def stream_reader(self) -> Callable[[], int]:
        """Return what gives the device's current stream."""
        # The public way builds a Stream, which takes longer than a launch does.
        raw = getattr(self.module._C, "_cuda_getCurrentRawStream", None)
        public, index = self.module.cuda.current_stream, self.like.get_device()
        return functools.partial(raw, index) if raw else lambda: int(public(index).cuda_stream)

    def stream(self) -> int:
        return self.stream_reader()()

    def allocator(self, dtype: str) -> Callable[[Any], Any]:
        """Return what makes a tensor of a shape, with no other argument for PyTorch to parse."""
        allocate: Callable[[Any], Any] = self.empty((0,), dtype).new_empty
        return allocate

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return self.like.new_empty(shape, dtype=getattr(self.module, dtype))

    temporary = empty

    def address(self, x: Any) -> int:
        return int(x.data_ptr())

    def strides(self, x: Any) -> list[int]:
        return [step * x.itemsize for step in x.stride()]

    def is_plain(self, x: Any) -> bool:
        # Autograd makes lazy zeros, which have no memory.
        return bool(x.is_contiguous()) and not (x.is_neg() or x._is_zerotensor())

    def assign(self, target: Any, source: Any) -> None:
        target.copy_(source)


class CuPy:
    """CuPy, on the device of the array `like`."""

    def __init__(self, like: Any) -> None:
        self.module, self.like = sys.modules["cupy"], like

    @staticmethod
    def owns(x: Any) -> bool:
        return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))

    @staticmethod
    def check(x: Any) -> None:
        if x.data.ptr % x.itemsize or not x.dtype.isnative:
            raise DTypeError("a GPU needs elements that are aligned, and in its own byte order")

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        device: contextlib.AbstractContextManager[Any] = self.like.device
        return device

    def stream(self) -> int:
        return int(self.module.cuda.get_current_stream().ptr)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return self.module.empty(shape, dtypes.to_numpy(dtype))

    def temporary(self, shape: Sequence[int], dtype: str) -> Any:
        """Return an array that the caller never sees, and so cannot keep alive for a graph."""
        array = self.empty(shape, dtype)
        if driver.device(self.like.device.id).is_capturing(self.stream()):
            _held_for_graphs.append(array)
        return array

    def address(self, x: Any) -> int:
        return int(x.data.ptr)

    def strides(self, x: Any) -> list[int]:
        return list(x.strides)

    def is_plain(self, x: Any) -> bool:
        return bool(x.flags.c_contiguous)

    def assign(self, target: Any, source: Any) -> None:
        self.module.copyto(target, source)


Framework = Torch | CuPy


def framework_of(on_gpu: Iterable[Any]) -> Framework:
    """Return the first framework that owns one of these arrays, or else one to borrow them."""
    for x in on_gpu:
        if Torch.owns(x):
            return Torch(x)
        if CuPy.owns(x):
            return CuPy(x)
    for name, kind in (("cupy", CuPy), ("torch", Torch)):
        with contextlib.suppress(ImportError):
            return kind(importlib.import_module(name).from_dlpack(x))
    raise TargetError(f"using a {type(x).__name__} on the GPU needs PyTorch or CuPy; install one")
