"""What is ordinary among unequal sites, and the bound that is built on it."""

import numpy as np
import pytest
import torch
from scipy.stats import theilslopes

from fedthorn.aggregation import sizes
from fedthorn.aggregation.stages.bound import Bound
from tests.aggregation.rounds import assert_close, build, updates_of

UNEQUAL = [1600, 800, 400, 200, 100]


def bounded(lengths, counts, **facts):
    updates = Bound().apply(updates_of(np.diag(lengths), counts=counts, **facts))
    return updates.norms(), updates.counts


@pytest.mark.parametrize("growth", [-1, 0.5, 2])
def test_excess_length_is_the_residual_of_a_theil_sen_line_with_a_slope_from_0_to_1(growth):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 5, 7)  # 21 pairs, so their median is one of them
    y = growth * x + 0.1 * rng.normal(size=7)
    residuals = y - np.clip(theilslopes(y, x).slope, 0, 1) * x
    found = sizes.excess_length(torch.tensor(x), torch.tensor(y))
    assert_close(found, residuals - np.median(residuals))


@pytest.mark.parametrize("growth", [0, 0.5, 1])
@pytest.mark.parametrize("idle", [False, True])
def test_the_bound_leaves_few_unequal_sites_as_they_are(growth, idle):
    lengths = np.power(UNEQUAL, float(growth)) * [1, 1, 1, 1, not idle]
    norms, counts = bounded(lengths, UNEQUAL)
    assert_close(norms, lengths)
    assert_close(counts, UNEQUAL)


def test_an_update_is_clipped_to_the_length_that_its_count_accounts_for():
    counts = [1000, 800, 600, 400, 200]
    assert_close(bounded([10, 800, 6, 4, 2], counts)[0], [10, 1.25 * 8, 6, 4, 2])


def test_the_others_may_together_match_a_site_that_outweighs_them_and_no_more():
    """No usual length is under the median, 4, so they have 1.25·(800·8 + 700·4) = 11,500."""
    norms, _ = bounded([16, 800, 4, 2, 1], UNEQUAL)
    assert_close(norms, [16, 1.25 * 8 * (1600 * 16) / 11_500, 4, 2, 1])


def test_a_tiny_site_gains_at_most_three_times_its_limit_from_a_huge_one():
    assert_close(bounded([1, 1, 1, 1e6], [1000, 100, 10, 1])[0], [1, 1, 1, 3 * 1.25])


def test_a_count_may_reach_as_far_above_the_median_as_the_others_spread():
    """The quartiles are half and twice the median, so the limit is four times it."""
    assert_close(bounded([1] * 5, [1e9, *UNEQUAL[1:]])[1], UNEQUAL)
    assert_close(bounded([1] * 5, [1e9, 100, 100, 100, 100])[1], [200, 100, 100, 100, 100])


def test_colluders_who_claim_little_do_not_raise_the_bound():
    assert bounded([1] * 7, [1e9, 1, 1, 100, 100, 100, 100])[1][0] == pytest.approx(200)


def test_many_clients_are_held_to_the_medians_whatever_their_spread():
    spread = 2.0 ** np.arange(17)
    norms, counts = bounded(spread, spread)
    assert_close(norms, spread.clip(max=1.25 * 256))
    assert_close(counts, spread.clip(max=2 * 256))


@pytest.mark.parametrize("n", [4, 20])
def test_a_vouched_site_keeps_its_count_and_the_length_that_goes_with_it(n):
    lengths, claims = [10] + [1] * (n - 1), [10_000] + [100] * (n - 1)
    norms, counts = bounded(lengths, claims, vouched=[True] * n)
    assert_close(norms, lengths)
    assert_close(counts, claims)


def test_the_middle_of_three_sites_does_not_rule_behind_the_bound():
    updates = updates_of([[2.5], [-1], [0.3]], counts=[5000, 900, 160])
    plain, bound = (build(name).aggregate(updates).aggregate for name in ("fedavg", "bound+fedavg"))
    assert bound >= 0.9 * plain
