import numpy as np
import pytest

from fedthorn.leakage.inference.canaries import canary_epsilon, gaussian_epsilon, one_run_bound
from fedthorn.leakage.inference.rates import area_under_curve, membership_rate, paired_rate
from fedthorn.training.privacy.dp_sgd import Steps


def test_the_threshold_lets_one_in_a_hundred_through():
    # Of 0 to 199, two may pass, so the threshold is 197.
    rate = membership_rate(np.array([196.5, 197, 197.5, 300]), np.arange(200.0), control=0.01)
    assert rate.share == 0.5
    assert rate.low < 0.2 < 0.8 < rate.high


def test_the_luck_of_a_member_on_top_is_one_over_the_candidates():
    assert membership_rate(np.array([50.0]), np.arange(49.0), 0).luck == pytest.approx(1 / 50)


def test_tied_scores_find_nobody():
    assert membership_rate(np.ones(50), np.ones(500), 0).share == 0
    assert area_under_curve(np.ones(50), np.ones(500))[0] == 0.5


def test_an_attack_is_paired_with_its_best_control():
    cases = np.arange(10)
    rate = paired_rate(cases < 9, cases < 2, cases < 5)
    assert (rate.share, rate.control, rate.luck) == (0.9, 0.5, pytest.approx(0.5**4))
    assert (rate.low, rate.high) == pytest.approx((0.596, 0.982), abs=1e-3)


def test_the_one_run_bound_for_all_guesses_right():
    chance = 0.05 ** (1 / 100)  # of one guess, if 100 in a row have a chance of 5%
    assert one_run_bound(100, 100, 100, 0) == pytest.approx(np.log(chance / (1 - chance)), abs=1e-3)
    assert one_run_bound(50, 100, 100, 1e-5) == 0


def test_the_gaussian_mechanisms_epsilon():
    # The exact ε of one Gaussian step at σ = 4 and δ = 1e-5.
    assert gaussian_epsilon(1 / 4, 1e-5) == pytest.approx(0.926, abs=1e-3)


def test_canaries_find_the_budget_and_refute_too_little_noise():
    # Four full batches at σ = 2 are one Gaussian step at σ = 1, whose ε is 4.38.
    honest = canary_epsilon(Steps(2.0, 1.0, 4), 0.5, 1e-5, seed=0)
    assert honest.estimate == pytest.approx(4.38, abs=0.9)
    assert 0.5 < honest.lower_bound < 4.38
    assert canary_epsilon(Steps(0.2, 1.0, 4), 0.5, 1e-5, seed=0).lower_bound > 3
