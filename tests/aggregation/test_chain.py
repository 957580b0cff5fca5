"""Stages with rules, the number of attackers a rule assumes, and the statistics they share."""

import numpy as np
import pytest
import torch

from fedthorn.aggregation import Chain, Defense, Stage, Verdict
from fedthorn.aggregation.chain import chained
from fedthorn.aggregation.kernels import linear
from fedthorn.aggregation.rules.detectors.fedrola import FedRoLA
from fedthorn.aggregation.rules.estimators.krum import MultiKrum
from fedthorn.aggregation.rules.fedavg import FedAvg
from fedthorn.errors import FedthornError
from tests.aggregation import literal
from tests.aggregation.rounds import SPANS, assert_close, build, make_rows, updates_of


class Mix(Stage):
    def __init__(self, *matrix):
        self.matrix = torch.tensor(matrix, dtype=torch.float64)

    def apply(self, updates):
        return updates.mixed(self.matrix)


class DropFirst(Stage):
    def apply(self, updates):
        return updates.select(range(1, len(updates)))


class FlagsOneAndLimitsOne(Defense):
    def aggregate(self, updates):
        return Verdict(updates.mean(), None, ["guilty", "limited", ""], flags=[True, False, False])


def test_a_reason_for_a_limit_does_not_become_a_flag_behind_a_stage_that_removes():
    verdict = Chain([DropFirst()], FlagsOneAndLimitsOne()).aggregate(updates_of(np.eye(4)))
    assert verdict.flagged == [True, True, False, False]
    assert verdict.reasons == ["removed before the rule", "guilty", "limited", ""]


def test_a_reason_for_a_limit_does_not_become_a_flag_behind_a_stage_that_mixes():
    stage = Mix([0.5, 0.5, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1])
    verdict = Chain([stage], FlagsOneAndLimitsOne()).aggregate(updates_of(np.eye(4)))
    assert verdict.flagged == [True, True, False, False]


def test_weights_are_traced_through_uneven_mixtures():
    stages = [Mix([0.5, 0.5, 0], [0, 0.25, 0.75]), Mix([0.8, 0.2])]
    verdict = Chain(stages, FedAvg()).aggregate(updates_of(np.eye(3)))
    assert_close(verdict.weights, [0.4, 0.45, 0.15])
    assert_close(verdict.aggregate, [0.4, 0.45, 0.15])


@pytest.mark.parametrize("stage", ["nnm", "bucketing", "bucketing(size=1)", "bucketing+nnm"])
def test_traced_weights_rebuild_the_aggregate_and_flags_reach_the_outlier(stage):
    rows = make_rows(16)
    rows[5] *= -30
    verdict = build(f"{stage}+multi-krum", assumed_malicious=1).aggregate(updates_of(rows))
    assert_close(verdict.aggregate, verdict.weights.numpy() @ rows)
    assert verdict.flagged[5]
    assert verdict.flagged == (verdict.weights == 0).tolist()


def test_a_stage_may_remove_clients():
    verdict = Chain([DropFirst()], FedAvg()).aggregate(updates_of(np.eye(3), clients=[7, 8, 9]))
    assert verdict.weights.tolist() == [0, 0.5, 0.5]
    assert verdict.flagged == [True, False, False]


def test_a_chain_built_by_hand_gets_the_bound_once():
    once = chained(Chain([DropFirst()], FedRoLA()))
    for chain in (once, chained(once)):
        assert [type(step).__name__ for step in chain.parts()] == ["Bound", "DropFirst", "FedRoLA"]


def test_stages_before_fedavg_cap_counts_and_defend_buffers():
    updates = updates_of(np.eye(3), counts=[1e9, 1, 1])
    verdict = (defense := build("clip+fedavg")).aggregate(updates)
    assert verdict.weights.tolist() == [0.5, 0.25, 0.25]
    assert defense.merge_statistic(torch.tensor([1e9, 1, 2]), verdict) == 2
    assert build("clip+fedavg", published=True).aggregate(updates).weights[0] > 0.99


@pytest.mark.parametrize("rule", ["fedrola-pcsi", "afa", "flair", "foolsgold", "fldetector"])
def test_a_rule_that_remembers_clients_is_refused_behind_bucketing(rule):
    with pytest.raises(FedthornError, match="history of each client"):
        build(f"bucketing+{rule}")


def test_a_rule_behind_bucketing_expects_a_quarter_of_the_clients_not_of_the_buckets():
    verdict = build("bucketing+multi-krum").aggregate(updates_of(make_rows(16)))
    assert sum(verdict.flagged) == 2 * 2  # four expected, of which eight buckets withstand two
    verdict = build("bucketing+multi-krum").aggregate(updates_of(make_rows(32)))
    assert sum(verdict.flagged) == 2 * 6


@pytest.mark.parametrize(
    ("name", "most"),
    [("krum", 14), ("bulyan", 7), ("trimmed-mean", 15), ("flair", 15), ("bucketing+caf", 7)],
)
def test_an_impossible_number_of_attackers_is_refused_at_the_start(name, most):
    build(name, assumed_malicious=most).check(32)
    build(name).check(1)
    with pytest.raises(FedthornError, match=f"at most {most} attackers"):
        build(name, assumed_malicious=most + 1).check(32)


def test_a_short_round_assumes_what_it_can_and_clips():
    rows = make_rows(9, outliers=2)
    expected = literal.multi_krum(literal.clip_to_median(rows), 3, 6)
    assert_close(MultiKrum(8, select=24).aggregate(updates_of(rows)).aggregate, expected)


@pytest.mark.parametrize(
    "name",
    [
        "trimmed-mean(beta=0.5)",
        "trimmed-mean(beta=0.1,assumed-malicious=2)",
        "multi-krum(select=0)",
        "krum(assumed-malicious=-1)",
        "afa(block-at=0.4)",
        "lasa(sparsity=1)",
        "fldetector(window=0)",
        "bucketing(size=0)+median",
        "clip(norm=0)+median",
    ],
)
def test_impossible_options_are_refused(name):
    with pytest.raises(FedthornError):
        build(name)


def test_statistics_follow_scaling_and_mixing_without_a_copy():
    rng, rows = np.random.default_rng(0), make_rows(6)
    before, matrix, after = rng.normal(size=6), rng.normal(size=(4, 6)), rng.normal(size=4)
    scaled = updates_of(rows).scaled(torch.tensor(before))
    mixed = scaled.mixed(torch.tensor(matrix)).scaled(torch.tensor(after))
    vector = torch.tensor(rows[0], dtype=torch.float32)
    for updates, expected in [
        (scaled, np.diag(before) @ rows),
        (mixed, np.diag(after) @ matrix @ np.diag(before) @ rows),
    ]:
        assert_close(updates.values, expected)
        assert_close(updates.row(2), expected[2])
        assert_close(updates.mean(), expected.mean(0))
        assert_close(updates.dot(vector), expected @ rows[0])
        assert_close(updates.norms(), np.linalg.norm(expected, axis=1))
        assert_close(updates.layer_grams(), [expected[:, s] @ expected[:, s].T for s in SPANS])


@pytest.mark.parametrize("name", ["bulyan", "arc+nnm+trimmed-mean"])
def test_threads_do_not_change_the_result(name, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(36, 70_000))
    monkeypatch.setattr(linear, "VALUES_PER_THREAD", 1)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(build(name).aggregate(updates_of(rows)).aggregate)
    assert torch.equal(*results)
