"""The deployed ServerApp and ClientApp, over a grid in this process."""

import json
import threading
from dataclasses import asdict

import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from safetensors.torch import load_file

from fedthorn.client_app.app import app as client_app
from fedthorn.client_app.site import order_in
from fedthorn.deployment.control import Node
from fedthorn.deployment.runs import SuperLink
from fedthorn.errors import FedthornError
from fedthorn.experiments import run
from fedthorn.federation import orders
from fedthorn.federation.orders import TrainInstruction
from fedthorn.runs import request
from fedthorn.runs.request import RunRequest
from fedthorn.server_app import deployed
from fedthorn.server_app.app import deployed_run
from tests.flower_grid import LocalGrid

NAMES = [f"site-{number}" for number in range(5)]
QUICK = {"rounds": 2, "local-epochs": 1, "batch-size": 256, "device": "cpu"}


class Fleet(LocalGrid):
    """Named nodes, whose ids and arrival follow no order that the server could rely on."""

    def __init__(self, client=client_app, ids=(50, 10, 40, 20, 30)):
        super().__init__(client, ids, node_config={"device": "cpu"})
        self.names = dict(zip(ids, NAMES, strict=True))
        self.offline = set()

    def get_nodes(self):
        connected = sorted(self.names.items())
        return [
            NodeInfo(node_id=id, name=name) for id, name in connected if name not in self.offline
        ]


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    for name in ("GATHERING_SECONDS", "GRACE_SECONDS", "POLL_SECONDS"):
        monkeypatch.setattr(deployed, name, 0.001)
    monkeypatch.setattr(deployed, "MOST_POLLS_PER_SECOND", 1000)


def play(grid, out, settings=None, private_seed=None, on_round=None):
    given = {**QUICK, "out": str(out), **(settings or {})}
    return deployed_run(grid, RunRequest(given, NAMES, private_seed)).play(on_round)


def sampled(folder):
    return [(row["round"], row["client"]) for row in folder.rows("clients")]


def dropped(folder):
    rows = [row for row in folder.rows("clients") if row["dropped"] == "1"]
    return [(int(row["round"]), int(row["client"])) for row in rows]


def same_model(one, other):
    ours, theirs = (load_file(each.path / "model.safetensors") for each in (one, other))
    return all(torch.allclose(ours[name], theirs[name], atol=1e-5) for name in ours)


def silent(*clients):
    def client(message, context):
        return None if order_in(message).client in clients else client_app(message, context)

    return client


def test_an_explicit_seed_gives_the_simulations_sampling_and_model(tmp_path):
    real = play(Fleet(), tmp_path / "real", {"seed": 4, "per-round": 3})
    simulated = run(QUICK, seed=4, clients=5, per_round=3, out=tmp_path / "simulated")
    assert sampled(real) == sampled(simulated)
    assert same_model(real, simulated)


def test_by_default_nodes_cannot_foresee_the_sampling_or_the_defence(tmp_path):
    runs = [
        deployed_run(Fleet(), RunRequest({"per-round": 2, "out": str(tmp_path / name)}, NAMES))
        for name in "ab"
    ]
    one, other = ([each.sample(round) for round in range(1, 30)] for each in runs)
    assert one != other
    one, other = (each.engine.server.defense.rng.random() for each in runs)
    assert one != other


def test_nodes_are_told_nothing_of_the_server(tmp_path):
    heard = []

    def listener(message, context):
        heard.append(json.dumps(asdict(order_in(message))))
        return client_app(message, context)

    settings = {"defense": "median", "record": str(tmp_path / "captures"), "rounds": 1}
    play(Fleet(listener), tmp_path / "run", settings, private_seed=987654321)
    assert len(heard) == 5
    for secret in (str(tmp_path), "median", "record", "987654321"):
        assert secret not in "".join(heard)


def test_a_resumed_run_keeps_its_private_seed_and_client_numbers(tmp_path):
    def crash(row):
        raise KeyboardInterrupt

    settings = {"per-round": 3, "rounds": 4}
    whole = play(Fleet(), tmp_path / "whole", settings, private_seed=11)
    with pytest.raises(KeyboardInterrupt):
        play(Fleet(), tmp_path / "cut", settings, private_seed=11, on_round=crash)
    again = RunRequest({"resume": True, "out": str(tmp_path / "cut")})
    resumed = deployed_run(Fleet(ids=(5, 4, 3, 2, 1)), again).play()
    assert resumed.rows("nodes") == whole.rows("nodes")
    assert sampled(resumed) == sampled(whole)
    assert same_model(resumed, whole)


def test_resuming_a_finished_run_changes_nothing(tmp_path):
    rows = play(Fleet(), tmp_path, {"rounds": 1}).rows("rounds")
    again = deployed_run(Fleet(), RunRequest({"resume": True, "out": str(tmp_path)})).play()
    assert again.rows("rounds") == rows


def test_a_silent_node_costs_the_deadline_only_once(tmp_path):
    grid = Fleet(silent(3))
    playing = deployed_run(grid, RunRequest({**QUICK, "round-timeout": 1, "out": tmp_path}, NAMES))

    def lengthen_deadline(row):
        engine = playing.engine
        engine.settings = engine.settings.model_copy(update={"round_timeout": 60})

    folder = playing.play(lengthen_deadline)
    assert dropped(folder) == [(1, 3), (2, 3)]
    assert [row["failure"] for row in folder.rows("rounds")] == ["", ""]
    assert float(folder.rows("rounds")[1]["seconds"]) < 60


def test_a_minority_cannot_move_the_model(tmp_path):
    folder = play(Fleet(silent(0, 1, 2)), tmp_path, {"rounds": 1, "round-timeout": 0.5})
    assert folder.rows("rounds")[0]["failure"].startswith("2 sound replies where 3 are needed")


def test_a_stuck_upload_or_corrupt_reply_costs_no_other_nodes_reply(tmp_path):
    over = threading.Event()

    class Faulty(Fleet):
        def pull_messages(self, message_ids):
            if "0" in message_ids:
                over.wait()
            if "1" in message_ids:
                raise ValueError("these bytes are no message")
            return super().pull_messages(message_ids)

    folder = play(Faulty(), tmp_path, {"rounds": 1, "round-timeout": 1})
    over.set()
    assert len(dropped(folder)) == 2
    assert folder.rows("rounds")[0]["failure"] == ""


def test_rounds_go_on_without_an_offline_node_and_stop_without_a_quorum(tmp_path):
    grid = Fleet()
    grid.offline = {"site-1"}

    def lose_two_more(row):
        assert row["failure"] == ""
        grid.offline |= {"site-2", "site-4"}

    with pytest.raises(FedthornError, match="bring back site-1, site-2, site-4, then resume"):
        play(grid, tmp_path, {"round-timeout": 1}, on_round=lose_two_more)


def test_the_server_cannot_turn_an_honest_site(tmp_path):
    told = play(Fleet(), tmp_path / "told", {"seed": 0, "attack": "label-flip", "malicious": 2})
    assert same_model(told, play(Fleet(), tmp_path / "honest", {"seed": 0}))

    order = TrainInstruction(json.dumps({"attack": "ipm"}), 1, 0, 5, "adversary", attack="ipm")
    content = RecordDict({orders.RECORD: ConfigRecord(asdict(order))})
    (reply,) = Fleet().send_and_receive([Message(content, 10, f"train.{orders.DEPOSIT}")])
    assert "deposits nothing" in reply.error.reason


@pytest.mark.parametrize("attack", ["lie(knowledge=full)", "ipm(rejoin=true)"])
def test_attacks_that_only_a_simulation_can_stage_are_refused(tmp_path, attack):
    with pytest.raises(FedthornError, match="real colluders cannot get"):
        play(Fleet(), tmp_path, {"attack": attack})


def test_a_ticket_serves_once(tmp_path, monkeypatch):
    monkeypatch.setenv(request.FOLDER_VARIABLE, str(tmp_path))
    name = RunRequest({"rounds": 2}, ["site-0"], 5).leave(tmp_path)
    assert RunRequest.take(name) == RunRequest({"rounds": 2}, ["site-0"], 5)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/ready").touch()
    monkeypatch.chdir(tmp_path)
    statuses = {"colluder-0": "offline", "site-0": "online", "site-1": "offline"}
    nodes = [Node(1, name, b"", status) for name, status in statuses.items()]
    monkeypatch.setattr(SuperLink, "nodes", lambda self: nodes)
    return SuperLink(tmp_path)


def test_colluders_that_are_down_take_part_only_if_an_attack_is_named(server):
    usual, attacked = server.prepare({}), server.prepare({"attack": "lie"})
    assert (usual.nodes, usual.settings["attack"]) == (["site-0", "site-1"], "none")
    assert (attacked.nodes[0], attacked.settings["malicious"]) == ("colluder-0", 1)
    assert "seed" not in usual.settings


@pytest.mark.parametrize(
    ("given", "names", "cause"),
    [
        ({"clients": "128"}, [], "make it 2"),
        ({}, ["site-9"], "no node is called 'site-9'"),
        ({"attack": "ipm"}, ["site-0"], "no node here would play ipm"),
        ({"defense": "medain"}, [], "did you mean"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_starts(server, given, names, cause):
    with pytest.raises(FedthornError, match=cause):
        server.prepare(given, names)
