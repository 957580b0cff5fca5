"""Lines of cells into a grid: which lines are rows, and what each column is called."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

import pandas as pd

from fedthorn.errors import require

MAX_ROWS = 5_000_000
MAX_COLUMNS = 1000
MAX_CELLS = 100_000_000
CHUNK_ROWS = 10_000
MOST_LINES_NAMED = 10
INVISIBLE = "[\x00\u200b\ufeff]|\x1b\\[[0-9;]*m"
"""Padding, marks of no width, and a terminal's colours."""


class Line(NamedTuple):
    number: int
    cells: Sequence[Any]


@dataclass(frozen=True, eq=False)
class Grid:
    """Untyped cells under distinct names. The index says where each row is in the file."""

    cells: pd.DataFrame
    unit: str
    """What the index counts: a file's lines, or rows."""
    headers: dict[str, Any]
    """Each column's name as the table gave it."""
    problems: Sequence[str] = ()

    @classmethod
    def of(cls, cells: pd.DataFrame, unit: str, problems: Sequence[str] = ()) -> Self:
        """Of columns that share a name, copies are one, and others `name (1)` and `name (2)`."""
        names: dict[int, str] = {}
        namesakes: dict[str, list[int]] = defaultdict(list)
        for place, header in enumerate(cells.columns):
            name = _tidy(header) or f"column {place + 1}"
            earlier = namesakes[fold(name)]
            if not any(cells.iloc[:, place].equals(cells.iloc[:, each]) for each in earlier):
                earlier.append(place)
                names[place] = name
        taken = Counter(map(fold, names.values()))
        for places in (places for places in namesakes.values() if len(places) > 1):
            free = (
                n for n in range(1, 2 * len(names)) if not taken[fold(f"{names[places[0]]} ({n})")]
            )
            names |= {
                place: f"{names[place]} ({n})" for place, n in zip(places, free, strict=False)
            }
        named = cells.iloc[:, list(names)].set_axis(list(names.values()), axis=1)
        return cls(named, unit, {name: cells.columns[n] for n, name in names.items()}, problems)

    def find(self, name: object) -> list[str]:
        """The columns that a user means: by name, by a name that they share, or by position."""
        for meant in (
            lambda column: fold(column) == fold(name),
            lambda column: fold(self.headers[column]) == fold(name),
            lambda column: column == f"column {name}",
        ):
            if found := [column for column in self.headers if meant(column)]:
                return found
        return []


def fold(name: object) -> str:
    """What is left of a name without its letter case, stray spaces and form of accents."""
    return unicodedata.normalize("NFKC", _tidy(name)).casefold()


def without_place(name: str) -> str:
    """`score` for `score (2)`."""
    return re.sub(r" \(\d+\)$", "", name)


def check_size(rows: int, columns: int) -> None:
    require(
        columns <= MAX_COLUMNS,
        f"the table has {columns:,} columns, above the limit of {MAX_COLUMNS:,}: "
        "keep those that the model uses",
    )
    require(
        rows <= MAX_ROWS and rows * columns <= MAX_CELLS,
        f"the table has about {rows:,} rows of {columns:,} columns, above the limit of "
        f"{MAX_ROWS:,} rows or {MAX_CELLS:,} cells: audit a random sample of its rows",
    )


def assemble(header: Line, lines: Iterator[Line], unit: str) -> Grid:
    """The lines below the header, but for blank ones and repeats of the header."""
    width = extent(header.cells) or len(header.cells)
    check_size(0, width)
    ragged: list[tuple[int, int]] = []
    rows = _rows(header, lines, width, ragged)
    chunks, count = [], 0
    while chunk := list(islice(rows, CHUNK_ROWS)):
        count += len(chunk)
        check_size(count, width)
        numbers, cells = zip(*chunk, strict=True)
        chunks.append(pd.DataFrame(cells, index=numbers))
    problems = [_ragged_lines(ragged, width, unit)] if ragged else []
    require(
        chunks,
        "".join(problems) or f"the table has no rows below its header on {unit} {header.number}",
    )
    names = ["" if cell is None else cell for cell in header.cells[:width]]
    return Grid.of(pd.concat(chunks).set_axis(names, axis=1), unit, problems)


def extent(cells: Sequence[Any]) -> int:
    """The position of the last cell that holds anything."""
    last = len(cells)
    while last and not filled(cells[last - 1]):
        last -= 1
    return last


def filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _rows(
    header: Line, lines: Iterator[Line], width: int, ragged: list[tuple[int, int]]
) -> Iterator[Line]:
    """Lines of another width go to `ragged`, as their number and their width."""
    for number, cells in lines:
        last = extent(cells)
        if number <= header.number or not last or cells == header.cells:
            continue
        if last > width or len(cells) < width:
            ragged.append((number, last if last > width else len(cells)))
        else:
            yield Line(number, cells[:width])


def _ragged_lines(ragged: Sequence[tuple[int, int]], width: int, unit: str) -> str:
    named = [f"{unit} {number} has {cells} cells" for number, cells in ragged[:MOST_LINES_NAMED]]
    more = f" and {rest:,} more {unit}s differ" if (rest := len(ragged) - len(named)) else ""
    return (
        f"{', '.join(named)}{more}, but the table has {width} columns: delete a {unit} that is a "
        "note or was cut short, and put quotes round any cell that holds the separator"
    )


def _tidy(name: object) -> str:
    return " ".join(re.sub(INVISIBLE, "", "" if name is None else str(name)).split())
