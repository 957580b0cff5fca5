"""The models are the paper's, and every task can be learnt."""

import textwrap
from dataclasses import replace

import pytest
import torch

from fedthorn.catalog import MODELS, TASKS
from fedthorn.core.seeds import torch_seeded
from fedthorn.errors import FedthornError
from fedthorn.federation.local_engine import run_locally
from fedthorn.settings.federation import RunSettings
from fedthorn.training.job import Job
from fedthorn.training.trainer import Trainer


@pytest.mark.parametrize(
    ("name", "shape", "classes", "parameters", "tensors"),
    [
        ("alexnet", (1, 28, 28), 10, 2_504_906, 16),
        ("vgg11", (3, 32, 32), 10, 9_750_922, 22),
        ("resnet18", (3, 32, 32), 100, 11_220_132, 62),
        ("lstm", (80,), 80, 3_739_728, 11),
        ("dnn", (900,), 5, 1_628_805, 12),
    ],
)
def test_models_have_the_papers_sizes(name, shape, classes, parameters, tensors):
    network = MODELS.build(name, shape=shape, classes=classes)
    sizes = [weight.numel() for weight in network.parameters()]
    assert (sum(sizes), len(sizes)) == (parameters, tensors)
    x = torch.zeros(2, *shape, dtype=torch.long if name == "lstm" else torch.float32)
    assert network(x).shape == (2, classes)


@pytest.mark.parametrize("model", ["vgg11", "mlp(hidden=0)", "mlp(hidden=wide)", "lstm(hidden=0)"])
def test_impossible_models_are_refused(model):
    with pytest.raises(FedthornError):
        MODELS.build(model, shape=(900,), classes=5)


def final_accuracy(out, **settings):
    rounds = []
    run_locally(RunSettings(out=out / "run", defense="fedavg", **settings), rounds.append)
    return rounds[-1]["accuracy"]


def test_a_users_own_task_and_model(tmp_path, monkeypatch):
    source = """
        import torch
        from fedthorn.tasks import Examples, Task

        def signs(rows: int = 10):
            x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))
            y = (x[:, 0] > 0).long()
            return Task(Examples(x[100:], y[100:]), Examples(x[:100], y[:100]), classes=2)

        def linear(shape, classes):
            return torch.nn.Linear(shape[0], classes)
    """
    (tmp_path / "own_parts.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    names = {"task": "own_parts:signs(rows=900)", "model": "own_parts:linear"}
    assert final_accuracy(tmp_path, clients=4, rounds=8, **names) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "rounds", "least"), [("hapt", 30, 0.85), ("fashion-mnist", 10, 0.6)]
)
def test_a_federation_learns_real_data(task, rounds, least, data_dir, tmp_path):
    assert (
        final_accuracy(tmp_path, task=task, model="mlp", rounds=rounds, data_dir=data_dir) > least
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "rows", "changes", "least"),
    [  # Chance is 10%, 10%, 1%, 19% (always a space) and 18%.
        ("fashion-mnist", "alexnet", 8000, {"learning_rate": 0.03}, 0.2),
        ("cifar10", "vgg11", 2400, {}, 0.15),
        ("cifar100", "resnet18", 1600, {"batch_size": 32}, 0.02),
        ("shakespeare", "lstm(embedding=32, hidden=64)", 16_000, {"learning_rate": 1.0}, 0.23),
        ("hapt", "dnn", 7400, {}, 0.6),
    ],
)
def test_one_client_learns_real_data(name, model, rows, changes, least, data_dir):
    task = TASKS.build(name, data_dir=data_dir)
    with torch_seeded(0):
        network = MODELS.build(model, shape=task.shape, classes=task.classes)
        train, test = torch.randperm(len(task.train))[:rows], torch.randperm(len(task.test))[:1000]
    start = {key: array.clone() for key, array in network.state_dict().items()}
    recipe = replace(next(iter(task.recipes.values())), local_epochs=1, **changes)
    trainer = Trainer(network, torch.device("cpu"))
    job = Job(task.prepare(task.train.x[train]), task.train.y[train], recipe, seed=0)
    values, buffers = trainer.train(start, [job])
    trained = trainer.layout.add(start, values[0]) | {k: v[0] for k, v in buffers.items()}
    accuracy = trainer.accuracy(trained, task.prepare(task.test.x[test]), task.test.y[test])
    assert accuracy > least
