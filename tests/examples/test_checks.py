"""Every operator in `examples/` passes `opreg.check`, and is written with the public API alone."""

import ast
import importlib
from pathlib import Path

import pytest

import opreg

FOLDER = Path(__file__).parents[2] / "examples"
PROGRAMS = {"c_filter", "demo", "fit_demosaic", "in_tvm", "train_torch"}
# A `jit` function has no samples, so these are the shapes of its inputs.
FUNCTIONS = {"gated_linear_attention": [(5, 2, 2, 3), (5, 2, 2, 3), (5, 2, 2, 4), (5, 2, 2, 3)]}
LONG = {"attention", "roi_align"}  # each would take half a minute
MODULES = sorted(path.stem for path in FOLDER.glob("*.py"))


@pytest.mark.parametrize("name", [name for name in MODULES if name not in {*PROGRAMS, *FUNCTIONS}])
def test_passes_check(name):
    module = importlib.import_module(f"examples.{name}")
    (op,) = {value for value in vars(module).values() if isinstance(value, opreg.Op)}
    report = opreg.check(op, effort="quick" if name in LONG else "normal")
    assert report.ok, str(report)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_passes_check(name, rng):
    function = getattr(importlib.import_module(f"examples.{name}"), name)
    inputs = [rng.standard_normal(shape, "float32") for shape in FUNCTIONS[name]]
    report = opreg.check(function, *inputs, effort="quick")
    assert report.ok, str(report)


@pytest.mark.parametrize("name", MODULES)
def test_imports_only_public_names_and_is_listed(name):
    for node in ast.walk(ast.parse((FOLDER / f"{name}.py").read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("opreg"):
            public = importlib.import_module(node.module).__all__
            assert node.module in ("opreg", "opreg.interop", "opreg.interop.tvm")
            assert {alias.name for alias in node.names} <= set(public)
    assert f"({name}.py)" in (FOLDER / "README.md").read_text()
