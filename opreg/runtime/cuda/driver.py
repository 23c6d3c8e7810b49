"""NVIDIA's driver, through ctypes, so that running needs nothing else installed.

All work is done in a device's primary context, which PyTorch and CuPy use too.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from opreg.errors import AllocationError, TargetError

LIBRARY = "libcuda.so.1"
ARCH_WITHOUT_A_GPU = "sm_90"


_SHAPE = [(name, c_uint) for name in ("gx", "gy", "gz", "bx", "by", "bz", "shared_bytes")]


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (*_SHAPE, ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint))


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS, in its first version, which every driver takes."""

    _fields_ = (("function", c_void_p), *_SHAPE, ("parameters", c_void_p), ("extra", c_void_p))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxGetDevice": (POINTER(c_int),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemsetD32Async": (c_uint64, c_uint, c_size_t, c_void_p),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamIsCapturing": (c_void_p, POINTER(c_int)),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuGraphCreate": (POINTER(c_void_p), c_uint),
    "cuGraphAddKernelNode": (POINTER(c_void_p), c_void_p, c_void_p, c_size_t, POINTER(KernelNode)),
    "cuGraphInstantiateWithFlags": (POINTER(c_void_p), c_void_p, c_uint64),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuGraphDestroy": (c_void_p,),
    "cuGraphExecDestroy": (c_void_p,),
    # The rest are for timing.
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, POINTER(c_void_p)),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventElapsedTime": (POINTER(ctypes.c_float), c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
}
_CAPABILITY = (75, 76)  # the attributes that are a device's major and minor compute capability
_NON_BLOCKING, _RELAXED_CAPTURE = 1, 2
_MOST_DYNAMIC_SHARED = 8  # an attribute of a function
_OUT_OF_MEMORY = 2
_EMULATE = "to check kernels without a GPU, use Target('cuda', emulate=True)"
_OLD_DRIVER = (
    "the code may be from a newer CUDA than the driver supports; update the driver, or, for one "
    "that supports CUDA 12, run `pip install nvidia-cuda-nvrtc-cu12` and compile again beside it"
)
_ADVICE = {
    3: "CUDA does not work in a child forked after its first use; start the child with 'spawn'",
    34: f"only a stub of NVIDIA's driver is installed; {_EMULATE}",
    100: f"no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or, {_EMULATE}",
    200: _OLD_DRIVER,
    209: _OLD_DRIVER,
    700: "some kernel, perhaps an earlier one, has faulted; the process must be restarted",
}


class Driver:
    """The library's functions as attributes. Each raises an error rather than return a status.

    Converting arguments and checking would double the cost of two that every call needs. So
    `launch` and `current_context` take only ctypes' own objects, and return a status for `check`.
    """

    def __init__(self, path: str) -> None:
        try:
            self._library = ctypes.CDLL(path)
            for name, parameters in _SIGNATURES.items():
                function = getattr(self._library, name)
                function.argtypes = parameters
                if name != "cuGetErrorName":
                    function.errcheck = self.check
                setattr(self, name.removesuffix("_v2"), function)
            self.launch = self._library["cuLaunchKernelEx"]
            self.current_context = self._library["cuCtxGetCurrent"]
        except (OSError, AttributeError) as error:
            raise TargetError(
                f"there is no usable NVIDIA driver ({error}); install one, or, {_EMULATE}"
            ) from None
        self.cuInit(0)
        count = ask(c_int, self.cuDeviceGetCount)
        self.devices = tuple(Device(self, ordinal) for ordinal in range(count))

    def __getattr__(self, name: str) -> Callable[..., int]:
        raise AttributeError(name)  # this tells type checkers of those that __init__ sets

    def check(self, status: int, function: Any, arguments: Any = ()) -> int:
        """Raise the error that a status from `function` stands for, if any."""
        if not status:
            return status
        name = c_char_p()
        self.cuGetErrorName(status, byref(name))
        text = f"{function.__name__} failed with {(name.value or b'error %d' % status).decode()}"
        if status == _OUT_OF_MEMORY:
            raise AllocationError(f"the GPU's memory is full: {text}")
        raise TargetError(f"{text}: {_ADVICE[status]}" if status in _ADVICE else text)

    @property
    def version(self) -> str:
        """The newest CUDA that the driver supports."""
        number = ask(c_int, self.cuDriverGetVersion)
        return f"{number // 1000}.{number % 1000 // 10}"


def ask(kind: Any, function: Callable[..., int], *arguments: Any) -> int:
    """Return what `function` writes through its first parameter, a pointer to a `kind`."""
    answer = kind()
    function(byref(answer), *arguments)
    return answer.value or 0


class Device:
    """One GPU. Its context is not created until something runs on it."""

    def __init__(self, api: Driver, ordinal: int) -> None:
        self.api, self.ordinal = api, ordinal
        self.handle = ask(c_int, api.cuDeviceGet, ordinal)
        name = ctypes.create_string_buffer(256)
        api.cuDeviceGetName(name, len(name), self.handle)
        self.name = name.value.decode(errors="replace")
        major, minor = (ask(c_int, api.cuDeviceGetAttribute, k, self.handle) for k in _CAPABILITY)
        self.capability, self.arch = (major, minor), f"sm_{major}{minor}"
        self.lock = threading.RLock()
        # Code is never unloaded, since a CUDA graph may hold it for longer than its executable.
        self._modules: dict[bytes, int] = {}
        # Freeing waits for the device, which the garbage collector must not do at a time it picks.
        self.abandoned: list[int] = []

    def __str__(self) -> str:
        return f"cuda:{self.ordinal} ({self.name}, {self.arch})"

    def runs(self, arch: str) -> bool:
        """Say whether a cubin for `arch` runs here: on its own generation, from its model on."""
        parts = re.fullmatch(r"sm_(\d+)(\d)([a-z]?)", arch)
        if parts is None or int(parts[1]) != self.capability[0]:
            return False
        minor = int(parts[2])
        return minor == self.capability[1] if parts[3] == "a" else minor <= self.capability[1]

    @functools.cached_property
    def context(self) -> int:
        return ask(c_void_p, self.api.cuDevicePrimaryCtxRetain, self.handle)

    @functools.cached_property
    def own_stream(self) -> int:
        """A stream for copies, which neither waits for the caller's streams nor holds them up."""
        with self.aside():
            return ask(c_void_p, self.api.cuStreamCreate, _NON_BLOCKING)

    def is_current(self) -> bool:
        """Say whether this thread has chosen the device, which is quicker than entering it."""
        found = c_void_p()
        return not self.api.current_context(byref(found)) and found.value == self.context

    def __enter__(self) -> None:
        self.api.cuCtxPushCurrent(self.context)

    def __exit__(self, *exception: object) -> None:
        self.api.cuCtxPopCurrent(byref(c_void_p()))

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Make the device current for work that is no part of any graph being captured."""
        mode = c_int(_RELAXED_CAPTURE)
        with self:
            self.api.cuThreadExchangeStreamCaptureMode(byref(mode))
            try:
                yield
            finally:
                self.api.cuThreadExchangeStreamCaptureMode(byref(mode))

    def function(self, cubin: bytes, entry: str, shared_bytes: int) -> int:
        """Return an entry point that may be given `shared_bytes`. A first use loads `cubin`."""
        with self.lock, self.aside():
            if cubin not in self._modules:
                self._modules[cubin] = ask(c_void_p, self.api.cuModuleLoadData, cubin)
            found = ask(
                c_void_p, self.api.cuModuleGetFunction, self._modules[cubin], entry.encode()
            )
            if shared_bytes:
                self.api.cuFuncSetAttribute(found, _MOST_DYNAMIC_SHARED, shared_bytes)
            return found

    def allocate(self, nbytes: int) -> int:
        """Return the address of new memory, to be given to `free`."""
        with self.aside():
            return ask(c_uint64, self.api.cuMemAlloc, max(nbytes, 1))

    def free(self, address: int) -> None:
        """Free memory, which waits for the kernels that are running."""
        # It fails only if the context is broken or gone, and then so is the memory.
        with contextlib.suppress(TargetError), self.aside():
            self.api.cuMemFree(address)

    def free_abandoned(self) -> None:
        """Free the constants of programs that are gone."""
        with self.lock:
            while self.abandoned:
                self.free(self.abandoned.pop())

    def is_capturing(self, stream: int) -> bool:
        """Say whether `stream` is recording a CUDA graph. The device must be current."""
        status = c_int()
        self.api.cuStreamIsCapturing(stream, byref(status))
        return bool(status.value)


@functools.cache
def driver() -> Driver:
    """Return the driver, started; or raise `TargetError` if there is none, or no GPU."""
    return Driver(LIBRARY)


os.register_at_fork(after_in_child=driver.cache_clear)


def newest_cuda() -> int | None:
    """Return the newest major release of CUDA whose code the driver loads, if there is a driver.

    This does not start the driver, which would leave it unusable in a child forked later.
    """
    try:
        return ask(c_int, ctypes.CDLL(LIBRARY).cuDriverGetVersion) // 1000 or None
    except (OSError, AttributeError):
        return None


def devices() -> tuple[Device, ...]:
    """Return the GPUs that can be used, which may be none."""
    try:
        return driver().devices
    except TargetError:
        return ()


def device(ordinal: int) -> Device:
    """Return the GPU that the frameworks call `cuda:ordinal`."""
    found = driver().devices
    if ordinal >= len(found):
        raise TargetError(f"an array is on cuda:{ordinal}, but the driver has {len(found)} GPU(s)")
    return found[ordinal]


def current_device() -> Device:
    """Return the GPU that this thread has chosen, through any framework, or else the first."""
    api = driver()
    if not api.devices:
        raise TargetError(_ADVICE[100])
    if not ask(c_void_p, api.cuCtxGetCurrent):
        return api.devices[0]
    handle = ask(c_int, api.cuCtxGetDevice)
    return next(each for each in api.devices if each.handle == handle)


def default_arch() -> str:
    """Return the architecture that a cuda target means if it names none."""
    return current_device().arch if devices() else ARCH_WITHOUT_A_GPU
