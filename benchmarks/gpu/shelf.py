"""Lets opreg's real front end run without the compiler, on programs that were built beforehand.

Tracing, gradients and the bridge to PyTorch need no TVM. Only the step from a graph to an
executable does, so that step takes a file from the bundle, named by the graph's digest.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import opreg
from benchmarks.gpu.machines import Gpu

FRONT_END = ("optree", "msgspec", "xxhash", "platformdirs")  # the packages that tracing imports


@contextlib.contextmanager
def shelf(folder: Path, machine: Gpu, stock_for: opreg.Target | None = None) -> Iterator[None]:
    """Serve programs from `folder`. With `stock_for`, compile those that it lacks."""
    from opreg.api import signatures
    from opreg.compiler import building
    from opreg.compiler.graph_digest import graph_digest

    def build(graph: Any, target: opreg.Target, structure: Any, options: Any) -> opreg.Executable:
        path = folder / f"kernels/{graph_digest(graph, target)}.opreg"
        if not path.exists():
            if stock_for is None:
                raise LookupError(f"the bundle has no program for this trace of {graph.name}")
            building.build(graph, stock_for, structure, options).export(path)
        exe = machine.load(path)
        exe.argument_structure, exe.result_structure = structure, graph.structure
        return exe

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(signatures, "build", build))
        if machine.emulated:  # whose arrays are the CPU's
            emulated = opreg.Target("cuda", arch="sm_90", emulate=True)
            stack.enter_context(mock.patch("opreg.runtime.arrays.target_of", lambda _: emulated))
        yield
