"""The clients of a run, built from its settings alone, so that every process builds the same."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedthorn.aggregation import Defense, Updates, build_defense
from fedthorn.attacks import Adversary, Scene
from fedthorn.catalog import MODELS, TASKS, Spec
from fedthorn.core.layout import Model
from fedthorn.core.seeds import derive, stream, torch_seeded
from fedthorn.errors import FedthornError, require
from fedthorn.federation.limits import bounded_network
from fedthorn.federation.scoring import SCORES, score_classes, score_values
from fedthorn.federation.sharing import share_out, with_test_rows
from fedthorn.settings.federation import RunSettings
from fedthorn.tasks import Recipe, Task
from fedthorn.tasks.feature_shift import FeatureShift
from fedthorn.training.functional.gradients import mean_gradient_updates
from fedthorn.training.job import Job, Trained
from fedthorn.training.recipe import ADAM_RATE, ALL_ROWS
from fedthorn.training.trainer import Trainer


class Federation:
    """A task shared out among clients, some of which an adversary controls.

    At a real site, `own` is the site's data, all of which its client trains on. `loaded` is
    the task that the settings name, from a caller that plays many runs and reads it once.
    """

    def __init__(
        self, settings: RunSettings, own: Task | None = None, *, loaded: Task | None = None
    ) -> None:
        self.device = pick_device(settings.device)
        self.adversary = build_adversary(settings)
        task = own or loaded or load_task(settings.task, settings.data_dir)
        self.task = with_test_rows(task, settings.test_rows)
        require(
            not (task.regression and self.adversary.plants_backdoor),
            f"a backdoor aims at a class, and {settings.task} has none",
        )
        self.recipe = _choose_recipe(settings, self.task)
        self.settings = _resolved(settings, self.task, self.recipe)
        if own is None:
            self.root, self.shards = share_out(self.task, settings)
        else:
            self.root = np.arange(len(own.train))
            self.shards = [self.root] * settings.clients
        self._indices: dict[int, Tensor] = {}
        self._shift = None
        if settings.feature_shift and own is None:
            like = self.task.prepare(self.task.train.x[:1].to(self.device))
            seed = derive(settings.seed, "feature-shift")
            self._shift = FeatureShift(settings.feature_shift, settings.clients, like, seed)

        network = self._build_network()
        self.initial_model = {
            name: array.to(self.device, copy=True) for name, array in network.state_dict().items()
        }
        self.trainer = Trainer(network, self.device, settings.precision)

    def sample(self, round: int) -> list[int]:
        rng = stream(self.settings.seed, "sample", round)
        chosen = rng.choice(self.settings.clients, self.settings.round_size, replace=False)
        return sorted(chosen.tolist())

    def train(self, round: int, clients: Sequence[int], model: Model) -> Updates:
        """The clients' updates, before the adversary rewrites its own."""
        jobs = [
            self.adversary.alter(
                client,
                self.job(round, client),
                round=round,
                task=self.task,
                model=model,
                trainer=self.trainer,
            )
            for client in clients
        ]
        values, buffers = self._train(model, jobs)
        scene = Scene(round, 0, self.task, model, self.trainer)
        for update, client in zip(values, clients, strict=True):
            if self.adversary.attacking(client, round):
                update.copy_(self.adversary.finish(client, update, self.job(round, client), scene))
        counts = [len(self.shards[client]) for client in clients]
        return Updates(values, model, clients=clients, counts=counts, buffers=buffers, round=round)

    def reply(self, updates: Updates, row: int) -> dict[str, Tensor]:
        """The arrays that the client with this update sends: its weights, or its gradient."""
        update = updates.values[row]
        buffers = {name: stack[row] for name, stack in updates.buffers.items()}
        if self.settings.sends == "weights":
            return updates.layout.add(updates.model, update) | buffers
        gradient = updates.layout.split(update / -self.learning_rate(updates.round))
        return {**updates.model, **gradient, **buffers}

    def learning_rate(self, round: int) -> float:
        return self.recipe.in_round(round).learning_rate

    def job(self, round: int, client: int) -> Job:
        """The training that the client is asked to do."""
        seed = derive(self.settings.seed, "batches", round, client)
        if client not in self._indices:  # kept, since each copy to a GPU waits for it
            self._indices[client] = torch.from_numpy(self.shards[client]).to(self.device)
        job = self._job(self._indices[client], round, seed)
        return replace(job, x=self._shift.at(client, job.x)) if self._shift else job

    def root_update(self, updates: Updates) -> Tensor:
        """The server's own update: as many steps on its root rows as a typical client takes."""
        typical = self.recipe.local_epochs * int(np.median([len(s) for s in self.shards]))
        root = torch.from_numpy(self.root).to(self.device)
        job = self._job(root, updates.round, derive(self.settings.seed, "root", updates.round))
        steps = max(1, typical / self.recipe.batch_size)
        epochs = max(1, round(steps / math.ceil(len(self.root) / self.recipe.batch_size)))
        job = replace(job, recipe=replace(job.recipe, local_epochs=epochs))
        model = {name: array.to(self.device) for name, array in updates.model.items()}
        return self._train(model, [job]).values[0].to(updates.device)

    def build_defense(self) -> Defense:
        return defense_of(self.settings, self.root_update)

    def evaluate(self, model: Model) -> dict[str, float | None]:
        """Each of `SCORES` on the test set, or None where it does not apply."""
        (x, y), triggered = self._tests
        score = score_values if self.task.regression else score_classes
        scores = dict.fromkeys(SCORES) | score(self.trainer.predict(model, x), y)
        if triggered is not None:
            stamped, wanted = triggered
            stamped = self.adversary.adapt(stamped, Scene(0, 0, self.task, model, self.trainer))
            scores["backdoor_success"] = self.trainer.accuracy(model, stamped, wanted)
        return scores

    @cached_property
    def _tests(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor] | None]:
        x = self.task.prepare(self.task.test.x.to(self.device))
        y = self.task.test.y.to(self.device)
        if self._shift:
            x = self._shift.at_each_in_turn(x)
        return (x, y), self.adversary.trigger(x, y)

    @cached_property
    def _examples(self) -> tuple[Tensor, Tensor]:
        return self.task.train.x.to(self.device), self.task.train.y.to(self.device)

    def _job(self, rows: Tensor, round: int, seed: int) -> Job:
        x, y = (each.index_select(0, rows) for each in self._examples)
        return Job(self.task.prepare(x), y, self.recipe.in_round(round), seed)

    def _train(self, model: Model, jobs: Sequence[Job]) -> Trained:
        if self.settings.sends == "weights":
            return self.trainer.train(model, jobs)
        return mean_gradient_updates(self.trainer, model, jobs)

    def _build_network(self) -> nn.Module:
        name = str(self.settings.model)
        with torch_seeded(derive(self.settings.seed, "model")), bounded_network(name, self.device):
            network = MODELS.build(name, shape=self.task.shape, classes=self.task.classes)
        require(isinstance(network, nn.Module), f"{name} must return a torch.nn.Module")
        require(list(network.parameters()), f"{name} has no parameters to train")
        try:
            with torch.no_grad():
                scores = network.eval()(self.task.prepare(self.task.train.x[:2]))
        except RuntimeError as error:
            raise FedthornError(f"{name} cannot take {self.settings.task}: {error}") from error
        require(
            isinstance(scores, Tensor) and scores.ndim == 2 and scores.size(1) >= self.task.classes,
            f"{name} must give one tensor, with a score for each of {self.task.classes} classes",
        )
        require(
            not self.task.regression or scores.size(1) == 1,
            f"{name} must have one output for regression, not {scores.size(1)}",
        )
        return network


def load_task(name: str, data_dir: Path | None) -> Task:
    task = TASKS.build(name, data_dir=data_dir)
    require(isinstance(task, Task), f"{name} must return a fedthorn.tasks.Task")
    return task


def defense_of(settings: RunSettings, server_update: Callable[[Updates], Tensor]) -> Defense:
    defense = build_defense(
        settings.defense,
        published=settings.published,
        assumed_malicious=settings.assumed_malicious,
        server_update=server_update,
    )
    defense.check(settings.round_size)
    return defense.seed(derive(settings.seed, "defense"))


def build_adversary(settings: RunSettings) -> Adversary:
    adversary = Adversary.named(settings.attack, settings.attackers, settings.knowledge)
    return adversary.seed(derive(settings.seed, "adversary"))


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if name != "cpu" else []
    present = ["cpu", *(["cuda"] if gpus else []), *gpus]
    require(name in present, f"there is no device {name!r} here, only {', '.join(present)}")
    try:  # A GPU is counted even if its driver is too old, or PyTorch has no kernels for it.
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise FedthornError(
            f"PyTorch {torch.__version__} cannot use {name} ({cause}): install a build that suits "
            "this GPU and its driver, or set device = cpu"
        ) from error
    return torch.device(name)


def _choose_recipe(settings: RunSettings, task: Task) -> Recipe:
    """The task's recipe for the model, fitted to the protocol, under the settings given."""
    default = next(iter(task.recipes))
    recipe = task.recipes.get(Spec.parse(settings.model or default).name, task.recipes[default])
    table = len(task.shape) == 1 and task.prepare(task.train.x[:1]).is_floating_point()
    # As the reconstruction attacks model a step, and for a table in the order that they assume.
    bare: dict[str, Any] = {
        "momentum": 0,
        "weight_decay": 0,
        "max_grad_norm": 0,
        "shuffle": not table,
    }
    if settings.sends == "gradient":
        require(table, f"sends = gradient needs a table such as adult, not {settings.task}")
        require(
            not settings.max_grad_norm, "sends = gradient cannot be combined with max-grad-norm"
        )
        recipe = replace(recipe, **bare, local_epochs=1, batch_size=ALL_ROWS)
    if settings.local_optimizer == "adam" and recipe.local_optimizer != "adam":
        recipe = replace(recipe, **bare, learning_rate=ADAM_RATE)
    if settings.topology == "ring":  # what a peer sees spans two laps, so they share one rate
        recipe = replace(recipe, lr_decay=1.0)
    if task.regression:
        recipe = replace(recipe, loss="mse")
    return recipe.with_settings(settings)


def _resolved(settings: RunSettings, task: Task, recipe: Recipe) -> RunSettings:
    """The settings with every default that depends on the task filled in."""
    model = settings.model or next(iter(task.recipes))
    filled = {k: v for k, v in asdict(recipe).items() if k in RunSettings.model_fields}
    sizes = {"per_round": settings.round_size, "malicious": len(settings.attackers)}
    return settings.model_copy(update={"model": model, **filled, **sizes})
