import tomllib
from contextlib import contextmanager
from types import SimpleNamespace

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

from fedthorn.client_app import privacy
from fedthorn.experiments.auditing.advice import client_code, node_config
from fedthorn.settings.audit import AuditSettings
from fedthorn.settings.privacy import SitePrivacy
from tests.flower_grid import LocalGrid


@pytest.mark.parametrize(
    ("changes", "batches"),
    [
        ({"batch-size": 60, "weight-decay": 0.01, "learning-rate": 0.03, "momentum": 0.5}, 1),
        ({"optimizer": "adam"}, 1),
        ({"local-steps": 3, "local-epochs": 2}, 6),
        ({"noise": 0.002, "top-k": 0.1, "quantize-bits": 4}, 1),
        ({"epsilon": 1, "local-steps": 2}, 2),
        ({"local-steps": None, "local-epochs": 2, "batch-size": 30}, 20),
        ({"local-steps": None, "local-epochs": 2, "batch-size": 100, "epsilon": 1}, 6),
        ({"summed-clients": 8}, 1),
        ({"encoding": "target"}, 1),
        ({"loss": "mse"}, 1),
        ({"loss": "ordinal"}, 1),
    ],
)
def test_the_code_to_paste_runs(changes, batches):
    settings = AuditSettings.of({"site-rows": 300, "local-steps": 1}, changes)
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
    exec(client_code(settings, AuditSettings(), 3, 300, 1.0), names)
    used = names["optimizer"]
    assert type(used).__name__.lower() == settings.optimizer
    assert used.defaults["lr"] == settings.rate
    assert used.defaults.get("momentum", 0) == settings.momentum
    assert used.defaults["weight_decay"] == settings.weight_decay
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
    code = client_code(settings, AuditSettings(), 2, rows, 1.0).partition("import torch")[0]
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


@pytest.mark.parametrize(
    "changes",
    [
        {"noise": 0.02},
        {"noise": 0.02, "top-k": 0.1, "quantize-bits": 4},
        {"epsilon": 3, "delta": 1e-7, "clip-norm": 0.5},
        {"epsilon": 1, "noise": 0.01},
    ],
)
def test_the_code_and_the_node_config_are_one_protection(changes, monkeypatch):
    settings, pasted = AuditSettings.of(changes, {"site-rows": 300}), {}

    @contextmanager
    def dp_sgd(*_, batch_size, local_steps, rounds, **budget):
        pasted.update(budget)
        yield SimpleNamespace(batches=[])

    def mod(**keywords):
        pasted.update(keywords)

    monkeypatch.setattr(privacy, "dp_sgd", dp_sgd)
    monkeypatch.setattr(privacy, "PrivacyMod", mod)
    names = {"model": nn.Linear(1, 1), "context": None, "loss_function": nn.MSELoss()}
    names["dataset"] = TensorDataset(torch.ones(4, 1), torch.ones(4, 1))
    exec(client_code(settings, AuditSettings(), 2, 300, 0.0611), names)
    by_config = SitePrivacy.at(tomllib.loads(node_config(settings, 0.0611)), {})
    assert SitePrivacy.at({}, pasted) == by_config
    assert {name: by_config.to_dict()[name] for name in changes} == changes
    # The bound is rounded up, so it shortens no update that was audited.
    assert by_config.max_norm == (0.062 if "noise" in changes else None)
