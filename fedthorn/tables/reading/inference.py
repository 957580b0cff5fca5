"""What kind of column this is, and its values as a network can take them."""

import numpy as np
import pandas as pd

from fedthorn.errors import FedthornError, require
from fedthorn.tables.encodings import Floats
from fedthorn.tables.reading import names
from fedthorn.tables.reading.cells import Cells
from fedthorn.tables.reading.spellings import Readings, as_dates, as_numbers
from fedthorn.tables.table import ColumnNote

MOSTLY = 0.8
"""A column with this share of numbers is numeric, and its other cells are mistakes."""
MOSTLY_DISTINCT = 0.9
FEWEST_IDENTIFIERS = 20
MOST_CODES = 64
"""Under a name such as `ward_id`, more values than this are identifiers."""
LETTERED_CODE = r"[a-z]{1,2}\d{2,5}(?:\.\w+)?|\d{4}[ft]|\d[a-c]"
"""What stands among plain numbers in a list of codes: V57, E885.9, 3074F, stage 2b."""
MISSING_LEVEL = "(missing)"
OTHER_LEVEL = "(other)"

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


def is_coded(readings: Readings) -> bool:
    """Whether these numbers name things, so that 17 is no nearer to 18 than to 3."""
    cells = readings.cells
    if readings.kind != "number":
        return False
    # One such cell may be a slip of the keyboard.
    lettered = (
        cells.rows(readings.strays) > 1 and cells.matches(LETTERED_CODE)[readings.strays].all()
    )
    if lettered or names.says(names.DIAGNOSIS, cells.name):
        return True
    named = names.says(names.SERIAL, cells.name) or names.says(names.CODE, cells.name)
    return named and any(
        (read[readings.parsed] % 1 == 0).all() for read in readings.values.values()
    )


def number_column(readings: Readings, values: Floats, forced: bool) -> Typed:
    cells, kind = readings.cells, readings.kind
    if readings.strays.any() and not forced:
        raise FedthornError(
            f"{cells.first(readings.strays)} among {kind}s: correct it, name the column in "
            "--numeric to count such cells as missing, or name it in --categorical"
        )
    column = values[cells.codes]
    present = column[~np.isnan(column)]
    if np.ptp(present) == 0:
        # Whether the one value is there still tells rows apart.
        return category_column(cells, forced=True)
    if not forced and kind == "number" and _numbers_rows(cells.name, present):
        return left_out(cells.name, "an identifier: name it in --numeric to keep it")
    details = ["as days since 1970"] if kind == "date" else []
    details += fill_gaps(column)
    whole = (column % 1 == 0).all() and np.abs(column).max() < 2**53
    series = pd.Series(column.astype(np.int64) if whole else column)
    return ColumnNote(cells.name, kind, "; ".join(details)), series


def fill_gaps(column: Floats) -> list[str]:
    """Put the column's median in place of NaN, and say so."""
    absent = np.isnan(column)
    if not absent.any():
        return []
    column[absent] = np.quantile(column[~absent], 0.5, method="lower")
    return [f"{absent.sum():,} missing, filled with the median"]


def category_column(cells: Cells, forced: bool, coded: bool = False) -> Typed:
    """A `coded` column is one of numbers that stand for categories."""
    column = levels_of(cells)
    counts = column.value_counts(sort=False)
    if len(counts) == 1:
        return left_out(cells.name, "empty" if cells.missing.all() else "the same in every row")
    present = len(column) - cells.rows(cells.missing)
    if not forced and _identifies(cells, len(counts), present):
        what, flag = ("", "--numeric or ") if coded else (" or free text", "")
        return left_out(
            cells.name, f"an identifier{what}: name it in {flag}--categorical to keep it"
        )
    details = [
        f"{len(counts):,} {'codes (--numeric reads them as amounts)' if coded else 'values'}"
    ]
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


def _identifies(cells: Cells, distinct: int, present: int) -> bool:
    """Whether hardly a value repeats or, as in a table of visits, the name says so."""
    return distinct > FEWEST_IDENTIFIERS and (
        distinct > MOSTLY_DISTINCT * present
        or names.says(names.PERSON, cells.name)
        or (distinct > MOST_CODES and names.says(names.SERIAL, cells.name))
    )


def _numbers_rows(name: str, values: Floats) -> bool:
    """Whether these are row numbers, or distinct whole numbers under a name such as `index`."""
    distinct = len(np.unique(values))
    if (values % 1).any() or distinct <= max(FEWEST_IDENTIFIERS, MOSTLY_DISTINCT * len(values)):
        return False
    return bool(np.ptp(values) * MOSTLY_DISTINCT < distinct or names.says(names.MAYBE_SERIAL, name))
