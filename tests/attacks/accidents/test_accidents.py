import pytest
import torch

from fedthorn.tasks import Recipe
from fedthorn.training.job import Job
from tests.attacks.support import adversary, assert_close, exact, forge, honest_round


def trained_on(attack, x, client=0, round=1):
    job = Job(x, torch.zeros(len(x)).long(), Recipe(), seed=round)
    return adversary(attack).alter(client, job, round=round, task=None, model={}, trainer=None).x


def test_unscaled_inputs_start_at_zero():
    x = torch.tensor([[-1.0, 2], [0.5, 1]])
    assert trained_on("unscaled-inputs(factor=10)", x).tolist() == [[0, 10], [15, 0]]


@pytest.mark.parametrize(("share", "moved"), [(1, 20), (0.25, 5), (0.01, 2)])
def test_a_share_of_columns_is_out_of_place_in_the_same_way_every_round(share, moved):
    x, attack = torch.arange(20.0).unsqueeze(0), f"swapped-columns(share={share})"
    swapped = trained_on(attack, x)
    assert (swapped != x).sum() == moved
    assert torch.equal(swapped.sort().values, x)
    assert torch.equal(trained_on(attack, x, round=2), swapped)


def test_a_stale_site_keeps_sending_its_first_weights():
    stale, first, later = adversary("stale-model"), honest_round(round=1), honest_round(round=2)
    forge(stale, first)
    sent = forge(stale, later) + exact(later.global_weights)
    assert_close(sent, exact(first.global_weights + first.values[:5]))


def test_a_site_that_strikes_late_claims_its_false_size_from_the_start():
    liar = adversary("sign-flip(claims=80, start=2)", attackers=1)
    for round, sign in ((1, 1), (2, -1)):
        updates = honest_round(round=round)
        ((update, count),) = liar.forge(updates, len(updates)).values()
        assert count == 80 * updates.counts[0]
        assert torch.equal(update, sign * updates.values[0])
        assert liar.forging(0, round)
        assert liar.attacking(0, round) == (round == 2)
