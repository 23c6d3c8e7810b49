"""From a user's arguments to a `Function` and flat tensors, and from its results back."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optree
import torch

from opreg.api.signatures import (
    KEPT_SIGNATURES,
    Signatures,
    described,
    exactly,
    holds_tensors,
    name_of,
    reshaped,
)
from opreg.dim import Shape
from opreg.errors import DTypeError, OpregError, ShapeError, TargetError, blaming
from opreg.graph.tracing import Graph, Planner
from opreg.interop.torch import extents, keys, library, shortcuts
from opreg.interop.torch.function import Function, Tensor, served
from opreg.interop.torch.leaves import as_tensor, stand_in
from opreg.interop.torch.library import PLAIN, apply
from opreg.registry.op import Op
from opreg.runtime import arrays
from opreg.runtime.compiled import remember
from opreg.runtime.decision import Decision
from opreg.runtime.executable import trimmed
from opreg.spec import Spec
from opreg.target import Target

_editions = itertools.count(1)

# Compiled graphs guard on this, which changes when a function is retired. It is text because
# torch.compile would take a changing integer for a dynamic input.
current = types.SimpleNamespace(edition="0")


class Calls:
    """The calls of one operator or jit function on tensors."""

    def __init__(self, known: Signatures) -> None:
        self.known = known
        self._functions: dict[Any, Function] = {}
        self._seen: dict[Any, Function] = {}
        self._shortcuts: dict[Any, shortcuts.Shortcut] = {}

    def clear(self) -> None:
        """Forget what is traced, and have `torch.compile` forget it too."""
        if self._functions:
            current.edition = str(next(_editions))
        self._functions.clear()
        self._seen.clear()
        self._shortcuts.clear()

    def __call__(self, args: tuple[Any, ...], keywords: Mapping[str, Any], out: Any) -> Any:
        """Make the call, or return `NotImplemented` if no argument is a tensor."""
        variant = quick = None
        keyed = not keywords or self.known.static.issuperset(keywords)
        if keyed:
            variant = exactly(keywords) if keywords else None
            if out is None:
                quick, pointers = shortcuts.read(args, variant)
                if (shortcut := self._shortcuts.get(quick)) is not None:
                    return shortcut(args, pointers)
        leaves: Sequence[Any] = args
        key = _signature(args)
        if key is None:
            nested: Any = args
            leaves, structure = optree.tree_flatten(nested)
            key = _signature(leaves)
            key = key and (key, structure)
        key = (key, variant) if key and keyed else None
        try:
            function = self._seen.get(key)
        except TypeError:  # a symbolic size has no hash
            function = key = None
        if function is None:
            if not holds_tensors(args, keywords):
                return NotImplemented
            fn, arguments, variant = self.known.split(args, keywords)
            count = sum(x is not None for x in leaves)
            leaves = optree.tree_leaves(arguments)
            if not any(map(torch.is_tensor, leaves)):
                return NotImplemented
            function = self.function(fn, arguments, variant)
            if key and len(leaves) == count:  # or else a static argument came by position
                remember(self._seen, key, function, KEPT_SIGNATURES)
        if quick and key in self._seen and (shortcut := shortcuts.make(function, args)):
            remember(self._shortcuts, quick, shortcut, KEPT_SIGNATURES)
        tensors = [x if type(x) in PLAIN else as_tensor(x) for x in leaves if x is not None]
        if out is not None:
            return _write(function, tensors, out)
        return function.nested(apply(function, tensors))

    def function(self, fn: Callable[..., Any], arguments: Any, variant: Any) -> Function:
        """Return the function for `arguments`, whose sizes may be symbolic."""
        leaves, structure = optree.tree_flatten(trimmed(arguments))
        # Without their sizes, the tensors are described as any other arguments are.
        stand_ins: Any = structure.unflatten(map(stand_in, leaves))
        specs = described(fn, stand_ins)[1]
        with blaming(name_of(fn)):
            target = self._target(leaves)
        origin, left_out = None, [None] * (len(arguments) - structure.num_children)
        if isinstance(fn, Op):
            origin = {"operator": fn, "present": [x is not None for x in arguments]}

        def trace(specs: Sequence[Spec], planner: Planner) -> Graph:
            return self.known.trace(fn, (*structure.unflatten(specs), *left_out), target, planner)

        def traced(shapes: Sequence[Shape]) -> Function:
            sized = functools.partial(reshaped, specs)
            key = (variant, structure, target, *sized(shapes))
            found = self._functions.get(key)
            if found is None:
                lengths = self.known.lengths((variant, structure), sized(shapes), target)
                found = served(self.known, lengths, trace, sized, shapes, target, origin)
            remember(self._functions, key, found, KEPT_SIGNATURES)
            return found

        def attempt(shapes: list[Shape], example: dict[str, Any]) -> Function:
            general = traced(shapes)
            if example and None not in example.values():
                _check_agreement(general, general.at(example), example)
            return general

        shapes = [
            extents.shape_of(x) if torch.is_tensor(x) else s.shape
            for x, s in zip(leaves, specs, strict=True)
        ]
        return extents.most_general(shapes, attempt)

    def residuals(self, fn: Callable[..., Any], arguments: Any, variant: Any) -> list[Decision]:
        """Return the decisions on what a call would save for the gradients that it needs."""
        leaves = optree.tree_leaves(arguments)
        if wanted := tuple(k for k, x in enumerate(leaves) if getattr(x, "requires_grad", False)):
            return self.function(fn, arguments, variant).residuals(wanted)[1]
        return []

    def _target(self, leaves: Sequence[Any]) -> Target:
        tensors = list(filter(torch.is_tensor, leaves))
        devices = {x.device for x in tensors if x.ndim or x.device.type != "cpu"}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise TargetError(f"needs its tensors on one device; got {names}")
        kind = devices.pop().type if devices else "cpu"
        if kind not in ("cpu", "cuda", "meta"):
            raise TargetError(f"runs on the CPU and on CUDA; got a tensor on {kind}")
        if kind == "cuda" and not torch.cuda.is_available():  # fake tensors, as in an export
            return self.known.target or Target("cuda")
        return self.known.target or arrays.target_of(tensors)


def _signature(leaves: Sequence[Any]) -> tuple[Any, ...] | None:
    """Return a key for plain tensors and numbers that tells apart all that tracing depends on."""
    key: list[Any] = []
    for x in leaves:
        kind = type(x)
        if kind in PLAIN and not x.is_nested:
            key += (extents.shape_of(x), x.dtype, x.device, x.layout)
        elif kind is float or kind is bool or x is None or (kind is int and abs(x) < 1 << 63):
            key.append(kind)
        else:
            return None
    return tuple(key)


def _check_agreement(general: Function, particular: Function, sizes: Mapping[str, int]) -> None:
    """Refuse a function of dynamic extents that does not predict the one for `sizes`."""
    predicted = [(extents.evaluated(shape, sizes), dtype) for shape, dtype in general.outputs]
    if (predicted, general.graph.structure) != (particular.outputs, particular.graph.structure):
        raise ShapeError(f"{general.graph.name}: its result depends on the sizes {sizes}")
    try:
        keys.whole_gradient(particular)
    except OpregError:
        return
    for gradient in keys.whole_gradient(general):
        gradient.at(sizes)


def refuse_history(name: str, tensors: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Refuse `out=` where autograd would have to record the call."""
    if torch.is_grad_enabled():
        for what, group in (("is a tensor", targets), ("cannot be used with an input", tensors)):
            for x in group:
                if x.requires_grad:
                    raise DTypeError(
                        f"{name}: out= {what} that requires a gradient, which would be lost; "
                        "leave out= out, or call under torch.no_grad()"
                    )


def _write(function: Function, tensors: Sequence[Tensor], out: Any) -> Any:
    name, structure = function.graph.name, function.graph.structure
    nested: Any = tuple(out) if isinstance(out, list) and structure.type is tuple else out
    try:
        leaves = [out] if function.single else structure.flatten_up_to(nested)
    except ValueError:
        raise DTypeError(f"{name}: out= needs the result's structure, {structure}") from None
    targets = list(filter(torch.is_tensor, leaves))
    refuse_history(name, tensors, targets)
    real = all(type(x) in PLAIN and not x.is_meta for x in (*tensors, *targets))
    if len(targets) == len(leaves) and (not real or library.is_watched()):
        results = apply(function, tensors)
        function.check_targets(targets, [(y.shape, y.dtype) for y in results])
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)
        return out
    if not torch.is_inference_mode_enabled() and any(y.is_inference() for y in targets):
        raise DTypeError(f"{name}: out= is an inference tensor, outside torch.inference_mode()")
    if len(targets) == len(leaves):
        function.check_targets(targets, function.outputs)
    try:
        if len(targets) < len(leaves) or not function.run_into(tensors, targets):
            function.executable(*function.leaves(tensors), out=out)
    finally:  # a kernel that faults may have written some
        torch.autograd.graph.increment_version(targets)
    return out
