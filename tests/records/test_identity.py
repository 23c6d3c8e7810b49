"""Once any log has a record, every kernel that is compiled is looked up by its identity."""

import warnings

import numpy as np
import pytest

import opreg
from opreg import Spec, ops
from opreg.compiler import linking
from opreg.records import files, identity, library

NAMES = sorted({op.name for op in vars(ops).values() if isinstance(op, opreg.Op)})


class Collected(BaseException):
    """Carries a function's kernels out of the compiler, before any is scheduled."""


@pytest.fixture
def blanks(monkeypatch):
    link = linking.Linker.compile

    def collect(self):
        found = []
        self._kernel = lambda kernel, results: found.append(kernel) or []
        link(self)
        raise Collected([identity.blank(kernel, opreg.Target(), "rule") for kernel in found])

    def of(fn, *inputs):
        with monkeypatch.context() as patch, pytest.raises(Collected) as stopped:
            patch.setattr(linking.Linker, "compile", collect)
            opreg.compile(fn, *inputs)
        return stopped.value.args[0]

    return of


def test_the_kernels_of_every_operator_and_gradient_survive_a_log(blanks, tmp_path):
    records = []
    for op in (getattr(ops, name) for name in NAMES):
        inputs, params = next(iter(op.hooks["samples"](np.random.default_rng(0))))
        fn, results = op.bind(**params), op.infer(*inputs, **params)
        records += blanks(fn, *inputs)
        if isinstance(results, Spec) and results.dtype == "float32" and inputs:
            records += blanks(opreg.backprop(fn), *inputs, results)
    files.append(tmp_path / "log", records)
    assert len(records) > len(NAMES) and files.read(tmp_path / "log").records == records


@pytest.mark.parametrize("fn", [ops.softmax, ops.cumsum.bind(axis=0), lambda x: ops.relu(x @ x)])
def test_a_dynamic_extent_is_marked(fn, blanks):
    assert identity.DYNAMIC in blanks(fn, Spec(("n", "n")))[-1].loops


@pytest.mark.parametrize("path", sorted(library.SHIPPED.glob("*.jsonl")), ids=lambda p: p.name)
def test_a_shipped_log_holds_one_measured_winner_for_each_search(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        records = files.read(path).records
    assert records and len({record.task for record in records}) == len(records)
    assert all(r.status == "winner" and r.seconds and r.gain >= 1 for r in records)
