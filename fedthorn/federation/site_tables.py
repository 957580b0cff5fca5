"""Tables at the sites, each encoded by the schema of the server's test table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from fedthorn.errors import FedthornError, require
from fedthorn.federation.site_files import FileContract, HeldOut
from fedthorn.federation.tabular import RECIPE, TableTask
from fedthorn.leakage import CategoricalColumn, TableEncoder
from fedthorn.settings.tables import TableOptions
from fedthorn.tables.reading import read_table
from fedthorn.tables.reading.cells import Cells
from fedthorn.tables.reading.files import read_file
from fedthorn.tables.reading.grid import fold
from fedthorn.tables.reading.inference import MISSING_LEVEL, OTHER_LEVEL, quantity
from fedthorn.tasks import Examples

READING_HINTS = ("charset", "date-order", "decimal", "missing", "sheet")
"""The table options that a site may set in its node config."""


@dataclass(frozen=True, kw_only=True)
class HeldOutTable(HeldOut, TableTask):
    """So that the sites' recorded updates can be attacked like those of any other table."""


def held_out_table(path: Path, label: str | None) -> HeldOutTable:
    features = read_table(path, TableOptions(label=label)).features
    for name in features.select_dtypes("category"):
        if OTHER_LEVEL not in features[name].cat.categories:  # for values that only sites have
            features[name] = features[name].cat.add_categories(OTHER_LEVEL)
    encoder = TableEncoder.fit(features)
    labels = _columns(path, str(label), [], {})[str(label)]
    values = sorted(set(_keys(labels)[~labels.missing]))
    table: dict[str, Any] = {"schema": encoder.to_dict(), "label": label, "values": values}
    examples = site_examples(path, {}, **table)
    form = FileContract([encoder.width], len(values), table)
    return HeldOutTable(
        examples, examples, len(values), {"mlp": RECIPE}, encoder=encoder, form=form
    )


def site_examples(
    path: Path, config: Mapping[str, Any], schema: dict[str, Any], label: str, values: list[str]
) -> Examples:
    """The rows that have a label. A missing number becomes the schema's mean."""
    encoder = TableEncoder.from_dict(schema)
    cells = _columns(path, label, [str(name) for name in encoder.names], config)
    features, numbers = {}, []
    for column in encoder.columns:
        own = cells[str(column.name)]
        if isinstance(column, CategoricalColumn):
            features[column.name] = _levels(own, column)
        elif readings := quantity(own, forced=not own.missing.all()):
            numbers.append((column, readings))
        else:
            raise FedthornError(f"column {column.name!r} of {path} is empty")
    for column, readings in numbers:
        if readings.strays.any():
            raise FedthornError(f"{readings.cells.first(readings.strays)} among {readings.kind}s")
        read = readings.settle([each for _, each in numbers])
        features[column.name] = np.nan_to_num(read, nan=column.mean)[readings.cells.codes]

    labels = cells[label]
    classes = pd.Index(values).get_indexer(_keys(labels))
    if (unknown := (classes < 0) & ~labels.missing).any():
        raise FedthornError(f"{labels.first(unknown)}, a class that the server's test file lacks")
    labelled = ~labels.missing[labels.codes]
    require(labelled.any(), f"{path} has no row with a value for {label!r}")
    x = encoder.encode(pd.DataFrame(features)[labelled])
    return Examples(x, torch.from_numpy(classes[labels.codes][labelled]))


def _columns(
    path: Path, label: str, names: Sequence[str], config: Mapping[str, Any]
) -> dict[str, Cells]:
    options = TableOptions.of({key: config[key] for key in READING_HINTS if key in config})
    grid = read_file(path, label, options)
    headers = [fold(header) for header in grid.cells]
    columns = {}
    for name in (label, *names):
        times = headers.count(fold(name))
        require(times == 1, f"{path} must have one column {name!r}, and has {times}")
        values = grid.cells.iloc[:, headers.index(fold(name))]
        columns[name] = Cells.of(name, values, grid.unit, options)
    return columns


def _levels(cells: Cells, column: CategoricalColumn) -> "np.ndarray[Any, Any]":
    known = dict(zip(_canonical(pd.Series(column.levels)), column.levels, strict=True))
    levels = np.array([known.get(key, OTHER_LEVEL) for key in _keys(cells)], dtype=object)
    strange = (levels == OTHER_LEVEL) & ~cells.missing
    expected = column.shares[column.levels.index(OTHER_LEVEL)] > 0
    if not expected and strange.any() and (strange | cells.missing).all():
        raise FedthornError(f"{cells.first(strange)}, and no value that the server's test file has")
    return levels[cells.codes]


def _keys(cells: Cells) -> pd.Series:
    return _canonical(cells.text.mask(cells.missing, MISSING_LEVEL))


def _canonical(text: pd.Series) -> pd.Series:
    """One spelling for `Yes` and `yes`, and for `1` and `1.0`."""
    return text.map(fold).str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
