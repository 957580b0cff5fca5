"""The one container for labelled rows: a user's file, a site's, a built-in table, or a batch."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from fedthorn.tables.encoder import TableEncoder
from fedthorn.tables.encodings import Floats, Integers

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ColumnNote:
    """How a column was read. It holds counts and no value."""

    name: str
    kind: str
    """number, date, category, label, person, or left out."""
    detail: str


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Rows that are ready to encode (numbers without gaps, and categories) and their labels."""

    features: pd.DataFrame
    labels: Integers
    """Each row's place in `classes` or, where the label is a number, in `label_values`."""
    classes: tuple[str, ...] = ()
    ordered: bool = False
    """Whether the labels have an order, which their numbers follow."""
    label_values: Floats | None = None
    """The distinct values, from the lowest, of a label that is a number and has no classes."""
    persons: Integers | None = None
    """Whose each row is, counted from 0, if a column says so."""
    train_rows: int | None = None
    """Where the table comes with a split: this many rows train, and the rest test."""
    notes: tuple[ColumnNote, ...] = ()
    unlabelled: int = 0
    """How many rows were left out because they have no label."""
    schema: TableEncoder | None = field(default=None, kw_only=True)
    """The encoder, if it is not to be fitted to these rows."""

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def encoder(self) -> TableEncoder:
        """What a network sees the rows through."""
        return self.schema or TableEncoder.fit(self.features)

    @cached_property
    def inputs(self) -> "Tensor":
        return self.encoder.encode(self.features)

    def encoded(self, encoding: str | TableEncoder) -> Self:
        """The same rows, seen through an encoder or through one of `ENCODINGS` fitted to them."""
        if isinstance(encoding, str):
            encoding = TableEncoder.fit(self.features, encoding, labels=self.labels)
        return replace(self, schema=encoding)

    def take(self, chosen: Integers | slice) -> Self:
        """Some of the rows, encoded as the whole table is."""
        return replace(
            self,
            features=self.features.iloc[chosen],
            labels=self.labels[chosen],
            persons=None if self.persons is None else self.persons[chosen],
            train_rows=None,
            schema=self.encoder,
        )

    def draw(self, count: int, others: int, random: np.random.Generator) -> tuple[Self, Self]:
        """A random batch of `count` rows, and at most `others` of the rest."""
        order = random.permutation(len(self))
        return self.take(order[:count]), self.take(order[count : count + others])

    @property
    def train(self) -> Self:
        return self.take(slice(self.train_rows))

    @property
    def test(self) -> Self:
        return self.take(slice(len(self.train), None))

    @property
    def train_features(self) -> pd.DataFrame:
        return self.train.features

    @property
    def train_labels(self) -> Integers:
        return self.train.labels

    @property
    def test_features(self) -> pd.DataFrame:
        return self.test.features

    @property
    def test_labels(self) -> Integers:
        return self.test.labels
