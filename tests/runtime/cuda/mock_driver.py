"""A driver with three GPUs, whose memory is the host's and whose kernels run in the emulator.

It refuses what a real one would: no current context, a handle or a pointer of another device, a
cubin for another architecture, an illegal grid, and waiting or allocating during a capture.
A kernel takes one millisecond by its clock. Copies to the host land only when waited for.
"""

import collections
import ctypes
import inspect
import itertools
import math
import re
import struct
import threading
import types
from ctypes import c_char_p, c_float, c_int, c_int64

import numpy as np

from opreg.runtime.cuda import emulator
from opreg.runtime.cuda.launch import CudaStep, Launch, Variant

CAPABILITIES = [(9, 0), (9, 0), (8, 0)]
ERRORS = {
    "INVALID_VALUE": 1,
    "OUT_OF_MEMORY": 2,
    "NOT_INITIALIZED": 3,
    "NO_DEVICE": 100,
    "INVALID_CONTEXT": 201,
    "NO_BINARY_FOR_GPU": 209,
    "INVALID_HANDLE": 400,
    "NOT_FOUND": 500,
    "ILLEGAL_ADDRESS": 700,
    "STREAM_CAPTURE_UNSUPPORTED": 900,
}
NAMES = {number: f"CUDA_ERROR_{name}".encode() for name, number in ERRORS.items()}
BEFORE_INIT = ("cuInit", "cuGetErrorName", "cuDriverGetVersion")
RELAXED, FIRST_DEVICE, FIRST_CONTEXT = 2, 70, 0x7F00_0000_0000  # handles are not ordinals


class Refusal(Exception):
    pass


def require(condition, error):
    if not condition:
        raise Refusal(error)


def put(kind, address, value):
    kind.from_address(address).value = value


class MockDriver:
    def __init__(self, path):
        self.started, self.visible, self.capacity = False, True, 1 << 30
        self.thread, self.lock = threading.local(), threading.RLock()
        self.handles, self.numbers = {}, itertools.count(0x7E00_0000_0000)
        self.modules = {}  # by cubin, since the emulator runs the source
        self.memory, self.allocated = {}, {}
        self.calls, self.launches, self.crashes = collections.Counter(), [], []
        self.clock, self.version = 0, 13010
        self.default_streams = [self.new_stream(k) for k in range(len(CAPABILITIES))]
        self.handler = ctypes.CFUNCTYPE(c_int, c_char_p, ctypes.POINTER(c_int64))(self.handle)
        hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), "mock_handler")
        hook.value = ctypes.cast(self.handler, ctypes.c_void_p).value

    def handle(self, name, values):
        name = name.decode().removesuffix("_v2")
        method = getattr(self, name)
        try:
            with self.lock:
                self.calls[name] += 1
                require(self.started or name in BEFORE_INIT, "NOT_INITIALIZED")
                method(*values[: len(inspect.signature(method).parameters)])
        except Refusal as refusal:
            return ERRORS[str(refusal)]
        except Exception as error:
            self.crashes.append(error)
            return ERRORS["ILLEGAL_ADDRESS"]
        return 0

    @property
    def stack(self):
        return vars(self.thread).setdefault("stack", [])

    @property
    def device(self):
        require(self.stack, "INVALID_CONTEXT")
        return self.stack[-1]

    def new(self, kind, device, **fields):
        number = next(self.numbers)
        self.handles[number] = types.SimpleNamespace(kind=kind, device=device, **fields)
        return number

    def new_stream(self, device):
        return self.new("stream", device, capture=None, pending=[])

    def get(self, kind, handle):
        found = self.handles.get(handle or self.default_streams[self.device])
        require(found and (found.kind, found.device) == (kind, self.device), "INVALID_HANDLE")
        return found

    def destroy(self, kind, handle):
        self.get(kind, handle)
        del self.handles[handle]

    def lend(self, device, address, nbytes):
        """Count some of the host's memory as a device's."""
        self.memory.pop(address, None)
        self.memory[address] = nbytes, device

    def bytes_at(self, address, device, count=None):
        """Return memory from `address` to the end of its allocation."""
        for start, (nbytes, owner) in reversed(self.memory.copy().items()):
            if start <= address and address + (count or 1) <= start + nbytes:
                require(owner == device, "ILLEGAL_ADDRESS")
                memory = (ctypes.c_uint8 * (start + nbytes - address)).from_address(address)
                return np.frombuffer(memory, np.uint8)[:count]
        require(count is None, "ILLEGAL_ADDRESS")
        return np.empty(0, np.uint8)  # a kernel may hold such a pointer, but not use it

    def queue(self, stream, work):
        capture = self.get("stream", stream).capture
        work() if capture is None else capture.append(work)

    def unsafe_in_a_capture(self):
        capturing = any(getattr(x, "capture", None) is not None for x in self.handles.values())
        relaxed = getattr(self.thread, "mode", 0) == RELAXED
        require(relaxed or not capturing, "STREAM_CAPTURE_UNSUPPORTED")

    def cuInit(self, flags):
        require(self.visible, "NO_DEVICE")
        self.started = True

    def cuGetErrorName(self, status, name):
        put(c_char_p, name, NAMES[status])

    def cuDriverGetVersion(self, version):
        put(c_int, version, self.version)

    def cuDeviceGetCount(self, count):
        put(c_int, count, len(CAPABILITIES))

    def cuDeviceGet(self, device, ordinal):
        put(c_int, device, FIRST_DEVICE + ordinal)

    def cuDeviceGetName(self, name, length, device):
        put(ctypes.c_char * length, name, b"Mock %d" % (device - FIRST_DEVICE))

    def cuDeviceGetAttribute(self, value, which, device):
        put(
            c_int,
            value,
            dict(zip((75, 76), CAPABILITIES[device - FIRST_DEVICE], strict=True))[which],
        )

    def cuDevicePrimaryCtxRetain(self, context, device):
        put(c_int64, context, FIRST_CONTEXT + device - FIRST_DEVICE)

    def cuCtxGetCurrent(self, context):
        put(c_int64, context, FIRST_CONTEXT + self.device if self.stack else 0)

    def cuCtxGetDevice(self, device):
        put(c_int, device, FIRST_DEVICE + self.device)

    def cuCtxPushCurrent(self, context):
        require(context - FIRST_CONTEXT in range(len(CAPABILITIES)), "INVALID_CONTEXT")
        self.stack.append(context - FIRST_CONTEXT)

    def cuCtxPopCurrent(self, context):
        self.cuCtxGetCurrent(context)
        self.stack.pop()

    def cuModuleLoadData(self, module, image):
        self.unsafe_in_a_capture()
        (code,) = [
            m for m in self.modules.values() if ctypes.cast(m.cubin, ctypes.c_void_p).value == image
        ]
        require(code.cubin.startswith(b"\x7fELF"), "INVALID_VALUE")
        require(code.arch == "sm_{}{}".format(*CAPABILITIES[self.device]), "NO_BINARY_FOR_GPU")
        put(c_int64, module, self.new("module", self.device, code=code))

    def cuModuleGetFunction(self, function, module, name):
        code, entry = self.get("module", module).code, ctypes.string_at(name).decode()
        require(f".text.{entry}\0".encode() in code.cubin, "NOT_FOUND")
        parameters = re.search(rf"\b{entry}\((.*)\) {{", code.source)[1].split(",")
        fields = {"code": code, "entry": entry, "parameters": parameters, "most_shared": 48 << 10}
        put(c_int64, function, self.new("function", self.device, **fields))

    def cuFuncSetAttribute(self, function, which, value):
        require(which == 8 and value <= 227 << 10, "INVALID_VALUE")
        self.get("function", function).most_shared = value

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        *shape, stream, _, count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        require(not count, "INVALID_VALUE")
        self.queue(stream, self.work_of(function, *shape, parameters, extra, stream))

    def work_of(self, function, gx, gy, gz, bx, by, bz, shared, parameters, extra, stream=None):
        kernel, grid, block = self.get("function", function), (gx, gy, gz), (bx, by, bz)
        require(min(grid + block) > 0 and gx < 1 << 31 and max(gy, gz) < 1 << 16, "INVALID_VALUE")
        require(shared <= kernel.most_shared, "INVALID_VALUE")
        require(math.prod(block) <= 1024 and not extra, "INVALID_VALUE")
        pointers = (c_int64 * len(kernel.parameters)).from_address(parameters)
        values = [c_int64.from_address(pointer).value for pointer in pointers]
        count = sum("*" in parameter for parameter in kernel.parameters)
        launch = Launch((Variant(kernel.entry),), grid, block, shared, False, dynamic_shared=True)
        step = CudaStep(kernel.code, (launch,), (), 0, tuple(values[count:]))
        record = {"entry": kernel.entry, "addresses": values[:count], "device": kernel.device}
        self.launches.append(types.SimpleNamespace(stream=stream, **record))

        def work():
            emulator.run_step(step, [self.bytes_at(a, kernel.device) for a in values[:count]], {})
            self.clock += 1

        return work

    def cuMemAlloc(self, address, nbytes):
        self.unsafe_in_a_capture()
        require(nbytes, "INVALID_VALUE")
        require(nbytes <= self.capacity, "OUT_OF_MEMORY")
        memory = emulator.device_memory(nbytes)
        self.lend(self.device, memory.ctypes.data, nbytes)
        self.allocated[memory.ctypes.data] = memory
        put(c_int64, address, memory.ctypes.data)

    def cuMemFree(self, address):
        self.unsafe_in_a_capture()
        self.allocated.pop(address)[:] = 0xFF
        del self.memory[address]

    def cuMemcpyHtoDAsync(self, to, source, nbytes, stream):
        target = self.bytes_at(to, self.device, nbytes)
        self.queue(stream, lambda: ctypes.memmove(target.ctypes.data, source, nbytes))

    def cuMemcpyDtoHAsync(self, to, source, nbytes, stream):
        data = self.bytes_at(source, self.device, nbytes).tobytes()
        self.get("stream", stream).pending.append(lambda: ctypes.memmove(to, data, nbytes))

    def cuMemsetD32Async(self, to, value, count, stream):
        require(to % 4 == 0, "INVALID_VALUE")
        words = self.bytes_at(to, self.device, 4 * count).view(np.uint32)
        self.queue(stream, lambda: words.fill(value))

    def cuStreamCreate(self, stream, flags):
        put(c_int64, stream, self.new_stream(self.device))

    def cuStreamDestroy(self, stream):
        self.destroy("stream", stream)

    def cuStreamSynchronize(self, stream):
        self.unsafe_in_a_capture()
        found = self.get("stream", stream)
        require(found.capture is None, "STREAM_CAPTURE_UNSUPPORTED")
        while found.pending:
            found.pending.pop(0)()

    def cuStreamIsCapturing(self, stream, status):
        put(c_int, status, self.get("stream", stream).capture is not None)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        old, self.thread.mode = getattr(self.thread, "mode", 0), c_int.from_address(mode).value
        put(c_int, mode, old)

    def cuStreamBeginCapture(self, stream, mode):
        self.get("stream", stream).capture = []

    def cuStreamEndCapture(self, stream, graph):
        found = self.get("stream", stream)
        put(c_int64, graph, self.new("graph", self.device, works=found.capture))
        found.capture = None

    def cuGraphCreate(self, graph, flags):
        put(c_int64, graph, self.new("graph", self.device, works=[]))

    def cuGraphAddKernelNode(self, node, graph, after, count, kernel):
        """A node's handle is its number. It runs as early as its dependences allow."""
        works = self.get("graph", graph).works
        work = self.work_of(*struct.unpack("P7IPP", ctypes.string_at(kernel, 56)))
        works.insert(max((c_int64 * count).from_address(after) if count else [0]), work)
        put(c_int64, node, len(works))

    def cuGraphInstantiateWithFlags(self, ready, graph, flags):
        self.unsafe_in_a_capture()
        put(c_int64, ready, self.new("ready", self.device, works=self.get("graph", graph).works))

    def cuGraphLaunch(self, ready, stream):
        require(self.get("stream", stream).capture is None, "STREAM_CAPTURE_UNSUPPORTED")
        for work in self.get("ready", ready).works:
            self.queue(stream, work)

    def cuGraphDestroy(self, graph):
        self.destroy("graph", graph)

    def cuGraphExecDestroy(self, ready):
        self.destroy("ready", ready)

    def cuEventCreate(self, event, flags):
        put(c_int64, event, self.new("event", self.device))

    def cuEventRecord(self, event, stream):
        found, time = self.get("event", event), self.clock
        self.get("stream", stream).pending.append(lambda: setattr(found, "time", time))

    def cuEventElapsedTime(self, milliseconds, start, stop):
        put(c_float, milliseconds, self.get("event", stop).time - self.get("event", start).time)

    def cuEventDestroy(self, event):
        self.destroy("event", event)
