"""A user's table, as people really save it, turned into typed columns and class numbers."""

from dataclasses import dataclass
from typing import Any

from fedthorn.tables.reading import reader
from fedthorn.tables.table import ColumnNote

__all__ = ["ColumnNote", "Dataset", "read_table"]


@dataclass(frozen=True, eq=False)
class Dataset:
    """A `Table` with its classes counted, until the audit takes a `Table`."""

    features: Any
    labels: Any
    classes: int
    ordered: bool
    notes: tuple[ColumnNote, ...]
    unlabelled: int


def read_table(source: Any, options: Any, *, prepared: bool = False) -> Dataset:
    table = reader.read_table(source, options, prepared=prepared)
    classes = int(table.labels.max()) + 1
    return Dataset(
        table.features, table.labels, classes, table.ordered, table.notes, table.unlabelled
    )
