"""A file or a DataFrame, opened: its label, its columns by name, and its problems so far."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from fedthorn.errors import FedthornError, require
from fedthorn.settings.tables import TableOptions
from fedthorn.tables.encodings import Integers
from fedthorn.tables.reading.cells import Cells
from fedthorn.tables.reading.files import grid_of, read_file
from fedthorn.tables.reading.header import no_column
from fedthorn.tables.reading.labels import Labels
from fedthorn.tables.reading.problems import Problems
from fedthorn.tables.table import ColumnNote


class Source:
    def __init__(self, table: str | Path | pd.DataFrame, options: TableOptions) -> None:
        require(options.label is not None, "name the column that the model predicts with --label")
        in_memory = isinstance(table, pd.DataFrame)
        self.grid = grid_of(table) if in_memory else read_file(Path(table), options)
        self.options = options
        self.rows = self.grid.cells
        self.problems = Problems(self.grid.problems)
        self.ignored = self.find(options.ignore)
        self.numeric = self.find(options.numeric)
        self.categorical = self.find(options.categorical)
        for name in (name for name in self.numeric if name in self.categorical):
            self.problems.found.append(
                f"{name!r} is in both --numeric and --categorical: choose one"
            )
        self.label = self.one(options.label)

    def find(self, wanted: Iterable[str] | None) -> list[str]:
        """The columns that a flag lists. A name that is none of them is a problem."""
        found = {name: self.grid.find(name) for name in wanted or ()}
        unknown = (name for name, columns in found.items() if not columns)
        self.problems.found += [str(no_column(name, self.grid.headers)) for name in unknown]
        return [column for columns in found.values() for column in columns]

    def one(self, name: object) -> str:
        """The one column of that name."""
        found = self.grid.find(name)
        if not found:
            raise no_column(str(name), self.grid.headers)
        found = [column for column in found if column not in self.ignored] or found
        if len(found) > 1:
            raise FedthornError(
                f"{len(found)} different columns are named {name!r}: pick one, such as {found[0]!r}"
            )
        return found[0]

    def cells(self, name: str) -> Cells:
        as_written = name in self.categorical
        return Cells.of(name, self.rows[name], self.grid.unit, self.options, as_written)

    def keep(self, labels: Labels) -> None:
        """From here on, read only the rows that have a label."""
        self.rows = self.rows[labels.kept] if labels.unlabelled else self.rows

    def persons(self, name: str) -> tuple[ColumnNote, Integers]:
        """A number for each row's person. A row that names nobody is a person of its own."""
        cells = self.cells(name)
        # Letter case tells some systems' identifiers apart.
        named = pd.factorize(cells.text)[0][cells.codes]
        own = -1 - np.arange(len(named))
        persons, distinct = pd.factorize(np.where(cells.missing[cells.codes], own, named))
        detail = f"{len(distinct):,} people; not given to the model"
        return ColumnNote(name, "person", detail), persons.astype(np.int64)
