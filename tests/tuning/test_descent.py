"""The search for structure, on programs whose times are formulas, so that no clock takes part."""

import json

import pytest

from opreg.runtime.decision import Decision
from opreg.tuning.descent import Descent
from opreg.tuning.profiles import Profile, Timed


def explore(stages, trials=100):
    """`stages` gives each one's true and modelled seconds, for the options `a` and `b`."""

    def profile(values):
        taken = {name: json.loads(values.get(f"kind:{name}", '"a"')) for name in stages}
        decisions, kernels = [], []
        for name, (true, model) in stages.items():
            seconds = (true(taken) if callable(true) else true)[taken[name] == "b"]
            decisions.append(
                Decision(f"kind:{name}", ("a", "b"), taken[name], "", "", model, (name,))
            )
            kernels.append(Timed(name + taken[name], (name,), seconds, min(seconds, 1.0)))
        return Profile(tuple(decisions), tuple(kernels))

    descent, tried = Descent(profile({}), [], []), []
    while len(tried) < trials and (move := descent.ask()):
        assert move.values not in tried
        tried.append(move.values)
        descent.tell(move, descent.best, profile(move.values), profile(descent.best.values), 0.03)
    return descent.best, tried


def test_the_model_finds_many_gains_in_a_few_trials():
    stages = {f"good{k}": ((3, 1), (3 + k / 9, 1)) for k in range(10)}
    stages |= {f"bad{k}": ((1, 4), (1, 3 + k / 9)) for k in range(10)}
    best, _ = explore(stages, trials=2)
    assert best.seconds == 20


def test_a_gain_that_the_model_denies_is_found_and_so_is_a_loss_that_it_hides():
    best, _ = explore({"denied": ((8, 2), (2, 2.5)), "hidden": ((4, 9), (4, 1))})
    assert best.seconds == 6


def test_twins_that_gain_only_together_move_together():
    twin = (lambda taken: (4, 1 if taken["x"] == taken["y"] else 6), (1, 1))
    assert explore({"x": twin, "y": twin})[0].seconds == 2


def test_a_gain_that_lies_beyond_a_small_loss_is_found():
    x = (lambda taken: (4, 1 if taken["y"] == "b" else 4.2), (1, 1))
    y = (lambda taken: (4, 4.5), (1, 2))
    assert explore({"x": x, "y": y})[0].seconds == pytest.approx(5.5)


def test_a_kernel_that_takes_no_time_gets_no_trial_of_its_own():
    _, tried = explore({"large": ((100, 120), ()), "small": ((0.01, 0.005), ())})
    assert tried and all("kind:large" in values for values in tried)


def test_of_two_moves_that_promise_more_than_there_is_the_greater_goes_first():
    best, _ = explore({"x": ((10, 1), (3.5, 1)), "y": ((1.5, 1), (4.5, 1))}, trials=1)
    assert best.seconds == pytest.approx(2)
