"""Compiles everything that the bundle carries, and copies in what runs it."""

import functools
import importlib
import importlib.metadata
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attr
import attrs
import numpy as np

import opreg
from benchmarks.gpu.case import Case, leaves
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.run import MANIFEST, SECTIONS, Entry
from opreg import dtypes

MOST_BYTES = 50_000_000

_ROOT = Path(__file__).parents[2]
_PROGRAMS = ("demo", "fit_demosaic", "train_torch")  # the examples that are not operators
_TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-11}
_LAUNCHER = '''"""Checks and times the kernels in this folder. See `python3 run.py --help`."""

import sys
from pathlib import Path

from benchmarks.gpu.run import main

sys.exit(main(Path(__file__).resolve().parent, sys.argv[1:]))
'''


class BundleError(Exception):
    """The bundle cannot be made as asked."""


def _operators() -> list[opreg.Op]:
    """Return the built-ins and the examples that have samples to be checked on."""
    names = sorted(p.stem for p in (_ROOT / "examples").glob("*.py") if p.stem not in _PROGRAMS)
    modules = [opreg.ops, *[importlib.import_module(f"examples.{name}") for name in names]]
    found = {x.name: x for m in modules for x in vars(m).values() if isinstance(x, opreg.Op)}
    return [op for op in found.values() if "samples" in op.hooks]


def _specs(case: Case, size: str) -> list[opreg.Spec]:
    return [opreg.Spec(tuple(x.shape), x.dtype) for x in case.data(size, "meta")]


@attrs.define
class _Packer:
    """Writes files into the bundle, and returns their entries for its manifest."""

    folder: Path
    target: opreg.Target
    count: int = 0

    def name(self, suffix: str) -> str:
        self.count += 1
        return f"kernels/{self.count}{suffix}"

    def export(self, executable: opreg.Executable) -> str:
        if executable.target.emulate:  # asking for a kernel's registers would compile it
            executable.kernels = tuple(
                attrs.evolve(k, cuda=attrs.evolve(k.cuda, resources=dict))
                for k in executable.kernels
            )
        executable.export(self.folder / (name := self.name(".opreg")))
        return name

    def sample(
        self, name: str, fn: Callable[..., Any], inputs: Sequence[Any], result: Any
    ) -> Entry:
        expected = list(map(np.asarray, leaves(result)))
        given = [x for x in inputs if x is not None]
        np.savez(self.folder / (data := self.name(".npz")), *given, *expected)
        executable = opreg.compile(fn, *inputs, target=self.target)
        file = self.export(executable)
        # Below 1, so that integers must be exact. A reference may be wider than the results.
        tolerance = max(_TOLERANCES.get(dtypes.concrete(y.dtype), 0) for y in executable.outputs)
        return {"name": name, "file": file, "data": data, "tolerance": tolerance}

    def operator(self, op: opreg.Op) -> Iterator[Entry]:
        """Yield its first sample forward, beside its reference, and backward, beside the CPU."""
        rng = np.random.default_rng(0)
        inputs, params = next(iter(op.hooks["samples"](rng)))
        (arguments, attributes), bound = op.arguments(inputs, params), op.bind(**params)
        known = "reference" in op.hooks
        result = op.run_hook("reference", attributes, *arguments) if known else bound(*inputs)
        yield self.sample(op.name, bound, inputs, result)
        results = list(map(np.asarray, leaves(result)))
        floats = lambda xs: any(dtypes.is_float(np.asarray(x).dtype.name) for x in xs)
        if floats(results) and floats(inputs):
            seeds = tuple(np.asarray(rng.standard_normal(y.shape), y.dtype) for y in results)

            def backward(*xs: Any) -> Any:
                cotangent = xs[len(inputs) :] if isinstance(result, tuple) else xs[-1]
                return opreg.backprop(bound)(*xs[: len(inputs)], cotangent)

            given = [*inputs, *seeds]
            yield self.sample(f"{op.name}_backward", backward, given, backward(*given))

    def benchmark(self, name: str, case: Case) -> Iterator[Entry]:
        # Only the emulator runs the small size, which therefore needs no machine code.
        targets = {"full": self.target, "small": attrs.evolve(self.target, emulate=True)}
        files = {
            size: self.export(opreg.compile(case.ours, *_specs(case, size), target=target))
            for size, target in targets.items()
        }
        yield {"name": name, "files": files}

    def tuning(
        self, name: str, fn: Callable[..., Any], specs: Sequence[Any], limit: int
    ) -> Iterator[Entry]:
        from opreg.tuning.offline import candidates

        for k, (ticket, offered) in enumerate(
            candidates(fn, *specs, target=self.target, limit=limit)
        ):
            listed = [{"knobs": knobs, "file": self.export(exe)} for knobs, exe in offered]
            yield {"name": f"{name}/{k}", "ticket": ticket, "candidates": listed}


def _copy_code(folder: Path) -> None:
    package, junk = Path(opreg.__file__).parent, shutil.ignore_patterns("__pycache__", "*.pyi")
    shutil.copytree(package / "runtime", folder / "opreg/runtime", ignore=junk)
    for path in package.glob("*.py"):
        if path.name != "__main__.py":
            shutil.copy(path, folder / "opreg")
    at_home = shutil.ignore_patterns("__pycache__", "__main__.py", "build.py")
    shutil.copytree(Path(__file__).parent, folder / "benchmarks/gpu", ignore=at_home)
    shutil.copy(_ROOT / "benchmarks/__init__.py", folder / "benchmarks")
    shutil.copy(_ROOT / "LICENSE", folder)
    for module in (attr, attrs):
        shutil.copytree(Path(module.__path__[0]), folder / module.__name__, ignore=junk)
    for file in importlib.metadata.files("attrs") or ():
        if file.name == "LICENSE":
            shutil.copy(file.locate(), folder / "attrs")
    (folder / "run.py").write_text(_LAUNCHER)


def build(
    folder: Path,
    target: opreg.Target,
    names: Sequence[str] = (),
    candidates: int = 0,
    own: tuple[str, Callable[..., Any], Sequence[Any]] | None = None,
) -> int:
    """Make the bundle in `folder`, in place of any that is there, and return its bytes.

    Args:
        names: Keep only the entries whose `section/name` contains one of these.
        candidates: How many tuning candidates to carry for each kernel of the benchmark.
        own: A name, a function and its Specs, whose candidates are carried and nothing else.
    """
    folder = folder.resolve()
    replaceable = folder.is_dir() and ((folder / MANIFEST).exists() or not any(folder.iterdir()))
    if folder.exists() and not replaceable:
        raise BundleError(f"{folder} is in the way, and is not a bundle")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        packer = _Packer(Path(scratch, "bundle"), target)
        (packer.folder / "kernels").mkdir(parents=True)
        manifest: dict[str, list[Entry]] = {section: [] for section in SECTIONS}
        failures: list[str] = []
        for section, name, pack in _jobs(packer, candidates, own):
            if any(part in f"{section}/{name}" for part in names or [""]):
                print(f"{section}/{name}", flush=True)
                try:
                    manifest[section] += pack()
                except opreg.OpregError as error:
                    failures.append(f"{section}/{name}: {error}")
        if not any(manifest.values()):
            why = "; ".join(failures) or "no name matches, or no kernel has knobs"
            raise BundleError(f"there is nothing to carry: {why}")
        _copy_code(packer.folder)
        (packer.folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
        size = sum(path.stat().st_size for path in packer.folder.rglob("*"))
        if size > MOST_BYTES:
            raise BundleError(f"it would take {size / 1e6:.0f} MB; carry fewer cases or candidates")
        for results in folder.glob("*.json") if folder.exists() else ():
            if results.name != MANIFEST:  # measurements outlive the bundle that took them
                shutil.copy2(results, packer.folder)
        if folder.exists():
            folder.replace(Path(scratch, "old"))
        packer.folder.replace(folder)
    if failures:
        raise BundleError(f"{folder} is made, but without {'; '.join(failures)}")
    return size


def _jobs(packer: _Packer, candidates: int, own: Any) -> Iterator[tuple[str, str, Any]]:
    if own:
        yield "tuning", own[0], functools.partial(packer.tuning, *own, candidates)
        return
    for op in _operators():
        yield "checks", op.name, functools.partial(packer.operator, op)
    for name, case in CASES.items():
        yield "benchmarks", name, functools.partial(packer.benchmark, name, case)
    for name, case in CASES.items() if candidates else ():
        specs = _specs(case, "full")
        yield "tuning", name, functools.partial(packer.tuning, name, case.ours, specs, candidates)
