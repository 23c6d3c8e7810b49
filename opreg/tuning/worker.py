"""A process that serves requests within time limits, and is replaced when it dies or hangs.

It is forked, which takes milliseconds, needs nothing pickled, and runs no `__main__` again. A GPU
cannot be used across a fork, so for cuda it is a new interpreter that is sent the job.
"""

from __future__ import annotations

import contextlib
import faulthandler
import math
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import attrs

from opreg.runtime.platforms import platform_of
from opreg.tuning import transport
from opreg.tuning.job import Job, Place, Survey, TuningError
from opreg.tuning.programs import Programs
from opreg.tuning.space import Declaration
from opreg.tuning.trials import Outcome, Trials

_STARTING = 300.0
_GRACE = 5
_LONGEST_ERROR = 300
_ENTRY = "import sys; sys.path[:] = sys.argv[2:]; import opreg.tuning.worker as w; w.main()"


class Worker:
    """One device's worker, as its parent sees it."""

    def __init__(self, job: Job) -> None:
        if job.target.emulate:
            raise TuningError("the emulator's timings say nothing about a GPU, so it cannot tune")
        platform = platform_of(job.target)
        if not platform.present():
            raise TuningError("there is no GPU to tune on; use a Ray cluster, or the GPU bundle")
        self._programs = Programs(job)
        if reason := self._programs.compiled(Place()).program.unrunnable:
            raise TuningError(f"candidates must run where they are tuned, but {reason}")
        self._pid: int | None = None
        self._forks = not platform.on_device

    def survey(self) -> Survey:
        return self._programs.survey(Place())

    def request(self, *request: Any, within: float = math.inf) -> Outcome:
        """Have the process call a method of `Trials`. A crash or a hang is an outcome too.

        It is given up after `within` seconds, through no fault of its own.
        """
        route: list[tuple[Declaration, str]] = []
        limit, end = self._programs.job.timeout, time.monotonic() + within
        try:
            if self._pid is None:
                self._start()
            self._pipe.send(request)
            while self._pipe.poll(min(limit, max(end - time.monotonic(), 0))):
                message = self._pipe.recv()
                if isinstance(message, Outcome):
                    outcome = message
                    break
                if isinstance(message, tuple):
                    route.append(message)
                else:
                    limit = message
            else:
                late = time.monotonic() >= end
                outcome = Outcome(error=f"stopped after {limit:.3g} s", spoilt=True, late=late)
        except (EOFError, ConnectionError):
            outcome = Outcome(error=self.close())
        if outcome.spoilt:
            self.close()
        error = outcome.error and " ".join(outcome.error.split())[:_LONGEST_ERROR]
        return attrs.evolve(outcome, route=tuple(route), error=error)

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._process: subprocess.Popen[bytes] | None = None
        with theirs:
            if self._forks:
                with warnings.catch_warnings():  # opreg's own threads are safe across a fork
                    warnings.simplefilter("ignore", DeprecationWarning)
                    warnings.filterwarnings("ignore", ".*JAX is multithreaded")
                    self._pid = os.fork()
                if self._pid == 0:
                    self._pipe.close()
                    _serve(theirs, self._output.fileno(), self._programs)
                return
            packed, number = transport.pack(self._programs.job), theirs.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _ENTRY, str(number), *sys.path],
                stdout=self._output,
                stderr=self._output,
                pass_fds=[number],
            )
            self._pid = self._process.pid
        self._pipe.send_bytes(packed)
        if not self._pipe.poll(_STARTING):
            raise TuningError(f"a worker did not start in {_STARTING:.0f} s")
        self._pipe.recv()

    def close(self) -> str:
        """End the process, if there is one, and say how it died."""
        pid, self._pid, code = self._pid, None, 0
        if pid is None:
            return ""
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            if self._process is None:
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            else:
                code = self._process.wait()
        with self._pipe, self._output as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _LONGEST_ERROR))
            last = output.read().decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return ": ".join([f"crashed ({how})", *last])


def _serve(pipe: Connection, output: int, programs: Programs | None) -> NoReturn:
    """Answer requests until the parent goes. This never returns into the code that forked."""
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGSEGV, signal.SIGABRT):
            signal.signal(number, signal.SIG_DFL)
        # A notebook's streams are sockets that belong to the parent.
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        if programs is None:
            programs = Programs(transport.unpack(pipe.recv_bytes()))
            pipe.send(None)

        def notify(message: Any) -> None:
            if not isinstance(message, tuple):  # a hung worker ends even if its parent is killed
                signal.alarm(math.ceil(message) + _GRACE)
            pipe.send(message)

        trials = Trials(programs, notify)
        while True:
            request = pipe.recv()
            notify(programs.job.timeout)
            outcome = trials.serve(*request)
            signal.alarm(0)
            pipe.send(outcome)
    except BaseException as error:
        os.write(2, f"{type(error).__name__}: {error}".encode(errors="replace"))
    finally:
        os._exit(1)


def main() -> NoReturn:
    _serve(Connection(int(sys.argv[1])), 2, None)
