"""The cost model of inlining: whether a stage is better computed at each read, or stored."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import attrs

from opreg import dim, dtypes, ir
from opreg.ir import algebra, cost, stages
from opreg.ir.stages import Compute, Defined, Scatter, Stage
from opreg.ir.tabulate import is_known
from opreg.transforms import access
from opreg.transforms.decisions import SECOND_CACHE_BYTES, Decisions, computing, storing

_LARGEST_BODY = 320  # nodes; the cap keeps compile time linear in the length of a chain
_LARGEST_ASKED = 4 * _LARGEST_BODY  # for a decision that overrides the default
_GATHER = 8  # the cost of a read at a place that data picks
_CHEAP = 2  # arithmetic that costs less to repeat than to store
_CHEAP_REPEATS = 3.5
_LIGHT, _LIGHT_IN_ALL = 3, 32  # operations for each element: once, and over all its reads
_NARROWER = 1.4  # a margin for the CPUs whose vectors are shorter than the nominal ones
_SMALL_WINDOW = 9  # reads of a product, each of which would multiply again
_CHANNELS = 4  # an axis this short shares its vectors with the one before it
_GUARDED_REPEATS = 50  # beyond this, padding is stored once rather than tested at every read


@attrs.define
class Spills:
    """Tells inlining what only fusion can know: which stored stages will leave the cache.

    Attributes:
        cheap: The names of the stages that are worth storing only in a tile or a window of rows.
        found: Those of them that an earlier attempt left waiting for a later kernel.
    """

    cheap: set[str] = attrs.Factory(set)
    found: set[str] = attrs.Factory(set)

    def learn(self, waiting: Collection[Stage], decisions: Decisions) -> bool:
        """Take note of `waiting`, and say whether to start again. That is asked for only once.

        A stage that any pin or record is about stays, or their decision would vanish with it.
        """
        if self.found:
            return False
        settled = {d.stages[0] for d in decisions.made if d.source != "default"}
        self.found = self.cheap.intersection(stage.name for stage in waiting) - settled
        return bool(self.found)


def is_chosen(
    stage: Compute, users: Mapping[Stage, int], decisions: Decisions, spills: Spills | None
) -> bool:
    """Decide whether to inline `stage`. `users` says how often each of its readers runs."""
    size, evaluations = _measured(stage, users)
    if size > _LARGEST_ASKED:
        return False
    pays, count = _pays(stage, size, evaluations), max(dim.estimate(stage.size), 1)
    work = _work(stage)
    plain = _is_constant(stage) or (stage.body.op == "load" and evaluations <= count)
    if pays and plain and not decisions.asks("inline", "stored", stage):
        return True  # it is too obvious to list
    each, nbytes = work + len(stage.loads), dim.estimate(stage.nbytes)
    stored = computing(count * (each + 1) + evaluations) + storing(nbytes)
    why = f"{work} operation{'s' * (work != 1)}, needed {evaluations / count:.3g}x"
    options, costs = ("inlined", "stored"), (computing(evaluations * each), stored)
    if spills and pays and (gathered := _gathered(stage, users)):
        if costs[0] + computing(gathered * _GATHER) > stored - storing(nbytes):
            pays, why = False, f"{why}, at scattered places"
    elif spills and not pays and size <= _LARGEST_BODY:
        if evaluations <= _SMALL_WINDOW * count and _saves_streams(stage, users):
            pays, why = True, f"{why}, from fewer tensors than it and its like make"
        elif nbytes > SECOND_CACHE_BYTES and _streams(stage, users):
            # Each reader after the first would fetch the sources, and not the stage.
            again = (len(users) - 1) * (storing(_source_bytes(stage)) - storing(nbytes)) / 2
            if _NARROWER * costs[0] + again < stored:
                spills.cheap.add(stage.name)
                pays = stage.name in spills.found
                why += ", and it would wait in memory for a later kernel" * pays
    default = options[not pays]
    chosen = decisions.choose("inline", stage, options, default, why, costs=costs, beside=users)
    return chosen == "inlined"


def pays_now(stage: Compute, users: Mapping[Stage, int], was_stored: bool) -> bool:
    """Say whether to inline a stage that later passes have added or changed."""
    return not (was_stored and _gathered(stage, users)) and _pays(stage, *_measured(stage, users))


def is_light(stage: Compute, users: Mapping[Stage, int], decisions: Decisions) -> bool:
    """Decide whether each user repeats a few operations on a tensor no larger than `stage`."""
    (size, evaluations), count = _measured(stage, users), dim.estimate(stage.size)
    large = [load for load in stage.loads if dim.estimate(load.data.size) * 8 > count]
    if len(large) != 1 or dim.estimate(large[0].data.nbytes) > dim.estimate(stage.nbytes):
        return False
    work, place = cost.arithmetic(stage.body), algebra.flatten(stage.axes, stage.shape)
    light = 0 < work <= _LIGHT and work * evaluations <= _LIGHT_IN_ALL * count
    plain = _are_plain(users)
    if not (light and plain and size <= _LARGEST_BODY and access.position(large[0]) is place):
        return False
    options, why = ("inlined", "stored"), "its source is no larger than itself"
    return decisions.choose("repeat", stage, options, "inlined", why, beside=users) == "inlined"


def _gathered(stage: Compute, users: Mapping[Stage, int]) -> int:
    """Return how many gathers inlining adds, where a table picks along the rows of `stage`.

    None count unless the rows can be stored a few at a time: so no table may pick those.
    """
    if len(long := _long_axes(stage)) < 2:
        return 0
    along, total = long[-1], 0
    for user in users:
        assert isinstance(user, Defined)
        for load in (load for load in user.loads if load.data is stage):
            picks = {a: i for a, i in zip(stage.axes, load.args[1:], strict=True) if i.reads}
            if picks.keys() - {along}:
                return 0
            if any(is_known(i) and i.axes & set(_long_axes(user)[-1:]) for i in picks.values()):
                total += _evaluations(load, user)
    return total * max(sum(along in load.axes for load in stage.loads) - 1, 0)


def _long_axes(stage: Defined) -> list[ir.Node]:
    return [axis for axis in stage.axes if dim.estimate(axis.extent) > _CHANNELS]


def _last_axis(stage: Compute) -> list[ir.Node]:
    """Return the axis along a row, in a list that is empty if `stage` is one element."""
    return [axis for axis in stage.axes if axis.extent != 1][-1:]


def _saves_streams(stage: Compute, users: Collection[Stage]) -> bool:
    """Say whether the only user reads several such products of fewer tensors, as moments are."""

    def is_product(s: Stage) -> bool:
        if not isinstance(s, Compute) or s.is_reduction or s.shape != stage.shape or not s.loads:
            return False
        return cost.arithmetic(s.body) == 1 and all(n.args[1:] == s.axes for n in s.loads)

    user, *others = users
    if others or type(user) is not Compute or user.is_reduction or not is_product(stage):
        return False
    products = set(filter(is_product, _within_reach(user)))
    factors = {source for product in products for source in product.sources}
    # A view would be inlined in its turn, and repeat its shuffles at each place in the window.
    views = [s for s in factors if isinstance(s, Compute) and not _work(s)]
    looks_up = any(i.reads for s in (user, *views) for load in s.loads for i in load.args[1:])
    plain = not looks_up and all(map(_runs_along_rows, views))
    return plain and len(factors.difference(user.sources)) < len(products)


def _within_reach(user: Compute) -> set[Stage]:
    """Return what `user` will read, once the maps that it reads point for point are part of it."""
    found: set[Stage] = set()
    maps = [user]
    for reader in maps:
        for load in reader.loads:
            source, is_new = load.data, load.data not in found
            is_map = type(source) is Compute and not source.is_reduction
            maps += [source] * (is_new and is_map and load.args[1:] == reader.axes)
            found.add(source)
    return found


def _streams(stage: Compute, users: Collection[Stage]) -> bool:
    """Say whether `users` could repeat `stage` in whole vectors, from what is stored anyway."""
    return _runs_along_rows(stage) and _are_plain(users) and _is_from_memory(stage)


def _are_plain(users: Collection[Stage]) -> bool:
    return all(type(user) is Compute and not access.is_contraction(user) for user in users)


def _runs_along_rows(stage: Compute) -> bool:
    last = _last_axis(stage)
    return all(i.axes.isdisjoint(last) for load in stage.loads for i in load.args[1:-1])


def _is_from_memory(stage: Compute) -> bool:
    return all(not isinstance(s, Compute) or s.is_reduction for s in stage.sources)


def _source_bytes(stage: Compute) -> int:
    """Estimate how much of its sources `stage` reads."""
    read = sum(stages.count(load.axes) * dtypes.itemsize(load.dtype) for load in stage.loads)
    return min(sum(dim.estimate(source.nbytes) for source in stage.sources), read)


def _work(stage: Compute) -> int:
    """Return the cost of an element, with the moves that cannot be made a vector at a time.

    Those are a look-up for each element, and a choice between reads that alternates along a row.
    """
    last = _last_axis(stage)
    varies = lambda node: not node.axes.isdisjoint(last)
    picks = [[i for i in load.args[1:] if i.reads and varies(i)] for load in stage.loads]
    gathers = [indices for indices in picks if not all(map(is_known, indices))]
    blends = [
        node
        for node in ir.find("select", stage.body)
        if all(arg.reads for arg in node.args[1:])
        and any(map(varies, ir.find("mod", node.args[0])))
    ]
    indices = [index for indices in gathers for index in indices]
    return cost.arithmetic(stage.body, *indices) + _GATHER * len(gathers) + 2 * len(blends)


def _is_constant(stage: Compute) -> bool:
    return not stage.loads and not stage.body.axes and not stage.body.args


def _measured(stage: Compute, users: Mapping[Stage, int]) -> tuple[int, int]:
    """Return the nodes of the largest body that inlining would make, and the evaluations in all."""
    nodes = list(ir.walk(stage.body))
    small_view = stage.body.op == "load" and len(nodes) <= 8 + len(stage.axes) * 4
    largest = evaluations = 0
    for user, runs in users.items():
        assert isinstance(user, Defined)
        reads = [load for load in user.loads if load.data is stage]
        if not small_view and not _is_constant(stage):
            size = sum(1 for _ in ir.walk(*user.expressions))
            largest = max(largest, size + len(reads) * (sum(n.reads for n in nodes) - 8))
        evaluations += runs * sum(_evaluations(load, user) for load in reads)
    return largest, evaluations


def _pays(stage: Compute, size: int, evaluations: int) -> bool:
    if _is_constant(stage) or size > _LARGEST_BODY:
        return _is_constant(stage)
    nodes, repeats = list(ir.walk(stage.body)), evaluations / max(dim.estimate(stage.size), 1)
    work = _work(stage)
    if repeats <= 1.25:
        return True
    if not stage.loads:
        return work == 0 and not any(n.op in ("floordiv", "mod") for n in nodes)
    if work == 0 and stage.shape:
        plain = not any(n.op in ("select", "checked", "min", "max") for n in nodes)
        return (plain and len(stage.loads) == 1) or repeats <= _GUARDED_REPEATS
    cheap = work <= _CHEAP and repeats <= _CHEAP_REPEATS
    return bool(stage.shape) and cheap and _is_from_memory(stage)


def _evaluations(load: ir.Node, user: Defined) -> int:
    if folded := load.axes.difference(user.axes, user.inner_axes):
        return stages.work(user) * dim.estimate(math.prod(axis.extent for axis in folded))
    if isinstance(user, Scatter):
        axes = user.domain if load.axes & set(user.domain) else user.axes
        return dim.estimate(math.prod(axis.extent for axis in axes))
    return stages.work(user)
