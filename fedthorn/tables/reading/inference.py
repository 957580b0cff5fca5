"""What kind of column this is, and its values as a network can take them."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedthorn.errors import FedthornError, require
from fedthorn.tables.reading.cells import Cells, Floats
from fedthorn.tables.reading.spellings import Readings, as_dates, as_numbers

MOSTLY = 0.8
"""A column with this share of numbers is numeric, and its other cells are mistakes."""
MOSTLY_DISTINCT = 0.9
FEWEST_IDENTIFIERS = 20
IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|key|index|no|nr|number|ssn|mrn|phone)\.?$)|[a-z]I[dD]$"
)
MISSING_LEVEL = "(missing)"
OTHER_LEVEL = "(other)"


@dataclass(frozen=True)
class ColumnNote:
    """How a column was read. It holds counts and no value."""

    name: str
    kind: str
    """number, date, category, label, or left out."""
    detail: str


Typed = tuple[ColumnNote, pd.Series | None]


def left_out(name: str, why: str) -> Typed:
    return ColumnNote(name, "left out", why), None


def quantity(cells: Cells, forced: bool = False) -> Readings | None:
    """The column's readings as numbers or dates, or None if it is a category."""
    for read in (as_numbers, as_dates):
        readings = read(cells)
        good, bad = cells.rows(readings.parsed), cells.rows(readings.strays)
        if forced and good:
            return readings
        if good and good >= MOSTLY * (good + bad):
            return readings
    require(not forced, f"column {cells.name!r} holds no number: take it out of --numeric")
    return None


def number_column(readings: Readings, values: Floats, forced: bool) -> Typed:
    cells, kind = readings.cells, readings.kind
    if readings.strays.any() and not forced:
        raise FedthornError(
            f"{cells.first(readings.strays)} among {kind}s: correct it, name the column in "
            "--numeric to count such cells as missing, or name it in --categorical"
        )
    column = values[cells.codes]
    absent = np.isnan(column)
    present = column[~absent]
    if np.ptp(present) == 0:
        # Whether the one value is there still tells rows apart.
        return category_column(cells, forced=True)
    if not forced and kind == "number" and _numbers_rows(cells.name, present):
        return left_out(cells.name, "an identifier: name it in --numeric to keep it")
    details = ["as days since 1970"] if kind == "date" else []
    if absent.any():
        column[absent] = np.quantile(present, 0.5, method="lower")
        details.append(f"{absent.sum():,} missing, filled with the median")
    whole = (column % 1 == 0).all() and np.abs(column).max() < 2**53
    series = pd.Series(column.astype(np.int64) if whole else column)
    return ColumnNote(cells.name, kind, "; ".join(details)), series


def category_column(cells: Cells, forced: bool) -> Typed:
    column = levels_of(cells)
    counts = column.value_counts(sort=False)
    if len(counts) == 1:
        return left_out(cells.name, "empty" if cells.missing.all() else "the same in every row")
    present = len(column) - cells.rows(cells.missing)
    if not forced and len(counts) > max(FEWEST_IDENTIFIERS, MOSTLY_DISTINCT * present):
        why = "an identifier or free text: name it in --categorical to keep it"
        return left_out(cells.name, why)
    details = [f"{len(counts):,} values"]
    if present < len(column):
        details.append(f"{len(column) - present:,} missing, kept as a value")
    if respelt := cells.text[~cells.missing].nunique() - cells.keys[~cells.missing].nunique():
        details.append(f"{respelt:,} merged with another that is spelt nearly the same")
    if len(counts) > (most := cells.options.max_levels):
        common = counts.nlargest(most - 1).index
        column = _in_order_seen(column.astype(object).where(column.isin(common), OTHER_LEVEL))
        details.append(f"the rarest {len(counts) - len(common):,} merged into one")
    return ColumnNote(cells.name, "category", "; ".join(details)), column


def levels_of(cells: Cells) -> pd.Series:
    """The column as a category, with one level for all spellings of a value."""
    spelt = cells.text.groupby(cells.keys).transform("first").mask(cells.missing, MISSING_LEVEL)
    codes, levels = pd.factorize(spelt)
    return pd.Series(pd.Categorical.from_codes(codes[cells.codes], levels))


def _in_order_seen(values: pd.Series) -> pd.Series:
    """Unlike an alphabet's, this order is the same however the values are spelt."""
    return pd.Series(pd.Categorical.from_codes(*pd.factorize(values)))


def _numbers_rows(name: str, values: Floats) -> bool:
    """Whether these are row numbers, or distinct whole numbers under a name such as `id`."""
    distinct = len(np.unique(values))
    if (values % 1).any() or distinct <= max(FEWEST_IDENTIFIERS, MOSTLY_DISTINCT * len(values)):
        return False
    return bool(np.ptp(values) * MOSTLY_DISTINCT < distinct or IDENTIFIER_NAME.search(name))
