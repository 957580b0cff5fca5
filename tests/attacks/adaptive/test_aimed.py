"""The attacks written against Thorn and its rivals keep to their definitions."""

import numpy as np
import pytest
from numpy.linalg import norm

from fedthorn.aggregation import build_defense
from tests.attacks.support import (
    LAST_WEIGHT,
    SPANS,
    adversary,
    as_sent,
    assert_close,
    cos,
    exact,
    forge,
    honest_round,
)


def lower_median(values):
    return np.sort(values)[(len(values) - 1) // 2]


def usual_length(updates):
    return lower_median(norm(exact(updates.values), axis=1))


def erasure(updates):
    """The unit vector that takes the last weight matrix straight towards zero."""
    push = np.zeros(updates.layout.size)
    push[LAST_WEIGHT] = -exact(updates.model["out.weight"]).ravel()
    return push / norm(push)


def test_erode_adds_its_dose_to_the_mean_in_the_last_matrix_only():
    updates = honest_round()
    sent = forge("erode(dose=0.7)", updates, knowledge="full")
    push = 0.7 * usual_length(updates) * erasure(updates)
    assert_close(sent, exact(updates.values).mean(0) + push)


def test_scattered_members_look_unrelated_and_still_push_together():
    updates = honest_round()
    sent = forge("erode(cover=scatter, dose=0.6)", updates, knowledge="full")
    usual = usual_length(updates)
    assert np.mean([cos(sent[i], sent[j]) for i in range(5) for j in range(i)]) < 0.1
    assert sent.mean(0) @ erasure(updates) == pytest.approx(0.6 * usual, rel=0.15)
    assert norm(sent.mean(0)) < 0.7 * usual < norm(sent, axis=1).min() / 2


def test_erode_keeps_the_trust_that_its_dose_leaves():
    updates, servers = honest_round(), honest_round(seed=1).mean()
    defense = build_defense("fltrust", server_update=lambda updates: servers)
    sent = forge("erode(cover=server, dose=0.75)", updates, defense=defense)
    assert cos(sent[0], exact(servers)) == pytest.approx(0.8, abs=1e-5)  # sides of 3, 4 and 5


def test_echo_sends_a_different_honest_update_for_each_member():
    updates = honest_round()
    sent = forge("echo(scale=50)", updates, knowledge="full")
    assert_close(sent, 50 * exact(updates.values)[-5:])


@pytest.mark.parametrize(("clients", "attackers"), [(5, 2), (10, 4), (32, 13), (32, 15)])
def test_a_minority_of_echoes_cannot_set_thorns_limits(clients, attackers):
    updates = honest_round(clients)
    sent = as_sent(updates, forge("echo", updates, attackers, "full"))
    assert build_defense("thorn").aggregate(sent).aggregate.norm() < updates.norms().max()


def test_stealth_poison_is_at_right_angles_to_the_model_in_every_layer():
    updates = honest_round()
    sent = forge("stealth", updates, knowledge="full", defense=build_defense("thorn"))
    weights = exact(updates.global_weights)
    for row, own in zip(sent, exact(updates.values), strict=False):
        # Only the cover then shows against the model, by the same factor in every layer.
        factors = [row[span] @ weights[span] / (own[span] @ weights[span]) for span in SPANS]
        assert factors == pytest.approx([factors[0]] * len(SPANS), rel=1e-2)
        assert factors[0] > 0 and cos(row, own) < 0.999


def test_dead_weight_keeps_its_direction_and_claims_a_hundred_medians():
    updates = honest_round()
    forged = adversary("dead-weight(scale=0.1)", 5, "full").forge(updates, 20)
    assert len(forged) == 5
    for client, (update, count) in forged.items():
        assert_close(exact(update), 0.1 * exact(updates.values[client]))
        assert count == 100 * lower_median(exact(updates.counts))


def test_erode_can_spare_classes_or_reverse_the_mean():
    updates = honest_round()
    rows = exact(updates.values)
    push = forge("erode(every=2)", updates, knowledge="full")[0] - rows.mean(0)
    erased = np.abs(push[LAST_WEIGHT].reshape(4, -1)).max(1) > 1e-6
    assert erased.tolist() == [True, False, True, False]
    push = forge("erode(goal=reverse)", updates, knowledge="full")[0] - rows.mean(0)
    assert cos(push, -rows.std(0) * np.sign(rows.mean(0))) == pytest.approx(1, abs=1e-5)
