"""Chooses each contraction's rows and columns, and stores its operands as its tiles read them."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from opreg import dim, dtypes, ir
from opreg.ir import Node, algebra, stages
from opreg.ir.bounds import guarded
from opreg.ir.stages import Compute, Stage, Table
from opreg.ir.tabulate import is_known, tabulate
from opreg.ir.tensor_loops import depth_of
from opreg.schedules.llvm import inner_products, tiling
from opreg.schedules.llvm import register_tiles as tiles
from opreg.schedules.machine import Cpu
from opreg.transforms import access, masks
from opreg.transforms.decisions import Decisions, computing

# Costs in multiply-adds of one element.
_PACKING = 24
_TRANSPOSED_STORE = 24
_FEW_ROWS = 12  # too few for a packed copy of a contiguous operand to pay
_MANY_COLUMNS = 96  # enough for a packed copy of a scattered row operand to pay
_FAR = 256  # bytes; reads this far apart use a fraction of each cache line, and of the cache's sets
_LINE = 64
_FOLLOWED = 512  # elements; the longest stride that a prefetcher follows
_WORTH_SKIPPING = 0.9  # the share of terms that pass a test, below which it becomes loop bounds
_MOST_TESTED = 1 << 16
_RIVAL = 2.5  # the dearest tile that is offered, against the cheapest
_ROW_PANEL = 8  # rows that one vector copies


def pack_operands(outputs: Sequence[Stage], machine: Cpu, decisions: Decisions) -> list[Stage]:
    """Give each contraction a stage whose last two axes are its rows and its columns."""
    order = stages.in_order(outputs)
    readers, moved = stages.readers(order), dict[Stage, Stage]()
    for stage in order:
        moved[stage] = current = stage.reading(moved)
        if access.is_contraction(stage):
            assert isinstance(stage, Compute) and isinstance(current, Compute)
            along = _written_along(stage, () if stage in outputs else readers[stage])
            moved[stage] = _arranged(machine, current, along, decisions)
    return [moved[output] for output in outputs]


def _written_along(stage: Compute, readers: Sequence[Stage]) -> Node:
    """Return the axis of `stage` that is contiguous in its results, once its epilogue has them."""
    own = [axis for axis in stage.axes if axis.extent != 1]
    for reader in readers if len(readers) == 1 and not stage.apart else ():
        if isinstance(reader, Compute) and not reader.is_reduction and reader.size == stage.size:
            last = next(axis for axis in reversed(reader.axes) if axis.extent != 1)
            indices = next(load.args[1:] for load in reader.loads if load.data is stage)
            own += [axis for axis, index in zip(stage.axes, indices, strict=True) if index is last]
    return own[-1]


def _arranged(machine: Cpu, stage: Compute, along: Node, decisions: Decisions) -> Compute:
    """Decide a tile's rows and columns, and how wide it is or whether it runs in depth."""
    pairs = list(access.contraction_pairs(stage))[::-1]
    prices: dict[tuple[Node, Node, int | None], float] = {}
    for pair in pairs:
        prices |= {(*pair, k): v for k, v in _panel_prices(machine, stage, *pair, along).items()}
    best = min(prices, key=prices.__getitem__)
    prices |= {(*pair, None): inner_products.price(machine, stage, *pair) for pair in pairs}
    best = next(((*pair, None) for pair in pairs if prices[(*pair, None)] < prices[best]), best)

    def name(row: Node, column: Node, panel: int | None) -> str:
        axes = f"{stage.axes.index(row)} by {stage.axes.index(column)}"
        return f"{axes}, {panel} wide" if panel else f"{axes}, in depth"

    rivals = {name(*tile): tile for tile in prices if prices[tile] <= _RIVAL * prices[best]}
    if len(rivals) > 1:
        costs = [computing(prices[tile]) for tile in rivals.values()]
        why = "it is the cheapest, with its copies"
        best = rivals[decisions.choose("tile", stage, list(rivals), name(*best), why, costs=costs)]
    row, column, panel = best
    if panel is None:
        return inner_products.in_lanes(machine, stage, row, column)
    return _packed(machine, stage, row, column, panel)


def _packed(machine: Cpu, stage: Compute, row: Node, column: Node, panel: int) -> Compute:
    tests, term = access.masked_term(stage)
    skipped = [test for test in _skippable(stage) if test.axes.isdisjoint((row, column))]
    outside = [test for test in ir.conjuncts(tests) if test.axes.isdisjoint(stage.inner_axes)]
    tests = ir.all_of(test for test in (*ir.conjuncts(tests), *skipped) if test not in outside)
    kind, neutral = stage.body.data, ir.identity(stage.body.data, term.dtype)
    body = ir.reduce(kind, ir.select(tests, term, neutral), _inner_order(stage, tests))
    stage = attrs.evolve(stage, body=body)
    columns = tiles.operands(stage.value, column, row)
    packed = {operand: _as_columns(stage, operand, column, panel) for operand in columns}
    for operand in tiles.operands(stage.value, row, column):
        packed[operand] = _as_rows(machine, stage, operand, row, panel)
    # The axes that run on into the rows stay beside them, so that they can be joined.
    lines = [row]
    for axis in reversed(stage.axes[: stage.axes.index(row)]):
        if any(axis in operand.axes for operand in columns):
            break
        lines.insert(0, axis)
    axes = [*[axis for axis in stage.axes if axis not in (*lines, column)], *lines, column]
    tile = Compute.of(f"{stage.name}_tile", axes, ir.substitute(body, packed), owners=stage.owners)
    body = ir.select(ir.all_of(outside), ir.load(tile, axes), neutral)
    return attrs.evolve(stage, body=body, stored=stage.apart)


def _skippable(stage: Compute) -> list[Node]:
    """Return the tests of taps that so many terms fail, as in a wide border, that loops should."""
    ranges: dict[frozenset[Node], list[Node]] = {}
    for test in masks.zero_unless(stage.value) if stage.body.data == "add" else ():
        if len(test.axes.intersection(stage.inner_axes)) == 1 and algebra.margins(test):
            ranges.setdefault(test.axes, []).append(test)
    return [
        test
        for axes, tests in ranges.items()
        if is_known(both := ir.all_of(tests)) and 0 < stages.count(axes) <= _MOST_TESTED
        if tabulate(both, list(axes)).mean() < _WORTH_SKIPPING
        for test in tests
    ]


def _inner_order(stage: Compute, tests: Node) -> list[Node]:
    """Put the longest loop innermost, or just outside a short one, which will be unrolled."""
    *inner, last = stage.inner_axes
    if tiling.extent(last) > tiles.UNROLLED:
        return sorted(stage.inner_axes, key=lambda axis: axis not in tests.axes)
    if last in tests.axes:
        return sorted(stage.inner_axes, key=lambda a: (a not in tests.axes, tiling.extent(a)))
    return [*sorted(inner, key=lambda a: (a not in tests.axes, tiling.extent(a))), last]


def _panel_prices(
    machine: Cpu, stage: Compute, row: Node, column: Node, along: Node
) -> dict[int, float]:
    """Return the price of the whole with these rows and columns, for each width of panel."""
    work, prices = float(stages.work(stage)), {}
    for test in _skippable(stage)[::2]:  # most come in pairs, one for each end
        work *= _WORTH_SKIPPING if test.axes.isdisjoint((row, column)) else 1
    for panel, price in tiles.panels(machine, stage, row, column).items():
        prices[panel] = work * price
        for operand in tiles.operands(stage.value, column, row):
            if not (is_known(operand) or _is_hoisted(stage, operand)):
                copied = _copied(stage, operand, column, panel)
                prices[panel] += _PACKING * copied
    rows = 0
    for operand in tiles.operands(stage.value, row, column):
        if not (is_known(operand) or _is_hoisted(stage, operand)):
            rows += _PACKING * tiles.size_of(operand) * _needs_rows(machine, stage, operand, row)
    in_squares = row is along and tiling.extent(column) >= machine.lanes(stage.dtype)
    stores = 0 if column is along else 1 if in_squares else 2
    more = rows + stores * _TRANSPOSED_STORE * dim.estimate(stage.size)
    return {panel: price + more for panel, price in prices.items()}


def _is_hoisted(stage: Compute, operand: Node) -> bool:
    """Say whether `operand` would be packed once, before a loop that runs `stage` many times."""
    return depth_of(*[load.data for load in ir.find("load", operand)]) < depth_of(stage)


def _copied(stage: Compute, operand: Node, column: Node, panel: int) -> int:
    """Return how many values `_as_columns` stores."""
    if _is_ready(stage, operand, column, panel):
        return 0
    whole = _slide(operand, column) or _own_dimension(operand, column) is not None
    return dim.estimate(operand.data.size) if whole else tiles.size_of(operand)


def _as_columns(stage: Compute, operand: Node, column: Node, panel: int) -> Node:
    if _is_ready(stage, operand, column, panel):
        return operand
    if step := _slide(operand, column):
        return _widened(stage, operand, column, panel, step)
    return _in_panels(stage, operand, column, panel)


def _is_ready(stage: Compute, operand: Node, column: Node, panel: int) -> bool:
    """Say whether a column operand is best read where it lies."""
    loads = [load for load in ir.find("load", operand) if column in load.axes]
    if any(
        access.stride(access.position(n), column) != 1 or n.args[0] is not ir.TRUE for n in loads
    ):
        return False
    if column.extent % panel != 0 or any(isinstance(load.data, Table) for load in loads):
        return False
    held = sum(dim.estimate(load.data.size) for load in loads)
    few_rows = stages.work(stage) <= _FEW_ROWS * min(tiles.size_of(operand), held)
    if few_rows and not _is_hoisted(stage, operand):
        return True
    return operand.op == "load" and (column.extent == panel or bool(_slide(operand, column)))


def _is_repeating(operand: Node) -> bool:
    """Say whether `operand` reads most of its values several times, as a window does."""
    if operand.op != "load" or operand.args[0] is not ir.TRUE:
        return False
    picked = any(index.reads for index in operand.args[1:])
    size = tiles.size_of(operand) * (1 + picked)
    return size > 2 * dim.estimate(operand.data.size)


def _slide(operand: Node, column: Node) -> int:
    """Return the stride of a window along the columns, whose panels would repeat values; or 0."""
    if not _is_repeating(operand):
        return 0
    *others, last = operand.args[1:]
    step = access.stride(last, column)
    alone = len(last.axes) > 1 and not any(column in index.axes for index in others)
    return step if alone and isinstance(step, int) and step > 0 else 0


def _own_dimension(operand: Node, axis: Node) -> int | None:
    """Return the dimension that only `axis` indexes, of a source smaller than its copies."""
    return access.dimension_of(operand.args[1:], axis) if _is_repeating(operand) else None


def _stored(stage: Compute, axes: Sequence[Node], value: Node) -> Compute:
    return Compute.of(f"{stage.name}_packed", axes, value, owners=stage.owners, stored=True)


def _widened(stage: Compute, operand: Node, column: Node, panel: int, step: int) -> Node:
    """Copy what a window slides over, with every `step`-th value together and room for a panel."""
    source, (*others, length) = operand.data, operand.data.shape
    taps = masks.extremes(ir.rewrite([operand.args[-1]], algebra.simplified, {column: ir.ZERO})[0])
    reach = taps[1] // step if taps else (length + step - 1) // step - column.extent
    room = tiles.round_up(column.extent, panel) + dim.maximum(reach, 0)
    axes = [*map(ir.axis, others), ir.axis(step), ir.axis(room)]
    place = algebra.flatten(axes[:-3:-1], (axes[-1].extent, step))
    place = ir.substitute(place, {axes[-2]: ir.ZERO}) if step == 1 else place
    inside = algebra.simplified(ir.apply("lt", place, algebra.from_extent(length)))
    value = ir.select(
        inside, ir.load(source, [*axes[:-2], place], inside), ir.const(0, source.dtype)
    )
    at = algebra.unflatten(operand.args[-1], (axes[-1].extent, step))
    return ir.load(_stored(stage, axes, value), [*operand.args[1:-1], *at[::-1]])


def _in_panels(stage: Compute, operand: Node, axis: Node, panel: int) -> Node:
    """Copy `operand` with each `panel` values of `axis` together, in the order of the reduction."""
    at = {a: a for a in (*stage.axes, *stage.inner_axes) if a in operand.axes}
    value, cut = operand, axis
    if (d := _own_dimension(operand, axis)) is not None:
        at = dict(zip(map(ir.axis, operand.data.shape), operand.args[1:], strict=True))
        value, cut = ir.load(operand.data, at), list(at)[d]
    panels, offset = ir.axis((axis.extent + panel - 1) // panel), ir.axis(panel)
    place = algebra.flatten([panels, offset], (panels.extent, panel))
    inside = algebra.simplified(ir.apply("lt", place, algebra.from_extent(axis.extent)))
    value = ir.rewrite([value], algebra.simplified, {cut: place})[0]
    value = ir.select(inside, guarded(value, inside), ir.const(0, value.dtype))
    depth = [a for a in at if at[a].axes.intersection(stage.inner_axes)]
    source = access.position(ir.find("load", value)[-1])
    if (
        not is_known(value) and access.stride(source, offset) != 1
    ):  # so that whole runs are transposed
        depth.sort(key=lambda a: -abs(dim.estimate(access.stride(source, a) or 0)))
    axes = [*[a for a in at if a is not cut and a not in depth], panels, *depth, offset]
    at[panels], at[offset] = algebra.unflatten(axis, (panels.extent, panel))
    return ir.load(_stored(stage, axes, value), [at[a] for a in axes])


def _as_rows(machine: Cpu, stage: Compute, operand: Node, row: Node, panel: int) -> Node:
    if not _needs_rows(machine, stage, operand, row):
        return operand
    short = tiling.extent(row) < _ROW_PANEL and len(operand.axes.intersection(stage.axes)) > 1
    if short or (_is_in_order(stage, operand) and not is_known(operand)):
        axes = [axis for axis in (*stage.axes, *stage.inner_axes) if axis in operand.axes]
        return ir.load(_stored(stage, axes, operand), axes)
    height = tiles.best_rows(machine, stage, dim.estimate(row.extent), panel, _ROW_PANEL)
    return _in_panels(stage, operand, row, height)


def _needs_rows(machine: Cpu, stage: Compute, operand: Node, row: Node) -> bool:
    """Say whether a row operand takes work, or is read often and jumps through memory."""
    size = tiles.size_of(operand)
    if size > 1.25 * max(dim.estimate(load.data.size) for load in ir.find("load", operand)):
        return False
    if not tiles.is_plain(operand) or _is_broadcast(operand):
        return True
    place = access.position(ir.find("load", operand)[-1])
    gap = access.stride(place, stage.inner_axes[-1])
    if access.stride(place, row) == 1 and isinstance(gap, int) and 0 < gap < _FOLLOWED and gap % 64:
        return False  # a line serves a whole tile, and the next is prefetched into another set
    large = size * dtypes.itemsize(operand.dtype) > machine.l1 / 2
    return large and stages.work(stage) >= _MANY_COLUMNS * size and not _is_in_order(stage, operand)


def _is_broadcast(operand: Node) -> bool:
    """Say whether `operand` would lose an axis if it were inlined, and so leave no contraction."""
    if not masks.is_elementwise_read(operand) or operand.data.stored:
        return False
    return any(a.extent != 1 and a not in operand.data.body.axes for a in operand.data.axes)


def _is_in_order(stage: Compute, operand: Node) -> bool:
    """Say whether the innermost loops read `operand` in runs that use up its cache lines."""
    for load in ir.find("load", operand):
        reach = 0  # of the loops so far, in bytes
        for axis in reversed([axis for axis in stage.inner_axes if axis in load.axes]):
            step = access.stride(access.position(load), axis)
            gap = _FAR if step is None else abs(dim.estimate(step)) * dtypes.itemsize(load.dtype)
            if reach < _LINE and gap >= _FAR:
                return False
            reach += gap * tiling.extent(axis)
    return True
