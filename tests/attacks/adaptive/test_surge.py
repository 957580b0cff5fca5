"""Surge is long and heavy, and pushes where Thorn sees no opposition."""

import numpy as np
import pytest
import torch

from tests.attacks.support import SPANS, adversary, cos, exact, forge, honest_round

MATRIX = SPANS[0]


def test_it_sends_the_given_multiples_of_the_usual_length_and_count():
    updates = honest_round()
    forged = adversary("surge(length=3, count=5)", knowledge="full").forge(updates, 20, None)
    for forgery in forged.values():
        assert forgery.count == 5 * updates.counts.median()
        for span in SPANS:
            usual = updates.values[5:, span].norm(dim=1).median().item()
            assert forgery.update[span].norm().item() == pytest.approx(3 * usual, rel=0.2)


@pytest.mark.parametrize("side", [1, -1])
def test_it_overshoots_towards_the_larger_camp(side):
    updates = honest_round()
    line = np.random.default_rng(7).normal(size=updates.layout.size)
    camps = torch.tensor([side] * 15 + [-side] * 5)
    updates.values.add_(camps[:, None] * torch.from_numpy(line).float())
    sent = forge("surge(dose=10)", updates, knowledge="full").mean(0)
    assert cos(sent[MATRIX], side * line[MATRIX]) > 0.9


def test_its_pull_against_the_trend_spares_the_common_ground():
    updates = honest_round()
    honest = exact(updates.values)[5:, MATRIX].mean(0)
    plain, spared = (
        cos(forge(attack, updates, knowledge="full").mean(0)[MATRIX], honest)
        for attack in ("undertow(dose=10, share=0.2)", "surge(goal=trend, dose=10, share=0.2)")
    )
    assert plain < -0.5
    assert abs(spared) < 0.2
