"""`Function`: a traced graph that runs on tensors, and whose gradients are more such graphs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from opreg import dtypes
from opreg.api import pins
from opreg.api.generic import Generic, Sizes, spec_at
from opreg.api.lengths import Lengths, Shapes
from opreg.api.signatures import Signatures
from opreg.dim import Dim
from opreg.errors import DTypeError, OpregError, ShapeError, blaming
from opreg.graph.tracing import Graph, Planner
from opreg.interop.torch import extents
from opreg.records import functions, library
from opreg.records.record import RESIDUALS
from opreg.registry.call import plan as plan_call
from opreg.registry.names import is_built_in
from opreg.runtime import arrays, views
from opreg.runtime.compiled import remember
from opreg.runtime.cpu import native
from opreg.runtime.decision import Decision
from opreg.runtime.executable import Executable
from opreg.runtime.platforms import platform_of
from opreg.runtime.program import Plan
from opreg.spec import Spec
from opreg.target import Target
from opreg.transforms import backward, whole_graphs
from opreg.transforms.decisions import Decisions
from opreg.transforms.flatten import flatten
from opreg.transforms.saving import Saving, plan_saving
from opreg.transforms.whole_graphs import Axes

Tensor = Any
Numbers = tuple[int, ...]
Tracer = Callable[[Sequence[Spec], Planner], Graph]

_pointer: Callable[[int], Any] = native.pointer
_STRIDED = torch.strided
_LARGEST_TEMPLATE = 1 << 12


def torch_type(dtype: str) -> Any:
    """Return PyTorch's object for a dtype name."""
    return getattr(torch, dtypes.concrete(dtype))


def _allocator(shape: Any, dtype: Any) -> Callable[[], Tensor]:
    allocate = functools.partial(torch.empty, shape, dtype=dtype, device="cpu")
    if math.prod(shape) > _LARGEST_TEMPLATE:
        return allocate
    with _disable_current_modes():  # PyTorch takes longer to parse a shape than to allocate it
        return functools.partial(torch.empty_like, allocate())


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Keep other threads, and whatever PyTorch is tracing, out of opreg's own tracing."""
    with native.lock, _disable_current_modes():
        yield


class Function:
    """The graph that `trace` gives for `specs`, from flat tensors to flat tensors.

    With dynamic extents it only predicts shapes and what the gradients will read. A call traces
    again for its own sizes, and is served as an eager call would be.

    Attributes:
        origin: What names it in a key: a description, or a parent and the step that derives it.
        sizes: The value of each dynamic extent that `graph` has and `specs` have not.
    """

    sizes: Sizes = {}

    def __init__(
        self,
        known: Signatures,
        trace: Tracer,
        specs: Sequence[Spec],
        target: Target,
        origin: Any,
        graph: Graph | None = None,
    ) -> None:
        self.known, self.specs, self.target, self.origin = known, tuple(specs), target, origin
        self._trace = trace
        if graph is None:
            with compiling():
                graph = trace(specs, plan_call)
            known.follow(graph)
        self.graph = graph
        self.key: str | None = None
        self.extents = backward.extent_names(specs)
        self.outputs = [
            (spec_at(y.spec, self.sizes).shape, torch_type(y.dtype)) for y in graph.outputs
        ]
        self.floats = tuple(k for k, (_, t) in enumerate(self.outputs) if t.is_floating_point)
        self.single = self.graph.structure.is_leaf()
        self._inputs = [(s.shape, torch_type(s.dtype), dtypes.itemsize(s.dtype)) for s in specs]
        self._saved: dict[Numbers, Numbers] = {}
        self._gradients: dict[tuple[Numbers, Numbers, Numbers], Function] = {}
        self._derived: dict[tuple[str, Axes], Function] = {}
        self._sized: dict[tuple[Any, ...], Function] = {}

    @functools.cached_property
    def executable(self) -> Executable:
        with compiling():
            return self.known.build(self.graph, self.target)

    @functools.cached_property
    def generic(self) -> Generic:
        """What lets this function, of dynamic extents, serve calls of static ones."""
        return self.known.generic(self.graph, self.target)

    @functools.cached_property
    def plan(self) -> Plan | None:
        """The plan that takes addresses, if a call needs nothing more of the executable."""
        if self.extents or not platform_of(self.target).native:
            return None
        native.share_threads_with_torch()
        program = self.executable.program
        with blaming(self.graph.name):
            plan = Plan(program, self.sizes)
            arrays.check_memory(plan.result_bytes, "the result")
        return None if self.executable.narrowed else plan

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the results for real tensors, as new contiguous tensors with no history."""
        plan = self.plan
        if plan is None:
            return self._run_generally(tensors)
        pointers: list[Any] = []
        copies, strides = [], []
        for x, (shape, dtype, itemsize) in zip(tensors, self._inputs, strict=True):
            if x.shape != shape or x.dtype is not dtype or not x.is_cpu:
                return self._run_generally(tensors)
            address = x.data_ptr()  # PyTorch's lazy zeros have none
            odd = not address or address % itemsize or x.is_neg()
            if odd or not x.is_contiguous():
                if odd or x.nbytes < views.LEAST_BYTES:
                    copies.append(self._copied(x))
                    address = copies[-1].data_ptr()
                else:
                    strides.append((len(pointers), views.normalised(x.shape, x.stride())))
            pointers.append(_pointer(address))
        if strides and (variant := self._variant(tuple(strides))) is not None:
            return self.launch(variant.plan(tuple([tuple(x.shape) for x in tensors])), pointers)
        for k, _ in strides:
            copies.append(self._copied(tensors[k]))
            pointers[k] = _pointer(copies[-1].data_ptr())
        return self.launch(plan, pointers)

    def _variant(self, strides: views.Strides) -> Executable | None:
        variants = self.executable.variants
        with _disable_current_modes():
            return variants.get(strides) if variants else None

    def launch(self, plan: Plan, pointers: list[Any]) -> list[Tensor]:
        """Return the results for the addresses of inputs that are known to fit `plan`."""
        results = []
        for allocate in self.allocators:
            results.append(y := allocate())
            pointers.append(_pointer(y.data_ptr()))
        plan.run(tuple(pointers))
        return results

    @functools.cached_property
    def allocators(self) -> list[Callable[[], Tensor]]:
        """What makes each result."""
        return [_allocator(shape, dtype) for shape, dtype in self.outputs]

    def nested(self, results: Sequence[Tensor]) -> Any:
        """Return `results` as the traced function nested them."""
        return results[0] if self.single else self.graph.structure.unflatten(results)

    def run_into(self, tensors: Sequence[Tensor], targets: Sequence[Tensor]) -> bool:
        """Write the results straight into `targets` if that is plainly safe, and say if it was."""
        plan = self.plan
        if plan is None:
            return False
        spans: list[tuple[int, int]] = []
        for x in (*tensors, *targets):
            if not (x.is_cpu and x.layout is _STRIDED and x.is_contiguous()) or x.is_neg():
                return False
            if not (start := x.data_ptr()) or start % x.itemsize:
                return False
            spans.append((start, start + x.nbytes))
        overlaps, count = plan.program.overlaps, len(tensors)
        for o, (start, end) in enumerate(spans[count:]):
            for k, (begin, stop) in enumerate(spans[: count + o]):
                if begin < end and start < stop:
                    allowed = overlaps.get((o, k))
                    if allowed != "any" and (allowed, begin, stop) != ("exact", start, end):
                        return False
        plan.run(tuple([_pointer(start) for start, _ in spans]))
        return True

    def _copied(self, x: Tensor) -> Tensor:
        with blaming(self.graph.name):
            arrays.check_memory(x.numel() * x.itemsize, "a contiguous copy of an input")
        return x.detach().clone(memory_format=torch.contiguous_format)

    def _run_generally(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.extents:
            return self._at_sizes_of(tensors).run(tensors)
        results = self.executable(*self.leaves(tensors))
        flat: list[Any] = self.graph.structure.flatten_up_to(results)
        return [y if torch.is_tensor(y) else arrays.converter(tensors)(y) for y in flat]  # type: ignore[misc]

    def leaves(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Return what the executable takes for `tensors`, in which numbers have become tensors."""
        elsewhere = not all(x.is_cpu for x in tensors)
        return [
            x.item()
            if x.is_cpu and not x.ndim and (elsewhere or spec.dtype == "int")
            else x.detach()
            for x, spec in zip(tensors, self.specs, strict=True)
        ]

    def _at_sizes_of(self, tensors: Sequence[Tensor]) -> Function:
        shapes = tuple([x.shape for x in tensors])
        found = self._sized.get(shapes)
        if found is None:
            sizes = extents.sizes(self.specs, tensors)
            found = self._served_at(sizes)
            promised = [(extents.evaluated(shape, sizes), dtype) for shape, dtype in self.outputs]
            if found.outputs != promised:
                raise ShapeError(
                    f"{self.graph.name}: gives {found.outputs} for inputs {found.specs}, but "
                    f"PyTorch's graph expects {promised}; compile it with dynamic=False"
                )
            remember(self._sized, shapes, found)
        return found

    @functools.cached_property
    def _lengths(self) -> Lengths:
        return Lengths(lambda graph: self.known.generic(graph, self.target))

    def _served_at(self, sizes: Sizes) -> Function:
        def specs(shapes: Shapes) -> list[Spec]:
            return self._specs_at(dict(zip(self.extents, shapes[0], strict=True)))

        shapes = [tuple(sizes[name] for name in self.extents)]
        return served(
            self.known, self._lengths, self._trace, specs, shapes, self.target, self.origin
        )

    def _specs_at(self, sizes: Mapping[str, Any]) -> list[Spec]:
        return [spec_at(spec, sizes) for spec in self.specs]

    def at(self, sizes: Sizes) -> Function:
        """Return the function traced for one value of each dynamic extent."""
        return Function(self.known, self._trace, self._specs_at(sizes), self.target, self.origin)

    def saved(self, wanted: Numbers) -> Numbers:
        """Return which inputs and outputs the gradients of the inputs `wanted` read."""
        found = self._saved.get(wanted)
        if found is None:
            try:
                with compiling():
                    found = backward.operands_read(self.graph, self.target, wanted, self.floats)
            except OpregError:  # which is for the backward pass to raise, if there is one
                return tuple(range(len(self.specs)))
            self._saved[wanted] = found
        return found

    def gradient(self, saved: Numbers, wanted: Numbers, given: Numbers) -> Function:
        """Return the function from `saved` and the cotangents `given` to the gradients `wanted`.

        If there are dynamic extents, it also takes an empty tensor of shape `(0, *extents)`.
        """
        found = self._gradients.get((saved, wanted, given))
        if found is not None:
            return found

        def trace(specs: Sequence[Spec], planner: Planner) -> Graph:
            sizes = specs[-1] if self.extents else None
            graph = self.graph
            if sizes and list(map(str, sizes.shape[1:])) != self.extents:
                numbers = dict(zip(self.extents, sizes.shape[1:], strict=True))
                graph = self._trace(self._specs_at(numbers), planner)
            return backward.backward(graph, self.target, saved, wanted, given, sizes, planner)

        operands = [value.spec for value in (*self.graph.inputs, *self.graph.outputs)]
        specs = [operands[k] for k in (*saved, *[len(self.specs) + k for k in given])]
        specs += [Spec((0, *self.extents), "uint8")] if self.extents else []
        found = Function(
            self.known, trace, specs, self.target, (self, "grad", saved, wanted, given)
        )
        return self._gradients.setdefault((saved, wanted, given), found)

    def saving(self, wanted: Numbers) -> Function:
        """Return the function that also gives the residuals for the gradients of `wanted`."""
        return self if self.extents else self._with_residuals(wanted)

    def _with_residuals(self, wanted: Numbers) -> Function:
        if ("save", wanted) not in self._derived:
            plan = self.residuals(wanted)[0]
            if plan is None or not plan.residuals:
                return self._derived.setdefault(("save", wanted), self)

            def trace(specs: Sequence[Spec], planner: Planner) -> Graph:
                return plan.applied(self._graph_for(specs, planner), self.target)

            self._derive("save", wanted, trace, self.specs)
        return self._derived["save", wanted]

    def residuals(self, wanted: Numbers) -> tuple[Saving | None, list[Decision]]:
        """Return what to save beside inputs and outputs, if anything, and why."""
        if self.floats:
            # An error is for the backward pass to raise, if there is one.
            with contextlib.suppress(OpregError), compiling():
                pinned, opened = self.known.decisions, flatten(self.graph, self.target, None)[0]
                tiers = library.tiers(self.known.logs)
                tuned = functions.tuned(opened, self.target, RESIDUALS, pinned, tiers)[0]
                decisions = Decisions(pinned, tuned)
                plan = plan_saving(self.graph, self.target, wanted, self.floats, decisions)
                pins.warn(self.graph.name, pins.misfits(pinned, decisions.made))
                return plan, decisions.made
        return None, []

    def mapped(self, axes: Axes) -> Function:
        """Return the function of tensors that have a batch at `axes`. Its results have it first."""

        def trace(specs: Sequence[Spec], planner: Planner) -> Graph:
            pairs = list(zip(specs, axes, strict=True))
            count = next(spec.shape[d] for spec, d in pairs if d is not None)
            rows = [
                s if d is None else Spec(s.shape[:d] + s.shape[d + 1 :], own.dtype)
                for own, (s, d) in zip(self.specs, pairs, strict=True)
            ]
            return whole_graphs.mapped(
                self._graph_for(rows, planner), self.target, axes, count, planner
            )

        if ("vmap", axes) not in self._derived:
            specs = whole_graphs.with_batch(self.specs, axes, Dim(f"batch{len(self.extents)}"))
            self._derive("vmap", axes, trace, specs)
        return self._derived["vmap", axes]

    def tangent(self, moving: Numbers) -> Function:
        """Return the function from the inputs and the tangents of `moving` to those of `floats`."""

        def trace(specs: Sequence[Spec], planner: Planner) -> Graph:
            graph = self._graph_for(specs[: len(self.specs)], planner)
            return whole_graphs.tangents(graph, self.target, moving, planner)

        if ("jvp", moving) not in self._derived:
            self._derive("jvp", moving, trace, [*self.specs, *[self.specs[k] for k in moving]])
        return self._derived["jvp", moving]

    def _derive(self, kind: str, numbers: Axes, trace: Tracer, specs: Sequence[Spec]) -> None:
        found = Function(self.known, trace, specs, self.target, (self, kind, numbers))
        self._derived.setdefault((kind, numbers), found)

    def _graph_for(self, specs: Sequence[Spec], planner: Planner) -> Graph:
        same = [x.spec for x in self.graph.inputs] == list(specs)
        return self.graph if same else self._trace(specs, planner)

    def check_targets(self, targets: Sequence[Tensor], results: Sequence[tuple[Any, Any]]) -> None:
        """Refuse tensors for `out=` that do not have the shapes and dtypes in `results`."""
        for y, (shape, dtype) in zip(targets, results, strict=True):
            if y.shape != shape:
                wrong = f"needs shape {tuple(shape)}; got {tuple(y.shape)}"
                raise ShapeError(f"{self.graph.name}: out=: {wrong}")
            if y.dtype is not dtype:
                raise DTypeError(f"{self.graph.name}: out=: needs {dtype}; got {y.dtype}")


class Sized(Function):
    """`general` at `sizes`, by the kernels and the gradients that serve its other sizes too.

    `rehearsal` is the graph that has shown this to be right, if it is a forward pass.
    """

    def __init__(
        self, general: Function, sizes: Sizes, origin: Any, rehearsal: Graph | None = None
    ) -> None:
        self._general, self.sizes, self._rehearsal = general, sizes, rehearsal
        self._agreed: dict[tuple[Numbers, Numbers], bool] = {}
        specs = general._specs_at(sizes)
        super().__init__(
            general.known, general._trace, specs, general.target, origin, general.graph
        )

    @functools.cached_property
    def _exact(self) -> Function:
        return Function(self.known, self._trace, self.specs, self.target, self.origin)

    @functools.cached_property
    def executable(self) -> Executable:
        with compiling():
            return self._general.generic.executable(self.sizes) or self._exact.executable

    @property
    def _has_own_hooks(self) -> bool:
        calls = self._general.generic.calls
        return any(not is_built_in(call.op) and "gradient" in call.op.hooks for call in calls)

    def saving(self, wanted: Numbers) -> Function:
        if ("save", wanted) not in self._derived:
            found: Function = self
            general = (
                self._general if self._has_own_hooks else self._general._with_residuals(wanted)
            )
            if general is not self._general:
                found = Sized(general, self.sizes, (self, "save", wanted))
            self._derived.setdefault(("save", wanted), found)
        return self._derived["save", wanted]

    def _agrees(self, wanted: Numbers, given: Numbers) -> bool:
        """Say whether the users' gradient hooks do for these sizes what they do for any."""
        general, rehearsal = self._general, self._rehearsal
        if not self._has_own_hooks:
            return True
        if rehearsal is not None and (wanted, given) not in self._agreed:
            inputs = tuple(range(len(self.specs)))

            def trace(planner: Planner) -> Graph:
                return backward.backward(
                    rehearsal, self.target, inputs, wanted, given, None, planner
                )

            self._agreed[wanted, given] = False
            with contextlib.suppress(OpregError), compiling():
                whole = general.gradient(inputs, wanted, given).generic
                self._agreed[wanted, given] = whole.rehearse(self.sizes, trace) is not None
        return self._agreed.get((wanted, given), False)

    def saved(self, wanted: Numbers) -> Numbers:
        return (self._general if self._agrees(wanted, self.floats) else self._exact).saved(wanted)

    def gradient(self, saved: Numbers, wanted: Numbers, given: Numbers) -> Function:
        key = (saved, wanted, given)
        if key not in self._gradients:
            found = None
            with contextlib.suppress(OpregError):  # the exact one raises it, with the true sizes
                if self._agrees(wanted, given):
                    general = self._general.gradient(*key)
                    if general.generic.admits(self.sizes):
                        found = Sized(general, self.sizes, (self, "grad", *key))
            self._gradients[key] = found or self._exact.gradient(*key)
        return self._gradients[key]


def served(
    known: Signatures,
    lengths: Lengths,
    trace: Tracer,
    specs: Callable[[Shapes], Sequence[Spec]],
    shapes: Shapes,
    target: Target,
    origin: Any,
) -> Function:
    """Return the function for `specs(shapes)`: one that other lengths share, if they can."""
    with compiling():
        fit = lengths.fit(shapes, lambda shapes, planner: trace(specs(shapes), planner))
        if fit is None:
            found = Function(known, trace, specs(shapes), target, origin)
            lengths.note(shapes)
            return found
        generic = fit.generic
        if generic.owner is None:
            generic.owner = Function(known, trace, specs(fit.shapes), target, origin, generic.graph)
            generic.owner.generic = generic
        return Sized(generic.owner, fit.sizes, origin, fit.rehearsal)
