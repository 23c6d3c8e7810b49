import json
import os
import socket
from pathlib import Path

import pytest

import opreg
from opreg import dsl, schedules
from opreg.records import files, versions
from opreg.registry import names
from opreg.runtime.cpu.threads import thread_count
from opreg.tuning import pools
from opreg.tuning.job import TuningError


def test_a_ray_cluster_finishes_after_losing_its_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # listens on loopback alone
    monkeypatch.setenv("PYTHONPATH", str(Path(opreg.__file__).parents[1]))
    thread_count()
    monkeypatch.setenv("OPREG_NUM_THREADS", "3")  # which only the cluster's worker has yet to read
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER", False
    )  # if imported before
    # Even with no dashboard and no usage reports, this process would ask cloud metadata services.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    names.list_ops()
    monkeypatch.setattr(names, "_operators", dict(names._operators))

    class GainAttrs(opreg.Attrs):
        gain: float = opreg.field(1.0, doc="A factor.", gt=0)

    @opreg.register(attrs=GainAttrs)
    def boost(attrs, x):
        return dsl.compute(x.shape, lambda i: dsl.exp(x[i]) * attrs.gain, name="y")

    @boost.schedule("llvm")
    def _(attrs, s):
        lanes = s.knob("lanes", [1, 2, 4, 8, 16])
        if lanes > 1:
            schedules.vectorize(s, schedules.loops(s, "y")[0], lanes)

    actors, append, log = [], files.append, tmp_path / "log"
    remote = pools._Remote.__init__

    def remember(self, actor, subjects):
        actors.append(actor)
        remote(self, actor, subjects)

    def losing(path, records):
        append(path, records)
        if len(log.read_text().splitlines()) == 2:
            pids.append(ray.get(actors[0].__ray_call__.remote(lambda self: os.getpid())))
            os.kill(pids[0], 9)

    pids, fn, spec = [], boost.bind(gain=2), opreg.Spec((4096,))
    monkeypatch.setattr(pools._Remote, "__init__", remember)
    monkeypatch.setattr(files, "append", losing)
    cluster = ray.init(
        "local",
        num_cpus=1,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _node_ip_address="127.0.0.1",
    )
    try:
        report = opreg.tune(opreg.jit(fn), spec, log=log, ray=cluster["address"], timeout=60)
    finally:
        ray.shutdown()
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert len(pids) == 1 and report.trials == 4 and not report.kernels[0].failures
    assert {record["threads"] for record in records} == {3}
    assert records[0]["version"] == versions.of_hook(_)


def test_an_address_where_nothing_listens_is_refused(tmp_path):
    pytest.importorskip("ray")
    with socket.socket() as ours, pytest.raises(TuningError, match="cannot reach"):
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        opreg.tune(opreg.ops.relu, opreg.Spec((8,)), log=tmp_path / "log", ray=address)
