"""What the report shows of the stated training's trials: each column's exposure, and some rows."""

from collections.abc import Sequence
from dataclasses import asdict
from string import ascii_uppercase
from typing import Any

import numpy as np
import pandas as pd

from fedthorn.core.estimates import Estimate
from fedthorn.experiments.tabular import Trial
from fedthorn.tables import ColumnNote
from fedthorn.tables.reading.grid import fold

EXAMPLES = 5


def column_exposure(notes: Sequence[ColumnNote], trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """For each column: how it was read, and how often the attack and the control got it right."""
    scores = [trial.score for trial in trials if trial.score]
    names = {fold(name): name for score in scores[:1] for name in score.attack.columns}
    columns = []
    for note in notes:
        name = names.get(fold(note.name))
        found = Estimate.of(s.attack.columns[name] for s in scores) if name is not None else None
        control = Estimate.of(s.control.columns[name] for s in scores) if name is not None else None
        figures = dict.fromkeys(("recovered", "interval", "control", "excess"))
        if found and control:
            values = found.mean, found.interval, control.mean, found.mean - control.mean
            figures = dict(zip(figures, values, strict=True))
        columns.append(asdict(note) | figures)
    return columns


def examples(trial: Trial, notes: Sequence[ColumnNote], show_values: bool) -> list[dict[str, Any]]:
    """A few rows beside what was recovered of them, evenly spaced from the best to the worst."""
    if trial.score is None:
        return []
    ranked = np.argsort(-trial.score.correct.sum(axis=1), kind="stable")
    chosen = ranked[np.unique(np.linspace(0, len(ranked) - 1, EXAMPLES).astype(int))]
    dates = {note.name for note in notes if note.kind == "date"}
    columns = []
    for place, name in enumerate(trial.batch.encoder.names):
        true = trial.batch.features[name].iloc[chosen].tolist()
        found = trial.found.table[name].iloc[trial.score.pairing[chosen]].tolist()
        right = trial.score.correct[chosen, place].tolist()
        true, found = ([_text(value, name in dates) for value in each] for each in (true, found))
        if not show_values:
            true, found = _stand_ins(true, found, right)
        columns.append({"name": str(name), "true": true, "recovered": found, "right": right})
    return columns


def _text(value: Any, date: bool) -> str:
    if date:
        return f"{pd.Timestamp(value, unit='D'):%Y-%m-%d}"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _stand_ins(true: list[str], found: list[str], right: list[bool]) -> tuple[list[str], list[str]]:
    """A letter for each value. A number that is near enough to count takes the true one's."""
    letters = dict(zip(dict.fromkeys(true + found), ascii_uppercase, strict=False))
    return [letters[value] for value in true], [
        f"≈{letters[real]}" if near and value != real else letters[value]
        for real, value, near in zip(true, found, right, strict=True)
    ]
