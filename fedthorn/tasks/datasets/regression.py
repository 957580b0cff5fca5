"""Regression tasks. Their inputs and targets are standardised."""

from pathlib import Path

import pandas as pd
import torch

from fedthorn.errors import require
from fedthorn.tasks.tables import load_table
from fedthorn.tasks.task import Examples, Task
from fedthorn.training.recipe import Recipe

RECIPES = {"mlp": Recipe(learning_rate=0.01, momentum=0.5, weight_decay=0.0)}
DIABETES_TRAIN_ROWS = 332


def table_column(name: str, target: str, data_dir: Path | None = None) -> Task:
    """One numeric column of a public table, from its other features."""
    table = load_table(name, data_dir)
    numeric = list(table.features.select_dtypes("number"))
    require(target in numeric, f"the target must be one of {', '.join(numeric)}, not {target!r}")
    return _task(table.features, target, len(table.train))


def diabetes() -> Task:
    """The progress of diabetes in 442 patients (Efron et al., 2004), bundled with scikit-learn."""
    from sklearn.datasets import load_diabetes

    return _task(load_diabetes(as_frame=True).frame, "target", DIABETES_TRAIN_ROWS)


def _task(rows: pd.DataFrame, target: str, split: int) -> Task:
    numeric = rows.select_dtypes("number")
    scaled = (numeric - numeric[:split].mean()) / numeric[:split].std()
    rows = pd.get_dummies(rows.assign(**scaled))
    y = torch.tensor(rows.pop(target).to_numpy("float32"))
    x = torch.tensor(rows.to_numpy("float32")).contiguous()
    train = Examples(x[:split], y[:split], continuous=True)
    return Task(train, Examples(x[split:], y[split:], continuous=True), 1, RECIPES)
