"""Backwash's push is as large as the honest variance hides, or swamps a bucket."""

import numpy as np
import pytest

from fedthorn.aggregation.rules.detectors.fltrust import FLTrust
from tests.attacks.support import adversary, cos, exact, forge, honest_round


def even_round(**options):
    """Updates of one length, so that no bound clips them."""
    updates = honest_round(**options)
    updates.values.div_(updates.values.norm(dim=1, keepdim=True))
    return updates


def test_the_dose_compares_the_push_with_the_most_honest_variance():
    updates = even_round()
    honest = exact(updates.values)[5:]
    push = forge("backwash(dose=0.8)", updates, knowledge="full")[0] - honest.mean(0)
    _, singular, directions = np.linalg.svd(honest - honest.mean(0))
    added, left = 0.25 * 0.75 * push @ push, singular[0] ** 2 / 20
    assert added / left == pytest.approx(0.8**2, rel=1e-3)
    assert cos(push, directions[0]) == pytest.approx(0, abs=1e-4)
    assert cos(push, honest.mean(0)) < -0.9


def test_it_goes_on_opposing_earlier_rounds():
    first, second = even_round(), even_round(round=2, seed=1)
    attack = adversary("backwash(memory=1)", knowledge="full")
    forge(attack, first)
    push = forge(attack, second)[0] - exact(second.values)[5:].mean(0)
    assert cos(push, exact(first.values)[5:].mean(0)) < -0.5


def test_a_bucket_shared_with_an_honest_client_has_the_attackers_direction():
    updates = honest_round()
    server = updates.values[-1]
    defense = FLTrust(lambda _: server)
    sent = forge("backwash(cover=server, dose=0.75)", updates, 5, "full", defense)[0]
    assert cos(sent, exact(server)) == pytest.approx(0.8, abs=1e-4)
    assert cos(sent + exact(updates.values)[7], sent) > 0.999
