"""Sends a job to a process that has opreg and the same libraries, but none of the user's files."""

from __future__ import annotations

import io
import pickle
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

from opreg.api import dispatch
from opreg.extras import need
from opreg.records.versions import Pinned
from opreg.registry.op import Hooks, Op
from opreg.tuning.job import Job, TuningError

_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_INSTALLED.append(Path(__file__).parents[1])


def _is_users(module: Any) -> bool:
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    if not isinstance(file, str) or not file.endswith(".py") or "site-packages" in file:
        return False
    return not any(map(Path(file).is_relative_to, _INSTALLED))


def _jit(fn: Any, static: Any) -> Any:
    return dispatch.jit(fn, static=static)


def _reduce_op(op: Op) -> tuple[Any, ...]:
    hooks = Hooks({k: Pinned(f) if k.startswith("schedule:") else f for k, f in op.hooks.items()})
    vars(hooks).update(vars(op.hooks))
    # As state, so that a hook may refer to its own operator.
    return object.__new__, (Op,), vars(op) | {"hooks": hooks, "_dispatch": None}


def pack(job: Job) -> bytes:
    """Return `job` with the user's functions, operators and parameter structs by value."""
    cloudpickle = need("cloudpickle", "tune")

    class Pickler(cloudpickle.Pickler):  # type: ignore[name-defined]
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, dispatch.Jitted):
                return _jit, (item._fn, item._static)
            if isinstance(item, Op) and not item.__module__.startswith("opreg."):
                return _reduce_op(item)
            return super().reducer_override(item)

    already = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if _is_users(module) and module.__name__ == name and name not in already
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        stream = io.BytesIO()
        Pickler(stream).dump(job)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TuningError(f"the function cannot be sent to a worker: {error}") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return stream.getvalue()


def unpack(data: bytes) -> Job:
    job: Job = pickle.loads(data)
    return job
