"""PyTorch and CuPy, as they look on the mock driver's GPUs.

PyTorch is the real one, with CPU tensors that claim to be on a GPU. CuPy is an imitation.
"""

import contextlib
import types

import numpy as np
import torch


class Streams:
    """Each device's current stream, and graphs captured from it."""

    def __init__(self, mock):
        self.mock, self.current, self.pool = mock, {}, None

    def keep(self, memory):
        """Hold what is allocated during a capture for as long as the graph, as PyTorch does."""
        if self.pool is not None:
            self.pool.append(memory)

    @contextlib.contextmanager
    def side(self, device=0):
        before, self.current[device] = self.current.get(device, 0), self.mock.new_stream(device)
        try:
            yield self.current[device]
        finally:
            self.current[device] = before

    def captured(self, call):
        """Return what `call` does while a graph is captured, and what replays the graph."""
        with self.side() as handle:
            stream = self.mock.handles[handle]
            works, pool = stream.capture, self.pool = [], []
            try:
                result = call()
            finally:
                stream.capture = self.pool = None
        return result, lambda pool=pool: [work() for work in works]


def torch_on(mock, streams, monkeypatch):
    """Return `place(array, device)`, which makes a tensor."""

    def kind(number):
        class Tensor(torch.Tensor):
            is_cuda, is_cpu, device = True, False, torch.device("cuda", number)

            def get_device(self):
                return number

            def data_ptr(self):
                storage = self.untyped_storage()
                mock.lend(number, storage.data_ptr(), storage.nbytes())
                streams.keep(storage)
                return super().data_ptr()

        return Tensor

    kinds = [kind(number) for number in range(3)]
    current = lambda device: streams.current.get(device, 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", current, raising=False)
    return lambda array, device=0: torch.tensor(array).as_subclass(kinds[device])


def cupy_on(mock, streams):
    """Return the module."""
    chosen = [0]

    class Device:
        def __init__(self, number):
            self.id = number

        def __enter__(self):
            chosen.append(self.id)

        def __exit__(self, *exception):
            chosen.pop()

    class Memory:
        """Goes back to a pool when dropped, graph or no graph; then a kernel faults on it."""

        def __init__(self, host):
            self.host, self.address = host, host.ctypes.data

        def __del__(self):
            mock.memory.pop(self.address, None)

    class ndarray:
        def __init__(self, host, base=None):
            self.host, self.base = host, base
            self.device = base.device if base else Device(chosen[-1])
            self.data = types.SimpleNamespace(ptr=host.ctypes.data if host.size else 0)
            for name in ("shape", "dtype", "strides", "itemsize", "flags"):
                setattr(self, name, getattr(host, name))
            if base is None:
                mock.lend(self.device.id, host.ctypes.data, host.nbytes)
                self.memory = Memory(host)

        T = property(lambda self: ndarray(self.host.T, self))

        def __getitem__(self, index):
            return ndarray(self.host[index], self)

        def __setitem__(self, index, value):
            self.host[index] = getattr(value, "host", value)

        def __dlpack__(self, **keywords):
            raise BufferError("its memory is a GPU's")

        def __dlpack_device__(self):
            return 2, self.device.id

        def get(self):
            return self.host.copy()

    def copyto(target, source):
        assert target.device.id == source.device.id == chosen[-1]
        target[...] = source

    stream = lambda: types.SimpleNamespace(ptr=streams.current.get(chosen[-1], 0))
    return types.SimpleNamespace(
        ndarray=ndarray,
        asarray=lambda array: ndarray(np.array(array, order="C")),
        empty=lambda shape, dtype: ndarray(np.full(shape, 99, dtype)),
        from_dlpack=lambda foreign: foreign.lent,
        copyto=copyto,
        cuda=types.SimpleNamespace(Device=Device, get_current_stream=stream),
    )
