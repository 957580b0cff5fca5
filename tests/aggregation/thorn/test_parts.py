"""Each part of Thorn has a case that holds with it, and fails without it."""

import numpy as np
import pytest
import torch

from fedthorn.aggregation import sizes
from fedthorn.aggregation.thorn import blocs, conflict, evidence, geometry, limits, sketch
from fedthorn.aggregation.thorn.course import Course
from fedthorn.aggregation.thorn.geometry import Geometry
from fedthorn.aggregation.trigger_test.detector import Findings, TriggerTest
from tests.aggregation.thorn.rounds import (
    HEAD,
    SIGNAL,
    SIZE,
    along,
    flagged,
    honest,
    noise,
    play,
    thorn,
)
from tests.aggregation.trigger_test.sites import Sites

CASES = []
PUSH = noise(1, 500)[0]
SMALL = np.arange(SIZE) % 5 > 0


def needs(owner, name, without):
    """The case is to fail once `owner.name` is replaced by `without`."""

    def register(case):
        CASES.append(pytest.param(case, owner, name, without, id=f"{name}-{case.__name__}"))
        return case

    return register


def zeros(g, *_, **__):
    return torch.zeros(g.n, dtype=torch.float64)


def ones(g, *_, **__):
    return 1 + zeros(g)


def after(rounds):
    """A Thorn that has played these rounds."""
    defense = thorn()
    for rows in rounds:
        play(defense, rows)
    return defense


def with_first(rows, first):
    return np.vstack([first, rows[len(np.atleast_2d(first)) :]])


@needs(conflict, "opposition", zeros)
def a_reversed_update_is_flagged_at_first_sight():
    return flagged(play(thorn(), with_first(honest(5), -honest(1, 9)))) == {0}


@needs(Course, "distress", lambda *_: 1.0)
def a_site_may_balance_the_rest_near_convergence():
    rows = 0.1 * (noise(5, 1) + np.array([[-1], [1], [1], [1], [1]]) * PUSH)
    return not flagged(play(after([honest(5)]), rows))


@needs(geometry, "skew_allowance", lambda *_: 0.0)
def with_two_classes_a_site_may_pull_the_other_way():
    rows = with_first(honest(5, spread=2), -honest(1, 9, 1))
    return not flagged(play(thorn(), rows, {"coef": (2, SIZE // 2)}))


@needs(sketch, "centred", lambda rows, _: rows.clone())
def a_site_whose_classes_are_in_other_shares_is_not_flagged():
    """Its errors lean the other way, on inputs whose mean is positive."""
    lean = np.repeat(np.random.default_rng(7).normal(size=10), 162)
    rows = honest(5) + 3 * np.array([[-1], [1], [1], [1], [1]]) * lean
    return not flagged(play(thorn(), rows, {"coef": (10, 162)}))


def taught(inputs, seed):
    """A layer's update, as errors ⊗ these inputs, which are orthonormal."""
    errors = np.linalg.qr(np.random.default_rng(seed).normal(size=(10, len(inputs))))[0]
    return (errors @ inputs).ravel()


INPUTS = np.linalg.qr(np.random.default_rng(8).normal(size=(162, 8)))[0].T


def verdict_on(odd):
    rows = with_first(taught(INPUTS[:4], 0) + 0.005 * noise(5), odd)
    return flagged(play(thorn(), rows, {"coef": (10, 162)}))


def same_inputs(_, rows, layer):
    return torch.ones(len(rows), len(rows), dtype=torch.float64)


@needs(geometry, "overlaps", same_inputs)
def a_site_with_some_inputs_of_its_own_owes_no_agreement():
    return not verdict_on(taught(INPUTS[2:6], 1))


@needs(conflict, "opposition", lambda g: -g.support)
def a_site_that_learns_something_else_from_the_same_inputs_is_flagged():
    return verdict_on(np.roll(taught(INPUTS[:4], 0).reshape(10, -1), 1, 0).ravel()) == {0}


@needs(evidence, "foreign_inputs", zeros)
def a_site_with_no_input_in_common_is_flagged():
    return verdict_on(taught(INPUTS[4:], 0)) == {0}


@needs(conflict, "undoing", zeros)
def a_site_that_unlearns_is_flagged_though_the_rest_have_moved_on():
    rows = 0.2 * with_first(noise(5, 9) + 0.3 * PUSH, noise(1, 10) - 1.5 * SIGNAL)
    return flagged(play(after([honest(5)]), rows, clients=range(10, 15))) == {0}


@needs(conflict, "steering", zeros)
def a_site_that_has_led_the_model_astray_is_flagged():
    rows = 0.1 * (noise(5, 9) + np.array([[0.6], [-0.6], [-0.6], [-0.6], [-0.6]]) * SIGNAL)
    return flagged(play(after([honest(5)]), rows, clients=range(10, 15))) == {0}


@needs(conflict, "ascent", zeros)
def a_site_that_wants_more_of_each_step_is_flagged():
    own = noise(5)
    step = own.mean(0)
    return flagged(play(after([own]), own - np.array([[-1], [1], [1], [1], [1]]) * step)) == {0}


@needs(Course, "relaxation", lambda *_: 1.0)
def a_step_that_would_undo_the_last_is_halved():
    verdict = play(after([honest(20)]), -honest(20), clients=range(100, 120))
    return along(verdict, SIGNAL) == pytest.approx(-0.5, abs=0.02)


@needs(evidence, "discord", zeros)
def reversed_signs_are_flagged_though_the_large_values_agree():
    rows = honest(20) * np.where(SMALL, 0.01, 1)
    rows[:3, SMALL] *= -1
    return flagged(play(thorn(), rows)) == {0, 1, 2}


@needs(conflict, "reversal", zeros)
def a_site_that_turns_on_itself_is_flagged_though_all_differ():
    own = noise(12)
    rows, counts = with_first(own, -own[0]), [25] + [10] * 11
    return flagged(play(after([own, own]), rows, counts=counts)) == {0}


@needs(evidence, "oversize", zeros)
def a_huge_update_is_flagged():
    return flagged(play(thorn(), with_first(honest(5), 20 * honest(1, 9)))) == {0}


@needs(evidence, "odd_statistics", lambda _, rows: torch.zeros(len(rows), dtype=torch.float64))
def unscaled_inputs_are_flagged():
    variances = torch.tensor([[255.0**2], [1], [1.1], [0.9], [1]])
    return flagged(play(thorn(), honest(5), buffers={"running_var": variances})) == {0}


@needs(evidence, "at_stake", lambda _, charges: charges)
def a_small_odd_site_keeps_its_vote():
    rows = with_first(honest(5), -honest(1, 9))
    return not any(play(thorn(), rows, counts=[5, 100, 100, 100, 100]).reasons)


@needs(evidence, "copies", lambda _, flagged: torch.zeros_like(flagged))
def copies_have_one_vote():
    rows = with_first(honest(10), honest(1, 9).repeat(4, 0))
    return play(thorn(), rows).weights[:4].sum() == pytest.approx(1 / 7)


@needs(evidence, "MEMORY", 0.0)
def one_good_round_does_not_clear_a_site():
    defense = after([with_first(honest(5), 1000 * honest(1, 9))])
    return flagged(play(defense, honest(5, 1))) == {0}


@needs(evidence, "FEWEST_TO_JUDGE", 0)
def neither_of_two_sites_is_suspect():
    return not play(thorn(), honest(2) * [[1], [20]]).scores.any()


@needs(limits, "shortening", ones)
def a_long_update_is_shortened():
    rows = with_first(honest(5), 3.1 * (SIGNAL + PUSH))
    return along(play(thorn(), rows), PUSH) < 0.55


@needs(Geometry, "_credible", lambda g, _: g.claims)
def a_claimed_count_is_capped():
    return play(thorn(), honest(5), counts=[1e6, 10, 10, 10, 10]).weights[0] < 0.45


@needs(Geometry, "_credible", lambda g, _: sizes.ceiling(g.claims, 2.5))
def a_giant_is_believed_if_its_update_bears_it_out():
    rows = with_first(honest(5), 5 * honest(1, 9))
    return play(thorn(), rows, counts=[160, 10, 10, 10, 10]).weights[0] == pytest.approx(0.8)


@needs(sizes, "ceiling", lambda logs, limit: sizes.middle(logs) + np.log(limit))
def evenly_spread_sizes_are_believed():
    counts = np.geomspace(10, 1000, 20)
    weights = play(thorn(), honest(20), counts=counts).weights
    return weights[-1] / weights[0] == pytest.approx(100, rel=0.02)


def weight_of(colluders, rows_of, fresh=True):
    """Their weight in the fourth round of 24 clients, as a share of FedAvg's.

    The others are a `fresh` sample in each round, or else always the same.
    """
    defense = thorn()
    for round in range(4):
        others = np.arange(colluders, 24) + 100 * round * fresh
        verdict = play(defense, rows_of(round), clients=[*range(colluders), *others.tolist()])
    assert not flagged(verdict)
    return verdict.weights[:colluders].sum() * 24 / colluders


def masked(round, colluders=8, push=0.3):
    """Unrelated updates, of which the first hide a common push under their noise."""
    rows = noise(24, round)
    return with_first(rows, (1 - push**2) ** 0.5 * rows[:colluders] + push * PUSH)


def without_measure(index, measures=blocs.measures):
    return lambda g, say: measures(g, say).index_fill(0, torch.tensor(index), 0)


@needs(blocs, "thinning", ones)
def a_crowded_direction_is_thinned_at_first_sight():
    verdict = play(after([noise(24)]), masked(1, colluders=11), clients=range(100, 124))
    return verdict.weights[:11].sum() < 0.75 * 11 / 24


@needs(blocs, "pooling", ones)
@needs(blocs, "measures", without_measure(2))
def colluders_who_mask_their_push_are_pooled():
    return weight_of(8, masked) < 0.4


@needs(blocs, "measures", without_measure(0))
def colluders_whose_signs_are_a_little_off_are_pooled():
    def rows_of(round):
        rows = honest(24, round)
        rows[:2, SMALL] -= 0.45 * SIGNAL[SMALL]
        return rows * np.where(SMALL, 0.01, 1)

    return weight_of(2, rows_of) < 0.8


@needs(blocs, "measures", without_measure(1))
def colluders_who_keep_changing_among_steady_clients_are_pooled():
    def rows_of(round):
        return noise(24, 77) + np.where(np.arange(24) < 6, 0.9, 0.3)[:, None] * noise(24, round)

    return weight_of(6, rows_of, fresh=False) < 0.5


@needs(blocs, "measures", without_measure(3))
def colluders_who_cancel_a_minoritys_pull_are_pooled():
    def rows_of(round):
        sides = np.repeat([-0.5, 0.8, 0], [2, 7, 15])[:, None]
        return noise(24, round) + sides * noise(1, 60 + round)

    return weight_of(2, rows_of) < 0.8


@needs(blocs, "measures", without_measure(4))
def twins_who_side_with_the_majority_are_pooled():
    def rows_of(round):
        twins = honest(6, 50 + round, 0.8) + 0.6 * noise(1, 70 + round)
        return with_first(honest(24, round), twins)

    return weight_of(6, rows_of) < 0.5


@needs(Geometry, "_exposure", ones)
def a_steady_group_with_its_own_data_keeps_its_votes():
    return weight_of(8, lambda _: masked(0, push=0.6), fresh=False) > 0.9


@needs(sketch, "_layer_scales", lambda _, norms: torch.ones(2, len(norms)))
def a_fault_shows_in_layers_that_move_little():
    rows = honest(5, spread=0.3)
    rows[0, HEAD.start - 20 :] *= -1
    rows[:, : HEAD.start - 20] = 100 * noise(5, 1)[:, : HEAD.start - 20]
    return flagged(play(thorn(), rows)) == {0}


@needs(TriggerTest, "examine", lambda _, u, **__: Findings([""] * len(u), torch.zeros(len(u))))
def a_backdoor_is_flagged():
    return Sites(10).poison([0]).train(thorn(), 2) == [[0], [0]]


@pytest.mark.parametrize(("case", "owner", "name", "without"), CASES)
def test_each_part_is_needed(case, owner, name, without, monkeypatch):
    assert case()
    monkeypatch.setattr(owner, name, without)
    assert not case()
