"""One column's cells, held as its distinct values so that each is parsed once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from string import ascii_lowercase
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedthorn.errors import FedthornError
from fedthorn.settings.tables import TableOptions
from fedthorn.tables.encodings import Floats, Integers
from fedthorn.tables.reading.grid import INVISIBLE, fold

Mask = NDArray[np.bool_]

MARKS = ("na", "-", "–", "—", ".")
"""These mean a missing value as a rule, but are values in some columns."""
MISSING = ("", "?", "n/a", "n.a.", "#n/a", "nan", "nat", "null", "<na>", "\\n", *MARKS)
ALLELE_PAIR = "|".join(f"{letter}[/|]?{letter}" for letter in ascii_lowercase)
GENOTYPE = rf"(?:(?:{ALLELE_PAIR}) ?)+|(?:d*cc?d*ee?/?)+"
"""Aa, A/a, AaBb and the Rh system's CcDEe, in which a capital marks an allele."""
LONGEST_QUOTE = 40


def normalise(text: pd.Series, keep_case: bool = False) -> pd.Series:
    """One spelling for `Yes`, `yes` and `yes.`, and for `1` and `1.0`."""
    text = text.str.replace(r"\s+", " ", regex=True).str.removesuffix(".")
    text = text.str.replace(r"^(-?\d+)[.,]00?$", r"\1", regex=True)
    if keep_case:
        return text
    folded = text.str.casefold()
    return folded.mask(folded.str.fullmatch(GENOTYPE), text)


@dataclass(frozen=True, eq=False)
class Cells:
    """Row i holds distinct value `codes[i]`. The other arrays have an entry per distinct value."""

    name: str
    codes: NDArray[np.intp]
    text: pd.Series
    native: Floats
    """The value where the file stored a number and not text, and NaN elsewhere."""
    places: pd.Index
    unit: str
    options: TableOptions
    as_written: bool = False
    """Whether letter case tells values apart."""
    marks_are_values: bool = False

    @classmethod
    def of(
        cls, name: str, values: pd.Series, unit: str, options: TableOptions, as_written: bool
    ) -> Self:
        try:
            codes, distinct = pd.factorize(values, use_na_sentinel=False)
        except (TypeError, NotImplementedError):
            raise FedthornError(
                f"column {name!r} holds lists or records, not single values: "
                "split it into columns, or leave it out with --ignore"
            ) from None
        objects = pd.Series(distinct.astype(object), dtype=object)
        try:
            text = objects.astype("string").fillna("").str.normalize("NFKC")
        except UnicodeError:
            raise FedthornError(
                f"column {name!r} holds bytes that are not text: leave it out with --ignore"
            ) from None
        text = text.str.replace(INVISIBLE, "", regex=True).str.strip()
        native = objects.where(objects.map(_is_number)).to_numpy(np.float64, na_value=np.nan)
        if str(values.dtype).lower() == "float32":  # so that 0.1 keeps its one decimal
            native = native.astype(np.float32).astype(str).astype(np.float64)
        return cls(name, codes, text, native, values.index, unit, options, as_written, as_written)

    @cached_property
    def folded(self) -> pd.Series:
        return self.text.str.lower()

    @cached_property
    def keys(self) -> pd.Series:
        """The same for all the spellings of one value."""
        keys = normalise(self.text, self.as_written)
        if keys[~self.missing].nunique() == 1:  # then the case is all that there is, as in K and k
            keys = normalise(self.text, keep_case=True)
        if self.matches(r"\d+\.\d*[1-9]\d*").any():  # among such codes, 250.0 is not 250
            keys = keys.mask(self.matches(r"\d+\.0+"), self.text)
        return keys

    @cached_property
    def declared_missing(self) -> Mask:
        """The values that the user has listed as missing."""
        words = self.options.missing or ()
        coded = pd.to_numeric(pd.Series(words), errors="coerce").dropna()
        return self.folded.isin([*map(fold, words)]).to_numpy(bool) | np.isin(self.native, coded)

    @cached_property
    def missing(self) -> Mask:
        missing = self.folded.isin(MISSING).to_numpy(bool)
        if self.marks_are_values:
            missing = missing & ~self.folded.isin(MARKS).to_numpy(bool)
        elif (dashes := self.matches("[-–—]")).any() and self.matches(r"\d?\++").any():
            missing = missing & ~dashes  # a negative test, beside + or 2+
        return missing | self.declared_missing

    def places_among(self, levels: Sequence[str]) -> Integers:
        """For each value, the level that is written the same or else nearly so, or -1."""
        known = pd.Series(levels, dtype="string").str.normalize("NFKC").str.strip()
        places = np.full(len(self.text), -1, np.int64)
        for spell in (lambda text: text, lambda text: normalise(text, keep_case=True), normalise):
            first = {key: place for place, key in reversed([*enumerate(spell(known))])}
            open_ = (places < 0) & ~self.declared_missing
            places[open_] = [first.get(key, -1) for key in spell(self.text[open_])]
        return places

    def matches(self, pattern: str) -> Mask:
        return self.folded.str.fullmatch(pattern).to_numpy(bool)

    def rows(self, chosen: Mask) -> int:
        """How many rows hold one of the chosen values."""
        return int(chosen[self.codes].sum())

    def first(self, chosen: Mask) -> str:
        """Where the first of the chosen values is, and its shape, to start an error message."""
        row = int(chosen[self.codes].argmax())
        value = self.text.iloc[self.codes[row]][:LONGEST_QUOTE]
        shape = re.sub(r"\d", "9", re.sub(r"[^\W\d]", "x", value))
        quoted = repr(value) if self.options.show_values else f"a value shaped like {shape!r}"
        return f"{self.unit} {self.places[row]}, column {self.name!r}, has {quoted}"


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, bool | complex)
