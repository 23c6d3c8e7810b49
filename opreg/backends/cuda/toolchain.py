"""CUDA C to machine code, through NVRTC or nvcc. Neither needs a GPU or a driver."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

import attrs

from opreg.backends.disk_cache import DiskCache
from opreg.errors import TargetError
from opreg.extras import install_command
from opreg.runtime.cuda import driver
from opreg.runtime.cuda.report import Resources

# The source asks for each multiply-add by name, so a GPU rounds just as the emulator does.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v")
OLDEST = 80


@attrs.frozen
class Binary:
    """What a compiler made of some source, with the resources of each entry point."""

    cubin: bytes
    ptx: str
    resources: Mapping[str, Resources]


class Compiler(Protocol):
    name: str
    release: int  # the major release of CUDA
    architectures: list[int]

    def compile(self, source: str, arch: str) -> tuple[bytes, str, str]:
        """Return the cubin, the PTX and the assembler's log."""


class Nvrtc:
    """NVIDIA's compiler as a library, from the `cuda` extra."""

    def __init__(self, path: Path) -> None:
        # NVRTC opens its built-ins by name, which finds them only if they are loaded already.
        self._builtins = [ctypes.CDLL(str(p)) for p in path.parent.glob("libnvrtc-builtins.so*")]
        self._library = library = ctypes.CDLL(str(path))
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        library.nvrtcGetSupportedArchs(numbers)
        self.name, self.architectures = f"NVRTC {major.value}.{minor.value}", list(numbers)
        self.release = major.value
        # From 12.9 NVRTC has a cache, for which it starts the driver, and whose hits have no log.
        self._options = (*_OPTIONS, *["--no-cache"] * ((major.value, minor.value) >= (12, 9)))

    def compile(self, source: str, arch: str) -> tuple[bytes, str, str]:
        library, program = self._library, ctypes.c_void_p()

        def fetch(what: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
            data = ctypes.create_string_buffer(size.value)
            getattr(library, f"nvrtcGet{what}")(program, data)
            return data.raw

        options = [option.encode() for option in (*self._options, f"--gpu-architecture={arch}")]
        library.nvrtcCreateProgram(
            ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None
        )
        try:
            failed = library.nvrtcCompileProgram(
                program, len(options), (ctypes.c_char_p * len(options))(*options)
            )
            log = fetch("ProgramLog").rstrip(b"\0").decode()
            if failed:
                raise TargetError(f"{self.name} could not compile the kernel:\n{log[:2000]}")
            return fetch("CUBIN"), fetch("PTX").rstrip(b"\0").decode(), log
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


class Nvcc:
    """The compiler of an installed CUDA toolkit."""

    def __init__(self, path: str) -> None:
        self._path = path
        version = re.search(r"\bV((\d+)\.[\d.]+)", self._run("--version"))
        if version is None:
            raise TargetError(f"{path} does not give its version as nvcc does")
        self.name, self.release = f"nvcc {version[1]}", int(version[2])
        self.architectures = list(map(int, re.findall(r"sm_(\d+)", self._run("--list-gpu-code"))))

    def _run(self, *arguments: str, folder: str | None = None) -> str:
        done = subprocess.run(
            [self._path, *arguments], cwd=folder, capture_output=True, check=False
        )
        log = (done.stdout + done.stderr).decode(errors="replace")
        if done.returncode:
            raise TargetError(f"{self._path} failed:\n{log[:2000]}")
        return log

    def compile(self, source: str, arch: str) -> tuple[bytes, str, str]:
        with tempfile.TemporaryDirectory(prefix="opreg-") as folder:
            path = Path(folder, "kernel.cu")
            path.write_text(source, "utf-8")
            options = (*_OPTIONS, f"--gpu-architecture={arch}", "--cubin", "--keep")
            log = self._run(*options, path.name, folder=folder)
            cubin = path.with_suffix(".cubin").read_bytes()
            return cubin, path.with_suffix(".ptx").read_text("utf-8"), log


def _nvrtc_libraries() -> list[Path]:
    package = importlib.util.find_spec("nvidia")
    folders = (package.submodule_search_locations or ()) if package else ()
    return [path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*")]


def _compilers() -> Iterator[Compiler]:
    """Yield pip's NVRTCs, the newest first, and then the nvcc on the path or in `CUDA_HOME`."""
    yield from map(Nvrtc, sorted(_nvrtc_libraries(), key=lambda path: path.name, reverse=True))
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if nvcc := shutil.which("nvcc") or shutil.which("nvcc", path=toolkit):
        yield Nvcc(nvcc)


@functools.cache
def find_compiler() -> Compiler:
    """Return the first compiler whose code this machine's driver loads, or else the first."""
    newest, first = driver.newest_cuda(), None
    for compiler in _compilers():
        if newest is None or compiler.release <= newest:
            return compiler
        first = first or compiler  # it can still compile for another machine
    if first is None:
        raise TargetError(
            f"there is no CUDA compiler; run {install_command('cuda')}, or put nvcc on the PATH"
        )
    return first


def architectures() -> list[str]:
    """Return the architectures that can be compiled for, oldest first."""
    return [f"sm_{n}" for n in sorted(find_compiler().architectures) if n >= OLDEST]


@functools.cache
def _recipe() -> str:
    """Return this file, which is all of opreg that a cubin depends on beside its source."""
    return Path(__file__).read_text("utf-8")


def build(source: str, arch: str) -> Binary:
    """Compile `source` for `arch`, unless the disk cache has the result."""
    compiler = find_compiler()
    if arch not in architectures():
        known = ", ".join(architectures())
        raise TargetError(f"unknown GPU architecture {arch!r}; with {compiler.name} use {known}")
    cache, key = DiskCache.default(), f"{_recipe()} {compiler.name} {arch} {source}"
    entry = cache.get(key)
    if entry is None:
        arch += "a" * (arch == "sm_90")  # which adds `wgmma`, and runs on the same GPUs
        cubin, *texts = compiler.compile(source, arch)
        if (roomier := _with_more_registers(source, _resources(texts[1]))) != source:
            cubin, *texts = compiler.compile(roomier, arch)
        entry = json.dumps(texts).encode() + b"\n" + cubin
        cache.put(key, entry)
    header, cubin = entry.split(b"\n", 1)
    ptx, log = json.loads(header)
    return Binary(cubin, ptx, _resources(log))


def _with_more_registers(source: str, used: Mapping[str, Resources]) -> str:
    """The assembler spills to fit more blocks on a processor, unless told that one is enough."""
    for entry in (name for name, resources in used.items() if resources.spilled_bytes):
        source = re.sub(rf"(__launch_bounds__\(\d+)(?:, \d+)?(\)\s+{entry}\()", r"\1, 1\2", source)
    return source


def _resources(log: str) -> dict[str, Resources]:
    found = {}
    for part in log.split("Compiling entry function '")[1:]:
        registers, spills = (
            re.search(pattern, part)
            for pattern in (r"(\d+) registers", r"(\d+) bytes spill stores")
        )
        if registers and spills:
            found[part.split("'")[0]] = Resources(int(registers[1]), int(spills[1]))
    return found
