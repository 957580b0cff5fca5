"""What the leakage commands share: a network for a table, its training, and an attack on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.catalog import MODELS, Spec
from fedthorn.catalog.registry import construct
from fedthorn.core.seeds import derive, stream, torch_seeded
from fedthorn.errors import require
from fedthorn.leakage import (
    LOSSES,
    Reconstruction,
    Score,
    TableEncoder,
    Training,
    client_update,
    reconstruct,
    score,
)

Integers = NDArray[np.int64]

CONTROL_ROWS = 2048
"""Each control is scored on about this many rows, in at least `FEWEST_DRAWS` batches."""
FEWEST_DRAWS, MOST_DRAWS = 3, 20
STRANGERS = 10_000
SCORES = ("cell_accuracy", "control_accuracy", "excess", "exact_rows", "control_rows")


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows of a table, their classes, and the encoder that a network sees them through."""

    features: pd.DataFrame
    labels: Integers
    encoder: TableEncoder

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, chosen: Integers) -> "Rows":
        return Rows(self.features.iloc[chosen], self.labels[chosen], self.encoder)

    @cached_property
    def inputs(self) -> Tensor:
        return self.encoder.encode(self.features)

    def split(self, count: int, random: np.random.Generator) -> tuple["Rows", "Rows"]:
        """A random batch, and a sample of the other rows to serve as its control."""
        order = random.permutation(len(self))
        return self.take(order[:count]), self.take(order[count : count + STRANGERS])


@dataclass(frozen=True, eq=False)
class Trial:
    """One attack on one update. An inconclusive one has no score."""

    batch: Rows
    found: Reconstruction
    score: Score | None

    def to_row(self) -> dict[str, Any]:
        """The trial's figures, with no cell of the table."""
        figures: list[float | None] = [None] * len(SCORES)
        if scored := self.score:
            attack, control = scored.attack, scored.control
            figures = [attack.cells, control.cells, scored.excess, attack.rows, control.rows]
        return {
            "rows": len(self.batch),
            **dict(zip(SCORES, figures, strict=True)),
            "certified_rows": float(self.found.certified.mean()),
            "method": self.found.method,
            "inconclusive": self.found.inconclusive,
        }


def build_network(
    model: str | Callable[..., nn.Module], inputs: int, classes: int, seed: int
) -> nn.Module:
    """A new network, from a name or a function that takes `inputs` (or `shape`) and `classes`."""
    offered = {"inputs": inputs, "shape": (inputs,), "classes": classes}
    with torch_seeded(seed):
        if isinstance(model, str):
            network = MODELS.build(model, **offered)
        else:
            network = construct(model, Spec("model(inputs, classes)"), **offered)
    require(isinstance(network, nn.Module), "the model must be a torch.nn.Module, or return one")
    return network.train()


def named_network(name: str) -> nn.Module | None:
    """The network that `name` stands for, unless it stands for a way to build one."""
    named = MODELS.load(Spec.parse(name).name)
    return named if isinstance(named, nn.Module) else None


def attack(
    model: nn.Module, batch: Rows, others: Rows, training: Training, seed: int, **attacker: Any
) -> Trial:
    """Train on `batch`, give `reconstruct` the update and `attacker`, and score what it finds."""
    update = client_update(model, batch.inputs, batch.labels, training, seed=derive(seed, "client"))
    found = reconstruct(
        model,
        update,
        batch.encoder,
        len(batch),
        training=training,
        seed=derive(seed, "attacker"),
        **attacker,
    )
    if found.inconclusive:
        return Trial(batch, found, None)
    draws = min(max(CONTROL_ROWS // len(batch), FEWEST_DRAWS), MOST_DRAWS)
    scored = score(found, batch.features, batch.encoder, others.features, draws=draws, seed=seed)
    return Trial(batch, found, scored)


def train(
    model: nn.Module, rows: Rows, training: Training, per_round: int, rounds: range, seed: int
) -> None:
    """Add to `model` each round's update, made from `per_round` random rows just as attacked."""
    step = -training.learning_rate if training.sends == "gradient" else 1.0
    for round in rounds:
        chosen = stream(seed, "rows", round).choice(len(rows), per_round, replace=False)
        inputs, labels = rows.inputs[torch.from_numpy(chosen)], rows.labels[chosen]
        update = client_update(model, inputs, labels, training, seed=derive(seed, "round", round))
        for name, change in update.items():
            model.get_parameter(name).detach().add_(change, alpha=step)


@torch.no_grad()
def predict(model: nn.Module, rows: Rows, training: Training) -> Integers | None:
    """The class with the least loss for each row, or None if training diverged."""
    inputs, was_training = rows.inputs.to(next(model.parameters())), model.training
    # Simulated clients leave normalisation statistics as they were.
    torch.optim.swa_utils.update_bn([inputs], model)
    outputs = model.eval()(inputs).reshape(len(inputs), -1)
    model.train(was_training)
    if not outputs.isfinite().all():
        return None
    loss = LOSSES[training.loss]
    targets = loss.targets(outputs.shape[1], training.classes).to(outputs)
    losses = torch.stack([loss.per_row(outputs, target.expand_as(outputs)) for target in targets])
    return losses.argmin(0).cpu().numpy()


def majority_rate(train: Integers, test: Integers) -> float:
    """The accuracy of always answering with the commonest class."""
    return float((test == np.bincount(train).argmax()).mean())
