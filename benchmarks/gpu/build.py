"""Compiles everything that the bundle carries, and copies in what runs it."""

import functools
import importlib
import importlib.metadata
import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import attr
import attrs
import numpy as np
import torch

import opreg
from benchmarks.gpu import checks, interop
from benchmarks.gpu.case import Case, leaves
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.constructs import Construct, constructs
from benchmarks.gpu.machines import Emulator
from benchmarks.gpu.run import MANIFEST
from benchmarks.gpu.sections import SECTIONS, Entry, Examiner
from benchmarks.gpu.shelf import FRONT_END
from opreg import dtypes
from opreg.api.dispatch import compile_with
from opreg.compiler.options import Choices, Options

MOST_BYTES = 50_000_000

_ROOT = Path(__file__).parents[2]
_PROGRAMS = ("demo", "fit_demosaic", "train_torch")  # the examples that are not operators
_TOLERANCES = {"bfloat16": 1.6e-2, "float16": 2e-3, "float32": 2e-5, "float64": 1e-11}
_AT_HOME = ("__main__.py", "build.py", "constructs.py", "evidence", "tables.py")
_LAUNCHER = '''"""Checks and times the kernels in this folder. See `python3 run.py --help`."""

import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
sys.path.append(str(FOLDER / "packages" / "{}.{}".format(*sys.version_info)))

if __name__ == "__main__":
    from benchmarks.gpu.run import main

    sys.exit(main(FOLDER, sys.argv[1:]))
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
    job: int = 0
    count: int = 0

    def name(self, suffix: str) -> str:
        self.count += 1
        return f"kernels/{self.job}-{self.count}{suffix}"

    def export(self, executable: opreg.Executable) -> str:
        if executable.target.emulate:  # asking for a kernel's registers would compile it
            executable.kernels = tuple(
                attrs.evolve(k, cuda=attrs.evolve(k.cuda, resources=dict))
                for k in executable.kernels
            )
        executable.export(self.folder / (name := self.name(".opreg")))
        return name

    def sample(
        self,
        name: str,
        fn: Callable[..., Any],
        specs: Sequence[Any],
        *calls: tuple[Any, Any],
        **knobs: Any,
    ) -> Entry:
        """Return the check of `fn` on each pair of inputs and a result."""

        def stored(values: Any) -> list[Any]:
            plain = lambda x: (
                x if type(x) in (int, float) else checks.tensor(np.array(x, order="C"))
            )
            return list(map(plain, leaves(values)))

        pairs = [(stored(x), stored(list(map(np.asarray, leaves(y))))) for x, y in calls]
        torch.save(pairs, self.folder / (data := self.name(".pt")))
        executable = compile_with(fn, specs, self.target, Options(choices=Choices(knobs)))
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
        yield self.sample(op.name, bound, inputs, (inputs, result))
        results = list(map(np.asarray, leaves(result)))
        floats = lambda xs: any(dtypes.is_float(np.asarray(x).dtype.name) for x in xs)
        if floats(results) and floats(inputs):
            seeds = tuple(np.asarray(rng.standard_normal(y.shape), y.dtype) for y in results)

            def backward(*xs: Any) -> Any:
                cotangent = xs[len(inputs) :] if isinstance(result, tuple) else xs[-1]
                return opreg.backprop(bound)(*xs[: len(inputs)], cotangent)

            given = [*inputs, *seeds]
            yield self.sample(f"{op.name}_backward", backward, given, (given, backward(*given)))

    def construct(self, construct: Construct) -> Iterator[Entry]:
        specs = construct.specs or construct.calls[0]
        on_cpu = opreg.compile(construct.fn, *specs)
        calls = [(inputs, on_cpu(*inputs)) for inputs in construct.calls]
        yield self.sample(
            f"constructs/{construct.name}", construct.fn, specs, *calls, **construct.knobs
        )

    def scenario(self, section: str, name: str) -> Iterator[Entry]:
        """Run it in the emulator, which puts the programs that it asks for on the shelf."""
        examiner = Examiner(self.folder, Emulator(), stock_for=self.target)
        getattr(examiner, section)(entry := {"name": name})
        yield entry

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


def _copy_code(folder: Path, *, front_end: bool) -> None:
    package, junk = Path(opreg.__file__).parent, shutil.ignore_patterns("__pycache__", "*.pyi")
    part = "" if front_end else "runtime"
    shutil.copytree(package / part, folder / "opreg" / part, ignore=junk)
    for path in package.glob("*.py"):
        shutil.copy(path, folder / "opreg")
    at_home = shutil.ignore_patterns("__pycache__", *_AT_HOME)
    shutil.copytree(Path(__file__).parent, folder / "benchmarks/gpu", ignore=at_home)
    shutil.copy(_ROOT / "benchmarks/__init__.py", folder / "benchmarks")
    shutil.copy(_ROOT / "LICENSE", folder)
    for module in (attr, attrs):
        shutil.copytree(Path(module.__path__[0]), folder / module.__name__, ignore=junk)
    for file in importlib.metadata.files("attrs") or ():
        if file.name == "LICENSE":
            shutil.copy(file.locate(), folder / "attrs")
    (folder / "run.py").write_text(_LAUNCHER)


def _copy_packages(folder: Path, python: str) -> None:
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in FRONT_END]
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
    options += [f"--python-version={python}", f"--target={folder / 'packages' / python}"]
    command = [sys.executable, "-m", "pip", "install", *options, *pins]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BundleError(f"pip could not get packages for Python {python}:\n{done.stderr}")


def build(
    folder: Path,
    target: opreg.Target,
    names: Sequence[str] = (),
    candidates: int = 0,
    own: tuple[str, Callable[..., Any], Sequence[Any]] | None = None,
    python: str | None = None,
    processes: int = 1,
) -> int:
    """Make the bundle in `folder`, in place of any that is there, and return its bytes.

    Args:
        names: Keep only the entries whose `section/name` contains one of these.
        candidates: How many tuning candidates to carry for each kernel of the benchmark.
        own: A name, a function and its Specs, whose candidates are carried and nothing else.
        python: The GPU machine's version, such as `3.12`, to carry the packages that tracing needs.
    """
    folder = folder.resolve()
    replaceable = folder.is_dir() and ((folder / MANIFEST).exists() or not any(folder.iterdir()))
    if folder.exists() and not replaceable:
        raise BundleError(f"{folder} is in the way, and is not a bundle")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "bundle")
        (draft / "kernels").mkdir(parents=True)
        if python:
            _copy_packages(draft, python)
        manifest: dict[str, list[Entry]] = {section: [] for section in SECTIONS}
        failures: list[str] = []
        jobs = [
            (section, name, functools.partial(pack, _Packer(draft, target, number)))
            for number, (section, name, pack) in enumerate(_jobs(candidates, own))
            if any(part in f"{section}/{name}" for part in names or [""])
        ]
        for (section, name, _), found in zip(jobs, _packed(jobs, processes), strict=True):
            print(f"{section}/{name}", flush=True)
            if isinstance(found, str):
                failures.append(f"{section}/{name}: {found}")
            else:
                manifest[section] += found
        if not any(manifest.values()):
            why = "; ".join(failures) or "no name matches, or no kernel has knobs"
            raise BundleError(f"there is nothing to carry: {why}")
        _copy_code(draft, front_end=bool(manifest["interop"] or manifest["calls"]))
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1))
        size = sum(path.stat().st_size for path in draft.rglob("*"))
        if size > MOST_BYTES:
            raise BundleError(f"it would take {size / 1e6:.0f} MB; carry fewer cases or candidates")
        for results in folder.glob("*.json") if folder.exists() else ():
            if results.name != MANIFEST:  # measurements outlive the bundle that took them
                shutil.copy2(results, draft)
        if folder.exists():
            folder.replace(Path(scratch, "old"))
        draft.replace(folder)
    if failures:
        raise BundleError(f"{folder} is made, but without {'; '.join(failures)}")
    return size


Job = tuple[str, str, Callable[..., Iterator[Entry]]]

_inherited: list[Job] = []  # a forked worker finds its jobs here, since they cannot be pickled


def _pack(number: int) -> list[Entry] | str:
    try:
        return list(_inherited[number][2]())
    except opreg.OpregError as error:
        return str(error)


def _packed(jobs: Sequence[Job], processes: int) -> Iterator[list[Entry] | str]:
    """Yield the entries of each job, or why it has none."""
    _inherited[:] = jobs
    if processes == 1:
        yield from map(_pack, range(len(jobs)))
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        yield from pool.map(_pack, range(len(jobs)))


def _jobs(candidates: int, own: Any) -> Iterator[Job]:
    """Yield each job's section and name, and what takes a packer and yields the entries."""

    def by(method: Callable[..., Iterator[Entry]], *arguments: Any) -> Any:
        return lambda packer: method(packer, *arguments)

    if own:
        yield "tuning", own[0], by(_Packer.tuning, *own, candidates)
        return
    for section, scenarios in (("interop", interop.CHECKS), ("calls", interop.CALLS)):
        for name in (scenario.__name__ for scenario in scenarios):
            yield section, name, by(_Packer.scenario, section, name)
    for construct in constructs():
        yield "checks", f"constructs/{construct.name}", by(_Packer.construct, construct)
    for op in _operators():
        yield "checks", op.name, by(_Packer.operator, op)
    for name, case in CASES.items():
        yield "benchmarks", name, by(_Packer.benchmark, name, case)
    for name, case in CASES.items() if candidates else ():
        yield "tuning", name, by(_Packer.tuning, name, case.ours, _specs(case, "full"), candidates)
