"""The two kinds of column, each with what an attacker is assumed to know about it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from fedthorn.errors import FedthornError
from fedthorn.tables.encodings import ENCODINGS, Floats, Integers

Level = str | int | float | bool | None

#: A number counts as recovered within this many standard deviations (TabLeak's metric).
TOLERANCE = 0.319
MAX_DECIMALS = 6
MAX_LEVELS = 2000
#: Target encoding pulls a level's class shares towards the overall ones by this many rows.
TARGET_SMOOTHING = 10.0


@dataclass(frozen=True)
class NumericColumn:
    """A number, with its moments, its range and how many decimals it is recorded to."""

    name: str | int
    dtype: str
    mean: float
    std: float
    low: float
    high: float
    decimals: int | None

    width = 1

    @classmethod
    def fit(cls, name: str | int, values: "pd.Series[Any]") -> Self:
        numbers = _numbers(name, values)
        spread = float(numbers.std(ddof=1)) if np.ptp(numbers) > 0 else 0.0
        return cls(
            name=name,
            dtype=str(values.dtype),
            mean=float(numbers.mean()),
            std=spread,
            low=float(numbers.min()),
            high=float(numbers.max()),
            decimals=_decimals(numbers, single=str(values.dtype).lower() == "float32"),
        )

    @property
    def tolerance(self) -> float:
        """The largest error, in the column's units, that still counts as recovered."""
        return TOLERANCE * self.std

    def moments(self) -> tuple[Floats, Floats]:
        return np.array([self.mean]), np.array([self.std])

    def cells(self, values: "pd.Series[Any]") -> Floats:
        """Return the column as plain numbers."""
        return _numbers(self.name, values)

    def encode(self, values: "pd.Series[Any]") -> Floats:
        return self.cells(values)[:, None]

    def decode(self, inputs: Floats) -> "pd.Series[Any]":
        numbers = inputs[:, 0].clip(self.low, self.high)
        if self.decimals is not None:
            numbers = numbers.round(self.decimals)
        return pd.Series(numbers).astype(pd.api.types.pandas_dtype(self.dtype))


@dataclass(frozen=True)
class CategoricalColumn:
    """A category, with each level's share of the rows and its code. ``None`` is "missing"."""

    name: str | int
    dtype: str
    ordered: bool
    levels: list[Level]
    shares: list[float]
    encoding: str
    label_shares: list[list[float]]

    @classmethod
    def fit(
        cls, name: str | int, values: "pd.Series[Any]", encoding: str, classes: Integers | None
    ) -> Self:
        categories = pd.Categorical(values)
        levels = [_plain(name, level) for level in categories.categories]
        if categories.isna().any():
            levels.append(None)
        if len(levels) > MAX_LEVELS:
            raise FedthornError(
                f"Column {name!r} has {len(levels):,} levels, above the limit of {MAX_LEVELS:,}: "
                "drop it if it is an identifier, or merge its rare levels."
            )
        index = categories.codes.astype(np.int64) % len(levels)
        return cls(
            name=name,
            dtype=str(values.dtype),
            ordered=bool(categories.ordered),
            levels=levels,
            shares=(np.bincount(index, minlength=len(levels)) / len(index)).tolist(),
            encoding=encoding,
            label_shares=[] if classes is None else _label_shares(index, len(levels), classes),
        )

    @cached_property
    def codes(self) -> Floats:
        """One row of unstandardised inputs per level."""
        return ENCODINGS[self.encoding].codes(len(self.levels), np.array(self.label_shares))

    @property
    def width(self) -> int:
        return int(self.codes.shape[1])

    def moments(self) -> tuple[Floats, Floats]:
        shares = np.array(self.shares)
        mean = shares @ self.codes
        varies = np.ptp(self.codes[shares > 0], axis=0) > 0
        return mean, np.sqrt(shares @ (self.codes - mean) ** 2) * varies

    def cells(self, values: "pd.Series[Any]") -> Integers:
        """Return each value's index among the levels."""
        position = {level: index for index, level in enumerate(self.levels)}
        index, distinct = pd.factorize(values, use_na_sentinel=False)
        try:
            known = [position[None if pd.isna(value) else value] for value in distinct]
        except KeyError:
            raise FedthornError(
                f"Column {self.name!r} holds a value that the encoder was not fitted on: "
                "fit it on a table with every level."
            ) from None
        return np.array(known, dtype=np.int64)[index]

    def encode(self, values: "pd.Series[Any]") -> Floats:
        return self.codes[self.cells(values)]

    def decode(self, inputs: Floats) -> "pd.Series[Any]":
        index = ENCODINGS[self.encoding].decode(inputs, self.codes)
        values = pd.Series(np.array(self.levels, dtype=object)[index], dtype=object)
        if self.dtype != "category":
            return values.astype(pd.api.types.pandas_dtype(self.dtype))
        named = [level for level in self.levels if level is not None]
        return values.astype(pd.CategoricalDtype(named, ordered=self.ordered))


Column = NumericColumn | CategoricalColumn


def _numbers(name: str | int, values: "pd.Series[Any]") -> Floats:
    numbers: Floats = pd.to_numeric(values, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if not np.isfinite(numbers).all():
        raise FedthornError(
            f"Numeric column {name!r} has missing, infinite or non-numeric values, which a "
            "network cannot take: fill them as the clients do."
        )
    return numbers


def _decimals(numbers: Floats, single: bool) -> int | None:
    """Return the fewest decimals that write every value, or None if the values need more."""
    precision = np.finfo(np.float32 if single else np.float64).eps
    for decimals in range(MAX_DECIMALS + 1):
        if np.allclose(numbers.round(decimals), numbers, rtol=2 * precision, atol=0):
            return decimals
    return None


def _plain(name: str | int, level: object) -> Level:
    level = level.item() if isinstance(level, np.generic) else level
    if not isinstance(level, str | int | float):
        raise FedthornError(
            f"Column {name!r} holds {type(level).__name__} values, which have no encoding: "
            "convert them to numbers or text."
        )
    return level


def _label_shares(index: Integers, levels: int, classes: Integers) -> list[list[float]]:
    counts = np.zeros((levels, classes.max() + 1))
    np.add.at(counts, (index, classes), 1)
    counts += TARGET_SMOOTHING * counts.sum(axis=0) / len(index)
    shares: list[list[float]] = (counts / counts.sum(axis=1, keepdims=True)).tolist()
    return shares
