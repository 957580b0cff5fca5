"""What the leakage commands share: a network for a table, its training, and an attack on it."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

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
from fedthorn.leakage.embeddings import Embedded, has_embeddings, level_counts, one_hot
from fedthorn.tables import Table

Integers = NDArray[np.int64]

CONTROL_ROWS = 2048
"""Each control is scored on about this many rows, in at least `FEWEST_DRAWS` batches."""
FEWEST_DRAWS, MOST_DRAWS = 3, 20
STRANGERS = 10_000
SCORES = ("cell_accuracy", "control_accuracy", "excess", "exact_rows", "control_rows")


@dataclass(frozen=True, eq=False)
class Trial:
    """One attack on one update. An inconclusive one has no score."""

    batch: Table
    found: Reconstruction
    score: Score | None

    def to_row(self) -> dict[str, Any]:
        """The trial's figures, with no cell of the table."""
        figures: list[float | None] = [None] * len(SCORES)
        if marks := self.score:
            attack, control = marks.attack, marks.control
            figures = [attack.cells, control.cells, marks.excess, attack.rows, control.rows]
        return {
            "rows": len(self.batch),
            **dict(zip(SCORES, figures, strict=True)),
            "certified_rows": int(self.found.certified.sum()) / len(self.batch),
            "method": self.found.method,
            "inconclusive": self.found.inconclusive,
        }


def build_network(
    model: str | Callable[..., nn.Module], inputs: int, classes: int, seed: int, **offered: Any
) -> nn.Module:
    """A new network, from a name or a function that takes `inputs` (or `shape`) and `classes`."""
    offered |= {"inputs": inputs, "shape": (inputs,), "classes": classes}
    with torch_seeded(seed):
        if isinstance(model, str):
            network = MODELS.build(model, **offered)
        else:
            network = construct(model, Spec("model(inputs, classes)"), **offered)
    require(isinstance(network, nn.Module), "the model must be a torch.nn.Module, or return one")
    return network.train()


def table_network(
    model: str | nn.Module | Callable[..., nn.Module],
    encoder: TableEncoder,
    outputs: int,
    seed: int,
) -> nn.Module:
    """A new network, or a copy, for the rows that `encoder` gives.

    One with embeddings is built for an input per column, and is offered their `levels`. It comes
    back as `Embedded`, which takes the rows of `one_hot(encoder)`.
    """
    source = MODELS.load(Spec.parse(model).name) if isinstance(model, str) else model
    if isinstance(source, nn.Module):
        network = deepcopy(source).train()
    else:
        levels = level_counts(encoder)
        # Which inputs it takes shows only once it is built, so the likelier is tried first.
        by_column = callable(source) and "levels" in inspect.signature(source).parameters
        widths = {True: len(levels), False: encoder.width}
        network = build_network(model, widths[by_column], outputs, seed, levels=levels)
        if has_embeddings(network) != by_column:
            network = build_network(model, widths[not by_column], outputs, seed, levels=levels)
    return Embedded(network, one_hot(encoder)) if has_embeddings(network) else network


def labels_of(rows: Table) -> NDArray[Any]:
    """Each row's class or, where the label is a number, that number."""
    return rows.labels if rows.label_values is None else rows.label_values[rows.labels]


def named_network(name: str) -> nn.Module | None:
    """The network that `name` stands for, unless it stands for a way to build one."""
    named = MODELS.load(Spec.parse(name).name)
    return named if isinstance(named, nn.Module) else None


def attack(
    model: nn.Module, batch: Table, others: Table, training: Training, seed: int, **attacker: Any
) -> Trial:
    """Train on `batch`, give `reconstruct` the update and `attacker`, and score what it finds."""
    labels = labels_of(batch)
    update = client_update(model, batch.inputs, labels, training, seed=derive(seed, "client"))
    found = reconstruct(
        model,
        update,
        batch.encoder,
        len(batch),
        training=training,
        seed=derive(seed, "attacker"),
        **attacker,
    )
    return scored(found, batch, others, seed)


def scored(found: Reconstruction, batch: Table, others: Table, seed: int) -> Trial:
    """What was found, marked against `batch`, with rows of `others` as the control."""
    if found.inconclusive:
        return Trial(batch, found, None)
    draws = min(max(CONTROL_ROWS // len(batch), FEWEST_DRAWS), MOST_DRAWS)
    marks = score(found, batch.features, batch.encoder, others.features, draws=draws, seed=seed)
    return Trial(batch, found, marks)


def train(
    model: nn.Module, rows: Table, training: Training, per_round: int, rounds: range, seed: int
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
def predict(model: nn.Module, rows: Table, training: Training) -> NDArray[Any] | None:
    """Each row's number, or the class with the least loss. None if training diverged."""
    inputs, was_training = rows.inputs.to(next(model.parameters())), model.training
    # Simulated clients leave normalisation statistics as they were.
    torch.optim.swa_utils.update_bn([inputs], model)
    outputs = model.eval()(inputs).reshape(len(inputs), -1)
    model.train(was_training)
    if not outputs.isfinite().all():
        return None
    if training.label_range:
        return outputs[:, 0].cpu().numpy()
    loss = LOSSES[training.loss]
    targets = loss.targets(outputs.shape[1], training.classes).to(outputs)
    losses = torch.stack([loss.per_row(outputs, target.expand_as(outputs)) for target in targets])
    return losses.argmin(0).cpu().numpy()


def majority_rate(train: Integers, test: Integers) -> float:
    """The accuracy of always answering with the commonest class."""
    return float((test == np.bincount(train).argmax()).mean())
