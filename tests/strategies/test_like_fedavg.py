"""Generated projects, which must train with our strategies as they do with Flower's FedAvg."""

import copy
import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, Status
from flwr.common import ndarrays_to_parameters as to_parameters
from flwr.common import parameters_to_ndarrays as to_ndarrays
from flwr.server import SimpleClientManager
from flwr.server import strategy as older
from flwr.serverapp.strategy import FedAvg

from fedthorn.strategies import Defended, Legacy
from tests.flower_grid import LocalGrid
from tests.strategies.support import CLASSES, arrays_of, build, record

DTYPES = ["f2", "f4", "f4", "f8", ">f4", "g", "c8", "c16"]
SHAPES = [(), (1,), (5,), (3, 4), (2, 1, 3), (0, 2)]
STARTS = ["same", "more", "fewer", "none", "reshaped", "whole numbers", "other names", "unbounded"]
ROUNDS = 3
STEP = 0.05


@dataclass
class Project:
    """Clients that hold `shared` and move it, and a server that begins with `initial`."""

    shared: dict
    initial: dict
    counts: list
    fortran: bool

    def train(self, sent, client, round):
        rng, trained = np.random.default_rng([client, round]), {}
        for name, own in self.shared.items():
            fits = name in sent and sent[name].shape == own.shape and np.isfinite(sent[name]).all()
            array = sent[name].astype(own.dtype) if fits and name != "mask" else own
            if name.endswith("tracked"):
                array = np.array(4 * round)
            elif name != "mask":
                move = STEP * rng.uniform(0.5, 1.5, own.shape)
                array = array + (move * (1 + 1j) if own.dtype.kind == "c" else move)
            trained[name] = np.array(array, own.dtype, order="F" if self.fortran else "C")
        return trained

    def metrics(self, client):
        return {"loss": client / 7, "correct": client, "curve": [1.0, client / 3], "none": []}

    def client(self, message, context):
        client, round = context.node_config["partition-id"], message.content["config"]
        metrics = MetricRecord({"num-examples": self.counts[client], **self.metrics(client)})
        content = RecordDict({"results": metrics})
        if message.metadata.message_type == "train":
            sent = arrays_of(message.content["arrays"])
            content["model"] = record(self.train(sent, client, round["server-round"]))
        return Message(content, reply_to=message)

    def play(self, strategy):
        random.seed(0)  # Flower's sampling, which decides the order of the sum
        grid = LocalGrid(self.client, len(self.counts))
        return strategy.start(grid, record(self.initial), ROUNDS)

    def play_older(self, strategy):
        manager, ok = SimpleClientManager(), Status(Code.OK, "")
        clients = [SimpleNamespace(cid=str(n)) for n in range(len(self.counts))]
        for client in clients:
            manager.register(client)
        parameters = to_parameters(list(self.initial.values()))
        names = list(self.initial)
        for round in range(1, ROUNDS + 1):
            strategy.configure_fit(round, parameters, manager)
            sent = dict(zip(names, to_ndarrays(parameters), strict=True))
            trained = [list(self.train(sent, n, round).values()) for n in range(len(clients))]
            fits = [
                (clients[n], FitRes(ok, to_parameters(trained[n]), count, {}))
                for n, count in enumerate(self.counts)
            ]
            parameters, names = strategy.aggregate_fit(round, fits, [])[0], list(self.shared)
        tests = [(clients[n], EvaluateRes(ok, n / 7, c, {})) for n, c in enumerate(self.counts)]
        return to_ndarrays(parameters), strategy.aggregate_evaluate(ROUNDS, tests, [])[0]


def generate(seed, counters=True):
    rng = np.random.default_rng(seed)

    def array(shape, dtype):
        return np.array(rng.normal(size=shape), dtype)

    shared = {"body": array((4, 6), "f4")}
    for n in range(rng.integers(1, 5)):
        shared[f"layer{n}"] = array(SHAPES[rng.integers(len(SHAPES))], rng.choice(DTYPES))
    if counters and rng.random() < 0.5:
        shared |= {"bn.running_var": np.ones(3, "f4"), "bn.num_batches_tracked": np.array(0)}
    if rng.random() < 0.3:
        shared["mask"] = np.array([0, -np.inf], "f4")
    initial = {
        "same": shared,
        "more": {"personal": array(3, "f4"), **shared, "head": array((2, 2), "f8")},
        "fewer": {"body": shared["body"]},
        "none": {},
        "reshaped": shared | {"body": np.zeros(1, "f4")},
        "whole numbers": shared | {"body": np.zeros((4, 6), int)},
        "other names": {str(n): each for n, each in enumerate(shared.values())},
        "unbounded": shared | {"body": np.full((4, 6), np.inf, "f4")},
    }[STARTS[seed % len(STARTS)]]
    counts = rng.integers(1, 200, rng.integers(3, 8)).tolist()
    return Project(shared, initial, counts, fortran=rng.random() < 0.3)


def assert_near(ours, theirs, margin=0.0):
    assert len(ours) == len(theirs)
    for mine, flowers in zip(ours, theirs, strict=True):
        assert mine.shape == flowers.shape
        # Flower sums float16 in float16.
        rounding = 0.02 if flowers.itemsize == 2 else 1e-5
        np.testing.assert_allclose(mine, flowers, rtol=0, atol=margin + rounding)


@pytest.mark.parametrize("seed", range(40))
def test_without_a_defence_the_model_and_the_metrics_are_fedavgs(seed):
    project = generate(seed)
    ours, theirs = project.play(Defended("fedavg")), project.play(FedAvg())
    assert list(ours.arrays) == list(theirs.arrays)
    assert_near(ours.arrays.to_numpy_ndarrays(), theirs.arrays.to_numpy_ndarrays())
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp"):
        for name, value in getattr(theirs, kind)[ROUNDS].items():
            assert getattr(ours, kind)[ROUNDS][name] == pytest.approx(value)


@pytest.mark.parametrize("seed", range(100, 116))
def test_without_a_defence_legacy_is_the_older_fedavg(seed):
    project = generate(seed, counters=False)  # whose mean the older FedAvg rounds down to zero
    (ours, loss), (theirs, due) = map(
        project.play_older, (Legacy(Defended("fedavg")), older.FedAvg())
    )
    assert_near(ours, theirs)
    assert loss == pytest.approx(due)


OTHERS = [name for name in CLASSES if name not in ("Thorn", "FLTrust")]


@pytest.mark.parametrize(
    "name", ["Thorn", *(pytest.param(n, marks=pytest.mark.slow) for n in OTHERS)]
)
def test_every_strategy_trains_every_kind_of_project(name):
    first = 200 + len(STARTS) * CLASSES.index(name)
    for project in map(generate, range(first, first + len(STARTS))):
        strategy = build(name, fraction_evaluate=0)
        ours, theirs = project.play(strategy), project.play(FedAvg(fraction_evaluate=0))
        assert (strategy.dropped, strategy.outcome.failure) == ({}, "")
        assert list(ours.arrays) == list(theirs.arrays)
        # A rule may pick among the honest steps, or take none.
        margin = ROUNDS * 1.5 * STEP * math.sqrt(2)
        assert_near(ours.arrays.to_numpy_ndarrays(), theirs.arrays.to_numpy_ndarrays(), margin)


def poisoned(project, factor):
    """The project with a first client that scales all its weights."""
    project, train = copy.copy(project), project.train

    def scaled(sent, client, round):
        trained = train(sent, client, round)
        return trained | {"body": trained["body"] * np.float32(factor)} if client == 0 else trained

    project.train = scaled
    return project


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("factor", [-30, np.nan])
@pytest.mark.parametrize("seed", range(300, 308))
def test_watching_is_fedavg_bit_for_bit(seed, factor):
    project = poisoned(generate(seed), factor)
    strategy = build(CLASSES[seed % len(CLASSES)].replace("FLTrust", "Thorn"), enforce=False)
    ours, theirs = project.play(strategy), project.play(FedAvg())
    assert [(n, a.data) for n, a in ours.arrays.items() if a.dtype != "float128"] == [
        (n, a.data) for n, a in theirs.arrays.items() if a.dtype != "float128"
    ]  # whose padding bytes are arbitrary
    assert ours.evaluate_metrics_clientapp == theirs.evaluate_metrics_clientapp
    totals = {"num-flagged": len(strategy.flagged), "num-dropped": len(strategy.dropped)}
    assert dict(ours.train_metrics_clientapp[1]).keys() >= totals.keys()
    assert dict(ours.train_metrics_clientapp[3]) == {**theirs.train_metrics_clientapp[3], **totals}


@pytest.mark.parametrize("seed", range(400, 408))
def test_watching_through_legacy_is_the_older_fedavg_bit_for_bit(seed):
    project = poisoned(generate(seed), -30)
    strategy = Legacy(Defended("multi-krum", enforce=False))
    (ours, loss), (theirs, due) = map(project.play_older, (strategy, older.FedAvg()))
    for mine, flowers, kept in zip(
        ours, theirs, to_ndarrays(strategy.last_parameters), strict=True
    ):
        np.testing.assert_array_equal(mine, flowers, strict=True)
        np.testing.assert_array_equal(kept, flowers, strict=True)
    assert loss == due
    assert len(strategy.strategy.outcome.decisions) == len(project.counts)
