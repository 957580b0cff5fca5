"""The benchmarks' run as Flower's PyTorch quickstart would write it, with its data in memory.

It is given every ordinary advantage: the data is prepared once per worker and not per message,
there is one worker per core, and clients are not asked to evaluate.
"""

import json
import os
import time
from functools import cache
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.plain_loop import settings_for
from fedthorn.federation.federation import Federation
from fedthorn.tasks.models import mlp

SETTINGS = settings_for("mlp", device="cpu")
TEST_BATCH = 128

client_app = ClientApp()


@cache
def federation() -> Federation:
    """Only the source of the same examples, shares and recipe as fedthorn's side has."""
    return Federation(SETTINGS)


@cache
def load_data(partition: int | None) -> TensorDataset:
    """One client's examples, or the server's test set."""
    task = federation().task
    if partition is None:
        return TensorDataset(task.prepare(task.test.x), task.test.y)
    rows = federation().shards[partition]
    return TensorDataset(task.prepare(task.train.x[rows]), task.train.y[rows])


def new_model() -> nn.Module:
    return mlp(federation().task.shape, federation().task.classes)


@client_app.train()
def train(message: Message, context: Context) -> Message:
    recipe, config = federation().recipe, message.content["config"]
    model = new_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    data = load_data(context.node_config["partition-id"])
    loader = DataLoader(data, recipe.batch_size, shuffle=True)
    rate = config["lr"] * recipe.lr_decay ** (config["server-round"] - 1)
    optimizer = torch.optim.SGD(
        model.parameters(), rate, recipe.momentum, weight_decay=recipe.weight_decay
    )
    total = 0.0
    for _ in range(recipe.local_epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm)
            optimizer.step()
            total += loss.item()
    metrics = MetricRecord({"train_loss": total / len(loader), "num-examples": len(data)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@torch.no_grad()
def accuracy(arrays: ArrayRecord) -> float:
    model, data = new_model(), load_data(None)
    model.load_state_dict(arrays.to_torch_state_dict())
    right = sum((model(x).argmax(1) == y).sum().item() for x, y in DataLoader(data, TEST_BATCH))
    return right / len(data)


def simulate(rounds: int, times: Path) -> None:
    """Play the run, and write the moment at which each round ended to `times`."""
    server_app, moments = ServerApp(), []

    def evaluate(round: int, arrays: ArrayRecord) -> MetricRecord:
        metrics = MetricRecord({"accuracy": accuracy(arrays)})
        moments.append(time.perf_counter())
        return metrics

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        strategy = FedAvg(
            fraction_train=SETTINGS.round_size / SETTINGS.clients,
            fraction_evaluate=0.0,
            min_train_nodes=SETTINGS.round_size,
            min_available_nodes=SETTINGS.clients,
        )
        config = ConfigRecord({"lr": federation().recipe.learning_rate})
        arrays = ArrayRecord(new_model().state_dict())
        result = strategy.start(grid, arrays, rounds, train_config=config, evaluate_fn=evaluate)
        assert len(result.train_metrics_clientapp) == rounds, "some rounds had no reply"
        times.write_text(json.dumps(moments))

    backend = {
        "init_args": {"address": "local", "num_cpus": os.cpu_count()},
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
    }
    run_simulation(server_app, client_app, SETTINGS.clients, backend_config=backend)
