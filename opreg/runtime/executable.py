"""`Executable`: a compiled function, called on arrays."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import attrs

from opreg.errors import DTypeError, OpregError, blaming
from opreg.runtime import arguments, arrays, export, host_call, shortcuts
from opreg.runtime.compiled import CompiledFunction, remember
from opreg.runtime.cuda import device_call
from opreg.runtime.cuda import shortcuts as gpu_shortcuts
from opreg.runtime.platforms import platform_of
from opreg.runtime.shortcuts import Attempt, Shortcut
from opreg.runtime.shortcuts import signature as signature


@attrs.define(eq=False, repr=False, slots=False)
class Executable(CompiledFunction):
    """A compiled function. Call it with arrays, and optionally `out=` for its results.

    Attributes:
        kernels: A description of each kernel, in running order.
        target: What it was compiled for.
    """

    _shortcuts: dict[Any, tuple[Shortcut, Attempt]] = attrs.field(init=False, factory=dict)
    _latest: Attempt = attrs.field(init=False, default=shortcuts.never)
    _gpu_shortcuts: dict[Any, gpu_shortcuts.Repeat] = attrs.field(init=False, factory=dict)
    _tensor_types: set[type] = attrs.field(init=False, factory=set)

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        if out is not None and self._latest(inputs, out):
            return out
        key = signature(inputs)
        if key is None and self._on_device:
            return self._call_on_device(inputs, out)
        known = self._shortcuts.get(key)
        if known is not None:
            shortcut, self._latest = known
            return shortcut(inputs, out)
        result = self.call_flat(self._leaves(inputs), out)
        if key is not None and (known := shortcuts.shortcut(self, inputs, self.call_flat)):
            remember(self._shortcuts, key, known)
        return result

    def _call_on_device(self, inputs: tuple[Any, ...], out: Any) -> Any:
        outs = () if out is None else out if type(out) is tuple else (out,)
        key, values = gpu_shortcuts.read(inputs + outs, self._tensor_types)
        key = key and (key, len(inputs), type(out))
        if (repeat := self._gpu_shortcuts.get(key)) is not None:
            if out is None:
                return self.result_structure.unflatten(repeat(values))
            if repeat.into(values):
                for target in outs:
                    arrays.mark_written(target)
                return out
        result = self.call_flat(self._leaves(inputs), out)
        # A type that has just passed the checks is known for the next call to be a real tensor's.
        self._tensor_types.update(map(type, filter(arrays.is_torch, inputs + outs)))
        if key is not None and (repeat := gpu_shortcuts.make(self, inputs)):
            remember(self._gpu_shortcuts, key, repeat)
        return result

    @functools.cached_property
    def _on_device(self) -> bool:
        return platform_of(self.target).on_device

    def _leaves(self, inputs: tuple[Any, ...]) -> list[Any]:
        try:
            return self.argument_structure.flatten_up_to(trimmed(inputs))
        except ValueError:
            count = self.argument_structure.num_children
            got = f"got {len(inputs)}" if len(inputs) != count else "these are nested differently"
            name = self.program.name
            raise DTypeError(f"{name}: was compiled for {count} argument(s); {got}") from None

    def call_flat(self, leaves: Sequence[Any], out: Any = None) -> Any:
        """Run on the flattened arguments, whatever their kind, device and layout in memory."""
        results = None
        try:
            outs = None if out is None else arguments.out_leaves(out, self.result_structure)
            if self._on_device:
                places = [arrays.gpu_of(x) for x in (*leaves, *(outs or ()))]
                if places.count(None) < len(places):
                    results = device_call.call(self, leaves, outs, places)
        except OpregError:
            with blaming(self.program.name):  # entering it costs too much to do at every call
                raise
        if results is None:
            results = host_call.call(self, leaves, outs)
        return self.result_structure.unflatten(results) if out is None else out

    def shortcut(self, inputs: Sequence[Any]) -> Shortcut | None:
        """Return a quicker call for inputs with the same `signature` as these, which have run."""
        known = shortcuts.shortcut(self, inputs, self.call_flat)
        return known[0] if known else None

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `opreg.load` runs, without the compiler or the function's source."""
        export.save(self, path)

    def export_c(self, folder: str | os.PathLike[str], name: str) -> None:
        """Write `name.h` and `name.o`, which give C the function `name`, and need no Python."""
        from opreg.runtime.export import c  # which a process that only runs does without

        c.write(self, folder, name)

    def source(self, language: str | None = None) -> str:
        """Return the kernels as `"asm"`, as LLVM IR (`"ll"`), or as their schedules (`"tir"`).

        For a cuda target, the languages are `"cuda"`, `"ptx"` and `"tir"`. The first is given
        by default.
        """
        languages = platform_of(self.target).languages
        language = languages[0] if language is None else language
        if language not in languages:
            raise OpregError(f"source() gives one of {', '.join(languages)}; got {language!r}")
        return "\n".join(show(language) for show in dict.fromkeys(k.source for k in self.kernels))

    def draw(self, style: str = "dot") -> str:
        """Return the graph of operators as Graphviz (`"dot"`) or `"mermaid"` text."""
        if self.drawing is None:
            raise OpregError("this executable does not carry its graph")
        return self.drawing(style)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<executable {self.program.name}({inputs}) -> {outputs}>"


def load(path: str | os.PathLike[str], *, emulate: bool = False) -> Executable:
    """Return the executable that `Executable.export` wrote. Load only a file that you trust.

    Args:
        emulate: Run a file for CUDA in the emulator, in place of a GPU.

    Raises:
        TargetError: It was compiled for a CPU or a GPU that this machine does not have.
    """
    return export.read(Executable, path, emulate=emulate)


def trimmed(arguments: Sequence[Any]) -> Any:
    """Return `arguments` without the optional ones left out at the end, as a tuple."""
    count = max((k + 1 for k, x in enumerate(arguments) if x is not None), default=0)
    return tuple(arguments[:count])
