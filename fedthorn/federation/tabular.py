"""Tables as tasks, and the clients that train on them as the reconstruction attacks expect."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fedthorn.core.layout import Model
from fedthorn.leakage import TableEncoder, Training, client_update
from fedthorn.settings.federation import RunSettings
from fedthorn.tasks import Examples, Recipe, Task
from fedthorn.tasks.tables import load_table
from fedthorn.training.job import Job, Trained
from fedthorn.training.trainer import Trainer

# No clipping of a batch's gradient, which the reconstruction attacks do not model.
RECIPE = Recipe(local_epochs=2, momentum=0.5, weight_decay=0.0, max_grad_norm=0.0)
FEW_ROWS = 5000
FEW_ROWS_RECIPE = replace(RECIPE, local_epochs=4, learning_rate=0.1)
"""For a table that gives each client less than one batch."""


@dataclass(frozen=True, kw_only=True)
class TableTask(Task):
    """A task whose inputs are a table's rows, so that its recorded updates can be attacked."""

    encoder: TableEncoder


def table(name: str, encoding: str = "one-hot", data_dir: Path | None = None) -> TableTask:
    """One of `fedthorn.tasks.tables.TABLES`, with its categories in one of `leakage.ENCODINGS`."""
    rows = load_table(name, data_dir)
    encoder = TableEncoder.fit(rows.features, encoding, labels=rows.labels)
    x, y, split = encoder.encode(rows.features), torch.tensor(rows.labels), rows.train_rows
    train, test = Examples(x[:split], y[:split]), Examples(x[split:], y[split:])
    recipe = FEW_ROWS_RECIPE if split < FEW_ROWS else RECIPE
    return TableTask(train, test, len(rows.classes), {"mlp": recipe}, encoder=encoder)


def train_on_rows(
    trainer: Trainer, model: Model, jobs: Sequence[Job], settings: RunSettings
) -> Trained:
    """Run jobs with Adam, or for their mean gradient g, whose update is −learning_rate·g.

    Batches keep their order from epoch to epoch, and buffers stay as they are.
    """
    trained = Trained.empty(len(jobs), trainer.layout, model, trainer.device)
    trained.values.zero_()
    for name, stack in trained.buffers.items():
        stack[:] = model[name]
    trainer.network.load_state_dict(model)
    for row, job in zip(trained.values, jobs, strict=True):
        training = Training(
            sends=settings.sends,
            optimizer=settings.local_optimizer,
            batch_size=job.recipe.batch_size,
            epochs=job.recipe.local_epochs,
            lr=job.recipe.learning_rate,
            momentum=job.recipe.momentum,
            weight_decay=job.recipe.weight_decay,
        )
        update = client_update(trainer.network.train(), job.x, job.y, training, seed=job.seed)
        layers = trainer.layout.split(row)
        for name, part in update.items():
            layers[name].copy_(part)
        if settings.sends == "gradient":
            row *= -training.lr
    return trained
