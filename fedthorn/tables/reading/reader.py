"""`read_table`: from a file or a DataFrame to features, labels and notes on both."""

from pathlib import Path

import pandas as pd

from fedthorn.errors import require
from fedthorn.settings.tables import TableOptions
from fedthorn.tables.reading import inference, names
from fedthorn.tables.reading.inference import Typed
from fedthorn.tables.reading.labels import Labels, infer_labels
from fedthorn.tables.reading.source import Source
from fedthorn.tables.table import ColumnNote, Table


def read_table(
    table: str | Path | pd.DataFrame, options: TableOptions, *, prepared: bool = False
) -> Table:
    """Read a table and infer its columns' types. A DataFrame is left as it was.

    The columns of a `prepared` DataFrame are a model's inputs already, and keep their types.
    """
    source, person = Source(table, options), None
    with source.problems.collect():
        labels = _labels(source)
        source.keep(labels)
    with source.problems.collect():
        person = source.one(options.person) if options.person else None
        require(person != source.label, "--person and --label name the same column")
    typed = {name: inference.left_out(name, "ignored") for name in source.ignored}
    used = [name for name in source.rows if name not in (source.label, person, *typed)]
    typed |= (_as_given if prepared else _inferred)(source, used)
    source.problems.report()

    notes = {name: note for name, (note, _) in typed.items()} | {source.label: labels.note}
    persons = None
    if person := person or _repeating_person(source, typed):
        notes[person], persons = source.persons(person)
    features = pd.DataFrame({name: kept for name in used if (kept := typed[name][1]) is not None})
    require(
        features.shape[1],
        f"no column is left to predict {source.label!r} from: each is ignored, constant or an "
        "identifier",
    )
    if prepared:
        features.columns = pd.Index([source.grid.headers[name] for name in features])
    return Table(
        features,
        labels.numbers,
        labels.classes,
        labels.ordered,
        labels.values,
        persons,
        notes=tuple(notes[name] for name in source.rows),
        unlabelled=labels.unlabelled,
    )


def _labels(source: Source) -> Labels:
    order, dtype = source.options.label_order, source.rows[source.label].dtype
    if not order and isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        order = tuple(map(str, dtype.categories))
    return infer_labels(source.cells(source.label), order)


def _inferred(source: Source, used: list[str]) -> dict[str, Typed]:
    typed, quantities = {}, {}
    for name in used:
        with source.problems.collect():
            cells, numeric = source.cells(name), name in source.numeric
            declared = isinstance(source.rows[name].dtype, pd.CategoricalDtype) and not numeric
            forced = declared or name in source.categorical
            readings = None if forced else inference.quantity(cells, numeric)
            if readings and (numeric or not inference.is_coded(readings)):
                quantities[name] = readings
            else:
                typed[name] = inference.category_column(cells, forced, coded=bool(readings))
    for name, readings in quantities.items():
        with source.problems.collect():
            values = readings.settle(quantities.values())
            typed[name] = inference.number_column(readings, values, name in source.numeric)
    return typed


def _as_given(source: Source, used: list[str]) -> dict[str, Typed]:
    typed: dict[str, Typed] = {}
    for name in used:
        values = source.rows[name].reset_index(drop=True)
        if values.dtype.kind in "iuf" and name not in source.categorical:
            typed[name] = ColumnNote(name, "number", "as given"), values
        else:
            typed[name] = ColumnNote(name, "category", "as given"), values.astype("category")
    return typed


def _repeating_person(source: Source, typed: dict[str, Typed]) -> str | None:
    """The first column that was left out, is named for a person, and has some person twice."""
    for name in source.rows:
        unused = name in typed and typed[name][1] is None and name != source.label
        if unused and names.says(names.PERSON, name):
            people = source.persons(name)[1].max() + 1
            if inference.FEWEST_IDENTIFIERS < people < len(source.rows):
                return name
    return None
