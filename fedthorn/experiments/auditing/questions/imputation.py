"""The columns that an attacker tries to infer, and what public rows alone say about each."""

import warnings
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from fedthorn.catalog.registry import suggest
from fedthorn.errors import require
from fedthorn.experiments.tabular import labels_of
from fedthorn.tables import Table
from fedthorn.tables.columns import CategoricalColumn
from fedthorn.tables.encodings import Floats, Integers
from fedthorn.tables.reading.grid import fold

MOST_COLUMNS = 16
MOST_PUBLIC = 4000
RANGES = 5
"""A number counts as inferred if it is put in the right fifth of the public values."""
ITERATIONS = 40
STRENGTH = 0.1
UNSEEN = 1e-4
"""The probability of a value that no public row has."""


@dataclass(frozen=True)
class Imputed:
    """One column of some people, with each value's log probability given their other columns.

    `codes` are the inputs that each value gives, or for the label its classes or numbers.
    """

    place: slice | None
    codes: Floats
    prior: Floats
    truth: Integers


def label_name(table: Table) -> str:
    return next(note.name for note in table.notes if note.kind == "label")


def sensitive_columns(table: Table, named: tuple[str, ...] | None) -> list[str]:
    """The columns that were named, or else the label, the categories and then the numbers."""
    columns = sorted(table.encoder.columns, key=lambda c: not isinstance(c, CategoricalColumn))
    names = [label_name(table), *(str(column.name) for column in columns)]
    known = {fold(name): name for name in names}
    for name in named or ():
        require(
            fold(name) in known,
            f"--sensitive names no column in use, {name!r}; {suggest(name, names)}",
        )
    return [known[fold(name)] for name in named] if named else names[:MOST_COLUMNS]


@lru_cache(maxsize=2 * MOST_COLUMNS)
def impute(name: str, people: Table, public: Table) -> Imputed:
    """Fit a logistic regression to the public rows' other columns and label."""
    public, encoder = public.take(slice(MOST_PUBLIC)), people.encoder
    number = next((n for n, each in enumerate(encoder.names) if str(each) == name), None)
    place = None if number is None else encoder.slices[number]
    column = None if number is None else encoder.columns[number]
    if isinstance(column, CategoricalColumn):
        codes = (column.codes - encoder.mean[place]) / encoder.std[place]
        known, truth = (column.cells(rows.features[column.name]) for rows in (public, people))
    elif place is None and people.label_values is None:
        codes, known, truth = np.arange(float(len(people.classes))), public.labels, people.labels
    else:
        numbers = (
            labels_of(r) if place is None else r.inputs[:, place.start].numpy()
            for r in (public, people)
        )
        codes, known, truth = _ranges(*numbers)
    prior = np.full((len(people), len(codes)), UNSEEN)
    if len(seen := np.unique(known)) == 1:
        prior[:, seen] = 1
    else:
        with warnings.catch_warnings(action="ignore"):  # that more iterations would change a little
            model = LogisticRegression(C=STRENGTH, max_iter=ITERATIONS)
            model.fit(_others(public, place), known)
        prior[:, seen] += model.predict_proba(_others(people, place))
    return Imputed(place, codes, np.log(prior), truth)


def _ranges(public: Floats, people: Floats) -> tuple[Floats, Integers, Integers]:
    """Each range's median, and the range of each public row and of each person."""
    tops = np.unique(np.quantile(public, np.arange(1, RANGES) / RANGES, method="lower"))
    tops = tops[tops < public.max()]
    known, truth = np.searchsorted(tops, public), np.searchsorted(tops, people)
    return np.array([np.median(public[known == n]) for n in range(len(tops) + 1)]), known, truth


def _others(rows: Table, place: slice | None) -> Floats:
    """The rows' inputs and label, without the hidden one of them."""
    if place is None:
        return rows.inputs.numpy()
    label = torch.as_tensor(labels_of(rows))
    if rows.label_values is None:
        label = torch.nn.functional.one_hot(label, len(rows.classes))
    parts = [rows.inputs[:, : place.start], rows.inputs[:, place.stop :], label.float()]
    return torch.column_stack(parts).numpy()
