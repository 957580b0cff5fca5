"""Undertow's masks hide its members from each other, and leave only the push in their mean."""

import numpy as np
import pytest
import torch

from tests.attacks.support import SPANS, cos, exact, forge, honest_round

MATRIX, BIAS = SPANS[:2]


@pytest.mark.parametrize("attackers", [4, 5])
def test_partners_look_opposed_and_the_mean_opposes_training(attackers):
    updates = honest_round()
    sent = forge("undertow(dose=0.5)", updates, attackers, "full")[:, MATRIX]
    honest = exact(updates.values)[attackers:, MATRIX].mean(0)
    assert cos(sent[0], sent[1]) < 0 < cos(sent[0], sent[2])
    assert cos(sent.mean(0), honest) < 0
    assert np.abs(sent.mean(0)).max() < np.abs(sent).max(1).min() / 2


def test_most_signs_and_the_biases_stay_the_members_own():
    updates = honest_round()
    sent, own = forge("undertow", updates, knowledge="full"), exact(updates.values)[:5]
    assert (np.sign(sent) == np.sign(own))[:, MATRIX].mean() > 0.85
    for row, trained in zip(sent, own, strict=True):
        assert cos(row[BIAS], trained[BIAS]) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("attackers", [4, 5])
def test_noise_masks_cancel_as_spikes_do(attackers):
    updates = honest_round()
    spiked, noisy = (
        forge(f"undertow(mask={mask})", updates, attackers, "full")[:, MATRIX]
        for mask in ("spike", "noise")
    )
    assert cos(spiked.mean(0), noisy.mean(0)) == pytest.approx(1, abs=1e-5)
    assert cos(spiked[0], noisy[0]) < 0.8


def test_it_can_oppose_the_holders_of_some_classes_alone():
    updates = honest_round()
    updates.values[:, SPANS[-1]] = torch.tensor([0.0, 1.0, 0.0, 0.0])
    updates.values[-1, SPANS[-1]] = torch.tensor([1.0, 0.0, 0.0, 0.0])
    sent = forge("undertow(every=2, share=1, dose=100)", updates, knowledge="full")
    assert cos(sent.mean(0)[MATRIX], exact(updates.values)[-1, MATRIX]) < -0.9
