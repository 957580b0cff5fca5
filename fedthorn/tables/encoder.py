"""Tables to network inputs and back, and the schema file that tells an attacker how."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedthorn.errors import FedthornError
from fedthorn.tables.columns import CategoricalColumn, Column, NumericColumn
from fedthorn.tables.encodings import ENCODINGS, Floats, Integers

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
MAX_WIDTH = 10_000


class TableEncoder:
    """Encodes categories, then standardises every input to mean 0 and deviation 1.

    It keeps what an attacker is assumed to know and no row: column names and types, levels and
    their shares, and each number's mean, deviation, range and decimals.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = tuple(columns)
        edges = list(accumulate((column.width for column in columns), initial=0))
        #: The inputs that each column fills, and how many there are in all.
        self.slices = tuple(slice(start, stop) for start, stop in pairwise(edges))
        self.width = edges[-1]
        if self.width > MAX_WIDTH:
            raise FedthornError(
                f"The table encodes to {self.width:,} inputs, above the limit of {MAX_WIDTH:,}: "
                "drop identifier columns, merge rare levels or use the binary encoding."
            )
        means, deviations = zip(*(column.moments() for column in columns), strict=True)
        spread = np.concatenate(deviations)
        self.mean: Floats = np.concatenate(means)
        self.std: Floats = np.where(spread > 0, spread, 1.0)

    @classmethod
    def fit(
        cls,
        features: pd.DataFrame,
        encoding: str = "one-hot",
        *,
        labels: ArrayLike | None = None,
        categorical: Collection[str | int] = (),
    ) -> Self:
        """Learn the schema of ``features``.

        Integer and float columns are numbers unless named in ``categorical``; all others are
        categories. Only the ``target`` encoding reads ``labels``.
        """
        if encoding not in ENCODINGS:
            raise FedthornError(f"Unknown encoding {encoding!r}: use {', '.join(ENCODINGS)}.")
        _check_table(features, categorical)
        classes = _classes(labels, len(features)) if ENCODINGS[encoding].needs_labels else None
        columns: list[Column] = []
        for name in features.columns.tolist():
            values = features[name]
            if values.dtype.kind in "iuf" and name not in categorical:
                columns.append(NumericColumn.fit(name, values))
            else:
                columns.append(CategoricalColumn.fit(name, values, encoding, classes))
        return cls(columns)

    @property
    def names(self) -> list[str | int]:
        return [column.name for column in self.columns]

    def encode(self, features: pd.DataFrame) -> "Tensor":
        """Return the ``(rows, width)`` float32 inputs. Columns outside the schema are ignored."""
        import torch  # late, so that a faulty table is refused without waiting for it

        _check_table(features, self.names)
        inputs = np.empty((len(features), self.width), dtype=np.float32)
        for column, part in zip(self.columns, self.slices, strict=True):
            raw = column.encode(features[column.name])
            inputs[:, part] = (raw - self.mean[part]) / self.std[part]
        return torch.from_numpy(inputs)

    def decode(self, inputs: "Tensor") -> pd.DataFrame:
        """Return the nearest valid rows, in the original columns, types and units."""
        if inputs.ndim != 2 or inputs.shape[1] != self.width:
            raise FedthornError(
                f"Cannot decode shape {tuple(inputs.shape)}: expected (rows, {self.width})."
            )
        raw = inputs.detach().cpu().double().numpy() * self.std + self.mean
        parts = zip(self.columns, self.slices, strict=True)
        return pd.DataFrame({column.name: column.decode(raw[:, part]) for column, part in parts})

    def cells(self, features: pd.DataFrame) -> Floats:
        """Return a ``(rows, columns)`` array of numbers in their units and of level indices."""
        _check_table(features, self.names)
        cells = [column.cells(features[column.name]) for column in self.columns]
        return np.column_stack(cells).astype(np.float64)

    def to_dict(self) -> dict[str, Any]:
        """Return the schema as plain JSON values."""
        return {"format": FORMAT, "columns": [asdict(column) for column in self.columns]}

    @classmethod
    def from_dict(cls, schema: dict[str, Any]) -> Self:
        if schema["format"] > FORMAT:
            raise FedthornError(
                f"The schema has format {schema['format']}, newer than this release reads: "
                "upgrade fedthorn."
            )
        return cls(
            [
                CategoricalColumn(**fields) if "levels" in fields else NumericColumn(**fields)
                for fields in schema["columns"]
            ]
        )

    def save(self, path: str | Path) -> None:
        """Write the schema as JSON."""
        Path(path).write_text(json.dumps(self.to_dict(), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a schema that ``save`` wrote."""
        try:
            return cls.from_dict(json.loads(Path(path).read_bytes()))
        except FedthornError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FedthornError(
                f"Cannot read the schema {path} ({type(error).__name__}: {error}): "
                "write it with TableEncoder.save."
            ) from error


def _check_table(features: pd.DataFrame, needed: Collection[str | int]) -> None:
    if not isinstance(features, pd.DataFrame):
        raise FedthornError(f"Expected a pandas DataFrame, not {type(features).__name__}.")
    if features.empty:
        raise FedthornError("The table has no rows or no columns, so there is nothing to encode.")
    if features.columns.has_duplicates:
        repeated = features.columns[features.columns.duplicated()].tolist()
        raise FedthornError(f"The table repeats the column names {repeated}: rename them.")
    if missing := [name for name in needed if name not in features.columns]:
        raise FedthornError(f"The table lacks the columns {missing}: check their spelling.")


def _classes(labels: ArrayLike | None, rows: int) -> Integers:
    if labels is None or np.shape(labels) != (rows,):
        raise FedthornError("This encoding is computed from the labels: pass one per row.")
    classes, names = pd.factorize(np.asarray(labels), sort=True)
    if len(names) < 2 or classes.min() < 0:
        raise FedthornError("This encoding needs two or more classes and no missing label.")
    return classes.astype(np.int64)
