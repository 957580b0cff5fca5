"""Local training against a plain PyTorch loop: a whole run on the CPU, and whole rounds on a GPU.

Inputs are random, in the shapes and numbers of the real datasets, so nothing is downloaded.

    python -m benchmarks.plain_loop [cpu] [dnn] [alexnet] [vgg11] [resnet18] [lstm]
"""

import copy
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from fedthorn.core.layout import Model
from fedthorn.federation.federation import Federation
from fedthorn.federation.local_engine import LocalEngine, run_locally
from fedthorn.settings.federation import RunSettings
from fedthorn.tasks import Examples, Recipe, Task
from fedthorn.tasks.datasets import cifar, fashion_mnist, harbox, shakespeare
from fedthorn.training.job import Job, Trained
from fedthorn.training.trainer import Trainer

RECIPES = {**fashion_mnist.RECIPES, **cifar.RECIPES, **harbox.RECIPES, **shakespeare.RECIPES}
DATASETS = {  # The shape of an input, the classes, and the training and test rows.
    "mlp": ((1, 28, 28), 10, 60_000, 10_000),
    "dnn": ((900,), 5, 27_300, 6_800),
    "alexnet": ((1, 28, 28), 10, 60_000, 10_000),
    "vgg11": ((3, 32, 32), 10, 50_000, 10_000),
    "resnet18": ((3, 32, 32), 100, 50_000, 10_000),
    "lstm": ((80,), 80, 731_000, 70_000),
}
GPU_TARGETS = {"dnn": 25, "alexnet": 25, "vgg11": 10, "resnet18": 2, "lstm": 2}
CPU_TARGET = 3
SHORT_ROUND = 5
"""A round that takes fewer seconds is timed three times."""


@cache
def random_task(model: str) -> Task:
    shape, classes, *sizes = DATASETS[model]
    generator = torch.Generator().manual_seed(0)
    symbols, prepare = (classes, Tensor.long) if model == "lstm" else (256, fashion_mnist.prepare)
    train, test = (
        Examples(
            torch.randint(symbols, (size, *shape), generator=generator, dtype=torch.uint8),
            torch.randint(classes, (size,), generator=generator),
        )
        for size in sizes
    )
    return Task(train, test, classes, {model: RECIPES[model]}, prepare)


def settings_for(model: str, **settings: object) -> RunSettings:
    return RunSettings(task=f"benchmarks.plain_loop:random_task(model={model})", **settings)


def fit_plainly(network: nn.Module, x: Tensor, y: Tensor, recipe: Recipe) -> None:
    """A careful hand-written loop: data already on the device, no DataLoader, no `.item()`."""
    optimizer = torch.optim.SGD(
        network.parameters(),
        recipe.learning_rate,
        recipe.momentum,
        weight_decay=recipe.weight_decay,
    )
    network.train()
    for _ in range(recipe.local_epochs):
        for rows in torch.randperm(len(y), device=y.device).split(recipe.batch_size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
            nn.utils.clip_grad_norm_(network.parameters(), recipe.max_grad_norm)
            optimizer.step()


class PlainTrainer(Trainer):
    """The plain loop in the engine's place, so that both sides share one attack and defence."""

    def train(self, model: Model, jobs: Sequence[Job]) -> Trained:
        trained = Trained.empty(len(jobs), self.layout, model, self.device)
        for row, job in enumerate(jobs):
            self.network.load_state_dict(model)
            fit_plainly(self.network, job.x, job.y, job.recipe)
            state = self.network.state_dict()
            self.layout.subtract(state, model, out=trained.values[row])
            for name, stack in trained.buffers.items():
                stack[row] = state[name]
        return trained


def run_plainly(settings: RunSettings) -> None:
    """FedAvg over the same clients, tested after every round. It records nothing."""
    federation = Federation(settings)
    task, recipe, network = federation.task, federation.recipe, federation.trainer.network
    shards = [(task.prepare(task.train.x[rows]), task.train.y[rows]) for rows in federation.shards]
    test_x, model = task.prepare(task.test.x), federation.initial_model
    for round in range(1, settings.rounds + 1):
        chosen = [shards[client] for client in federation.sample(round)]
        total = sum(len(y) for _, y in chosen)
        mean = {name: torch.zeros_like(array) for name, array in model.items()}
        for x, y in chosen:
            network.load_state_dict(model)
            fit_plainly(network, x, y, recipe)
            for name, array in network.state_dict().items():
                mean[name].add_(array, alpha=len(y) / total)
        model = mean
        recipe = replace(recipe, learning_rate=recipe.learning_rate * recipe.lr_decay)
        network.load_state_dict(model)
        with torch.no_grad():
            (network.eval()(test_x).argmax(1) == task.test.y).float().mean().item()


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def cpu_run(rounds: int = 60) -> None:
    settings = settings_for("mlp", defense="fedavg", device="cpu", rounds=rounds)
    run_plainly(settings.model_copy(update={"rounds": 1}))  # Leaves imports out of both timings.
    with tempfile.TemporaryDirectory() as folder:
        ours = seconds(partial(run_locally, settings.model_copy(update={"out": Path(folder)})))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    plain = seconds(partial(run_plainly, settings))
    work = f"mlp, {rounds} rounds, {torch.get_num_threads()} CPU threads"
    print(_line(work, plain, ours, CPU_TARGET, peak), flush=True)


def gpu_round(model: str) -> None:
    """Sampling, training, Min-Max, FedRoLA-PCSI and the test, once both sides are warm."""
    settings = settings_for(model, attack="min-max", device="cuda")
    federation = Federation(settings)
    engine, start = LocalEngine(federation), federation.initial_model
    plain_trainer = PlainTrainer(copy.deepcopy(federation.trainer.network), federation.device)

    def play() -> None:
        outcome = engine.play(1, federation.sample(1), start)
        federation.evaluate(outcome.model)  # Reading the accuracy waits for the device.

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    first = seconds(play)
    ours = statistics.median(seconds(play) for _ in range(3 if first < SHORT_ROUND else 1))
    peak = torch.cuda.max_memory_reserved() / 2**30

    federation.trainer = plain_trainer
    plain_trainer.train(start, [_each_shape(federation.job(1, c)) for c in federation.sample(1)])
    federation.evaluate(start)
    line = _line(f"{model}, one round on a GPU", seconds(play), ours, GPU_TARGETS[model], peak)
    print(f"{line}, first round {first:.1f} s", flush=True)


def _each_shape(job: Job) -> Job:
    """A full batch and the job's short one, since cuDNN plans anew for each shape it meets."""
    rows = job.recipe.batch_size + len(job.y) % job.recipe.batch_size
    return replace(job, x=job.x[:rows], y=job.y[:rows], recipe=replace(job.recipe, local_epochs=1))


def _line(work: str, plain: float, ours: float, target: int, peak: float) -> str:
    ratio = f"{plain / ours:.1f}x (target {target}x)"
    return f"{work}: plain {plain:.2f} s, fedthorn {ours:.3f} s, {ratio}, peak {peak:.1f} GiB"


def main(names: Sequence[str] = ()) -> None:
    for name in names or ["cpu", *GPU_TARGETS]:
        if name == "cpu":
            cpu_run()
        elif torch.cuda.is_available():
            gpu_round(name)
        else:
            print(f"{name}: not measured, as there is no GPU")


if __name__ == "__main__":
    main(sys.argv[1:])
