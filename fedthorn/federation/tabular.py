"""The built-in tables as tasks."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fedthorn.tables.encoder import TableEncoder
from fedthorn.tasks import Examples, Recipe, Task
from fedthorn.tasks.tables import load_table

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
    rows = load_table(name, data_dir).encoded(encoding)
    train, test = (
        Examples(each.inputs, torch.tensor(each.labels)) for each in (rows.train, rows.test)
    )
    recipe = FEW_ROWS_RECIPE if len(train) < FEW_ROWS else RECIPE
    return TableTask(train, test, len(rows.classes), {"mlp": recipe}, encoder=rows.encoder)
