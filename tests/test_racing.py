"""Other work on the machine must not decide which candidate wins."""

import random
from itertools import count
from types import SimpleNamespace

import pytest
import torch

import blade_opt
from blade_opt.kernels.measuring import undisturbed
from blade_opt.pipeline import candidates, racing
from blade_opt.saving.cache import default_folder
from tests.support import check, report

TRUE = {"torch": 3.0, "onnxruntime": 1.0}


@pytest.fixture
def rounds(monkeypatch):
    """Scripts the timings as `delay(rival, round)` on top of the true ones. A round takes 1 s."""
    run = []

    def script(delay):
        def race(rivals, device, schedule):
            run.append(list(rivals))
            calls = range(schedule.iterations)
            return {name: [TRUE[name] + delay(name, len(run)) for _ in calls] for name in rivals}

        monkeypatch.setattr(racing, "race", race)
        monkeypatch.setattr(racing, "time", SimpleNamespace(monotonic=count().__next__))
        return run

    return script


def settle(patience=10, seconds_left=1000):
    context = SimpleNamespace(device=None, patience=patience, seconds_left=seconds_left)
    return racing.settle(dict.fromkeys(TRUE), context)


def test_a_clear_and_quiet_race_takes_one_round(rounds):
    run = rounds(lambda rival, round: 0)
    assert settle() == (TRUE, False) and len(run) == 1


def test_a_rival_whose_first_round_was_disturbed_still_wins(rounds):
    noise = random.Random(0)
    rounds(lambda rival, round: noise.uniform(5, 50) * (rival == "onnxruntime" and round == 1))
    assert settle() == (TRUE, False)


def test_frequent_long_delays_do_not_flip_the_choice(rounds):
    for seed in range(100):
        noise = random.Random(seed)
        rounds(lambda rival, round, noise=noise: noise.uniform(2, 30) * (noise.random() < 0.6))
        times, in_doubt = settle()
        assert min(times, key=times.get) == "onnxruntime" and not in_doubt, seed


@pytest.mark.parametrize(("limits", "most"), [({"patience": 3}, 5), ({"seconds_left": 0.01}, 2)])
def test_endless_noise_ends_in_doubt(rounds, limits, most):
    noise = random.Random(0)
    run = rounds(lambda rival, round: noise.uniform(0, 500))
    assert settle(**limits)[1] and len(run) <= most


def test_a_choice_in_doubt_is_reported_and_not_cached(rounds, monkeypatch):
    monkeypatch.setitem(candidates.BY_DEVICE, "cpu", ["onnxruntime"])
    module, x, delays = torch.nn.Linear(8, 8).eval(), torch.randn(2, 8), count()
    rounds(lambda rival, round: next(delays) ** 2 * 100)
    fast = blade_opt.optimize(module, x)
    assert "in doubt" in str(blade_opt.report(fast)) and not list(default_folder().rglob("*.entry"))
    rounds(lambda rival, round: 0)
    fast = blade_opt.optimize(module, x)
    check(fast, module, x)
    assert not report(fast)["placements"][0]["in_doubt"] and list(default_folder().rglob("*.entry"))


@pytest.mark.parametrize(
    ("measured", "least"),
    [
        ([[101, 100, 300]], 100),
        ([[410, 300, 350], [100, 390, 100]], 100),
        ([[410, 300, 350], [500, 200, 600], [700, 800, 900], [150, 950, 990]], 150),
    ],
)
def test_a_kernel_is_timed_until_its_least_time_repeats(measured, least):
    left = iter(measured)
    assert undisturbed(left.__next__) == least and not list(left)
