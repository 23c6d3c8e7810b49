"""Choices of structure are shown, can be overridden, and change no result."""

import ast
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opreg
from opreg import Spec, Target, dsl, ops
from opreg.api.dispatch import compile_with
from opreg.compiler.options import Options
from opreg.errors import ScheduleError
from opreg.ir.stages import Input
from opreg.transforms.decisions import Decisions

SPECS = Spec((4200, 512)), Spec((512, 100))


def squashed_product(a, b):
    return ops.tanh(a) @ b


def test_a_name_beats_a_kind_which_beats_the_default():
    decisions, x = Decisions({"tile": 8, "tile:x#2": 4}), Input("x", (), "float32")
    values = [decisions.choose("tile", x, options, 2) for options in [(2, 4, 8)] * 2 + [(2, 4)]]
    assert values == [8, 4, 2]
    assert list(map(str, decisions.made))[1:] == ["tile:x#2 = 4 (chosen)", "tile:x#3 = 2 (default)"]
    assert Decisions({"tile:x": 3}).choose("tile", x, (2, 4), 2) == 2


def test_a_decision_is_explained_from_the_cache_too(compiles):
    first, second = (opreg.compile(squashed_product, *SPECS) for _ in range(2))
    assert len(compiles) == 1 and first.decisions == second.decisions
    assert '"in blocks",  # or "stored" (default: it is large' in second.explain()


def test_an_override_changes_the_kernels_and_not_the_result(rng):
    a, b = (rng.standard_normal(spec.shape, "float32") for spec in SPECS)
    counts = []
    for value in ("in blocks", "stored"):
        options = Options(decisions={"operand": value})
        exe = compile_with(squashed_product, SPECS, Target(), options)
        assert_allclose(exe(a, b), np.tanh(a.astype(float)) @ b, atol=2e-4)
        counts.append(len(exe.kernels))
    assert counts[1] == counts[0] + 1


@opreg.register
def glow(x):
    shape, k = (x.shape[0] - 4, *x.shape[1:]), dsl.reduce_axis(5)
    bright = dsl.compute(x.shape, lambda *at: dsl.tanh(x[at]), name="bright")
    halo = dsl.compute(shape, lambda i, j, c: dsl.sum(bright[i + k, j, c], axis=k), name="halo")
    return dsl.compute((3, *shape[:2]), lambda c, i, j: halo[i, j, c] * x[i, j, c], name="lit")


@pytest.mark.parametrize(
    "pins",
    [
        {"inline:bright": "inlined"},
        {"inline": "stored", "fuse": "apart", "rule": "tiled"},
        {"layout:bright": "axes 2 0 1", "taps:halo": "looped", "layout:halo": "axes 0 2 1"},
        {"vectors:bright": 1, "fuse:bright": "apart"},
    ],
    ids=lambda pins: next(iter(pins)),
)
@pytest.mark.filterwarnings("error")
def test_pins_change_the_code_and_not_the_result_and_explain_pastes_back(pins, rng):
    x = rng.standard_normal((20, 70, 3), "float32")
    pinned = opreg.jit(glow, decisions=pins).compiled(x)
    halo = sum(np.tanh(x[k : k + 16].astype(float)) for k in range(5))
    assert_allclose(pinned(x), (halo * x[:16]).transpose(2, 0, 1), atol=1e-5)
    text = re.search(r"^decisions=(\{.*?^\})", pinned.explain(), re.M | re.S)[1]
    pasted = opreg.compile(glow, x, decisions=ast.literal_eval(text))
    code = lambda exe: [step.code.data for step in exe.program.steps]
    assert pasted.kernels[0].knobs["vectors"] == pins.get("vectors:bright", 4)
    assert code(pasted) == code(pinned) != code(opreg.compile(glow, x))


def test_every_tile_of_a_product_gives_the_product(rng):
    a, b = rng.standard_normal((5, 130), "float32"), rng.standard_normal((70, 130), "float32")
    (tile,) = [d for d in opreg.compile(lambda a, b: a @ b.T, a, b).decisions if d.kind == "tile"]
    for option in {o[:6] + o[-4:]: o for o in tile.options}.values():
        exe = opreg.compile(lambda a, b: a @ b.T, a, b, decisions={tile.name: option})
        assert_allclose(exe(a, b), a.astype(float) @ b.T, atol=1e-4)


def test_a_pin_that_cannot_be_heeded_is_an_error_or_a_warning():
    spec = Spec((20, 70, 3))
    with pytest.raises(opreg.AttrError, match="takes a dict"):
        opreg.jit(glow, decisions=["inline"])
    for name in ("inline:bright", "vectors:lit"):
        with pytest.raises(ScheduleError, match=f"'{name}' takes one of"):
            opreg.compile(glow, spec, decisions={name: 3})
    with pytest.warns(UserWarning, match="did you mean 'inline:bright'"):
        opreg.compile(glow, spec, decisions={"inline:brihgt": "stored"})
    with pytest.warns(UserWarning, match="did you mean 'stored'"):
        opreg.compile(glow, spec, decisions={"inline": "store"})
    with pytest.warns(UserWarning, match="'inline:lit' has no effect.* must be stored"):
        opreg.compile(glow, spec, decisions={"inline:lit": "inlined"})
    with pytest.warns(UserWarning, match="cannot take 'store'"):
        opreg.compile(glow, spec, decisions={"inline:lit": "store"})
    exe = opreg.compile(glow, spec, decisions={"vectors:lit": np.int64(2)})
    assert exe.kernels[-1].knobs["vectors"] == 2


def test_tuning_warns_of_an_idle_pin(tmp_path):
    pytest.importorskip("optuna")
    more = {"trials": 1, "log": tmp_path / "log", "progress": False}
    with pytest.warns(UserWarning, match="did you mean 'inline:bright'"):
        opreg.tune(glow, Spec((20, 70, 3)), decisions={"inline:brihgt": "stored"}, **more)


def test_a_pasted_block_does_not_stop_a_backward_pass_that_has_other_options(rng):
    torch = pytest.importorskip("torch")
    attend = lambda q, k, v: ops.softmax(q @ k.mT, axis=-1) @ v
    drawn = [rng.standard_normal((2, n, 16), "float32") / 4 for n in (70, 130, 130)]
    q, k, v = operands = [torch.tensor(x, requires_grad=True) for x in drawn]
    pinned = opreg.jit(attend, decisions={"plane": "tiled", "rows:peak": "rescaled"})
    total = pinned(q, k, v).sum()
    with pytest.warns(UserWarning, match="'rows:peak' has no effect"):
        got = torch.autograd.grad(total, operands)
    expected = torch.autograd.grad(((q @ k.mT).softmax(-1) @ v).sum(), operands)
    for a, b in zip(got, expected, strict=True):
        assert_allclose(a, b, atol=1e-5)


def test_a_look_up_is_stored_for_a_stencil_and_its_table_lies_along_the_place_from_data(rng):
    @opreg.register
    def toned(x, gains):
        curves = dsl.compute((8, 40, 3), lambda z, i, c: dsl.tanh(gains[z, i, c]), name="curves")
        pick = lambda c, i, j: curves[dsl.clip(x[i, j], 0, 7), i, c]
        picked = dsl.compute((3, *x.shape), pick, name="picked")
        return dsl.compute((3, 40, 60), lambda c, i, j: sum(picked[c, i, j + d] for d in range(5)))

    x, gains = rng.integers(0, 8, (40, 64), "int32"), rng.standard_normal((8, 40, 3), "float32")
    exe = opreg.compile(toned, x, gains)
    made = {decision.name: decision.value for decision in exe.decisions}
    assert (made["inline:picked"], made["layout:curves"]) == ("stored", "axes 1 2 0")
    picked = np.tanh(gains)[x, np.arange(40)[:, None]].transpose(2, 0, 1)
    assert_allclose(exe(x, gains), sum(picked[..., d : d + 60] for d in range(5)), atol=1e-5)
