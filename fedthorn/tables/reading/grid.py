"""Lines of cells into a table: where the header is, and which lines are rows."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any, NamedTuple

import pandas as pd

from fedthorn.errors import FedthornError, require

MAX_ROWS = 5_000_000
MAX_COLUMNS = 1000
MAX_CELLS = 100_000_000
HEADER_WITHIN = 50
"""The header is among this many lines, after any title."""
CHUNK_ROWS = 10_000


class Line(NamedTuple):
    number: int
    cells: Sequence[Any]


@dataclass(frozen=True, eq=False)
class RawTable:
    """Untyped cells under their column names. The index says where each row is in the file."""

    cells: pd.DataFrame
    unit: str
    """What the index counts: a file's lines, or rows."""


def fold(name: object) -> str:
    """What is left of a name without its letter case, stray spaces and form of accents."""
    text = unicodedata.normalize("NFKC", "" if name is None else str(name))
    return " ".join(re.sub("[\u200b\ufeff]", "", text).split()).casefold()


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


def find_header(head: Sequence[Line], label: str) -> Line | None:
    """The first line that names the label and is not much narrower than the table."""
    return next((line for line in _wide(head) if fold(label) in map(fold, line.cells)), None)


def no_label(label: str, heads: Iterable[Sequence[Line]]) -> FedthornError:
    """The first line may be a record, not a header, so only a near miss is quoted from it."""
    names = [str(cell).strip() for head in heads for line in _wide(head)[:1] for cell in line.cells]
    if close := get_close_matches(label, names, n=1):
        return FedthornError(f"the table has no column {label!r}; did you mean {close[0]!r}?")
    return FedthornError(
        f"the table has no header with the column {label!r} beside others: check --label, and "
        "that a line above the rows names the columns, split by commas, semicolons, tabs or |"
    )


def assemble(header: Line, lines: Iterator[Line], unit: str) -> RawTable:
    """The lines below the header, but for blank ones and repeats of the header."""
    width = _extent(header.cells)
    check_size(0, width)
    rows = _rows(header, lines, width, unit)
    chunks, count = [], 0
    while chunk := list(islice(rows, CHUNK_ROWS)):
        count += len(chunk)
        check_size(count, width)
        numbers, cells = zip(*chunk, strict=True)
        chunks.append(pd.DataFrame(cells, index=numbers))
    require(chunks, f"the table has no rows below its header on {unit} {header.number}")
    names = ["" if cell is None else cell for cell in header.cells[:width]]
    return RawTable(pd.concat(chunks).set_axis(names, axis=1), unit)


def _rows(header: Line, lines: Iterator[Line], width: int, unit: str) -> Iterator[Line]:
    for number, cells in lines:
        extent = _extent(cells)
        if number <= header.number or not extent or cells == header.cells:
            continue
        if extent > width or len(cells) < width:
            raise FedthornError(
                f"{unit} {number} has {extent if extent > width else len(cells)} cells, but the "
                f"header on {unit} {header.number} has {width}: delete it if it is a note or was "
                "cut short, and put quotes round any cell that holds the separator"
            )
        yield Line(number, cells[:width])


def _wide(head: Sequence[Line]) -> list[Line]:
    filled = [sum(map(_filled, line.cells)) for line in head]
    least = max(1, max(filled, default=0) / 2)
    return [line for line, count in zip(head, filled, strict=True) if count > least]


def _extent(cells: Sequence[Any]) -> int:
    """The position of the last cell that holds anything."""
    extent = len(cells)
    while extent and not _filled(cells[extent - 1]):
        extent -= 1
    return extent


def _filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None
