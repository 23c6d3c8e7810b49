"""The benchmark at a GPU's sizes. Each module here is a family, with a list of `CASES`.

A family lists its most telling cases first. A module whose name starts with `_` is no family: it
holds definitions for `defined`, and may import the compiler, which the others must not.
"""

import importlib
import itertools
import pkgutil

from benchmarks.gpu.case import Case

_FAMILIES = [
    [(f"{name}/{case.name}", case) for case in importlib.import_module(f"{__name__}.{name}").CASES]
    for _, name, _ in pkgutil.iter_modules(__path__)
    if not name.startswith("_")
]
# The families take turns, so that a run which is cut short has the best of each.
CASES: dict[str, Case] = dict(filter(None, itertools.chain(*itertools.zip_longest(*_FAMILIES))))
