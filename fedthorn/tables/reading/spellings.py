"""Numbers and dates have rival spellings: 1.234 and 01/02/2024 each mean two things.

A column is read both ways. Its own cells usually rule one out; failing that the user's option
decides, then the table's other columns. What is still open is an error, never a guess.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedthorn.errors import FedthornError
from fedthorn.tables.encodings import Floats
from fedthorn.tables.reading import names
from fedthorn.tables.reading.cells import Cells, Mask

UNITS = r"[$€£¥₹%]|^(?:usd|eur|gbp|chf) | (?:usd|eur|gbp|chf)$"
NO_NUMBER = r"none|\.|-+|[+-]?inf(?:inity)?|#[a-z/0]+[!?]"
"""Missing among numbers and dates, though it could be a category's value."""
TIME = r"(?:,? \d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?)?"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DAY = r"\d{1,2}(?:st|nd|rd|th)?"
YEAR = r"(?:\d{4}|\d\d)"
ISO_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?(?:[t ]\d\d?:\d\d[\d:.]*(?: ?(?:z|[+-][\d:]+))?)?"
NAMED_DATE = rf"(?:[a-z]+, )?(?:{DAY}\.?[ -]{MONTH}|{MONTH} {DAY}),?[ -]{YEAR}{TIME}"
SHORT_DATE = rf"(\d\d?)[-/.](\d\d?)[-/.]({YEAR})({TIME})"
TWO_DIGIT_YEAR = rf"(?:\D*\d\d?(?:\D+\d\d?)?)\D+\d\d{TIME}"
YEARS_AHEAD = 10
"""How far ahead appointments and the like may be."""
EPOCH = pd.Timestamp(0, tz="UTC", unit="s")


@dataclass(frozen=True, eq=False)
class Readings:
    """A column's distinct values under each spelling. NaN is a value that does not fit it."""

    cells: Cells
    kind: str
    option: str
    """The setting that names the spelling."""
    values: Mapping[str, Floats]

    @cached_property
    def parsed(self) -> Mask:
        return np.isfinite(list(self.values.values())).any(axis=0) & ~self.cells.missing

    @cached_property
    def strays(self) -> Mask:
        """The values that are not missing and fit no spelling."""
        return ~(self.parsed | self.cells.missing | self.cells.matches(NO_NUMBER))

    @cached_property
    def fitting(self) -> list[str]:
        """The spellings that explain the whole column."""
        return [name for name, read in self.values.items() if np.isfinite(read[self.parsed]).all()]

    def settle(self, table: Iterable["Readings"]) -> Floats:
        """The values, read in the one spelling that the column, the user or the table implies."""
        cells, flag = self.cells, "--" + self.option.replace("_", "-")
        one, other = (np.where(self.parsed, read, np.nan) for read in self.values.values())
        if not self.fitting:
            raise FedthornError(
                f"{cells.first(self.parsed & np.isnan(one))}, but "
                f"{cells.first(self.parsed & np.isnan(other))}: spell all {self.kind}s one way"
            )
        differing = self.parsed & (one != other)
        if not differing.any():
            return one
        shown = {r.fitting[0] for r in table if r.kind == self.kind and len(r.fitting) == 1}
        asked = getattr(cells.options, self.option)
        for spellings in (self.fitting, [asked] if asked else [], list(shown), self._usual()):
            if len(spellings) == 1:
                return np.where(self.parsed, self.values[spellings[0]], np.nan)
        raise FedthornError(
            f"{cells.first(differing)}, which is a {self.kind} that can be read two ways: "
            f"pass {' or '.join(f'{flag} {name}' for name in self.values)}"
        )

    def _usual(self) -> list[str]:
        """A point in every cell is a fixed number of decimals. Otherwise it would only rescale."""
        fixed = self.cells.matches(r"[^.,]*\.\d{3}\D*")[self.parsed].all()
        return ["point"] if fixed and "point" in self.values else []


def as_numbers(cells: Cells) -> Readings:
    text = cells.folded.str.replace(UNITS, "", regex=True).str.replace("−", "-").str.strip()
    # Accountants write a negative amount as (12) or 12-.
    text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    text = text.str.replace(r"^(.*\d)-$", r"-\1", regex=True)
    values = {"point": _numbers(text, ".", ","), "comma": _numbers(text, ",", ".")}
    stored = ~np.isnan(cells.native)
    values = {name: np.where(stored, cells.native, read) for name, read in values.items()}
    return Readings(cells, "number", "decimal", values)


def as_dates(cells: Cells) -> Readings:
    """Dates as days since 1970."""
    iso = _dates(cells.text[cells.matches(ISO_DATE)].str.upper(), "ISO8601")
    named = _dates(cells.text[cells.matches(NAMED_DATE)], "mixed")
    short = cells.folded[cells.matches(SHORT_DATE)].str.extract(SHORT_DATE)
    values = {}
    for name, (day, month) in {"day-first": (0, 1), "month-first": (1, 0)}.items():
        parts = short[short[month].astype(int) <= 12]
        ordered = parts[month] + "/" + parts[day] + "/" + parts[2] + parts[3]
        dates = _in_century(pd.concat([named, _dates(ordered, "mixed")]), cells)
        days = (pd.concat([iso, dates]) - EPOCH) / pd.Timedelta(days=1)
        values[name] = days.reindex(cells.text.index).to_numpy(np.float64)
    return Readings(cells, "date", "date_order", values)


def _numbers(text: pd.Series, decimal: str, thousands: str) -> Floats:
    group = f"[{thousands} '’]"
    # Groups of two are India's lakhs and crores.
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}}"
    pattern = rf"[+-]?(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[+-]?[0-9]+)?"
    plain = text.str.replace(group, "", regex=True).str.replace(decimal, ".")
    return plain.where(text.str.fullmatch(pattern)).to_numpy(object, na_value=np.nan).astype(float)


def _dates(text: pd.Series, form: str) -> pd.Series:
    with warnings.catch_warnings(action="ignore"):  # they quote cells
        return pd.to_datetime(text, format=form, errors="coerce", utc=True).dt.as_unit("us")


def _in_century(dates: pd.Series, cells: Cells) -> pd.Series:
    """pandas puts a two-digit year within 50 years of today, but records are of the past.

    Only deadlines stay ahead, and dates other than births where none is far ahead.
    """
    if dates.empty or names.says(names.DEADLINE, cells.name):
        return dates
    today = pd.Timestamp.now("UTC")
    ahead = (dates > today) & cells.folded[dates.index].str.fullmatch(TWO_DIGIT_YEAR).astype(bool)
    far = (dates[ahead] > today + pd.DateOffset(years=YEARS_AHEAD)).any()
    past = far or names.says(names.BIRTH, cells.name)
    return dates.mask(ahead & past, dates - pd.DateOffset(years=100))
