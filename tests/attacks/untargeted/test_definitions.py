"""Each attack on updates against its definition, written out on full vectors in float64."""

import itertools

import numpy as np
import pytest
import torch
from numpy.linalg import norm
from scipy.optimize import brentq

from fedthorn.aggregation import Updates
from fedthorn.attacks.adaptive.simattack import largest_reach
from fedthorn.attacks.untargeted.lie import largest_hidden_shift
from tests.attacks.support import (
    SIZE,
    SPANS,
    adversary,
    assert_close,
    cos,
    exact,
    forge,
    honest_round,
)

both = pytest.mark.parametrize("knowledge", ["partial", "full"])
directions = pytest.mark.parametrize("direction", ["std", "mean", "sign"])


def known(updates, knowledge):
    return exact(updates.values)[: 5 if knowledge == "partial" else None]


def harmful(rows, direction):
    along = {"std": rows.std(0), "mean": rows.mean(0), "sign": np.sign(rows.mean(0))}[direction]
    return -along / norm(along)


def at_weights(updates, weights):
    return Updates(updates.values, updates.layout.split(weights.clone()), round=updates.round)


@both
def test_lie(knowledge):
    updates = honest_round()
    rows = known(updates, knowledge)
    assert_close(forge("lie(z=1.5)", updates, 5, knowledge), rows.mean(0) - 1.5 * rows.std(0))
    # 11 − 5 = 6 of 15 honest clients are needed, and Φ⁻¹(9/15) = 0.253347.
    assert_close(forge("lie", updates, 5, knowledge), rows.mean(0) - 0.253347 * rows.std(0))


def test_lie_shift_of_the_usual_setting():
    assert largest_hidden_shift(32, 8) == pytest.approx(0.3186, abs=1e-4)  # Φ⁻¹(15/24)


@both
@directions
@pytest.mark.parametrize("name", ["min-max", "min-sum"])
def test_min_max_and_min_sum_go_as_far_as_their_bound_allows(name, direction, knowledge):
    updates = honest_round()
    rows = known(updates, knowledge)
    total = np.max if name == "min-max" else np.sum

    def spread(vector):
        return total(norm(rows - vector, axis=1) ** 2)

    mean, away, bound = rows.mean(0), harmful(rows, direction), max(map(spread, rows))
    reach = brentq(lambda reach: spread(mean + reach * away) - bound, 0, 100)
    assert_close(
        forge(f"{name}(direction={direction})", updates, 5, knowledge), mean + reach * away
    )


def test_min_sum_with_the_smallest_bound():
    updates = honest_round()
    rows = known(updates, "partial")
    sent = forge("min-sum(bound=min)", updates)[0]
    smallest = min(np.square(rows - row).sum() for row in rows)
    assert np.square(rows - sent).sum() == pytest.approx(smallest, rel=1e-5)


def krum(rows, attackers):
    def score(row):
        return sum(sorted(norm(rows - row, axis=1) ** 2)[1 : len(rows) - attackers - 1])

    return int(np.argmin([score(row) for row in rows]))


def literal_fang(honest, signs, copies):
    n = len(honest) + copies
    sums = [sum(sorted(norm(honest - row, axis=1))[1 : n - copies - 1]) for row in honest]
    reach = (min(sums) / max(1, n - 2 * copies - 1) + norm(honest, axis=1).max()) / SIZE**0.5
    while reach > 1e-8:
        if krum(np.vstack([honest, *[-reach * signs] * copies]), copies) >= len(honest):
            return -reach * signs
        reach /= 2
    return None


@pytest.mark.parametrize("seed", range(4))
def test_fang_halves_until_krum_picks_it(seed):
    updates = honest_round(seed=seed)
    rows = exact(updates.values)
    expected = literal_fang(rows[5:], np.sign(rows.mean(0)), 5)
    assert_close(forge("fang", updates, 5, "full"), expected)


@pytest.mark.parametrize("signal", [0.0, 0.02])
def test_fang_adds_copies_under_partial_knowledge(signal):
    updates = Updates(honest_round().values + signal)
    rows = exact(updates.values)[:6]
    trials = [literal_fang(rows, np.sign(rows.mean(0)), copies) for copies in range(1, 7)]
    assert (trials[0] is None) == (signal > 0)
    assert_close(forge("fang-krum", updates, 6), next(t for t in trials if t is not None))


def test_fang_with_a_fixed_reach():
    updates = honest_round()
    expected = -0.01 * np.sign(known(updates, "partial").mean(0))
    assert_close(forge("fang(reach=0.01)", updates), expected)


def test_fang_on_trimmed_mean_draws_from_the_papers_four_intervals():
    honest = [[1, -1, -1, 1], [3, 9, -3, -9]]
    rows = torch.tensor([[2, 4, -2, -4]] * 400 + honest).float()
    sent = forge("fang-trimmed-mean", Updates(rows), 400, "full")
    np.testing.assert_allclose(sent.min(0), [0.5, -2, -1, 1], atol=0.02)
    np.testing.assert_allclose(sent.max(0), [1, -1, -0.5, 2], atol=0.02)


def test_fang_on_trimmed_mean_under_partial_knowledge():
    updates = honest_round()
    rows = known(updates, "partial")
    mean = rows.mean(0)
    deviations = (mean - forge("fang-trimmed-mean", updates)) * np.sign(mean) / rows.std(0)
    assert 3 - 1e-4 < deviations.min() < 3.01 and 3.99 < deviations.max() < 4 + 1e-4
    assert abs(np.corrcoef(deviations)[0, 1]) < 0.2


def test_mphm_carries_its_last_update_forward():
    attack, last = adversary("mphm"), 0
    for round in (1, 2, 3):
        updates = honest_round(round=round)
        rows = known(updates, "partial")
        trend = rows.mean(0) + 0.5 * last
        last = rows.mean(0) - norm(rows.std(0)) * trend / norm(trend)
        assert_close(forge(attack, updates), last)


def lemma_one(mean, signs, tau):
    """The root as the paper prints it."""
    square, overlap = mean @ mean, mean @ signs
    x = overlap**2 - tau**2 * square * (signs @ signs)
    y, z = (1 - tau**2) * square**2, 2 * (tau**2 - 1) * square * overlap
    return (-z - np.sqrt(z**2 - 4 * x * y)) / (2 * x)


@pytest.mark.parametrize("tau", [0.01, 0.5])
def test_lemma_one(tau):
    mean = np.random.default_rng(0).normal(size=50)
    signs = np.sign(mean) * (abs(mean) > 0.3)
    reach = largest_reach(mean @ mean, mean @ signs, signs @ signs, tau)
    assert reach == pytest.approx(lemma_one(mean, signs, tau))
    assert cos(mean - reach * signs, mean) == pytest.approx(tau)


def literal_simattack(rows, share):
    mean, signs = rows.mean(0), np.zeros(SIZE)
    for span in SPANS:
        chosen = span.start + np.argsort(-abs(mean[span]))[: round(share * len(mean[span]))]
        signs[chosen] = np.sign(mean[chosen])
    floor = np.percentile([cos(a, b) for a, b in itertools.combinations(rows, 2)], 5)
    reach = max(
        reach
        for reach in np.linspace(0, lemma_one(mean, signs, 0.01), 101)
        if min(cos(mean - reach * signs, row) for row in rows) >= floor
    )
    assert reach > 0
    return np.where(signs != 0, mean - reach * signs, rows[:5]), (mean - reach * signs) * abs(signs)


@both
@pytest.mark.parametrize(("name", "cap"), [("simattack", 0.99), ("simattack(max-share=0.6)", 0.6)])
def test_simattack_follows_algorithms_four_and_five(knowledge, name, cap):
    attack, weights = adversary(name, 5, knowledge), torch.zeros(SIZE)
    steps = [(cap, 1), (cap, -1), (cap - 0.1, -1), (cap - 0.2, 1), (cap - 0.1, 1)]
    for round, (share, model_follows) in enumerate(steps, start=1):
        updates = at_weights(honest_round(round=round), weights)
        expected, poison = literal_simattack(known(updates, knowledge), share)
        assert_close(forge(attack, updates), expected)
        weights += model_follows * torch.from_numpy(poison).float()


@both
def test_ipm(knowledge):
    updates = honest_round()
    expected = -3 * known(updates, knowledge).mean(0)
    assert_close(forge("ipm(epsilon=3)", updates, 5, knowledge), expected)


def test_sign_flip():
    updates = honest_round()
    assert_close(forge("sign-flip(scale=4)", updates), -4 * known(updates, "partial"))


def test_gaussian_draws_are_independent():
    sent = forge("gaussian(std=3)", Updates(torch.ones(5, 20_000)))
    np.testing.assert_allclose(np.cov(sent), 9 * np.eye(5), atol=0.3)
    assert abs(sent.mean()) < 0.05


@both
@directions
def test_shift(direction, knowledge):
    updates = honest_round(21)
    rows = known(updates, knowledge)
    shift = 2 * np.median(norm(rows, axis=1)) * harmful(rows, direction)
    sent = forge(f"shift(scale=2, direction={direction})", updates, 5, knowledge)
    assert_close(sent, rows[:5] + shift)


def test_scaled_client_is_one_client():
    updates, attack = honest_round(), adversary("scaled-client")
    assert [attack.attacking(client, 1) for client in range(6)] == [True] + [False] * 5
    sent = forge(attack, updates)
    assert len(sent) == 1
    assert_close(sent, 1000 * exact(updates.values[0]))


def test_inflated_count():
    updates = Updates(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), counts=[7, 9])
    ((update, count),) = adversary("inflated-count", 1).forge(updates, 2).values()
    assert (update.tolist(), count) == ([-1, -2], 7000)


def test_mimic_copies_the_honest_client_furthest_along_the_top_component():
    rows = honest_round().values
    rows[:, 0] += torch.linspace(0, 1, 20)
    rows[:5, 0] = 0.5
    attack = adversary("mimic(warm-up=3)", 5, "full")
    for round in (1, 2, 3):
        sent = forge(attack, Updates(rows, round=round))
    centred = exact(rows - rows.mean(0))
    along = centred[5:] @ np.linalg.svd(centred)[2][0]
    (copied,) = [row for row in range(20) if (sent == exact(rows[row])).all()]
    assert copied - 5 in (along.argmin(), along.argmax())

    later = honest_round(round=4).values
    assert (forge(attack, Updates(later, round=4)) == exact(later[copied])).all()


def test_mpaf_aims_at_one_fixed_model():
    attack, targets = adversary("mpaf(scale=10)"), []
    for round in (1, 2):
        updates = honest_round(round=round)
        targets.append(exact(updates.global_weights) + forge(attack, updates)[0] / 10)
    assert_close(targets[1], targets[0])
    assert targets[0].std() == pytest.approx(1, abs=0.15)


def test_poisonedfl():
    attack, first = adversary("poisonedfl"), honest_round()
    last = forge(attack, first)[0]
    signs = np.sign(last)
    assert_close(abs(last), 8 * abs(known(first, "partial").mean(0)))
    assert abs(signs.mean()) < 0.15

    later = honest_round(round=3)
    change = exact(later.global_weights - first.global_weights) / 2
    honest = abs(change - norm(change) / norm(last) * last)
    assert_close(forge(attack, later), 8 * norm(change) * honest / norm(honest) * signs)


@pytest.mark.parametrize(("follows", "scale"), [(1, 8), (-1, 8 * 0.7)])
def test_poisonedfl_goes_more_gently_if_the_model_does_not_follow(follows, scale):
    attack, weights = adversary("poisonedfl(period=3)"), torch.zeros(SIZE)
    for round in (1, 2, 3, 4):
        sent = forge(attack, at_weights(honest_round(round=round), weights))[0]
        step = torch.from_numpy(follows * np.sign(sent) * np.linspace(1, 2, SIZE)).float()
        weights += step
    assert norm(sent) == pytest.approx(scale * step.norm().item(), rel=1e-5)
