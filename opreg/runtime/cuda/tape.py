"""`Tape`: a run of launches, prepared so that no Python comes between them.

Each parameter is an offset from one of the call's addresses, its *bases*. So new addresses cost
one addition of vectors, however long the tape is. Allocators tend to give the same addresses
again, and a long tape that meets them a second time becomes a CUDA graph.
"""

from __future__ import annotations

import collections
import ctypes
import itertools
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

import numpy as np

from opreg.runtime.cuda.driver import Device, KernelNode, LaunchConfig, ask

LEAST_IN_A_GRAPH = 8  # fewer launches are as quick one by one
MOST_IN_GRAPHS = 1 << 16  # on one device

Word = tuple[int | None, int]  # the number of a base, if there is one, and what is added to it

_WORD_BYTES = 8


class Entry(NamedTuple):
    """A loaded entry point, with all that a launch needs but its parameters and its stream."""

    function: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int


class _Arguments:
    """What the driver reads for a tape. It does so without the GIL, so a call borrows its own."""

    def __init__(self, tape: Tape) -> None:
        self.words: Any = (ctypes.c_int64 * len(tape.offsets))(*tape.offsets.tolist())
        self.vector = np.asarray(self.words)
        addresses = ctypes.addressof(self.words) + _WORD_BYTES * tape.places
        pointers = (c_void_p * len(addresses)).from_buffer(addresses.data)
        self.parameters = [byref(pointers, _WORD_BYTES * start) for start in tape.starts]
        self.stream = 0
        self.distinct = {
            entry: LaunchConfig(*entry.grid, *entry.block, entry.shared_bytes)
            for entry in set(tape.entries)
        }
        handles = {e: (byref(config), c_void_p(e.function)) for e, config in self.distinct.items()}
        self.configs, self.functions = zip(*map(handles.__getitem__, tape.entries), strict=True)


class Tape:
    """Launches on one device, each an entry point and its parameters, from `count` bases."""

    def __init__(
        self, device: Device, launches: Sequence[tuple[Entry, Sequence[Word]]], count: int
    ) -> None:
        self.device, self.count = device, count
        self.entries = [entry for entry, _ in launches]
        taken = [word for _, words in launches for word in words]
        moving = dict.fromkeys(word for word in taken if word[0] is not None and word[1])
        # The bases come first, then the words that move with them, and then those that never do.
        table = dict.fromkeys([*[(base, 0) for base in range(count)], *moving, *taken])
        numbers = {word: number for number, word in enumerate(table)}
        self.offsets = np.array([offset for _, offset in table], np.int64)
        self.places = np.array([numbers[word] for word in taken], np.int64)
        self.starts = [0, *itertools.accumulate(len(words) for _, words in launches[:-1])]
        self._moving = slice(count, count + len(moving)) if moving else None
        self._sources = np.array([base for base, _ in moving], np.intp)
        self._used = sorted({base for base, _ in taken if base is not None})
        self._spare: list[_Arguments] = []
        self._graphs = _graphs_of(device) if len(launches) >= LEAST_IN_A_GRAPH else None

    def _borrow(self, bases: Sequence[int]) -> _Arguments:
        try:
            arguments = self._spare.pop()
        except IndexError:
            arguments = _Arguments(self)
        arguments.words[: self.count] = bases
        if moving := self._moving:
            arguments.vector[moving] = arguments.vector[self._sources] + self.offsets[moving]
        return arguments

    def launch(self, stream: int, bases: Sequence[int]) -> None:
        """Queue the launches on `stream`, without waiting. The device must be current."""
        graphs, api = self._graphs, self.device.api
        if graphs and not self.device.is_capturing(stream) and graphs.launch(self, stream, bases):
            return
        given = self._borrow(bases)
        if given.stream != stream:
            for config in given.distinct.values():
                config.stream = stream
            given.stream = stream
        statuses = map(api.launch, given.configs, given.functions, given.parameters, _NO_EXTRAS)
        failure = next(filter(None, statuses), 0)
        self._spare.append(given)
        if failure:
            api.check(failure, api.launch)

    def key(self, bases: Sequence[int]) -> tuple[Any, ...]:
        """Return what tells apart all that a graph of the tape has built in."""
        return weakref.ref(self), *[bases[base] for base in self._used]

    def graph(self, bases: Sequence[int]) -> int:
        """Return a new executable graph of the launches at these addresses.

        It is built node by node, since a capture would be spoilt by any thread that waited for the
        device meanwhile.
        """
        api, given = self.device.api, self._borrow(bases)
        with self.device.aside():
            graph, last = ask(c_void_p, api.cuGraphCreate, 0), c_void_p()
            try:
                for entry, parameters in zip(self.entries, given.parameters, strict=True):
                    node = KernelNode(entry.function, *entry.grid, *entry.block, entry.shared_bytes)
                    node.parameters = ctypes.cast(parameters, c_void_p)
                    after = (byref(last), 1) if last else (None, 0)
                    last = c_void_p(ask(c_void_p, api.cuGraphAddKernelNode, graph, *after, node))
                return ask(c_void_p, api.cuGraphInstantiateWithFlags, graph, 0)
            finally:
                api.cuGraphDestroy(graph)
                self._spare.append(given)


_NO_EXTRAS = itertools.repeat(None)


class _Graphs:
    """The tapes and addresses that a device has met lately, and graphs of those that came again.

    A graph's runs never overlap, even on different streams. That costs nothing, since they write
    the same memory.
    """

    def __init__(self) -> None:
        self._lock, self._launches = threading.Lock(), 0
        self._met: collections.OrderedDict[Any, tuple[int, int]] = collections.OrderedDict()

    def launch(self, tape: Tape, stream: int, bases: Sequence[int]) -> bool:
        """Launch a graph of `tape` unless the addresses are new, and say whether it was done."""
        key, length, api = tape.key(bases), len(tape.entries), tape.device.api
        with self._lock:
            if key in self._met:
                self._met.move_to_end(key)
                graph = self._met[key][0] or tape.graph(bases)
                self._met[key] = graph, length
                api.cuGraphLaunch(graph, stream)
                return True
            # It takes the room of its graph already, so that none is built only to be pushed out.
            self._met[key] = 0, length
            self._launches += length
            while self._launches > MOST_IN_GRAPHS:
                graph, length = self._met.popitem(last=False)[1]
                self._launches -= length
                if graph:
                    with tape.device.aside():
                        api.cuGraphExecDestroy(graph)  # the driver lets a running one finish
            return False


_graphs: weakref.WeakKeyDictionary[Device, _Graphs] = weakref.WeakKeyDictionary()


def _graphs_of(device: Device) -> _Graphs:
    return _graphs.setdefault(device, _Graphs())
