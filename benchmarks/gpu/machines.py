"""Where the bundle runs: a GPU, or the emulator standing in for one."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import opreg
from opreg.runtime.cuda import driver

Call = Callable[[], Any]

_MOST_CALLS, _READING_SECONDS = 20, 2e-3
_LONG_SECONDS = 0.02  # beside which a launch is nothing
_DELAY_CYCLES = 5_000_000


class Gpu:
    """PyTorch's current GPU."""

    emulated, device, size = False, "cuda", "full"

    def __init__(self) -> None:
        # TF32 would give PyTorch less accuracy to reach than opreg has.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False

    def describe(self) -> dict[str, Any] | None:
        found = driver.current_device()
        return {"name": found.name, "arch": found.arch, "driver": driver.driver().version}

    def load(self, path: Path) -> opreg.Executable:
        return opreg.load(path, emulate=self.emulated)

    def put(self, x: Tensor) -> Tensor:
        return x.to(self.device)

    def wait(self) -> None:
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        """Use a stream that starts late, so that a launch on any other would come too soon."""
        self.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(_DELAY_CYCLES)
            yield
        self.wait()

    @functools.cached_property
    def _stream(self) -> Any:
        """One for all graphs, since libraries set up memory for each stream that they meet."""
        return torch.cuda.Stream()

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        self.wait()
        with torch.cuda.stream(self._stream):
            yield
        self.wait()

    def captured(self, call: Call) -> Call:
        """Return what replays a CUDA graph of `call`, and gives its result."""
        graph = torch.cuda.CUDAGraph()
        with self._on_stream():
            gc.disable()  # dropping another graph would spoil the capture
            graph.capture_begin()
            try:
                result = call()
            finally:
                gc.enable()
                graph.capture_end()

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def _seconds(self, call: Call) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        stop.record()
        self.wait()
        return float(start.elapsed_time(stop)) / 1000

    def _waits(self, call: Call) -> bool:
        """Say whether PyTorch waits for the device in `call`, which would spoil a capture."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False

    def clock(self, call: Call, *, waits: bool = False) -> Callable[[], float]:
        """Return what reads the seconds of one call among several, by the GPU's clock.

        Unless the call waits for the device, the calls are replayed from a graph, so that the time
        that Python takes to launch a short kernel does not hide it.
        """
        with self._on_stream():
            call()
            waits = waits or self._waits(call)
            self.wait()
            once = self._seconds(call)
        count = min(int(_READING_SECONDS / once) + 1, _MOST_CALLS)

        def several() -> None:
            for _ in range(count):
                call()

        timed = several if waits else self.captured(several)

        def read() -> float:
            if not waits and once < _LONG_SECONDS:
                timed()  # keeps the GPU busy while the next is launched
            return self._seconds(timed) / count

        return read

    def tidy(self) -> None:
        """Give back the memory of graphs that are gone."""
        torch.cuda.empty_cache()


class Emulator(Gpu):
    """Takes every step that a GPU would, on small arrays. It has no streams and no graphs."""

    emulated, device, size = True, "cpu", "small"

    def describe(self) -> None:
        return None

    def wait(self) -> None:
        pass

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        yield

    def captured(self, call: Call) -> Call:
        return call

    def clock(self, call: Call, *, waits: bool = False) -> Callable[[], float]:
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        return lambda: seconds

    def tidy(self) -> None:
        pass
