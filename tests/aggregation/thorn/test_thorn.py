"""Thorn's promises, on rounds whose right answer is known by construction."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from fedthorn.aggregation import Updates
from fedthorn.aggregation.thorn import records as thorn_records
from fedthorn.aggregation.thorn.evidence import RIDGE, Evidence
from fedthorn.aggregation.thorn.rule import Thorn

SHAPES = {"hidden": (60, 50), "bias": (60,), "output": (10, 60)}
SIZE = 3660


def play(thorn, rows, clients=None, counts=None):
    generator = torch.Generator().manual_seed(0)
    model = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
    values = torch.tensor(np.array(rows), dtype=torch.float32)
    return thorn.aggregate(Updates(values, model, clients=clients, counts=counts))


def honest(n, seed=0):
    """A shared direction, plus each client's own noise of twice that size."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=SIZE) + 2 * rng.normal(size=(n, SIZE))


def flagged(verdict):
    return {row for row, flag in enumerate(verdict.flagged) if flag}


@pytest.mark.parametrize("n", [5, 10, 32])
def test_honest_clients_are_averaged_almost_evenly(n):
    thorn, flags = Thorn().seed(0), 0
    for round in range(10):
        rows = honest(n, round)
        verdict = play(thorn, rows)
        flags += len(flagged(verdict))
        error = verdict.aggregate.numpy() - rows.mean(0)
        assert np.linalg.norm(error) < 0.15 * np.linalg.norm(rows.mean(0))
    assert flags <= 0.02 * 10 * n


@pytest.mark.parametrize("copies", [2, 8, 15, 25])
def test_duplicates_never_count_for_more_than_one_client(copies):
    rows = honest(32)
    rows[:copies] = rows[0] * np.linspace(1, 3, copies)[:, None]
    verdict = play(Thorn().seed(0), rows, counts=[10**6] * copies + [50] * (32 - copies))
    assert verdict.weights[:copies].sum() <= verdict.weights[copies:].max() * 1.001
    assert flagged(verdict) >= set(range(copies))
    assert f"one of {copies} updates that are the same" in verdict.reasons[0]


@pytest.mark.parametrize("noise", [0.0, 0.2])
@pytest.mark.parametrize("rejoin", [False, True])
def test_copying_a_client_does_not_shut_its_data_out(noise, rejoin):
    thorn, rng = Thorn().seed(0), np.random.default_rng(1)
    for round in range(15):
        rows = honest(32, round)
        rows[:8] = rows[8] + noise * rng.normal(size=(8, SIZE))
        clients = [1000 * (round + 1) * rejoin + row for row in range(8)] + list(range(8, 32))
        weights = play(thorn, rows, clients).weights
        assert weights[:9].sum() > 0.5 * weights[9:].median()


def test_a_lone_client_with_unrelated_data_keeps_most_of_its_vote():
    """It shares only in rounds when chance makes another honest client a suspect too."""
    thorn, rng, votes = Thorn().seed(0), np.random.default_rng(1), []
    for round in range(15):
        rows = honest(32, round)
        rows[0] = 5**0.5 * rng.normal(size=SIZE)
        weights = play(thorn, rows).weights
        votes.append(weights[0] / weights[1:].median())
    assert np.mean(votes) > 0.7
    assert min(votes) > 0.25


@pytest.mark.parametrize(("n", "attackers"), [(5, 1), (10, 2), (32, 1), (32, 8)])
def test_sign_flips_lose_their_vote(n, attackers):
    rows = honest(n)
    rows[:attackers] *= -1
    verdict = play(Thorn().seed(0), rows)
    assert flagged(verdict) == set(range(attackers))
    assert not verdict.weights[:attackers].any()
    assert verdict.reasons[0] == "its signs disagree with most clients', so it has no vote"


def test_a_common_shift_under_real_updates_is_found_after_good_behaviour():
    thorn, shift = Thorn().seed(0), np.random.default_rng(1).normal(size=SIZE)
    for round in range(20):
        play(thorn, honest(32, round))
    rows = honest(32, 20)
    rows[:8] += 2 * shift
    verdict = play(thorn, rows)
    assert flagged(verdict) == set(range(8))
    assert verdict.weights[:8].sum() < 1.5 / 25


def test_poison_in_one_small_layer_is_held_to_that_layers_size():
    rows = honest(32)
    bias = slice(3000, 3060)
    rows[0, bias] = 20
    moved = play(Thorn().seed(0), rows).aggregate.numpy()[bias] - rows[1:, bias].mean(0)
    along_poison = moved.sum() / 60**0.5
    assert along_poison < 4 / 32 * np.median(np.linalg.norm(rows[:, bias], axis=1))


def test_newcomers_count_for_little_unless_everyone_is_new():
    thorn = Thorn().seed(0)
    all_new = play(thorn, honest(32)).weights
    assert all_new[:8].sum() == pytest.approx(8 / 32, rel=0.1)
    rejoined = play(thorn, honest(32, 1), clients=[*range(100, 108), *range(8, 32)]).weights
    assert rejoined[:8].sum() == pytest.approx(2 / 26, rel=0.15)


def test_short_updates_cannot_claim_the_most_data():
    rows = honest(32)
    rows[:8] *= 0.01
    verdict = play(Thorn().seed(0), rows, counts=[10**6] * 8 + [50] * 24)
    assert verdict.weights[:8].sum() < 0.02


def test_an_oversized_update_is_named_and_shortened():
    rows = honest(10)
    rows[3] *= 1000
    verdict = play(Thorn().seed(0), rows)
    assert flagged(verdict) == {3}
    assert verdict.aggregate.norm() < np.linalg.norm(rows[0])


def test_the_clients_not_seen_for_longest_are_forgotten(monkeypatch):
    monkeypatch.setattr(thorn_records, "MOST_REMEMBERED", 8)
    thorn = Thorn().seed(0)
    for clients in ([0, 1, 2, 3, 4], [0, 5, 6, 7, 8], [9, 10, 6, 7, 8]):
        play(thorn, honest(5), clients)
    assert set(thorn.records) == {0, 4, 5, 6, 7, 8, 9, 10}


@pytest.mark.parametrize(("n", "attackers"), [(5, 2), (32, 13)])
def test_huge_copies_of_many_clients_do_not_set_the_limits(n, attackers):
    rows = honest(n)
    rows[:attackers] = 1e6 * rows[-attackers:]
    assert play(Thorn().seed(0), rows).aggregate.norm() < np.linalg.norm(rows[-1])


@pytest.mark.parametrize("noise", [0.0, 0.3])
@pytest.mark.parametrize(("scale", "count"), [(1.0, 1), (1e-4, 100)])
def test_feeble_copies_leave_the_original_its_vote(noise, scale, count):
    rows = honest(32)
    rows[:8] = scale * (rows[8] + noise * np.random.default_rng(1).normal(size=(8, SIZE)))
    weights = play(Thorn().seed(0), rows, counts=[count] * 8 + [100] * 24).weights
    assert weights[8] > 0.5 * weights[9:].median()


def test_frozen_layers_do_not_dilute_the_evidence():
    rows = honest(10)
    rows[:2] *= -1
    model = {name: torch.ones(shape) for name, shape in SHAPES.items()}
    model |= {f"frozen{index}": torch.ones(300) for index in range(20)}
    values = torch.nn.functional.pad(torch.tensor(rows, dtype=torch.float32), (0, 20 * 300))
    assert flagged(Thorn().seed(0).aggregate(Updates(values, model))) == {0, 1}


def test_common_ground_is_a_ridge_regression_without_the_client():
    rows, say = honest(16), np.random.default_rng(1).uniform(0.01, 1, 16)
    updates = Updates(torch.tensor(rows, dtype=torch.float32))
    evidence = Evidence(updates, torch.arange(16), torch.tensor(say), np.random.default_rng(0))
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    for row, found in enumerate(evidence.against_common_ground()[0]):
        others = np.arange(16) != row
        fit = Ridge(16 * RIDGE, fit_intercept=False)
        fit.fit(unit[others], np.ones(15), sample_weight=say[others] ** 2)
        assert found == pytest.approx(-fit.predict(unit[[row]])[0], abs=1e-4)


def test_a_bloc_in_one_layer_is_thinned_there_at_first_sight():
    """Near half of a first round, where the evidence has no yardstick yet."""
    rows, output = honest(32), slice(3060, SIZE)
    push = 5**0.5 * np.random.default_rng(1).normal(size=600)
    rows[:15, output] = push + 0.2 * rows[:15, output]
    step = play(Thorn().seed(0), rows).aggregate.numpy()[output]
    assert step @ push / (push @ push) < 0.5 * 15 / 32


@pytest.mark.parametrize("attackers", [8, 13])
def test_a_coalition_cannot_frame_the_majority(attackers):
    """Members that are all exactly typical leave the measures with almost no spread."""
    thorn, rng = Thorn().seed(0), np.random.default_rng(1)
    for round in range(15):
        rows = honest(32, round)
        typical = rows[attackers:].mean(0)
        rows[:attackers] = typical + 2 * rng.normal(size=(attackers, SIZE))
        verdict = play(thorn, rows)
        assert len(flagged(verdict)) < 16
        assert verdict.weights[attackers:].sum() > 0.5


def test_updates_that_cancel_the_mean_do_not_stall_the_step():
    rows = np.random.default_rng(0).normal(size=(32, SIZE))
    unattacked = play(Thorn().seed(0), rows).aggregate.norm()
    rows[:8] -= 2 * rows.mean(0)  # halves the plain mean
    assert play(Thorn().seed(0), rows).aggregate.norm() > 0.85 * unattacked


def test_records_of_five_measures_are_kept_whole():
    state = Thorn().state_dict()
    state["memory"] = {"records": {7: [1.0, 2.0, 3.0, 4.0, 5.0, 1.8, 0.9]}}
    thorn = Thorn()
    thorn.load_state_dict(state)
    assert thorn.records == {7: [1.0, 2.0, 3.0, 4.0, 5.0, 0.0, 0.0, 0.0, 1.8, 0.9]}
    assert thorn.records.trust([7, 8]).tolist() == pytest.approx([0.1**1.5, 1])


@pytest.mark.parametrize("flipped_below", [0.02, 0.2])
def test_doctored_copies_do_not_silence_their_originals(flipped_below):
    """Most values are tiny, so a copy with their signs reversed still points the same way."""
    thorn = Thorn().seed(0)
    tiny = np.random.default_rng(1).random(SIZE) < 0.8
    for round in range(10):
        rows = honest(32, round) * np.where(tiny, flipped_below / 4, 1)
        rows[:8] = rows[8:16] * np.where(tiny, -1, 1)
        weights = play(thorn, rows).weights
        assert (weights[:8] + weights[8:16]).mean() > 0.4 * weights[16:].mean()


def test_abandoned_ids_do_not_become_the_yardstick():
    thorn = Thorn().seed(0)
    for round in range(40):
        rows = honest(10, round)
        rows[0] *= -1
        verdict = play(thorn, rows, [100 + round, *range(1, 10)])
        assert flagged(verdict) == {0}


def test_one_of_five_clients_cannot_outpull_the_rest():
    rows = honest(5)
    rows[0] = 4 * 5**0.5 * np.random.default_rng(1).normal(size=SIZE)
    step = play(Thorn().seed(0), rows, counts=[10**6, 50, 50, 50, 50]).aggregate.numpy()
    shares = np.linalg.lstsq(rows.T, step)[0] * np.linalg.norm(rows, axis=1)
    assert shares[0] < 0.5 * shares[1:].sum()


def test_steps_that_undo_each_other_are_shortened_until_they_stop():
    thorn, rows = Thorn().seed(0), honest(8)
    signs = [1, -1, 1, -1, -1, -1]
    lengths = np.array([play(thorn, sign * rows).aggregate.norm() for sign in signs])
    assert lengths / lengths[0] == pytest.approx([1, 2**-0.65, 0.5, 0.5, 1, 1], rel=0.02)
