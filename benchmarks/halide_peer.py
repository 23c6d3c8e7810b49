"""Halide as a peer: a pipeline without a schedule, under each of its CPU autoschedulers."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import halide as hl  # type: ignore[import-untyped]

from benchmarks.case import Array, Call, Contender, Problem, aligned
from opreg.runtime.cpu.threads import thread_count

HALIDE = "Halide"
AUTOSCHEDULERS = ("Adams2019", "Mullapudi2016", "Li2018")

# Takes the problem as keywords, with a `Tensor` for each array, and returns each result's
# function and NumPy shape.
Definition = Callable[..., list[tuple[Any, tuple[int, ...]]]]


class Tensor:
    """An input of a known shape. It is indexed in NumPy's order, the reverse of Halide's."""

    def __init__(self, name: str, array: Array) -> None:
        self.shape = array.shape
        self.parameter = hl.ImageParam(hl.Buffer(array).type(), array.ndim, name)
        _fix_shape(self.parameter, self.shape)

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        return self.parameter[list(reversed(index))]


def _fix_shape(buffer: Any, shape: tuple[int, ...]) -> None:
    """Compile the extents in, as opreg and torch.compile do."""
    stride = 1
    for d, extent in enumerate(reversed(shape)):
        buffer.dim(d).set_bounds(0, extent).set_stride(stride).set_estimate(0, extent)
        stride *= extent


@functools.cache
def _load(autoscheduler: str) -> None:
    os.environ["HL_NUM_THREADS"] = str(thread_count())
    hl.load_plugin(str(next(Path(hl.__file__).parent.rglob(f"*_{autoscheduler.lower()}.*"))))


def _prepare(
    definition: Definition, autoscheduler: str, dtype: Any, saved: Path | None, problem: Problem
) -> Call:
    _load(autoscheduler)
    arrays = {name: x.copy() for name, x in {**problem.inputs, **problem.constants}.items()}
    tensors = {name: Tensor(name, array) for name, array in arrays.items()}
    results = definition(**tensors, **problem.params)
    for function, shape in results:
        function.set_estimates([hl.Range(0, extent) for extent in reversed(shape)])
    pipeline, target = hl.Pipeline([function for function, _ in results]), hl.get_host_target()
    settings = hl.AutoschedulerParams(autoscheduler, {"parallelism": str(thread_count())})
    if saved and saved.exists():
        given = {name: tensor.parameter.parameter() for name, tensor in tensors.items()}
        pipeline = hl.deserialize_pipeline(str(saved), given)
    else:
        pipeline.apply_autoscheduler(target, settings)
        if saved:
            hl.serialize_pipeline(pipeline, str(saved))
    run = pipeline.compile_to_callable([t.parameter for t in tensors.values()], target)
    shapes = [shape for function, shape in results for _ in range(function.outputs())]
    state = [*arrays.values()][: problem.in_place]

    def call() -> list[Array]:
        # Halide's code for a small reduction crashes on a result that is not aligned.
        outputs = state or [aligned(*shape, dtype=dtype) for shape in shapes]
        run(*arrays.values(), *outputs)
        return outputs

    return call


def halide(
    definition: Definition, *autoschedulers: str, dtype: Any = "float32", saved: Path | None = None
) -> list[Contender]:
    """Return a contender for each autoscheduler, by default all. Results have `dtype`.

    A search that takes minutes may keep its schedule in the file `saved`.
    """
    return [
        Contender(HALIDE, functools.partial(_prepare, definition, name, dtype, saved))
        for name in autoschedulers or AUTOSCHEDULERS
    ]
