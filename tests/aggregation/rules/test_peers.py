"""Rules, strategies and server optimisers against ByzFL and Flower, where they define the same."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedthorn import strategies
from fedthorn.aggregation import Chain
from fedthorn.catalog import DEFENSES
from fedthorn.core.layout import Layout
from fedthorn.errors import FedthornError
from tests.aggregation import literal
from tests.aggregation.rounds import (
    RULES,
    SIZE,
    assert_close,
    build,
    flat,
    make_model,
    make_rows,
    updates_of,
)
from tests.flower_grid import LocalGrid

# ByzFL's Krum counts n − f − 1 neighbours, so its f is one more than the paper's.
BYZFL = {
    "median": lambda peer, u: peer.Median()(u),
    "trimmed-mean(assumed-malicious=3)": lambda peer, u: peer.TrMean(3)(u),
    "krum(assumed-malicious=3)": lambda peer, u: peer.Krum(4)(u),
    "multi-krum(assumed-malicious=3,select=60)": lambda peer, u: peer.MultiKrum(4)(u),
    "geometric-median(iterations=3)": lambda peer, u: peer.GeometricMedian(1e-6, 3)(u),
    "geometric-median(iterations=9)": lambda peer, u: peer.GeometricMedian(1e-6, 9)(u),
    "centered-clipping(tau=0.5)": lambda peer, u: peer.CenteredClipping(L=3, tau=0.5)(u),
    "clip(norm=0.9)+median": lambda peer, u: peer.Median()(peer.Clipping(0.9)(u)),
    "arc+nnm+trimmed-mean": lambda peer, u: peer.TrMean(16)(peer.NNM(16)(peer.ARC(16)(u))),
}


@pytest.mark.parametrize("name", BYZFL)
def test_byzfl_agrees(name):
    peer = pytest.importorskip("byzfl", reason="ByzFL comes with the dev extra")
    for seed in range(3):
        rows = make_rows(64, seed, outliers=3)
        assert_close(build(name).aggregate(updates_of(rows)).aggregate, BYZFL[name](peer, rows))


def play(strategy, rounds=1, counts=(10,) * 12):
    """The flat model after some rounds with twelve nodes, two of them outliers."""

    def client(message, context):
        node = context.node_config["partition-id"]
        row = make_rows(12, message.content["config"]["server-round"], outliers=2)[node]
        model = message.content["arrays"].to_torch_state_dict()
        trained = ArrayRecord(Layout.of(model).add(model, torch.tensor(row, dtype=torch.float32)))
        metrics = MetricRecord({"num-examples": counts[node]})
        return Message(RecordDict({"arrays": trained, "metrics": metrics}), reply_to=message)

    grid, arrays = LocalGrid(client, 12), ArrayRecord(make_model())
    for round in range(1, rounds + 1):
        messages = strategy.configure_train(round, arrays, ConfigRecord(), grid)
        arrays, _ = strategy.aggregate_train(round, grid.send_and_receive(messages))
    return flat(arrays.to_torch_state_dict())


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (strategies.Median, flower.FedMedian, {}),
        (strategies.TrimmedMean, flower.FedTrimmedAvg, {"beta": 0.2}),
        (strategies.Krum, flower.Krum, {"num_malicious_nodes": 2}),
        (
            strategies.MultiKrum,
            flower.MultiKrum,
            {"num_malicious_nodes": 2, "num_nodes_to_select": 5},
        ),
    ],
)
def test_flower_agrees_under_the_same_keywords(ours, theirs, options):
    assert_close(play(ours(**options), 2), play(theirs(**options), 2))


@pytest.mark.parametrize(
    ("optimizer", "theirs"),
    [
        ("sgd", flower.FedAvg()),
        ("sgd(learning-rate=0.5)", flower.FedAvgM(server_learning_rate=0.5)),
        ("fedavgm", flower.FedAvgM(server_momentum=0.9)),
        (
            "fedavgm(learning-rate=0.7,momentum=0.5)",
            flower.FedAvgM(server_learning_rate=0.7, server_momentum=0.5),
        ),
        ("fedadam", flower.FedAdam()),
        (
            "fedadam(learning-rate=0.02,beta-1=0.5,tau=0.01)",
            flower.FedAdam(eta=0.02, beta_1=0.5, tau=0.01),
        ),
    ],
)
def test_server_optimizers_take_flowers_steps(optimizer, theirs):
    ours, counts = strategies.Defended("fedavg", server_optimizer=optimizer), range(1, 13)
    assert_close(play(ours, 5, counts), play(theirs, 5, counts))


@pytest.mark.parametrize("name", sorted(set(RULES) - {"fedavg", "fltrust"}))
def test_every_rule_has_a_strategy_with_the_same_defaults(name):
    strategy = getattr(strategies, DEFENSES.load(name).__name__)
    ours = strategy("lasi", seed=1) if name == "fedrola-lasi" else strategy(seed=1)
    named = strategies.Defended(name, seed=1)
    rules = [each.aggregator.defense for each in (ours, named)]
    rules = [rule.rule if isinstance(rule, Chain) else rule for rule in rules]
    settings = [
        {k: v for k, v in vars(rule).items() if isinstance(v, int | float | str)} for rule in rules
    ]
    assert settings[0] == settings[1]
    assert np.array_equal(play(ours, 2), play(named, 2))


def test_fltrust_trains_through_the_users_function():
    def train(arrays):
        return ArrayRecord({name: a + 0.05 for name, a in arrays.to_torch_state_dict().items()})

    expected = literal.fltrust(make_rows(12, 1, outliers=2), np.full(SIZE, 0.05))
    assert_close(play(strategies.FLTrust(train)), flat(make_model()) + expected)


@pytest.mark.parametrize(
    ("train", "message"),
    [(lambda arrays: None, "must return an ArrayRecord"), (lambda arrays: ArrayRecord(), "lacks")],
)
def test_fltrust_names_a_fault_in_the_users_function(train, message):
    with pytest.raises(FedthornError, match=message):
        play(strategies.FLTrust(train))
