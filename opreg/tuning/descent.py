"""Chooses which decisions to change next, from the best structures so far.

A move changes one decision, or several that are alike. The cost model says what each should gain,
and the trials so far say how far it errs for moves of that sort. The greatest expected improvement
goes first, so kernels that are quick, or near their bounds, get few trials or none.
"""

from __future__ import annotations

import collections
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence

import attrs

from opreg.runtime.decision import Decision, Option
from opreg.tuning.profiles import Profile, Timed
from opreg.tuning.space import Values

_PASSES = 4  # what a trial takes besides building the kernels that change, counted in those
_TRIFLE = 0.1  # of the greatest stake in a group; a lesser member would only add time to build
_FRONTIER = 8  # the best points, from which moves start
_DETOUR = 0.3  # what a move from any but the very best counts for
_LEAST_HOPE = 0.0005  # of the whole function's time
_DOUBT = 0.25  # how far a prediction may be out, as a share of the time at stake
_MOST_OF_IT = 0.3  # from this share, a change is judged with its effect on the other kernels
_NORMAL = statistics.NormalDist()

Change = tuple[Decision, Option]


@attrs.frozen(eq=False)
class Point:
    """A structure. Its `seconds` follow from comparisons with the points before it."""

    values: Values
    seconds: float
    profile: Profile


@attrs.frozen(eq=False)
class Move:
    """A step from `base` to `values`, which should save `expected` seconds, give or take `doubt`.

    Attributes:
        sort: Its kind, and what else it shares with the moves whose errors say most about it.
        changes: Just what it changes, and `context` the kernels that it does so in.
    """

    base: Point
    values: Values
    sort: tuple[object, ...] = ()
    changes: frozenset[tuple[str, str]] = frozenset()
    context: frozenset[str] = frozenset()
    expected: float = 0.0
    doubt: float = 0.0


class Descent:
    """Tries `starts`, and then moves from the best points. It never tries the values in `known`."""

    def __init__(self, first: Profile, starts: Iterable[Values], known: Iterable[Values]) -> None:
        self.best = Point({}, first.seconds, first)
        self._points = {first.keys: self.best}
        self._starts = list(starts)
        self._asked = {frozenset(values.items()) for values in ({}, *known)}
        self._made: set[object] = set()
        self._moves: dict[Point, list[Move]] = {}
        self._hints: dict[tuple[str, str], float] = {}  # what a change seemed to gain, in a group
        self._errors: dict[object, list[float]] = collections.defaultdict(list)

    def ask(self) -> Move | None:
        """Return the most promising move, or None if none is worth a trial."""
        if self._starts:
            move = Move(self.best, self._starts.pop(0))
        else:
            self._moves.pop(self.best, None)  # its hints may have changed
            moves = [
                move
                for point in sorted(self._points.values(), key=lambda p: p.seconds)[:_FRONTIER]
                for move in self._from(point)
                if frozenset(move.values.items()) not in self._asked
                and (move.changes, move.context) not in self._made
            ]
            if not moves:
                return None
            move = max(moves, key=lambda move: self._hope(move) / (_PASSES + len(move.context)))
            if self._hope(move) < _LEAST_HOPE * self.best.profile.seconds:
                return None
        self._asked.add(frozenset(move.values.items()))
        self._made.add((move.changes, move.context))
        return move

    def tell(
        self, move: Move, best: Point, profile: Profile | None, rival: Profile | None, noise: float
    ) -> float | None:
        """Take in a move's profile, and that of `best` from the same rounds. Return its seconds.

        It becomes the best only if it leads by more than `noise`, as a share of what it changed.
        """
        if profile is None or rival is None:
            self._learn(move, -2 * move.doubt)
            return None
        before, after = rival.beyond(profile), profile.beyond(rival)
        # The noise of the kernels that stay would drown a small change.
        whole = before > _MOST_OF_IT * rival.seconds
        gain = rival.seconds - profile.seconds if whole else before - after
        point = Point(move.values, best.seconds * (1 - gain / rival.seconds), profile)
        self._learn(move, (1 - point.seconds / move.base.seconds) * move.base.profile.seconds)
        if move.base is best:
            self._apportion(move, profile, rival, before)
        was = {d.name: json.dumps(d.value) for d in move.base.profile.decisions}
        undoing = frozenset((name, was[name]) for name, _ in move.changes)
        self._made.add((undoing, _context(profile, move.changes)))
        if gain > noise * before and point.seconds < self.best.seconds:
            self.best = self._points[profile.keys] = point
        else:  # a gain may lie two steps away
            seconds = max(point.seconds, self.best.seconds)
            self._points.setdefault(profile.keys, attrs.evolve(point, seconds=seconds))
        return point.seconds

    def _from(self, point: Point) -> list[Move]:
        if point not in self._moves:
            changes = self._changes(point.profile)
            self._moves[point] = [self._move(point, each) for each in changes]
        return self._moves[point]

    def _apportion(self, move: Move, profile: Profile, rival: Profile, changed: float) -> None:
        """Credit each of several changes with what became of its own kernels."""
        decisions = {decision.name: decision for decision in move.base.profile.decisions}
        for name, value in move.changes:
            before, after = (_stake(each, decisions[name]) for each in (rival, profile))
            self._hints.pop((name, value), None)
            if len(move.changes) > 1 and before < 0.9 * changed:
                self._hints[name, value] = before - after
                self._hints[name, json.dumps(decisions[name].value)] = after - before

    def _learn(self, move: Move, gain: float) -> None:
        if move.doubt:
            error = (gain - move.expected) / move.doubt
            for count in (1, len(move.sort)):
                self._errors[move.sort[:count]].append(max(-2, min(error, 2)))
            self._errors[move.changes].append(max(-3, min(error, 1)))

    def _hope(self, move: Move) -> float:
        """Return the expected improvement, if errors are normal about those seen so far."""
        if not move.doubt:
            return 0.0
        alike = [*self._errors[move.sort], *self._errors[move.sort[:1]]]
        own = self._errors[move.changes]
        bias, doubt = sum(alike) / (len(alike) + 4), move.doubt
        if own:  # it has been tried among other neighbours
            bias, doubt = statistics.fmean(own), doubt / (1 + len(own))
        base = move.base
        behind = (1 - self.best.seconds / base.seconds) * base.profile.seconds
        z = (move.expected + bias * move.doubt - behind) / doubt
        return doubt * (z * _NORMAL.cdf(z) + _NORMAL.pdf(z)) * (1 if base is self.best else _DETOUR)

    def _move(self, base: Point, changes: Sequence[Change]) -> Move:
        first, option = changes[0]
        kernels = _at_stake(base.profile.kernels, [decision for decision, _ in changes])
        stake, least = sum(k.seconds for k in kernels), sum(k.bound for k in kernels)
        if first.costs:
            # Kernels that are far from their bound pay that much more for what the model counts.
            scale = min(max(stake / least, 1), 4) if least else 1
            now = scale * sum(_cost(decision, decision.value) for decision, _ in changes)
            then = scale * sum(_cost(*change) for change in changes)
            saved = now - then  # it cannot all be had, but more on paper should still be more
            expected = (saved * stake / (stake + saved) if saved > 0 else saved) / 2
            doubt = max(min(_DOUBT * stake, 2 * max(now, then)), -expected / 2)
        else:
            doubt = _DOUBT * max(stake - least, stake / 8)
            expected = -doubt if first.source == "default" else 0.0  # which has its reasons
        spelt = {decision.name: json.dumps(value) for decision, value in changes}
        if all(change in self._hints for change in spelt.items()):
            expected = min(sum(self._hints[change] for change in spelt.items()), stake) / 2
        sort = (first.kind, option, len(changes) > 1)
        context = frozenset(kernel.key for kernel in kernels)
        values = {**base.values, **spelt}
        return Move(base, values, sort, frozenset(spelt.items()), context, expected, doubt)

    def _changes(self, profile: Profile) -> Iterator[Sequence[Change]]:
        """Yield each change alone, and with its like: twins often gain only together."""
        groups: dict[object, list[Change]] = collections.defaultdict(list)
        stakes = {d.name: _stake(profile, d) for d in profile.decisions}
        for d in profile.decisions:
            for option in (option for option in d.options if option != d.value):
                keys = [d.name, d.why, d.costs, _cost(d, option) < _cost(d, d.value)]
                keys += ["hinted"] * (self._hints.get((d.name, json.dumps(option)), 0) > 0)
                for number, key in enumerate(keys):
                    groups[d.kind, option, number, key].append((d, option))

        def trimmed(group: Sequence[Change]) -> tuple[Change, ...]:
            least = _TRIFLE * max(stakes[d.name] for d, _ in group)
            return tuple(change for change in group if stakes[change[0].name] >= least)

        yield from dict.fromkeys(map(trimmed, groups.values()))


def _cost(decision: Decision, option: Option) -> float:
    return decision.costs[decision.options.index(option)] if decision.costs else 0.0


def _stake(profile: Profile, decision: Decision) -> float:
    return sum(kernel.seconds for kernel in _at_stake(profile.kernels, [decision]))


def _context(profile: Profile, changes: Iterable[tuple[str, str]]) -> frozenset[str]:
    decisions = [decision for decision in profile.decisions if decision.name in dict(changes)]
    return frozenset(kernel.key for kernel in _at_stake(profile.kernels, decisions))


def _at_stake(kernels: Sequence[Timed], decisions: Sequence[Decision]) -> Sequence[Timed]:
    """Return the kernels with a stage that these are about, or one derived from such a stage."""
    names = {stage for decision in decisions for stage in decision.stages}
    derived = tuple(f"{name}_" for name in names)
    found = [k for k in kernels if any(s in names or s.startswith(derived) for s in k.stages)]
    return found or sorted(kernels, key=lambda kernel: kernel.seconds)[len(kernels) // 2 :][:1]
