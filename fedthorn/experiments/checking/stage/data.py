"""Attacks on a client's data, through the batches that it passes to `poisonable`."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
import torch
from flwr.app import Message
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedthorn.attacks import Adversary, Attack
from fedthorn.attacks.backdoor.base import TriggerAttack
from fedthorn.client_app.data_hook import Handler, handled_by
from fedthorn.core.seeds import derive
from fedthorn.errors import FedthornError, require
from fedthorn.experiments.checking.stage.apps import Nodes
from fedthorn.experiments.checking.stage.stops import NotTried, describe
from fedthorn.tasks.task import Examples, Task
from fedthorn.training.job import Job
from fedthorn.training.recipe import Recipe
from fedthorn.training.trainer import Trainer

HOOK = "fedthorn.client_app.data_hook.poisonable"
NO_HOOK = f"the ClientApp does not pass each training batch through {HOOK}"
NO_EVALUATION_HOOK = f"the ClientApp's evaluation does not pass its batches through {HOOK}"
STEERS_TRAINING = "it steers training itself, and the hook reaches only the data"
OWN_TEST = "it picks its own test rows, and the hook can only stamp a whole batch"
SAMPLE_BATCHES, SAMPLE_ROWS = 64, 64


class Survey:
    """Watches the baseline's training batches, to learn what the data is like."""

    def __init__(self) -> None:
        self.batches = 0
        self.obstacle = ""
        self._sample: list[tuple[Tensor, Tensor]] = []
        self._last_class = 0

    def __call__(self, inputs: Any, labels: Any) -> tuple[Any, Any]:
        self.batches += 1
        try:
            x, y = _tensors(inputs, labels)
        except FedthornError as error:
            self.obstacle = str(error)
            return inputs, labels
        self._last_class = max(self._last_class, int(y.max()))
        alike = not self._sample or x.shape[1:] == self._sample[0][0].shape[1:]
        if self.batches == 1 and alike and len(self._sample) < SAMPLE_BATCHES:
            stride = -(len(y) // -SAMPLE_ROWS)
            self._sample.append((x[::stride].cpu().clone(), y[::stride].cpu().clone()))
        return inputs, labels

    def end_call(self) -> None:
        """A call that skips the hook has cached its data, and would pass poison on to others."""
        if not self.batches:
            self.obstacle = self.obstacle or NO_HOOK
        self.batches = 0

    def save(self, path: Path) -> None:
        require(not self.obstacle, self.obstacle)
        x, y = map(torch.cat, zip(*self._sample, strict=True))
        save_file(
            {"x": x.contiguous(), "y": y, "classes": torch.tensor(self._last_class + 1)}, path
        )


class DataAttack:
    """Handlers for the hook, from an adversary and the sample that a `Survey` saved."""

    def __init__(self, adversary: Adversary, sample: Path, seed: int) -> None:
        self.adversary, self.seed = adversary, seed
        saved = load_file(sample)
        examples = Examples(saved["x"], saved["y"])
        self.task = Task(examples, examples, int(saved["classes"]), prepare=torch.clone)
        attacks = [coalition.attack for coalition in adversary.coalitions]
        for kind in (type(attack) for attack in attacks):
            require(kind.finish is Attack.finish, STEERS_TRAINING)
            require(kind.trigger in (Attack.trigger, TriggerAttack.trigger), OWN_TEST)
        triggered = adversary.trigger(examples.x, examples.y)
        self.target = int(triggered[1][0]) if triggered else None
        for attack in attacks:
            if isinstance(attack, TriggerAttack) and attack.target is None:
                attack.target = self.target  # or each batch would choose its own

    def poisoner(self, node: int, round: int) -> Handler:
        batches = count()

        def poison(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            job = Job(x, y, Recipe(), derive(self.seed, "batch", node, round, next(batches)))
            trainer = cast(Trainer, _NoTrainer())
            altered = self.adversary.alter(
                node, job, round=round, task=self.task, model={}, trainer=trainer
            )
            same_training = altered.recipe == job.recipe and altered.frozen is None
            require(same_training, STEERS_TRAINING)
            return altered.x, altered.y

        return _handler(poison)

    def evaluate_triggered(self, nodes: Nodes, evaluation: Sequence[Message]) -> list[Message]:
        """Repeat an evaluation, with the trigger on every row and the target for its label."""
        stamped = []

        def stamp(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            assert self.target is not None
            stamped.append(len(y))
            another_class = torch.full_like(y, (self.target + 1) % self.task.classes)
            return self.adversary.trigger(x, another_class) or (x, y)

        try:
            with handled_by(_handler(stamp)):
                replies = [nodes.call(message) for message in evaluation]
        except Exception as error:
            cause = describe(error, nodes.home)
            raise NotTried(f"evaluation fails on rows that all have one label: {cause}") from None
        if not stamped:
            raise NotTried(NO_EVALUATION_HOOK)
        return replies


class _NoTrainer:
    def __getattr__(self, name: str) -> NoReturn:
        raise FedthornError(STEERS_TRAINING)


def _handler(change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Handler:
    def handle(inputs: Any, labels: Any) -> tuple[Any, Any]:
        try:
            x, y = change(*_tensors(inputs, labels))
        except FedthornError as error:
            raise NotTried(str(error)) from None
        return _like(x, inputs), _like(y.reshape(-1, *labels.shape[1:]), labels)

    return handle


def _tensors(inputs: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """A batch with its labels as a vector of class numbers."""
    for each in (inputs, labels):
        numeric = isinstance(each, np.ndarray) and each.dtype.kind in "biuf"
        require(numeric or isinstance(each, Tensor), "the hook takes tensors or arrays of numbers")
    x, y = (
        each.detach() if isinstance(each, Tensor) else torch.tensor(each.copy())
        for each in (inputs, labels)
    )
    require(
        x.ndim > 1 and 0 < len(x) == y.numel() and bool((y == y.long()).all()) and y.min() >= 0,
        "the hook takes a batch of rows, with one class number from 0 for each",
    )
    return x, y.flatten().long()


def _like(values: Tensor, original: Any) -> Any:
    if isinstance(original, Tensor):
        return values.to(original)
    return values.numpy().astype(original.dtype)
