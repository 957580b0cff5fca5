"""A run's settings, played through our ServerApp's strategy and ClientApp without Ray."""

import pytest
import torch
from flwr.app import Message
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from fedthorn.client_app.app import app
from fedthorn.errors import FedthornError
from fedthorn.federation.federation import Federation
from fedthorn.federation.local_engine import run_locally
from fedthorn.federation.rounds import Run
from fedthorn.runs.recording import Recording
from fedthorn.server_app.engine import FlowerEngine, answer_in
from fedthorn.settings.federation import RunSettings
from fedthorn.strategies.replies import records
from tests.flower_grid import LocalGrid
from tests.strategies import patients

SMALL = {
    "task": "tests.strategies.patients:task",
    "model": "tests.strategies.patients:Net",
    "clients": 4,
    "client-rows": 8,
    "rounds": 3,
    "device": "cpu",
}
PROTOCOLS = {
    "FedAvg": {"batch-size": 4},
    "FedSGD": {"sends": "gradient"},
    "mean gradient": {"sends": "gradient", "batch-size": 4, "local-epochs": 2},
    "ring": {"topology": "ring"},
}


class InProcess(FlowerEngine):
    def __init__(self, federation):
        super().__init__(federation)
        self.grid = LocalGrid(app, range(federation.settings.clients))

    def ask(self, messages):
        sent = [Message(self.with_order(c, m.content), c, "train") for c, m in messages.items()]
        return {r.metadata.src_node_id: answer_in(r) for r in self.grid.send_and_receive(sent)}


def run_on_flower(settings, on_round=None):
    federation = Federation(settings)
    return Run(federation, InProcess(federation)).play(on_round)


def play(engine, folder, *settings, on_round=None, **more):
    played = engine(RunSettings.of(SMALL, *settings, more, {"out": folder}), on_round)
    return load_file(played.path / "model.safetensors")


def contents(path):
    captures = list(Recording(path).captures())
    who = [(each.round, each.clients, each.counts) for each in captures]
    return who, [(each.sent, each.returned) for each in captures]


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_the_engines_agree_and_recording_changes_nothing(protocol, tmp_path):
    models = {}
    for name, engine in {"local": run_locally, "flower": run_on_flower}.items():
        models[name] = play(engine, tmp_path / f"{name}-run", protocol, record=tmp_path / name)
        unrecorded = play(engine, tmp_path / f"{name}-plain", protocol)
        torch.testing.assert_close(models[name], unrecorded, rtol=0, atol=0)
    torch.testing.assert_close(models["local"], models["flower"], rtol=0, atol=1e-5)
    local, flower = contents(tmp_path / "local"), contents(tmp_path / "flower")
    assert local[0] == flower[0] != []
    torch.testing.assert_close(local[1], flower[1], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "optimizer", "batch", "epochs"),
    [
        ({}, torch.optim.SGD, 8, 1),
        ({"batch-size": 4, "local-epochs": 2}, torch.optim.SGD, 4, 2),
        ({"batch-size": 2, "local-epochs": 2, "local-optimizer": "adam"}, torch.optim.Adam, 2, 2),
    ],
)
def test_a_client_sends_the_mean_of_its_gradients(settings, optimizer, batch, epochs, tmp_path):
    given = {"sends": "gradient", "learning-rate": 0.01, "rounds": 1, **settings}
    play(run_on_flower, tmp_path / "run", given, record=tmp_path / "captures", record_clients=2)
    (capture,) = Recording(tmp_path / "captures").captures()

    net, gradients = patients.Net(), []
    net.load_state_dict(capture.sent)
    stepper = optimizer(net.parameters(), lr=0.01)
    own = torch.from_numpy(Federation(RunSettings.of(SMALL)).shards[2])
    for rows in own.split(batch) * epochs:
        stepper.zero_grad()
        cross_entropy(net(patients.INPUTS[rows]), patients.LABELS[rows]).backward()
        gradients.append({name: each.grad.clone() for name, each in net.named_parameters()})
        stepper.step()
    mean = {name: torch.stack([g[name] for g in gradients]).mean(0) for name in gradients[0]}
    torch.testing.assert_close(capture.returned, mean, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("engine", [run_locally, run_on_flower])
@pytest.mark.parametrize("protocol", ["FedAvg", "ring"])
def test_a_resumed_run_completes_its_recording(protocol, engine, tmp_path):
    def interrupt(row):
        if row["round"] == 2:
            raise KeyboardInterrupt

    settings, cut = PROTOCOLS[protocol], {"record": tmp_path / "cut"}
    whole = play(engine, tmp_path / "a", settings, record=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        play(engine, tmp_path / "b", settings, cut, on_round=interrupt)
    resumed = play(engine, tmp_path / "b", settings, cut, resume=True)

    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    found, expected = contents(tmp_path / "cut"), contents(tmp_path / "whole")
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("own", "ours"),
    [
        ("flwr.serverapp.strategy:FedAvg", "fedavg"),
        ("flwr.serverapp.strategy:FedTrimmedAvg(beta=0.25)", "trimmed-mean"),
        ("fedthorn.strategies:FedRoLA(index=lasi)", "fedrola-lasi"),
    ],
)
def test_a_flower_strategy_can_be_the_defence(own, ours, tmp_path):
    named = play(run_on_flower, tmp_path / "own", defense=own)
    built_in = play(run_locally, tmp_path / "ours", defense=ours)
    torch.testing.assert_close(named, built_in, rtol=0, atol=1e-5)


class Diverging(FedAvg):
    def aggregate_train(self, server_round, replies):
        model = records.to_model(super().aggregate_train(server_round, replies)[0])
        return records.to_record({name: array / 0 for name, array in model.items()}), None


class Patient(FedAvg):
    def __init__(self):
        super().__init__(min_available_nodes=10)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"defense": "tests.server_app.test_server:Diverging"}, "cannot be trained because"),
        ({"defense": "tests.server_app.test_server:Patient"}, "would wait for ever"),
        ({"defense": "flwr.server.strategy:FedAvg"}, "the older flwr.server.strategy"),
        ({"defense": "arc+flwr.serverapp.strategy:FedAvg"}, "leave out stages"),
        ({"topology": "ring", "defense": "median"}, "leave out defense"),
        ({"topology": "ring", "attack": "lie"}, "leave out attack"),
        ({"topology": "ring", "record": "c", "curious-peer": 4}, "no curious-peer 4"),
        ({"sends": "gradient", "attack": "lie"}, "attacks need clients that send weights"),
        ({"sends": "gradient", "task": "digits", "model": "mlp"}, "needs a table"),
        ({"record-rounds": 2}, "needs record"),
        ({"record": "c", "record-rounds": [4, 5]}, "none of 1 to 3"),
        ({"record": "c", "record-clients": "one"}, "list numbers and ranges"),
        ({"record": "run"}, "must differ"),
    ],
)
def test_what_cannot_work_gets_one_clear_line(settings, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FedthornError, match=cause):
        play(run_on_flower, tmp_path / "run", settings)


def test_a_strategy_without_saved_state_is_not_resumed(tmp_path):
    def interrupt(row):
        raise KeyboardInterrupt

    settings = {"defense": "flwr.serverapp.strategy:FedAvgM"}
    with pytest.raises(KeyboardInterrupt):
        play(run_on_flower, tmp_path, settings, on_round=interrupt)
    with pytest.raises(FedthornError, match="has no state_dict"):
        play(run_on_flower, tmp_path, settings, resume=True)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["adult", "german", "lsac"])
def test_a_table_is_learnt_beyond_its_commonest_class(task, data_dir, tmp_path):
    settings = RunSettings(task=task, defense="fedavg", data_dir=data_dir, out=tmp_path)
    labels = Federation(settings).task.test.y
    assert run_locally(settings).summary["settled_accuracy"] > labels.bincount().max() / len(labels)
