"""FedRoLA's Algorithms 1 to 3, against cases worked by hand and the pseudo-code line by line."""

import math

import numpy as np
import pytest
import torch

from fedthorn.aggregation.rules.detectors.fedrola import FedRoLA, detect, pcsi, vote
from tests.aggregation.literal import bound_of_few, cos
from tests.aggregation.rounds import SIZE, SPANS, assert_close, build, make_rows, updates_of


def algorithm_2(index):
    tenths, found = 9, set()
    while not found and tenths > 0:
        for client, value in index.items():
            if value >= tenths / 10:
                found.add(client)
        if len(found) / len(index) >= 0.5:
            found = set()
        if not found:
            tenths -= 1
    return found


def algorithm_3(detections, clients, layers_drawn):
    votes = {client: sum(client in found for found in detections) for client in clients}
    threshold, flagged = layers_drawn, set()
    while not flagged and threshold > 0:
        for client in clients:
            if votes[client] >= threshold:
                flagged.add(client)
        if not flagged:
            threshold -= 1
    return flagged


def lasi_index(g):
    mean = sum(g.values()) / len(g)
    return {i: cos(g[i], mean) for i in g}


def pcsi_index(g):
    return {i: np.mean(sorted(cos(g[i], g[j]) for j in g if j != i)[-3:]) for i in g}


class Algorithm1:
    def __init__(self, index, layers, population):
        self.index, self.layers, self.rng = index, layers, np.random.default_rng(0)
        self.layer_alpha, self.layer_beta = np.ones((2, len(layers)))
        self.alpha, self.beta = np.ones((2, population))

    def play(self, t, g, sizes):
        p = self.layer_alpha / (self.layer_alpha + self.layer_beta)
        drawn = self.rng.choice(len(p), math.ceil(len(p) / 2), replace=False, p=p / p.sum())
        detections = []
        for layer in drawn:
            found = algorithm_2(self.index({i: g[i][self.layers[layer]] for i in g}))
            if found:
                self.layer_alpha[layer] += 1
                detections.append(found)
            else:
                self.layer_beta[layer] += 1
        flagged = algorithm_3(detections, g, len(drawn))
        weights = {}
        for i in g:
            if i in flagged:
                self.beta[i] += 1
                discount = 2 / (1 + math.exp(-0.1 * t)) - 1
            else:
                self.alpha[i] += 1
                discount = 1
            weights[i] = sizes[i] * self.alpha[i] / (self.alpha[i] + self.beta[i]) * discount
        return sum(weights[i] * g[i] for i in g) / sum(weights.values()), flagged


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.95, 0.91, 0.85, 0.2, 0.1], [0, 1]),
        ([0.72, 0.7, 0.69, 0.1, 0.0], [0, 1]),  # nobody at 0.9 or 0.8; 0.7 itself counts
        ([0.95, 0.92, 0.3, 0.2], []),  # exactly half
        ([0.55, 0.51, 0.5, 0.2, 0.1], []),  # more than half
        ([0.1, 0.09, -0.5], [0]),
        ([0.09, 0.05, -0.99], []),  # the last threshold is 0.1
        ([1.0], []),
    ],
)
def test_detection_by_hand(scores, expected):
    assert (
        detect(torch.tensor(scores, dtype=torch.float64)).nonzero().flatten().tolist() == expected
    )
    assert algorithm_2(dict(enumerate(scores))) == set(expected)


@pytest.mark.parametrize(
    ("votes", "expected"), [([3, 2, 3, 0], [0, 2]), ([0, 1, 0], [1]), ([0, 0, 0], [])]
)
def test_vote_by_hand(votes, expected):
    assert vote(torch.tensor(votes)).nonzero().flatten().tolist() == expected


def test_pcsi_by_hand():
    cosines = torch.tensor([[1, 0.8, -0.2], [0.8, 1, 0.4], [-0.2, 0.4, 1]])
    assert pcsi(cosines, 1).tolist() == pytest.approx([0.8, 0.8, 0.4])
    assert pcsi(cosines, 3).tolist() == pytest.approx([0.3, 0.6, 0.1])  # only two peers


def test_two_rounds_by_hand():
    """Two copies among three orthogonal clients: PCSI with one peer is 1, 1, 0, 0, 0."""
    rows, counts = np.eye(4)[[0, 0, 1, 2, 3]], [10, 10, 10, 20, 30]
    defense = FedRoLA("pcsi", top_k=1)
    # Reputations are 1/3 and 2/3, then 1/4 and 3/4. The discounts are tanh(0.05) and tanh(0.1).
    by_round = {1: [20 / 3 * 0.0499584, 20 / 3, 40 / 3, 20], 2: [5 * 0.0996680, 7.5, 15, 22.5]}
    for round, weights in by_round.items():
        verdict = defense.aggregate(updates_of(rows, counts=counts, round=round))
        assert verdict.flagged == [True, True, False, False, False]
        assert_close(verdict.aggregate, np.array(weights) / sum(weights))
    assert defense.layer_records == {0: [3, 1]}


def test_lasi_by_hand():
    """The mean is (6, 1, 1, 1)/5, so the cosines are 6/√39 = 0.96 twice and 1/√39 = 0.16."""
    rows = np.eye(4)[[0, 0, 1, 2, 3]] * np.array([[3], [3], [1], [1], [1]])
    assert FedRoLA("lasi").aggregate(updates_of(rows)).flagged == [True, True, False, False, False]


@pytest.mark.parametrize("published", [True, False])
@pytest.mark.parametrize("whole_model", [False, True])
@pytest.mark.parametrize("index", ["lasi", "pcsi"])
def test_many_rounds_match_the_pseudo_code(index, whole_model, published):
    defense = build(f"fedrola-{index}(whole-model={whole_model})", published=published)
    (defense if published else defense.rule).seed(0)
    layers = [slice(0, SIZE)] if whole_model else SPANS
    paper = Algorithm1({"lasi": lasi_index, "pcsi": pcsi_index}[index], layers, 20)
    rng, flags = np.random.default_rng(1), 0
    for t in range(1, 26):
        clients = rng.choice(20, 11, replace=False).tolist()
        rows, counts = make_rows(11, t, outliers=t % 7), rng.integers(1, 100, 11)
        verdict = defense.aggregate(
            updates_of(rows, clients=clients, counts=counts.tolist(), round=t)
        )
        if not published:
            rows, counts = bound_of_few(rows, counts)
        by_client = (dict(zip(clients, each, strict=True)) for each in (rows, counts))
        expected, flagged = paper.play(t, *by_client)
        assert verdict.flagged == [client in flagged for client in clients]
        assert_close(verdict.aggregate, expected)
        flags += len(flagged)
    assert flags > 25


@pytest.mark.parametrize("name", ["fedrola-lasi", "fedrola-pcsi"])
def test_one_scaled_update_wrecks_only_the_published_rule(name):
    rows = make_rows(13)
    rows[0] *= -1e6
    published, bounded = (
        build(name, published=p).aggregate(updates_of(rows)) for p in (True, False)
    )
    assert published.aggregate.norm() > 100
    assert bounded.aggregate.norm() <= 1.25 * np.median(np.linalg.norm(rows, axis=1))


@pytest.mark.parametrize("name", ["fedrola-lasi", "fedrola-pcsi"])
def test_one_inflated_count_takes_over_only_the_published_rule(name):
    updates = updates_of(make_rows(13), counts=[1e9] + [10] * 12)
    assert build(name, published=True).aggregate(updates).weights[0] > 0.99
    assert build(name).aggregate(updates).weights[0] < 0.25
