import itertools
import sys
import textwrap
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from fedthorn import experiments
from fedthorn.experiments.checking import workers
from fedthorn.experiments.checking.stage.apps import modules_from
from fedthorn.experiments.checking.stage.performance import Performance
from fedthorn.experiments.checking.stage.staging import Stage

MANIFEST = """
[tool.flwr.app.components]
serverapp = "toy:server"
clientapp = "toy:client"

[tool.flwr.app.config]
rounds = 3
"""
TOY = '''
"""Every node moves each weight halfway to 1, so that after t rounds the error is 2^-t."""
import os, pathlib, time
import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import *
from fedthorn.client_app.data_hook import poisonable

server, client = ServerApp(), ClientApp()

def strategy():
    return FedAvg()

def step(weights, round, context):
    return (weights + 1) / 2

def measure(weights):
    return {"error": float(np.abs(weights - 1).mean())}

def serve(grid, context):
    strategy().start(grid, ArrayRecord([np.zeros(4)]), context.run_config["rounds"])

@server.main()
def main(grid, context):
    serve(grid, context)

@client.train()
def train(message, context):
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([step(weights, message.content["config"]["server-round"], context)])
    content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": 10})}
    return Message(RecordDict(content), reply_to=message)

@client.evaluate()
def evaluate(message, context):
    metrics = {**measure(*message.content["arrays"].to_numpy_ndarrays()), "num-examples": 10}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
'''


@pytest.fixture
def toy(tmp_path):
    """Writes the toy project, with `changes` after its code."""

    def write(changes="", manifest=""):
        folder = tmp_path / "toy"
        folder.mkdir(exist_ok=True)
        (folder / "pyproject.toml").write_text(MANIFEST + manifest)
        (folder / "toy.py").write_text(TOY + textwrap.dedent(changes))
        return folder

    return write


@pytest.fixture
def check(tmp_path, monkeypatch):
    """`check` with this process for its worker, which spares each test the loading of PyTorch."""
    serials = itertools.count()

    @contextmanager
    def here(settings):
        (scratch := tmp_path / f"scratch-{next(serials)}").mkdir()
        with pytest.MonkeyPatch.context() as undone:
            undone.chdir(scratch)
            undone.setattr(sys, "path", list(sys.path))
            stage = Stage(settings, scratch)
            try:
                yield SimpleNamespace(
                    perform=lambda plays, _=None: (Performance(stage, p).run() for p in plays)
                )
            finally:
                for name in modules_from(scratch):
                    del sys.modules[name]

    def run(project, **settings):
        settings = {"out": tmp_path / f"out-{next(serials)}", **settings}
        folder = experiments.check(project, **settings)
        folder.found = {(f["defense"], f["attack"]): f for f in folder.summary["findings"]}
        return folder

    monkeypatch.setattr(workers, "started", here)
    return run
