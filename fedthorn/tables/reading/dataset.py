"""`read_table`: from a file or a DataFrame to features, class numbers and notes on both."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedthorn.errors import FedthornError, require
from fedthorn.settings.tables import TableOptions
from fedthorn.tables.reading import inference
from fedthorn.tables.reading.cells import Cells
from fedthorn.tables.reading.files import grid_of, read_file
from fedthorn.tables.reading.grid import Line, RawTable, fold, no_label
from fedthorn.tables.reading.inference import ColumnNote, Typed
from fedthorn.tables.reading.spellings import as_numbers

MAX_CLASSES = 1000
FEWEST_ROWS_PER_CLASS = 2


@dataclass(frozen=True, eq=False)
class Dataset:
    """A table that is ready to encode: numbers without gaps, and categories."""

    features: pd.DataFrame
    labels: NDArray[np.int64]
    classes: int
    ordered: bool
    """Whether the classes have an order, which their numbers follow."""
    notes: tuple[ColumnNote, ...]
    unlabelled: int
    """How many rows were left out because they have no label."""


def read_table(
    source: str | Path | pd.DataFrame, options: TableOptions, *, prepared: bool = False
) -> Dataset:
    """Read a table and infer its columns' types. A DataFrame is left as it was.

    The columns of a `prepared` DataFrame are a model's inputs already, and keep their types.
    """
    if options.label is None:
        raise FedthornError("name the column that the model predicts with --label")
    if isinstance(source, pd.DataFrame):
        grid = _named(grid_of(source))
    else:
        grid = _named(read_file(Path(source), options.label, options))
    (label,) = _find(grid, [options.label])
    every = Cells.of(label, grid.cells[label], grid.unit, options)
    labelled = ~every.missing[every.codes]
    require(labelled.any(), f"the table has no row with a value for {label!r}")
    labels, ordered = _classes(grid.cells[label][labelled], grid.unit, options)
    classes, unlabelled = int(labels.max()) + 1, int((~labelled).sum())
    typed = (_as_given if prepared else _features)(
        RawTable(grid.cells[labelled], grid.unit), label, options
    )
    dropped = f"; rows left out for lack of one: {unlabelled:,}" if unlabelled else ""
    typed[label] = ColumnNote(label, "label", f"{classes} classes{dropped}"), None
    features = pd.DataFrame({name: kept for name, (_, kept) in typed.items() if kept is not None})
    require(
        features.shape[1],
        f"no column is left to predict {label!r} from: each is ignored, constant or an identifier",
    )
    notes = tuple(typed[name][0] for name in grid.cells)
    if prepared and isinstance(source, pd.DataFrame):
        features.columns = source.columns[grid.cells.columns.get_indexer(features.columns)]
    return Dataset(features, labels, classes, ordered, notes, unlabelled)


def _named(grid: RawTable) -> RawTable:
    """The grid with a tidy and distinct name for every column."""
    given = [" ".join(str(name).split()) if fold(name) else None for name in grid.cells]
    names = pd.Index([name or f"column {place}" for place, name in enumerate(given, start=1)])
    if (repeated := names.map(fold).duplicated()).any():
        raise FedthornError(f"two columns are named {names[repeated][0]!r}: rename one")
    return RawTable(grid.cells.set_axis(names, axis=1), grid.unit)


def _find(grid: RawTable, wanted: Iterable[str] | None) -> list[str]:
    names = {fold(name): name for name in grid.cells}
    for name in wanted or ():
        if fold(name) not in names:
            raise no_label(name, [[Line(0, list(grid.cells))]])
    return [names[fold(name)] for name in wanted or ()]


def _features(grid: RawTable, label: str, options: TableOptions) -> dict[str, Typed]:
    ignored, numeric = _find(grid, options.ignore), _find(grid, options.numeric)
    categorical = _find(grid, options.categorical)
    if both := sorted({*numeric} & {*categorical}):
        raise FedthornError(f"{both[0]!r} is in both --numeric and --categorical: choose one")
    typed, quantities = {}, []
    for name, values in grid.cells.drop(columns=label).items():
        if name in ignored:
            typed[name] = inference.left_out(name, "ignored")
            continue
        cells = Cells.of(name, values, grid.unit, options)
        declared = isinstance(values.dtype, pd.CategoricalDtype) and name not in numeric
        forced = declared or name in categorical
        if readings := None if forced else inference.quantity(cells, name in numeric):
            quantities.append(readings)
        else:
            typed[name] = inference.category_column(cells, forced)
    for readings in quantities:
        name = readings.cells.name
        typed[name] = inference.number_column(
            readings, readings.settle(quantities), name in numeric
        )
    return {name: typed[name] for name in grid.cells if name != label}


def _as_given(grid: RawTable, label: str, options: TableOptions) -> dict[str, Typed]:
    ignored, categorical = _find(grid, options.ignore), _find(grid, options.categorical)
    typed: dict[str, Typed] = {}
    for name, values in grid.cells.drop(columns=label).reset_index(drop=True).items():
        if name in ignored:
            typed[name] = inference.left_out(name, "ignored")
        elif values.dtype.kind in "iuf" and name not in categorical:
            typed[name] = ColumnNote(name, "number", "as given"), values
        else:
            typed[name] = ColumnNote(name, "category", "as given"), values.astype("category")
    return typed


def _classes(values: pd.Series, unit: str, options: TableOptions) -> tuple[NDArray[np.int64], bool]:
    """Each row's class number, and whether the classes have an order."""
    cells = Cells.of(str(values.name), values, unit, options)
    numbers = as_numbers(cells)
    order = options.label_order
    if not order and isinstance(values.dtype, pd.CategoricalDtype) and values.dtype.ordered:
        order = tuple(map(str, values.dtype.categories))
    if order:
        places = {fold(name): place for place, name in enumerate(order)}
        keys = cells.text.map(lambda text: places.get(fold(text), -1)).to_numpy(np.int64)
        if (keys < 0).any():
            raise FedthornError(f"{cells.first(keys < 0)}, which --label-order does not list")
    else:
        keys = numbers.settle([]) if numbers.parsed.all() else cells.keys.to_numpy(object)
    distinct, ranks = np.unique(keys, return_inverse=True)
    require(len(distinct) > 1, f"{cells.name!r} is the same in every row: choose another --label")
    require(
        len(distinct) <= min(MAX_CLASSES, len(values) / FEWEST_ROWS_PER_CLASS),
        f"{cells.name!r} has {len(distinct):,} values in {len(values):,} rows, too many to be "
        f"classes (at most {MAX_CLASSES:,}, and half the rows): group them into ranges",
    )
    return ranks[cells.codes].astype(np.int64), bool(order or numbers.parsed.all())
