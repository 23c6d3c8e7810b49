"""`compile` and `jit`: from a function and its arguments to the executable that serves them."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import optree

from opreg import dim, records
from opreg.api import pins
from opreg.api.pins import Pins
from opreg.api.signatures import (
    Signatures,
    built,
    described,
    holds_tensors,
    holds_tracers,
    labels_of,
    name_of,
    traced,
)
from opreg.compiler.options import Choices, Options
from opreg.compiler.recall import Recallable
from opreg.errors import DefinitionError, blaming
from opreg.graph import tracing
from opreg.records import library
from opreg.registry.op import Op, Routine, torch_bridge
from opreg.runtime import arrays
from opreg.runtime.cpu import native
from opreg.runtime.executable import Executable, signature
from opreg.target import Target, to_target


def compile(
    fn: Callable[..., Any],
    *specs: Any,
    target: Target | str | None = None,
    logs: records.Logs = None,
    decisions: Pins = None,
) -> Executable:
    """Compile a function or an operator ahead of time.

    Args:
        fn: An `Op`, or a function of values that calls operators.
        specs: A `Spec` or an example for each argument, nested in tuples, lists and dicts.
        target: `"llvm"`, `"cuda"` or a `Target`. The default is the device of the examples.
        logs: Tuning logs, which come before `OPREG_TUNING_LOGS` and the shipped ones.
        decisions: Values for choices of structure, by name or by kind, as `explain()` prints them.
    """
    nested: Any = specs
    chosen = arrays.target_of(optree.tree_leaves(nested)) if target is None else to_target(target)
    choices, pinned = Choices(logs=records.named(logs)), pins_of(fn, decisions)
    if pinned or not isinstance(fn, Recallable) or not all(map(optree.tree_is_leaf, specs)):
        options = Options(choices=choices, decisions=pinned)
        return pins.heeded(pinned, compile_with(fn, specs, chosen, options), decisions or ())
    tiers = library.tiers(choices.logs or ())
    options = Options(choices=attrs.evolve(choices, tiers=tiers))
    flat = described(fn, specs)[1]
    return fn._recall(flat, chosen, tiers, lambda: compile_with(fn, flat, chosen, options))


def pins_of(fn: Callable[..., Any], decisions: Pins = None) -> dict[str, Any]:
    """Return the decisions that `fn` was jitted with, if it was, and `decisions` over them."""
    own = fn._compiler.decisions if isinstance(fn, Jitted) else {}
    return {**own, **pins.checked(decisions)}


def compile_with(
    fn: Callable[..., Any], arguments: Sequence[Any], target: Target, options: Options
) -> Executable:
    """Compile `fn` with some of the compiler's steps changed."""
    with native.lock:
        return built(*traced(fn, arguments, target), target, options)


class Jitted(metaclass=Routine):
    """A function that is traced, fused and compiled once for each signature it is called with."""

    def __init__(
        self, fn: Callable[..., Any], compiler: Signatures, static: Iterable[str | int]
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._compiler = fn, compiler
        try:
            parameters = inspect.signature(fn).parameters
        except ValueError:
            raise DefinitionError(f"jit cannot read the signature of {fn!r}") from None
        names = list(parameters)
        labels = {s: labels_of(fn, s + 1)[s] if type(s) is int and s >= 0 else s for s in static}
        self._static = set(labels.values())
        open_ended = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())
        if not open_ended and (unknown := [s for s in labels if labels[s] not in names]):
            raise DefinitionError(
                f"{name_of(fn)}: static= names {unknown.pop()!r}, which is no argument"
            )
        if isinstance(fn, Op):
            self._static |= {p.name for p in fn.attrs.parameters()}
        self._takes_out = "out" in names and not isinstance(fn, Op)
        compiler.split, compiler.static = self._split, self._static
        if {"self", "cls", *self._static}.intersection(names[:1]):  # it may join a class later
            self.__class__ = _JittedMethod

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            out = None if self._takes_out else keywords.pop("out", None)
            return torch_bridge("dynamo").call(self, args, keywords, out)
        if tracing.active() is not None:
            return self._inlined(args, keywords)
        out = None if self._takes_out else keywords.pop("out", None)
        tensors = self._compiler.tensors
        if tensors is not None and args and type(args[0]) is not np.ndarray:
            result = tensors(args, keywords, out)
            if result is not NotImplemented:
                return result
        key = None if keywords or self._static else signature(args)
        shortcut = self._compiler.shortcuts.get(key)
        if shortcut is not None:
            return shortcut(args, out)
        if holds_tracers(args, keywords):
            return self._compiler.on_tracers(args, keywords, out)
        if holds_tensors(args, keywords):
            result = self._compiler.tensor_calls()(args, keywords, out)
            if result is not NotImplemented:  # which it is if only static arguments hold them
                return result
        executable, leaves = self._compiler.executable(*self._split(args, keywords))
        result = executable.call_flat(leaves, out)
        if key is not None:
            self._compiler.learn(key, executable, args)
        return result

    def __set_name__(self, owner: type, name: str) -> None:
        self.__class__ = _JittedMethod

    def compiled(self, /, *args: Any, **keywords: Any) -> Executable:
        """Return the `Executable` for just these arguments, which such calls then run."""
        call = self._split(args, keywords)
        found = self._compiler.executable(*call, exact=True)[0]
        if holds_tensors(call[1], {}) and (more := self._compiler.tensor_calls().residuals(*call)):
            return attrs.evolve(found, decisions=(*found.decisions, *more))
        return found

    def __deepcopy__(self, memo: Any) -> Jitted:
        return self  # as for any function, so that a model that holds one can be copied

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        if (
            functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), home)
            is self
        ):
            return name  # as a decorator it has taken the name that pickle would find `fn` by
        return functools.partial(jit, static=self._static, **self._settings()), (self._fn,)

    def _settings(self) -> dict[str, Any]:
        known = self._compiler
        return {"target": known.target, "logs": known.logs, "decisions": known.decisions}

    def _signatures(self) -> Signatures:
        return self._compiler

    def _split(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Callable[..., Any], Any, Any]:
        """Return a function of the traced arguments alone, those, and the rest as a key."""
        labels = labels_of(self._fn, len(args))
        given: dict[Any, Any] = {**dict(enumerate(args)), **keywords}
        named = {k: labels[k] if isinstance(k, int) else k for k in given}
        taken = [k for k in given if named[k] not in self._static]
        fixed = {k: value for k, value in given.items() if k not in taken}

        def fn(*values: Any) -> Any:
            both = fixed | dict(zip(taken, values, strict=True))
            return dim.call_back(
                self._fn, *[both[k] for k in range(len(args))], **{k: both[k] for k in keywords}
            )

        fn.__name__ = name_of(self._fn)
        kind = inspect.Parameter.POSITIONAL_ONLY
        parameters = [inspect.Parameter(named[k], kind) for k in taken if named[k].isidentifier()]
        vars(fn)["__signature__"] = inspect.Signature(parameters)
        rest = tuple((k, _static_key(fn, value)) for k, value in fixed.items())
        return fn, tuple(given[k] for k in taken), (tuple(taken), rest)

    def _inlined(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        fn, arguments, _ = self._split(args, keywords)
        with blaming(fn.__name__):
            values = optree.tree_map(tracing.to_value, arguments)
        return fn(*values)


class _JittedMethod(Jitted):
    """One that binds to an instance. The others are no descriptors; see `Routine`."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return functools.partial(self, instance)  # Dynamo cannot make a method
        return types.MethodType(self, instance)


def _static_key(fn: Callable[..., Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value), *[_static_key(fn, part) for part in value]
    try:
        hash(value)
    except TypeError:
        raise DefinitionError(
            f"{fn.__name__}: a static argument must be hashable; got {value!r}"
        ) from None
    return type(value), repr(value) if isinstance(value, float) else value


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    target: Target | str | None = None,
    logs: records.Logs = None,
    static: str | int | Iterable[str | int] = (),
    decisions: Pins = None,
) -> Any:
    """Return `fn` traced, fused and compiled on first use, once for each signature.

    Args:
        target: `"llvm"`, `"cuda"` or a `Target`. The default is the device of the arguments.
        logs: Tuning logs, which come before `OPREG_TUNING_LOGS` and the shipped ones.
        static: The names or positions of arguments that are compiled in, and may be any hashable.
        decisions: Values for choices of structure, by name or by kind, as `explain()` prints them.
    """
    if fn is None:
        return functools.partial(jit, target=target, logs=logs, static=static, decisions=decisions)
    if not callable(fn):
        raise DefinitionError(f"jit takes a function; got {fn!r}")
    compiler = Signatures(
        None if target is None else to_target(target), logs, decisions=pins_of(fn, decisions)
    )
    return Jitted(fn, compiler, [static] if isinstance(static, str | int) else static)


def transformed(kind: str, fn: Callable[..., Any], new: Callable[..., Any]) -> Jitted:
    """Return `new`, which the transform `kind` has made of `fn`, jitted as `fn` is."""
    if not callable(fn):
        raise DefinitionError(f"{kind} takes a function or an operator; got {fn!r}")
    new.__name__ = new.__qualname__ = f"{kind}({name_of(fn)})"
    if isinstance(fn, Jitted):
        # What is static by name may come by position, which the new function knows only by number.
        names = list(inspect.signature(fn).parameters)
        static = [*fn._static, *[f"arg{k}" for k, name in enumerate(names) if name in fn._static]]
        result: Jitted = jit(new, static=static, **fn._settings())
        return result
    static = [p.name for p in fn.attrs.parameters()] if isinstance(fn, Op) else []
    result = jit(new, static=static)
    return result
