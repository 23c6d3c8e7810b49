"""The rule for networks such as a bitonic sort or an FFT, in which bits of an index pick partners.

Steps that flip only a few bits between them touch a closed set of elements. A thread holds such a
set for some steps, and a block a larger one for many, so few steps meet at a barrier or in memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opreg import dtypes, ir
from opreg.ir import Node, algebra
from opreg.ir.recurrence import Member, Recurrence
from opreg.ir.stages import State
from opreg.ir.tabulate import is_known, tabulate
from opreg.schedules.context import Scheduler
from opreg.schedules.cuda import lanes
from opreg.schedules.cuda.mappings import Butterflies, Phase

_MOST_STEPS = 320
_MOST_OPERATIONS = 64  # in an element, which is written out for each step and lane
_TILE_BYTES = 64 << 10
_SMALLEST_TILE = 10  # bits
_SEGMENT = 0b111  # the bits that every tile has, so that it is read in whole sectors
_COALESCED = 0b1111
_BITWISE = ("and", "or", "xor")


def butterflies(s: Scheduler) -> None:
    """Each thread keeps up to 16 elements in registers, and exchanges them every few steps."""
    stage, *members = s.kernel.stages
    if not isinstance(stage, Recurrence) or len(stage.axes) < 2 or not stage.own_reads:
        s.decline("it is not a recurrence over steps and elements")
    lags = [[stage.lag(read, d) for d in range(len(stage.axes) - 1)] for read in stage.own_reads]
    along = next((d for d, lag in enumerate(lags[0]) if lag.terms), 0)
    if any((lag - int(d == along)).terms for own in lags for d, lag in enumerate(own)):
        s.decline("it reads other rows, or older steps")
    step, count, length = stage.axes[along], stage.shape[along], stage.shape[-1]
    axes = tuple(axis for axis in stage.axes if axis is not step)
    if not isinstance(count, int) or not isinstance(length, int) or length & (length - 1):
        s.decline("its steps are dynamic, or its rows are not a power of two")
    long = sum(node.reads for node in ir.walk(stage.body)) > _MOST_OPERATIONS
    if not 0 < count <= _MOST_STEPS or long or stage.has_inner_loops or along in stage.reverse:
        s.decline("it is too long to write out")
    last = [ir.const(count - 1 if axis is step else 0) for axis in stage.axes]
    shape = tuple(1 if axis is step else axis.extent for axis in stage.axes)
    if not all(isinstance(m, Member) and (m.corner, m.shape) == (last, shape) for m in members):
        s.decline("more than its last step is wanted")
    bodies = [ir.rewrite([stage.body], _settled, {step: ir.const(k)})[0] for k in range(count)]
    flips = [_flipped(stage, body) for body in bodies]
    # The first step has nothing before it to read.
    starts = not any(load.data in stage.states for load in ir.find("load", bodies[0]))
    if not starts or not any(flips) or any(bits is None or bits.bit_count() > 3 for bits in flips):
        s.decline("its partners are not a few bits away")
    masks = [bits or 0 for bits in flips]
    # Few elements get more threads, and less code, as long as one block can still hold a row.
    share = max(lanes.count(axes) // s.machine.resident_threads, min(length // 512, 8))
    counts = [n for n in (4, 8, 16) if n >= 1 << max(map(int.bit_count, masks))]
    usual = max(n for n in counts if n <= share or n == counts[0])
    held = s.knob("elements", counts, usual).bit_length() - 1
    room = _TILE_BYTES // sum(dtypes.itemsize(state.dtype) for state in _kept(stage))
    most = min(room.bit_length() - 1, held + 9)
    if most < _SMALLEST_TILE:
        s.decline("its state is too large for shared memory")
    sizes = [1 << bits for bits in range(_SMALLEST_TILE, most + 1)]
    tile = s.knob("tile", sizes, min(max(length, sizes[0]), sizes[-1])).bit_length() - 1
    everything = (1 << max(tile, length.bit_length())) - 1
    launches = tuple(
        (bits := _filled(part.bits, tile, everything), _phases(masks, part.steps, bits, held))
        for part in _grouped(masks, range(count), tile, _SEGMENT)
    )
    s.launches.append(Butterflies(s.kernel.stages, axes, tuple(bodies), launches))


def _kept(stage: Recurrence) -> list[State]:
    return list(dict.fromkeys(read.data for read in stage.own_reads))


def bitwise(node: Node, position: Node) -> tuple[int, int] | None:
    """Return `(keep, flip)` if `node` is `position & keep ^ flip`."""
    if node is position:
        return int(position.extent) - 1, 0
    if node.op == "checked" and (inner := bitwise(node.args[0], position)):
        fits = node.args[1].op == "const" and 0 <= inner[0] | inner[1] < node.args[1].data
        return inner if fits else None
    if node.op not in _BITWISE or node.dtype != ir.INDEX:
        return None
    moving, fixed = sorted(node.args, key=lambda arg: arg.op == "const")
    if fixed.op != "const" or (inner := bitwise(moving, position)) is None:
        return None
    (keep, flip), bits = inner, fixed.data
    return {
        "and": (keep & bits, flip & bits),
        "or": (keep & ~bits, flip | bits),
        "xor": (keep, flip ^ bits),
    }[node.op]


def _settled(node: Node) -> Node:
    if node.op == "load" and not node.axes and is_known(node) and dtypes.is_integer(node.dtype):
        return ir.const(tabulate(node, ()).item(), node.dtype)
    return algebra.simplified(node)


def _flipped(stage: Recurrence, body: Node) -> int | None:
    """Return the bits in which the places that one step reads may differ from its own."""
    position, bits = stage.axes[-1], 0
    for read in (load for load in ir.find("load", body) if load.data in stage.states):
        if (found := bitwise(read.args[-1], position)) is None:
            return None
        bits |= (int(position.extent) - 1) ^ found[0] | found[1]
    return bits if 0 <= bits < int(position.extent) else None


def _grouped(masks: Sequence[int], steps: range, most: int, always: int = 0) -> Iterator[Phase]:
    """Cut `steps` into the longest runs that flip at most so many bits, counting `always`."""
    start, bits = steps.start, always
    for k in steps:
        if (bits | masks[k]).bit_count() > most:
            yield Phase(range(start, k), bits)
            start, bits = k, always
        bits |= masks[k]
    yield Phase(range(start, steps.stop), bits)


def _filled(bits: int, count: int, among: int, *, highest: bool = False) -> int:
    """Add to `bits` the lowest, or the `highest`, of `among` until there are `count`."""
    spare = [1 << k for k in range(among.bit_length()) if (among & ~bits) >> k & 1]
    return bits | sum((spare[::-1] if highest else spare)[: count - bits.bit_count()])


def _phases(masks: Sequence[int], steps: range, tile: int, held: int) -> tuple[Phase, ...]:
    """Return a launch's phases. In the first and the last, neighbouring threads have neighbours."""
    phases = [
        Phase(part.steps, _filled(part.bits, held, tile, highest=True))
        for part in _grouped(masks, steps, held)
    ]
    apart = _filled(0, held, tile, highest=True)
    if phases[0].bits & _COALESCED:
        made = steps.start + (masks[steps.start] == 0)
        phases[:1] = (
            Phase(range(steps.start, made), apart),
            Phase(range(made, phases[0].steps.stop), phases[0].bits),
        )
    return (*phases, *[Phase(range(0), apart)] * bool(phases[-1].bits & _COALESCED))
