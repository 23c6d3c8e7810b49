"""Cubins from NVRTC and from nvcc, for each architecture, with no GPU."""

import re
import shutil
from unittest import mock

import pytest

import opreg
from opreg import Spec, Target, TargetError, ops
from opreg.backends.cuda import toolchain

SPECS = Spec((96, 64), "float16"), Spec((64, 80), "float16"), Spec((500,), "int64")


def mixture(a, b, index):
    """Need tensor cores, shuffles, shared memory, halves and atomics."""
    y = ops.softmax(a @ b)
    return ops.scatter_add(y, index, ops.take(y, index, axis=0), axis=0)


@pytest.fixture
def search_again():
    toolchain.find_compiler.cache_clear()
    yield
    toolchain.find_compiler.cache_clear()


def assert_compiles(arch):
    executable = opreg.compile(mixture, *SPECS, target=Target("cuda", arch=arch))
    for kernel in executable.kernels:
        binary = toolchain.build(kernel.cuda.step.module.source, arch)
        assert binary.cubin.startswith(b"\x7fELF") and f".target {arch}" in binary.ptx
        assert kernel.cuda.step.module.cubin.startswith(b"\x7fELF")
        # The exponential scales this instruction's result itself, and so keeps subnormals.
        others = binary.ptx.replace("ex2.approx.ftz.f32", "")
        assert not re.search(r"\.ftz|(div|sqrt|rcp)\.(approx|full)", others)
    pattern = (
        r"grid \(\d+, 1, 1\), block \(\d+, 1, 1\), \d+ bytes shared, \d+ registers, 0 bytes sp"
    )
    launches = re.findall(r"launch +(.*)", executable.explain())
    assert launches and all(re.match(pattern, line) for line in launches)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "newest"])
def test_nvrtc(arch):
    assert toolchain.find_compiler().name.startswith("NVRTC")
    assert_compiles(toolchain.architectures()[-1] if arch == "newest" else arch)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.usefixtures("search_again")
def test_nvcc_serves_without_nvrtc(monkeypatch):
    monkeypatch.setattr(toolchain, "_nvrtc_libraries", list)
    assert toolchain.find_compiler().name.startswith("nvcc")
    assert_compiles("sm_86")


@pytest.mark.usefixtures("search_again")
def test_without_a_compiler_only_the_emulator_works(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "_nvrtc_libraries", list)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    spec = Spec((3,), "float32")
    with pytest.raises(TargetError, match=r"no CUDA compiler; run `pip install '\.\[cuda\]'`"):
        opreg.compile(lambda x: x * 4.321, spec, target=Target("cuda", arch="sm_90"))
    report = opreg.compile(ops.relu, spec, target=Target("cuda", emulate=True)).explain()
    assert "no CUDA compiler" in report and "block (256, 1, 1)" in report


@pytest.mark.parametrize("arch", ["sm_52", "sm_999", "hopper"])
def test_an_unknown_architecture_lists_the_known_ones(arch):
    with pytest.raises(TargetError, match=f"unknown GPU architecture '{arch}'; .* sm_80, .*sm_90"):
        opreg.compile(ops.relu, Spec((3,), "float32"), target=Target("cuda", arch=arch))


def test_spills_are_seen():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) greedy(volatile float* p) {
      float held[100];
      _Pragma("unroll") for (int k = 0; k < 100; k++) held[k] = p[k + threadIdx.x];
      _Pragma("unroll") for (int k = 0; k < 100; k++) p[k + threadIdx.x] = held[99 - k];
    }"""
    used = toolchain.build(source, "sm_90").resources["greedy"]
    assert used.registers == 64 and used.spilled_bytes > 0  # all that one block can have


@pytest.mark.parametrize(
    ("version", "wanted"), [((12, 8), False), ((12, 9), True), ((13, 0), True)]
)
def test_nvrtcs_own_cache_is_off_where_it_has_one(monkeypatch, tmp_path, version, wanted):
    def report(major, minor):
        major._obj.value, minor._obj.value = version

    library = mock.Mock(nvrtcVersion=report)
    library.nvrtcCompileProgram.return_value = 0
    monkeypatch.setattr(toolchain.ctypes, "CDLL", lambda path: library)
    toolchain.Nvrtc(tmp_path / "libnvrtc.so").compile("", "sm_90")
    assert (b"--no-cache" in list(library.nvrtcCompileProgram.call_args.args[2])) == wanted
