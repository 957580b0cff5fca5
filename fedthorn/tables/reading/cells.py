"""One column's cells, held as its distinct values so that each is parsed once."""

import re
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedthorn.errors import FedthornError
from fedthorn.settings.tables import TableOptions
from fedthorn.tables.reading.grid import fold

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]

MISSING = ("", "?", "na", "n/a", "n.a.", "#n/a", "nan", "nat", "null", "<na>", "\\n", "-", "–", "—")
LONGEST_QUOTE = 40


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

    @classmethod
    def of(cls, name: str, values: pd.Series, unit: str, options: TableOptions) -> Self:
        try:
            codes, distinct = pd.factorize(values, use_na_sentinel=False)
        except (TypeError, NotImplementedError):
            raise FedthornError(
                f"column {name!r} holds lists or records, not single values: "
                "split it into columns, or leave it out with --ignore"
            ) from None
        objects = pd.Series(distinct.astype(object), dtype=object)
        text = objects.astype("string").fillna("").str.normalize("NFKC").str.strip()
        native = objects.where(objects.map(_is_number)).to_numpy(np.float64, na_value=np.nan)
        if str(values.dtype).lower() == "float32":  # so that 0.1 keeps its one decimal
            native = native.astype(np.float32).astype(str).astype(np.float64)
        return cls(name, codes, text, native, values.index, unit, options)

    @cached_property
    def folded(self) -> pd.Series:
        return self.text.str.lower()

    @cached_property
    def keys(self) -> pd.Series:
        """The same for values that differ only in letter case, spacing or a closing full stop."""
        return self.folded.str.replace(r"\s+", " ", regex=True).str.removesuffix(".")

    @cached_property
    def missing(self) -> Mask:
        words = [*MISSING, *map(fold, self.options.missing or ())]
        coded = pd.to_numeric(pd.Series(self.options.missing or ()), errors="coerce").dropna()
        return self.folded.isin(words).to_numpy(bool) | np.isin(self.native, coded)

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
