import tomllib
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from torch import nn
from torch.utils.data import TensorDataset

from fedthorn.experiments.auditing.advice import client_code, node_config
from fedthorn.experiments.auditing.verdict import (
    ColumnLeak,
    gate,
    judge,
    leaking_column,
    recommend,
    severity,
)
from fedthorn.leakage import TableEncoder, score
from fedthorn.settings.audit import AuditSettings
from fedthorn.settings.privacy import SitePrivacy
from tests.flower_grid import LocalGrid


def trials(excesses, rows=0.0, control=0.6, inconclusive=None):
    return [
        {
            "cell_accuracy": control + excess,
            "control_accuracy": control,
            "excess": excess,
            "exact_rows": rows,
            "control_rows": 0.0,
            "certified_rows": 0.0,
            "inconclusive": inconclusive,
        }
        for excess in excesses
    ]


@pytest.mark.parametrize(
    ("rows", "epsilon", "verdict"),
    [
        (trials([0.3, 0.3], rows=0.5), None, "exposed"),
        (trials([0.3, 0.3], rows=0.5), 1.0, "exposed"),
        (trials([0.02, 0.021, 0.019]), None, "partly-exposed"),
        (trials([-0.1, 0.2]), None, "partly-exposed"),
        (trials([-0.1, -0.1], rows=0.04), None, "partly-exposed"),
        (trials([-0.02, 0.05, 0.01]), None, "attack-failed"),
        (trials([-0.1, -0.1]), 1.0, "guaranteed"),
        (trials([-0.1, -0.1]), 500.0, "attack-failed"),
        (trials([0.0, 0.0], control=0.99), None, "inconclusive"),
        (trials([-0.1]) + trials([0.0], inconclusive="zero"), 1.0, "inconclusive"),
    ],
)
def test_verdicts(rows, epsilon, verdict):
    assert judge(rows, epsilon)["verdict"] == verdict


@pytest.mark.parametrize("leaks", [True, False])
def test_one_leaking_column_is_not_averaged_away(leaks):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.choice(list("abc"), (2000, 8)))
    table["illness"] = random.choice(list("abcdefghijklmnopqrstuvwxyz"), len(table))
    table["job"] = np.where(random.random(len(table)) < 0.95, "common", "rare")
    encoder, scores = TableEncoder.fit(table), []
    for start in range(0, 320, 64):
        truth = table[start : start + 32]
        # Wrong on the job, which guessing gets right, and on all else a stranger's rows.
        found = table[start + 32 : start + 64].assign(job="rare")
        if leaks:
            found = found.assign(illness=truth["illness"].to_numpy())
        scores.append(score(found, truth, encoder, table[1000:], seed=start))
    assert np.mean([each.excess for each in scores]) < 0
    column = leaking_column(scores)
    assert (column and column.name) == ("illness" if leaks else None)
    found = judge(trials([each.excess for each in scores]), column=column)
    assert found["verdict"] == ("partly-exposed" if leaks else "attack-failed")
    assert bool(gate(found, 0.02)) == leaks


def test_the_interval_is_students():
    # The deviation is 0.1, and t at 97.5% with 2 degrees of freedom is 4.303.
    found = judge(trials([0.1, 0.2, 0.3]))
    assert found["excess_interval"] == pytest.approx(4.303 * 0.1 / 3**0.5, rel=1e-3)


def test_the_gate_watches_records_and_excess():
    assert gate(judge(trials([0.04, 0.04], rows=0.04)), 0.05) is None
    assert "whole records" in gate(judge(trials([0.0, 0.0], rows=0.06)), 0.05)
    assert "cells" in gate(judge(trials([0.06, 0.06])), 0.05)


@pytest.mark.parametrize("mean_excess", [-0.02, 0.04])
def test_the_gate_watches_one_column_whatever_the_mean(mean_excess):
    found = judge(trials([mean_excess] * 2), column=ColumnLeak("illness", 0.4))
    assert "column 'illness' beyond the control: 40.0%" in gate(found, 0.05)
    assert gate(found, 0.5) is None


def test_the_larger_leak_is_the_more_severe():
    rising = [
        judge(trials([0.0, 0.0])),
        judge(trials([0.04, 0.04])),
        judge(trials([0.0, 0.0]), column=ColumnLeak("illness", 0.2)),
        judge(trials([0.3, 0.3])),
        judge(trials([0.1, 0.1], rows=0.2)),
    ]
    assert all(severity(a) < severity(b) for a, b in pairwise(rising))


def test_only_a_setting_that_held_is_recommended():
    def best(*pairs):
        found = recommend([{"verdict": v, "accuracy": a} for v, a in pairs], majority=0.7)
        return found and found["verdict"]

    unsafe = [("exposed", 0.9), ("inconclusive", 0.9), ("partly-exposed", 0.9)]
    assert best(*unsafe, ("attack-failed", None)) is None
    assert best(*unsafe, ("attack-failed", 0.86), ("guaranteed", 0.8)) == "guaranteed"
    assert best(*unsafe, ("attack-failed", 0.86), ("guaranteed", 0.72)) == "attack-failed"


@pytest.mark.parametrize(
    ("changes", "batches"),
    [
        ({"batch-size": 64, "learning-rate": 0.03, "momentum": 0.5}, 1),
        ({"optimizer": "adam"}, 1),
        ({"local-steps": 3, "local-epochs": 2}, 6),
        ({"noise": 0.002, "top-k": 0.1, "quantize-bits": 4}, 1),
        ({"epsilon": 1, "local-steps": 2}, 2),
        ({"summed-clients": 8}, 1),
        ({"encoding": "target"}, 1),
        ({"loss": "mse"}, 1),
        ({"loss": "ordinal"}, 1),
    ],
)
def test_the_code_to_paste_runs(changes, batches):
    settings = AuditSettings.of(changes)
    model, seen = nn.Linear(4, 2 if settings.loss == "ordinal" else 3), []
    model.register_forward_hook(lambda _, inputs, outputs: seen.append(len(outputs)))
    before, classes = model.weight.clone(), torch.arange(300) % 3
    names = {
        "model": model,
        "dataset": TensorDataset(torch.ones(300, 4), classes),
        "loss_function": nn.CrossEntropyLoss(),
        "context": LocalGrid(None, [1]).contexts[1],
        "features": pd.DataFrame({"job": list("abc") * 100}),
        "classes": classes.numpy(),
    }

    def client_fn(context):
        return NumPyClient().to_client()

    names["client_fn"] = client_fn
    exec(client_code(settings, AuditSettings(), 3, 300), names)
    used = names["optimizer"]
    assert type(used).__name__.lower() == settings.optimizer
    assert used.defaults["lr"] == settings.rate
    assert used.defaults.get("momentum", 0) == settings.momentum
    assert len(seen) == batches
    assert settings.epsilon or set(seen) == {settings.batch_size}
    assert not torch.equal(before, model.weight)


@pytest.mark.parametrize(
    ("changes", "site"),
    [
        ({"epsilon": 1, "delta": 1e-6}, {"epsilon": 1, "delta": 1e-6}),
        ({"noise": 5e-5, "top-k": 0.1}, {"noise": 5e-5, "top_k": 0.1, "max_norm": 0.062}),
        ({"batch-size": 256, "clip-norm": 2}, None),
        ({"summed-clients": 8, "noise": 0.1}, None),
    ],
)
def test_a_site_reads_the_node_config_to_paste(changes, site):
    text = node_config(AuditSettings.of(changes), update_norm=0.0617)
    assert (text and SitePrivacy.at(tomllib.loads(text), {})) == (site and SitePrivacy(**site))


def test_the_secure_sum_to_paste_averages_large_sites():
    rows, clients = 40_000, 4

    class Site(NumPyClient):
        def __init__(self, context):
            self.change = context.node_config["partition-id"] / 10

        def fit(self, parameters, config):
            return [parameters[0] + self.change], rows, {}

    settings = AuditSettings(summed_clients=clients)
    code = client_code(settings, AuditSettings(), 2, rows).partition("import torch")[0]
    names = {"client_fn": lambda context: Site(context).to_client()}
    exec(code, names)
    start = ndarrays_to_parameters([np.ones(3)])
    strategy = FedAvg(fraction_evaluate=0, min_available_clients=clients, initial_parameters=start)
    strategy.min_fit_clients = clients
    grid = LocalGrid(names["app"], range(10, 10 + clients))
    context = LegacyContext(LocalGrid(None, [1]).contexts[1], ServerConfig(1), strategy)
    names["workflow"](grid, context)
    (mean,) = context.state.array_records["parameters"].to_numpy_ndarrays()
    assert mean == pytest.approx(1.15, abs=1e-4)
