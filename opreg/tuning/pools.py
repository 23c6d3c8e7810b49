"""Where requests run: on this machine, or on each device of a Ray cluster."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Protocol

from opreg.errors import OpregError
from opreg.extras import need
from opreg.runtime.platforms import platform_of
from opreg.tuning import transport
from opreg.tuning.job import Job, Survey, TuningError
from opreg.tuning.trials import Outcome
from opreg.tuning.worker import Worker

_RESTARTS = 3
_CONNECTING = 5.0
_STARTING = 300.0
_STRAGGLING = 30.0


class Station(Protocol):
    """One device, which takes one request at a time. A future fails only if it is lost."""

    survey: Survey

    def submit(self, *request: Any, within: float) -> Future[Outcome]: ...


class _Local:
    def __init__(self, job: Job) -> None:
        self.worker = Worker(job)
        self.survey = self.worker.survey()

    def submit(self, *request: Any, within: float) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_result(self.worker.request(*request, within=within))
        return future


@contextlib.contextmanager
def here(job: Job) -> Iterator[list[Station]]:
    """Yield this machine's device."""
    station = _Local(job)
    try:
        yield [station]
    finally:
        station.worker.close()


class RayWorker:
    """A Ray actor. Candidates run in its child, so that their crashes do not restart it."""

    def __init__(self, packed: bytes, threads: str | None) -> None:
        if threads:
            os.environ["OPREG_NUM_THREADS"] = threads
        self._packed = packed
        self._worker: Worker | None = None

    def _started(self) -> Worker:
        self._worker = self._worker or Worker(transport.unpack(self._packed))
        return self._worker

    def survey(self) -> Survey | str:
        try:
            return self._started().survey()
        except OpregError as error:
            return str(error)

    def request(self, *request: Any, within: float) -> Outcome:
        return self._started().request(*request, within=within)


class _Remote:
    def __init__(self, actor: Any, survey: Survey) -> None:
        self._actor, self.survey = actor, survey

    def submit(self, *request: Any, within: float) -> Future[Outcome]:
        future: Future[Outcome] = self._actor.request.remote(*request, within=within).future()
        return future


def _places(
    nodes: list[dict[str, Any]], processor: str
) -> Iterator[tuple[str, Mapping[str, float]]]:
    """Yield a node and the resources that reserve a whole device, for each device."""
    machines = set()
    for node in (node for node in nodes if node["Alive"]):
        resources, machine = (
            node["Resources"],
            (node["NodeManagerHostname"], node["NodeManagerAddress"]),
        )
        if processor == "GPU":
            yield from [(node["NodeID"], {"num_gpus": 1})] * int(resources.get("GPU", 0))
        elif resources.get("CPU") and machine not in machines:  # two nodes may share one CPU
            machines.add(machine)
            yield node["NodeID"], {"num_cpus": resources["CPU"]}


def _connect(ray: Any, address: str) -> None:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        if host and port.isdigit():  # Ray itself would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECTING).close()
        ray.init(address=address, logging_level="error", log_to_driver=False)
    except (OSError, ValueError, RuntimeError, OverflowError) as error:
        raise TuningError(f"cannot reach a Ray cluster at {address!r}: {error}") from error


@contextlib.contextmanager
def cluster(job: Job, address: str) -> Iterator[list[Station]]:
    """Yield the devices of a Ray cluster. A connection that is already open is used, and kept."""
    ray, packed = need("ray", "ray"), transport.pack(job)
    affinity = need("ray.util.scheduling_strategies", "ray").NodeAffinitySchedulingStrategy
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            _connect(ray, address)
            stack.callback(ray.shutdown)
        threads = os.environ.get("OPREG_NUM_THREADS")
        actor_class = ray.remote(max_restarts=_RESTARTS, max_task_retries=_RESTARTS)(RayWorker)
        actors, processor = {}, platform_of(job.target).processor
        for node, resources in _places(ray.nodes(), processor):
            placed = actor_class.options(scheduling_strategy=affinity(node, False), **resources)
            actor = placed.remote(packed, threads)
            stack.callback(ray.kill, actor)
            actors[actor.survey.remote()] = actor
        yield _ready(ray, actors, processor)


def _ready(ray: Any, actors: dict[Any, Any], processor: str) -> list[Station]:
    stations: list[Station] = []
    waiting, why = list(actors), f"it has no free {processor}"
    while waiting:
        done, waiting = ray.wait(waiting, timeout=_STRAGGLING if stations else _STARTING)
        if not done:
            break
        try:
            answer = ray.get(done[0])
        except ray.exceptions.RayError as error:
            answer = str(error).strip().splitlines()[-1]
        if isinstance(answer, str):
            why = answer
        else:
            stations.append(_Remote(actors[done[0]], answer))
    if not stations:
        raise TuningError(f"no device of the Ray cluster can tune this: {why}")
    return stations
