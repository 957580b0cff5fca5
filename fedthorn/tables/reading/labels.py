"""The label column: which rows have a label, and whether it is a class or a number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedthorn.errors import FedthornError, require
from fedthorn.tables.encodings import Floats, Integers
from fedthorn.tables.reading import names
from fedthorn.tables.reading.cells import MARKS, Cells, Mask, normalise
from fedthorn.tables.reading.inference import MOSTLY, is_coded
from fedthorn.tables.reading.spellings import as_numbers
from fedthorn.tables.table import ColumnNote

MAX_CLASSES = 1000
MOST_NUMBERED_CLASSES = 20
"""A label with more distinct numbers than this is a quantity."""
FEWEST_ROWS_PER_CLASS = 2
ANSWERS = "y|n|t|f|yes|no|true|false"


@dataclass(frozen=True, eq=False)
class Labels:
    name: str
    kept: Mask
    """For each row of the file, whether it has a label."""
    numbers: Integers
    classes: tuple[str, ...]
    ordered: bool = False
    values: Floats | None = None

    @property
    def unlabelled(self) -> int:
        return int((~self.kept).sum())

    @property
    def note(self) -> ColumnNote:
        kind = f"{len(self.classes)} classes" if self.values is None else "a number"
        lost = f"; rows left out for lack of one: {self.unlabelled:,}" if self.unlabelled else ""
        return ColumnNote(self.name, "label", kind + lost)


def infer_labels(cells: Cells, order: Sequence[str] | None) -> Labels:
    """Classes in the given `order`, or else by value if they are numbers, or else by alphabet."""
    if order:
        places, kept = _places(cells, order, "which --label-order does not list")
        used, numbers = np.unique(places, return_inverse=True)
        labels = Labels(cells.name, kept, numbers, tuple(order[n] for n in used), ordered=True)
    else:
        labels = _sorted(_with_marks_settled(cells))
    require(
        labels.numbers.any(), f"{cells.name!r} is the same in every row: choose another --label"
    )
    count, rows = len(labels.classes), len(labels.numbers)
    require(
        count <= min(MAX_CLASSES, rows / FEWEST_ROWS_PER_CLASS),
        f"{cells.name!r} has {count:,} values in {rows:,} rows, too many to be classes (at most "
        f"{MAX_CLASSES:,}, and half the rows): group them, or pass --label-type number",
    )
    return labels


def known_labels(cells: Cells, classes: Sequence[str]) -> Labels:
    """Labels among classes that another table has settled."""
    places, kept = _places(cells, classes, "a class that the server's test file lacks")
    return Labels(cells.name, kept, places, tuple(classes))


def in_site_order(classes: Sequence[str]) -> list[str]:
    """A deployed run numbers its classes as text sorts, 10 before 9. Stored models rely on it."""
    keys = normalise(pd.Series(classes, dtype="string"))
    return [name for _, name in sorted(zip(keys, classes, strict=True))]


def _places(cells: Cells, classes: Sequence[str], unknown: str) -> tuple[Integers, Mask]:
    """The class of each row that has one, and which rows those are."""
    places = cells.places_among(classes)
    values = pd.Index(pd.to_numeric(pd.Series(classes), errors="coerce"), dtype=float)
    if values.is_unique and not values.hasnans and ((places < 0) & ~cells.missing).any():
        places = values.get_indexer(pd.Index(as_numbers(cells).settle([])))
    if (strange := (places < 0) & ~cells.missing).any():
        raise FedthornError(f"{cells.first(strange)}, {unknown}")
    kept = _kept(cells, places >= 0)
    return places[cells.codes[kept]].astype(np.int64), kept


def _sorted(cells: Cells) -> Labels:
    present = ~cells.missing
    kept, readings = _kept(cells, present), as_numbers(cells)
    kind = cells.options.label_type
    if kind is None and readings.parsed.sum() > MOST_NUMBERED_CLASSES:
        coded = cells.as_written or is_coded(readings) or names.says(names.CLASS, cells.name)
        mostly = cells.rows(readings.parsed) >= MOSTLY * kept.sum()
        kind = "number" if mostly and not coded else "classes"
    if (words := present & ~readings.parsed).any():
        if kind == "number":
            raise FedthornError(
                f"{cells.first(words)} among numbers: correct it, name it in --missing, or pass "
                "--label-type classes"
            )
        keys = cells.keys.to_numpy(object)[present]
        _, first, ranks = np.unique(keys, return_index=True, return_inverse=True)
        classes = tuple(cells.text[present].iloc[first])
        return Labels(cells.name, kept, _by_row(cells, present, ranks), classes)
    values, ranks = np.unique(readings.settle([])[present], return_inverse=True)
    numbers = _by_row(cells, present, ranks)
    if kind == "number":
        return Labels(cells.name, kept, numbers, (), ordered=True, values=values)
    classes = tuple(np.format_float_positional(value, trim="-") for value in values)
    return Labels(cells.name, kept, numbers, classes, ordered=True)


def _with_marks_settled(cells: Cells) -> Cells:
    """`NA` and `-` may be classes. Rows go for them only where the other labels rule that out."""
    marks = cells.missing & cells.folded.isin(MARKS).to_numpy(bool) & ~cells.declared_missing
    others = ~cells.missing
    if not marks.any() or not others.any():
        return cells
    if cells.keys[others].nunique() == 1:
        return replace(cells, marks_are_values=True)
    figures = cells.rows(as_numbers(cells).parsed) >= MOSTLY * cells.rows(others)
    if figures or cells.matches(ANSWERS)[others].all():
        return cells
    if cells.text[others | marks].str.fullmatch("[A-Z]{2}").all():  # as in EU, AS and NA
        return replace(cells, marks_are_values=True)
    mark = cells.folded[marks].iloc[0].upper()
    raise FedthornError(
        f"the label {cells.name!r} is {mark!r} in {cells.rows(marks):,} rows, which may be a class "
        f"or no label: pass --categorical {cells.name!r} to keep them, or --missing={mark} to "
        "leave them out"
    )


def _kept(cells: Cells, present: Mask) -> Mask:
    require(present.any(), f"the table has no row with a value for {cells.name!r}")
    return present[cells.codes]


def _by_row(cells: Cells, present: Mask, ranks: Integers) -> Integers:
    """From a rank for each value that is present to one for each row that has such a value."""
    numbers = np.full(len(present), -1, np.int64)
    numbers[present] = ranks
    return numbers[cells.codes[present[cells.codes]]]
