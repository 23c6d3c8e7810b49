"""A small GPU bundle, run in the emulator and on the mock driver."""

import json
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import opreg
from benchmarks.gpu import build, checks, run, tables
from benchmarks.gpu.case import leaves
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.machines import Emulator
from opreg.compiler import building
from opreg.tuning import offline

TARGET = opreg.Target("cuda", arch="sm_90")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu") / "a bundle"
    names = ["checks/sigmoid", "checks/colour", "memory/transpose", "interop/numbers"]
    build.build(folder, TARGET, names)
    return folder


@pytest.fixture(scope="module")
def offers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    build.build(folder, TARGET, candidates=3, own=("exp", opreg.ops.exp, [opreg.Spec((4096,))]))
    return folder


def results_of(folder, tmp_path, *words, machine=None):
    path = tmp_path / "results.json"
    status = run.main(folder, ["--json", str(path), "--no-compile", *words], machine or Emulator())
    return status, json.loads(path.read_text())


def test_it_runs_with_nothing_but_pytorch_and_numpy(bundle, tmp_path):
    script = """if True:
        import runpy, sys
        absent = "tvm tvm_ffi llvmlite optree ml_dtypes platformdirs filelock msgspec typer"
        sys.modules.update(dict.fromkeys(absent.split()))
        sys.path.insert(0, folder := sys.argv.pop(1))
        import attrs, opreg
        assert attrs.__file__.startswith(folder) and opreg.__file__.startswith(folder)
        runpy.run_path(folder + "/run.py", run_name="__main__")
    """
    command = [sys.executable, "-c", script, bundle, "--no-compile", "--emulate"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 failed" in done.stdout and "Not verified: speed, graph, side stream" in done.stdout
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["emulated"] and results["device"] is None
    assert {"sigmoid", "sigmoid_backward"} <= {report["name"] for report in results["checks"]}
    assert "2 left out, for want of ml_dtypes, optree" in done.stdout
    transpose, of_halves = results["benchmarks"]
    assert (results["interop"][0]["lacks"], of_halves["lacks"]) == ("optree", "ml_dtypes")
    assert transpose["passed"] == ["plain", "out=", "misaligned"]
    assert transpose["seconds"] == {"opreg": None, "PyTorch": None, "copy": None}


def test_autograd_runs_on_carried_programs_and_on_no_others(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "_compiled", None)
    monkeypatch.setattr(building, "recall", None)
    folder = shutil.copytree(bundle, tmp_path / "copy")
    assert results_of(folder, tmp_path, "interop/")[0] == 0
    for path in (folder / "kernels").iterdir():
        path.unlink()
    status, results = results_of(folder, tmp_path, "interop/")
    assert status == 1 and "has no program for this trace" in results["interop"][0]["errors"][0]


def test_a_wrong_or_damaged_kernel_fails_alone(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "copy")
    forward, backward, *_ = json.loads((folder / run.MANIFEST).read_text())["checks"]
    specs = opreg.load(folder / forward["file"], emulate=True).inputs
    opreg.compile(opreg.ops.tanh, *specs, target=TARGET).export(folder / forward["file"])
    (folder / backward["file"]).write_bytes(b"")
    status, results = results_of(folder, tmp_path, "checks/")
    wrong, damaged, *others = results["checks"]
    assert others and not any(report["errors"] for report in others)
    assert status == 1 and wrong["passed"] == [] and "are wrong" in wrong["errors"][0]
    assert "not a file that opreg exported" in damaged["errors"][0]
    status, resumed = results_of(folder, tmp_path, "--resume")
    assert resumed["checks"] == results["checks"] and resumed["benchmarks"][0]["errors"] == []


@pytest.mark.parametrize("name", CASES)
def test_pytorch_itself_meets_each_cases_tolerance(name):
    inputs = CASES[name].data("small", "cpu")
    usual = leaves(CASES[name].theirs(*inputs))
    assert checks.difference(usual, CASES[name].expected(inputs), CASES[name].tolerance) is None


def test_nan_and_small_errors_are_not_passed():
    wanted = torch.tensor([1.0, 1e-3, torch.inf])
    assert checks.difference([wanted.numpy()], [wanted], 1e-6) is None
    for got in ([torch.nan, 1e-3, torch.inf], [1, 1.01e-3, torch.inf], [1, 1e-3, 9], [1]):
        assert checks.difference([np.float32(got)], [wanted], 1e-6)
    assert checks.difference([torch.tensor(4)], [torch.tensor(5)], 1e-3)


class Mocked(Emulator):
    emulated = False

    def describe(self):
        return {"name": "Mock 0", "arch": "sm_90"}


def test_candidates_are_timed_only_on_a_gpu_and_only_if_right(offers, mock, tmp_path):
    folder = shutil.copytree(offers, tmp_path / "copy")
    (entry,) = json.loads((folder / run.MANIFEST).read_text())["tuning"]
    last = folder / entry["candidates"][-1]["file"]
    opreg.compile(opreg.ops.tanh, *opreg.load(last).inputs, target=TARGET).export(last)
    for machine, rounds in ((Emulator(), 0), (Mocked(), 9)):
        status, results = results_of(folder, tmp_path, machine=machine)
        found = results["tuning"][0]["candidates"]
        assert status == 1 and [c["ok"] for c in found] == [True, True, False]
        assert [len(c["seconds"]) for c in found] == [rounds, rounds, 0]
        if machine.emulated:
            with pytest.raises(opreg.OpregError, match="never become records"):
                offline.imported(results)
    assert {record.device for record in offline.imported(results)} == {"Mock 0"}


def test_an_entry_that_hangs_fails_and_a_new_process_carries_on(offers, tmp_path, monkeypatch):
    restarted, seen = threading.Event(), []

    def execv(program, command):
        seen.extend([command, json.loads((tmp_path / "results.json").read_text())])
        restarted.set()

    monkeypatch.setattr(run.os, "execv", execv)
    monkeypatch.setattr(Mocked, "load", lambda self, path: restarted.wait(60))
    results_of(offers, tmp_path, "--entry-seconds", "0.01", machine=Mocked())
    command, saved = seen
    assert command[-1] == "--resume" and saved["tuning"][0]["errors"] == ["it took over 0.01 s"]


def test_a_folder_that_is_not_a_bundle_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(build.BundleError, match="is not a bundle"):
        build.build(tmp_path, TARGET)
    with pytest.raises(build.BundleError, match="no name matches"):
        build.build(tmp_path / "new", TARGET, ["no such name"])
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_results_become_the_manuals_tables_with_their_failures(tmp_path):
    seconds = {"opreg": 2e-4, "PyTorch": 6e-4, "fused": 3e-4, "copy": 1e-4}
    right = {"name": "memory/relu", "errors": [], "inputs": ["float32[9]"], "seconds": seconds}
    wrong = right | {"name": "memory/tanh", "errors": ["wrong"]}
    device = {"name": "H0", "driver": "13.0"}
    results = {"emulated": False, "device": device, "torch": "2", "benchmarks": [right, wrong]}
    page, path = tmp_path / "page.md", tmp_path / "results.json"
    page.write_text(f"before\n{tables.START}\nold\n{tables.END}\nafter")
    path.write_text(json.dumps(results))
    tables.main([str(path), "--into", str(page)])
    text = page.read_text()
    assert text.startswith("before") and text.endswith("after") and "old" not in text
    assert "1 of 2 entries passed. These failed: `memory/tanh`" in text
    relu, tanh = text.splitlines()[-4:-2]
    assert "1.50x" in relu and "50% of a copy" in relu and "failed" in tanh and "x " not in tanh
    path.write_text(json.dumps(results | {"emulated": True}))
    with pytest.raises(SystemExit, match="not results from a GPU"):
        tables.main([str(path), "--into", str(page)])
    assert page.read_text() == text
