"""`read_by_schema`: a table read into the columns and levels that another table has settled."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedthorn.errors import FedthornError, require
from fedthorn.settings.tables import TableOptions
from fedthorn.tables.columns import CategoricalColumn, NumericColumn
from fedthorn.tables.encoder import TableEncoder
from fedthorn.tables.reading.cells import Cells
from fedthorn.tables.reading.inference import MISSING_LEVEL, OTHER_LEVEL, fill_gaps, quantity
from fedthorn.tables.reading.labels import Labels, in_site_order, infer_labels, known_labels
from fedthorn.tables.reading.source import Source
from fedthorn.tables.reading.spellings import Readings, as_dates, as_numbers
from fedthorn.tables.table import ColumnNote, Table


def read_by_schema(
    table: str | Path | pd.DataFrame,
    schema: TableEncoder,
    options: TableOptions,
    classes: Sequence[str] | None = None,
    dates: Collection[str] | None = None,
) -> Table:
    """Read a table as a deployed site does. Columns outside the schema are not read.

    `classes` are in the model's order: by default `label-order`, or else the table's own as a
    deployed run numbers them. The label is a number only if `label-type` says so.
    If `dates` is given, those columns and no others must hold dates.
    """
    source = Source(
        table, options.model_copy(update={"label_type": options.label_type or "classes"})
    )
    with source.problems.collect():
        labels = _labels(source.cells(source.label), classes or options.label_order)
        source.keep(labels)
    read, quantities, persons = {}, [], None
    for column in schema.columns:
        with source.problems.collect():
            cells = source.cells(source.one(column.name))
            if isinstance(column, CategoricalColumn):
                read[column.name] = _category(cells, column)
            else:
                dated = None if dates is None else column.name in dates
                quantities.append((column, _readings(cells, dated)))
    for column, readings in quantities:
        with source.problems.collect():
            read[column.name] = _number(readings, column, [each for _, each in quantities])
    with source.problems.collect():
        persons = source.persons(source.one(options.person))[1] if options.person else None
    source.problems.report()
    return Table(
        pd.DataFrame({name: read[name][1] for name in schema.names}),
        labels.numbers,
        labels.classes,
        labels.ordered or bool(options.label_order),
        labels.values,
        persons,
        notes=(*(read[name][0] for name in schema.names), labels.note),
        unlabelled=labels.unlabelled,
        schema=schema,
    )


def _labels(cells: Cells, classes: Sequence[str] | None) -> Labels:
    if cells.options.label_type == "number":
        return infer_labels(cells, None)
    return known_labels(cells, classes or in_site_order(infer_labels(cells, None).classes))


def _category(cells: Cells, column: CategoricalColumn) -> tuple[ColumnNote, pd.Series]:
    """A value that the schema lacks becomes `(other)`."""
    levels = [MISSING_LEVEL if level is None else str(level) for level in column.levels]
    places = cells.places_among(levels)
    if MISSING_LEVEL in levels:
        places[(places < 0) & cells.missing] = levels.index(MISSING_LEVEL)
    if (new := places < 0).any():
        if OTHER_LEVEL not in levels:
            raise FedthornError(f"{cells.first(new)}, which the schema has no level for")
        other = levels.index(OTHER_LEVEL)
        if not column.shares[other] and (new | cells.missing).all() and not cells.missing.all():
            raise FedthornError(
                f"{cells.first(~cells.missing)}, and no value that the server's test file has"
            )
        places[new] = other
    detail = f"{cells.rows(new):,} read as {OTHER_LEVEL}" if new.any() else ""
    values = pd.Series(np.array(column.levels, dtype=object)[places[cells.codes]], dtype=object)
    return ColumnNote(cells.name, "category", detail), values


def _readings(cells: Cells, dated: bool | None) -> Readings:
    either = quantity(cells) if dated is None else None
    readings = either or (as_dates if dated else as_numbers)(cells)
    if readings.strays.any():
        raise FedthornError(
            f"{cells.first(readings.strays)} among {readings.kind}s: correct it, or name it in "
            "the setting `missing`"
        )
    require(readings.parsed.any(), f"column {cells.name!r} is empty")
    return readings


def _number(
    readings: Readings, column: NumericColumn, table: Sequence[Readings]
) -> tuple[ColumnNote, pd.Series]:
    cells = readings.cells
    values = readings.settle(table)[cells.codes]
    outside = ((values < column.low) | (values > column.high)).sum()
    details = [
        *fill_gaps(values),
        *([f"{outside:,} outside the schema's range"] if outside else []),
    ]
    return ColumnNote(cells.name, readings.kind, "; ".join(details)), pd.Series(values)
