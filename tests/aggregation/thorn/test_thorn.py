"""Thorn's promises."""

import numpy as np
import pytest
import torch

from fedthorn.aggregation import Updates
from fedthorn.aggregation.thorn import records
from fedthorn.aggregation.thorn.rule import MOST_CLIENTS
from fedthorn.errors import FedthornError
from tests.aggregation.rounds import assert_close
from tests.aggregation.thorn.rounds import (
    HEAD,
    SHAPES,
    SIGNAL,
    SIZE,
    along,
    flagged,
    honest,
    noise,
    play,
    pulls_in,
    shares,
    thorn,
)


@pytest.mark.parametrize("n", [2, 3, 5, 10, 32])
@pytest.mark.parametrize("growth", [0.5, 1])
def test_honest_sites_whose_updates_grow_with_their_data_get_fedavgs_step(n, growth):
    defense, counts = thorn(), np.geomspace(100, {2: 200, 32: 500}.get(n, 3000), n)
    for round in range(5):
        rows = honest(n, round) * (counts[:, None] / 100) ** growth
        verdict = play(defense, rows, counts=counts)
        assert not any(verdict.reasons)
        assert_close(verdict.aggregate, shares(counts) @ rows, 0.02)


@pytest.mark.parametrize(("n", "attackers"), [(3, 1), (5, 2), (10, 4), (20, 2), (20, 9)])
@pytest.mark.parametrize("spread", [0, 0.01, 0.5])
def test_a_majority_that_agrees_is_never_outvoted(n, attackers, spread):
    defense = thorn()
    for round in range(4):
        rows = honest(n, round, spread)
        rows[:attackers] = -2 * SIGNAL + noise(attackers, 100 + round)
        verdict = play(defense, rows)
        assert flagged(verdict) == set(range(attackers))
        assert_close(verdict.aggregate, rows[attackers:].mean(0), 0.02)


@pytest.mark.parametrize("n", [1, 2, 3, 8, 20])
def test_identical_clients_get_their_update(n):
    verdict = play(thorn(), honest(n, spread=0))
    assert not any(verdict.reasons)
    assert_close(verdict.aggregate, SIGNAL)


def test_the_middle_of_three_sites_cannot_stop_training():
    rows, counts = np.array([[2.5], [-1], [0.3]]) * honest(3, spread=0.3), [5000, 900, 160]
    verdict = play(thorn(), rows, counts=counts)
    assert flagged(verdict) == {1}
    assert along(verdict, SIGNAL) >= shares(counts) @ [2.5, -1, 0.3]


@pytest.mark.parametrize("n", [3, 5, 9, 20])
def test_with_no_evidence_a_larger_site_never_counts_for_less(n):
    for seed in range(12):
        rng, defense = np.random.default_rng(seed), thorn()
        counts = np.sort(100 ** rng.random(n))
        for round in range(2):
            lengths = counts ** (seed % 3 / 2) * rng.uniform(0.8, 1.25, n)
            verdict = play(defense, lengths[:, None] * honest(n, round, 0.5), counts=10 * counts)
            assert not flagged(verdict)
            assert (verdict.weights[1:] >= 0.999 * verdict.weights[:-1]).all()


@pytest.mark.parametrize(("n", "idle"), [(4, 1), (4, 2), (10, 5), (10, 9), (40, 20), (40, 33)])
def test_idle_clients_accuse_nobody(n, idle):
    defense = thorn()
    for round in range(4):
        rows = honest(n, round)
        rows[:idle] = 0
        verdict = play(defense, rows)
        assert not any(verdict.reasons)
        assert_close(verdict.aggregate, rows.mean(0), 0.02)


@pytest.mark.parametrize("n", [5, 32])
def test_a_one_value_array_accuses_nobody(n):
    defense, rng = thorn(), np.random.default_rng(0)
    for _ in range(20):
        rows = np.c_[SIGNAL[:30] + rng.normal(size=(n, 30)), rng.normal(size=n)]
        assert not flagged(play(defense, rows, {"coef": (1, 30), "intercept": (1,)}))


@pytest.mark.parametrize("n", [4, 10, 32])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_chance_angles_in_a_model_of_very_few_values_are_seldom_evidence(n, size):
    defense, rng = thorn(), np.random.default_rng(0)
    verdicts = [play(defense, rng.normal(size=(n, size)), {"coef": (size,)}) for _ in range(25)]
    assert np.mean([verdict.flagged for verdict in verdicts]) <= 0.03


@pytest.mark.parametrize("n", [3, 5, 10, 32])
@pytest.mark.parametrize(("count", "length"), [(1e12, 1), (100, 9), (100, 1e9), (1e12, 0)])
def test_a_count_or_a_length_alone_cannot_take_the_round(n, count, length):
    """It gets at most 2.5 votes, or one vote at 2.5 times the length."""
    rows = honest(n)
    rows[0] *= length
    verdict = play(thorn(), rows, counts=[count] + [100] * (n - 1))
    pulls = pulls_in(verdict, rows)
    assert pulls[0] <= 2.7 * pulls[1:].mean()
    assert verdict.weights[1:].sum() >= 0.98 * (n - 1) / (n + 1.5)


@pytest.mark.parametrize(("n", "modest"), [(7, 2), (20, 6), (32, 12)])
def test_colluders_who_claim_little_do_not_raise_the_limit_for_one_who_claims_much(n, modest):
    counts = [1e9] + [1] * modest + [1000] * (n - modest - 1)
    weights = play(thorn(), honest(n), counts=counts).weights
    assert weights[0] <= 2.55 * weights[-1]


def test_a_site_with_no_support_cannot_outpull_the_rest():
    rows = honest(5)
    rows[0] = 6 * 2**0.5 * noise(1, 100)
    pulls = pulls_in(play(thorn(), rows, counts=[1e6, 50, 50, 50, 50]), rows)
    assert pulls[0] < pulls[1:].sum()


@pytest.mark.parametrize("idle", [False, True])
def test_a_claimed_count_does_not_set_the_normalisation_statistics(idle):
    rows, variances = honest(3), torch.tensor([[1e9 * idle], [1.0], [1.2]])
    rows[0] *= not idle
    defense = thorn()
    verdict = play(defense, rows, counts=[1e9, 100, 100], buffers={"running_var": variances})
    assert 1 <= defense.merge_statistic(variances, verdict) <= 1.2001


@pytest.mark.parametrize("n", [3, 6, 12, 24])
@pytest.mark.parametrize("seed", range(4))
def test_the_flagged_have_no_vote_and_whoever_loses_half_a_vote_has_a_reason(n, seed):
    defense, rng, cut = thorn(), np.random.default_rng(seed), 0
    for round in range(8):
        rows = rng.choice([1, 1, 1, 0.3, -1], (n, 1)) * SIGNAL + noise(n, round)
        rows *= rng.choice([0, 1, 1, 1, 1, 4, 50], (n, 1))
        counts, clients = 10 ** rng.uniform(0, 4, n), rng.permutation(n + 2)[:n].tolist()
        verdict = play(defense, rows, counts=counts, clients=clients)
        out = list(flagged(verdict))
        halved = np.flatnonzero(verdict.weights.numpy() < shares(counts) / 2)
        cut += len(halved)
        assert all(verdict.reasons[row] for row in halved)
        assert not verdict.weights[out].any()
        assert verdict.flagged == (verdict.scores >= 1).tolist()
        assert verdict.weights.sum() == pytest.approx(1)
        assert (abs(pulls_in(verdict, rows)[out]) <= 1e-5 * verdict.aggregate.norm().item()).all()
    assert cut


@pytest.mark.parametrize(("n", "trainers"), [(5, 1), (10, 2), (20, 3), (32, 4)])
@pytest.mark.parametrize("spread", [0.3, 1])
def test_a_layer_that_few_train_moves_as_under_fedavg(n, trainers, spread):
    defense = thorn()
    for round in range(6):
        rows = honest(n, round, spread)
        rows[trainers:, HEAD] = 0
        verdict = play(defense, rows)
        assert not flagged(verdict)
        assert_close(verdict.aggregate[HEAD], rows.mean(0)[HEAD], 0.05)


@pytest.mark.parametrize("dust", [0, 1e-6])
def test_frozen_layers_do_not_dilute_the_evidence(dust):
    rows = np.pad(honest(10), ((0, 0), (0, 20 * 300)))
    rows[:2] *= -1
    rows[:2, SIZE:] = dust * np.random.default_rng(0).normal(size=(2, 20 * 300))
    shapes = SHAPES | {f"frozen{index}": (300,) for index in range(20)}
    assert flagged(play(thorn(), rows, shapes)) == {0, 1}


@pytest.mark.parametrize("n", [4, 20])
def test_a_vouched_count_is_believed_where_a_claim_is_not(n):
    rows, counts = honest(n), [10_000] + [100] * (n - 1)
    assert_close(play(thorn(), rows, counts=counts, vouched=[True] * n).weights, shares(counts))
    claimed = play(thorn(), rows, counts=counts)
    assert claimed.weights[0] < 2.7 * claimed.weights[1]


def test_a_vouched_site_is_still_judged():
    rows = honest(5)
    rows[0] *= -1
    assert flagged(play(thorn(), rows, counts=[10_000] + [100] * 4, vouched=[True] * 5)) == {0}


@pytest.mark.parametrize(("n", "attackers"), [(5, 2), (32, 13)])
def test_huge_copies_of_many_clients_do_not_set_the_limits(n, attackers):
    rows = honest(n)
    rows[:attackers] = 1e6 * rows[-attackers:]
    assert_close(play(thorn(), rows).aggregate, rows[attackers:].mean(0), 0.02)


@pytest.mark.parametrize(("scale", "count"), [(1, 100), (1, 1), (1e-4, 100), (3, 10**6)])
def test_copying_a_client_does_not_shut_its_data_out(scale, count):
    defense = thorn()
    for round in range(5):
        rows = honest(32, round)
        rows[:8] = scale * rows[8]
        verdict = play(defense, rows, counts=[count] * 8 + [100] * 24)
        assert_close(verdict.aggregate, rows[8:].mean(0), 0.05)


@pytest.mark.parametrize("counts", [[3000, 700, 300, 150, 300], [400] + [100] * 19])
def test_a_faint_copy_does_not_silence_the_largest_site(counts):
    defense, lengths = thorn(), np.sqrt(counts)[:, None]
    for round in range(4):
        rows = lengths * honest(len(counts), round)
        rows[-1] = rows[0] * lengths[-1] / lengths[0] / (1 + 5 * round)
        assert flagged(play(defense, rows, counts=counts)) == {len(counts) - 1}


@pytest.mark.parametrize("attackers", [8, 13])
def test_a_coalition_that_is_exactly_typical_cannot_frame_the_majority(attackers):
    defense = thorn()
    for round in range(10):
        rows = honest(32, round, 2)
        rows[:attackers] = rows[attackers:].mean(0) + noise(attackers, 100 + round)
        verdict = play(defense, rows)
        assert flagged(verdict) <= set(range(attackers))
        assert verdict.weights[attackers:].sum() > 0.5


def test_known_copies_are_no_witnesses_in_a_round_where_they_are_most():
    defense, push = thorn(), noise(1, 500)
    for round, clients in enumerate([range(12), range(12, 24), range(20)]):
        rows = honest(32, round, 2)
        rows[: len(clients)] = push - SIGNAL
        others = range(100, 132 - len(clients))
        verdict = play(defense, rows, clients=[*clients, *others])
        assert flagged(verdict) <= set(range(len(clients)))
        assert along(verdict, SIGNAL) > 0.5


@pytest.mark.parametrize("n", [5, 20])
def test_a_rising_learning_rate_accuses_nobody(n):
    defense = thorn()
    for round in range(6):
        assert not any(play(defense, 2**round * (SIGNAL + 2 * noise(n))).reasons)


def test_a_reversal_along_the_mean_input_alone_is_flagged():
    rows = 1 + 0.05 * noise(5)
    rows[:2] *= -2
    assert flagged(play(thorn(), rows)) == {0, 1}


def test_rejoining_under_a_new_id_does_not_pay():
    defense = thorn()
    for round in range(20):
        rows = honest(10, round)
        rows[0] *= -1
        assert flagged(play(defense, rows, clients=[100 + round, *range(1, 10)])) == {0}


def test_a_site_that_is_mended_gets_its_vote_back():
    defense = thorn()
    for round in range(12):
        rows = honest(5, round)
        rows[0] *= -1 if round < 3 else 1
        verdict = play(defense, rows)
    assert_close(verdict.weights, [0.2] * 5)


def test_a_checkpoint_of_release_0_1_keeps_who_was_suspect():
    """Its records held five or eight measures, their total, and a suspicion."""
    stored = {7: [0.0] * 8 + [9.0, 1.0], 8: [0.0] * 5 + [9.0, 0.99], 9: [0.0] * 8 + [0.1, 0.0]}
    defense = thorn()
    defense.load_state_dict(
        {"memory": {"records": stored}, "rng": defense.rng.bit_generator.state, "parts": []}
    )
    verdict = play(defense, honest(7), clients=range(7, 14))
    assert flagged(verdict) == {0, 1}
    assert "earlier round" in verdict.reasons[0]


def test_a_checkpoint_of_release_0_2_keeps_who_was_held_and_the_course():
    before, rows = thorn(), honest(5)
    rows[0] *= -1
    play(before, rows)
    state = before.state_dict()
    course = state["parts"].pop()["memory"]
    state["memory"] |= {"progress": course["progress"], "longest": course["longest"]}
    defense = thorn()
    defense.load_state_dict(state)
    assert defense.course.progress.equal(course["progress"])
    assert flagged(play(defense, honest(5, 1))) == {0}


def test_the_clients_not_seen_for_longest_are_forgotten(monkeypatch):
    monkeypatch.setattr(records, "MOST_REMEMBERED", 8)
    defense = thorn()
    for clients in ([0, 1, 2, 3, 4], [0, 5, 6, 7, 8], [9, 10, 6, 7, 8]):
        play(defense, honest(5), clients=clients)
    assert set(defense.archive.clients) == {0, 4, 5, 6, 7, 8, 9, 10}
    assert len(defense.archive.table) == 8


def test_too_many_clients_are_refused_before_training_and_in_a_round():
    thorn().check(2000)
    with pytest.raises(FedthornError, match="at most 10,000 clients a round, not 10,001"):
        thorn().check(MOST_CLIENTS + 1)
    with pytest.raises(FedthornError, match="sample fewer"):
        thorn().aggregate(Updates(torch.ones(MOST_CLIENTS + 1, 1)))
