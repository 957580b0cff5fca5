"""Which line names the columns. A record must never pass for it, since names are not masked."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

from fedthorn.errors import FedthornError
from fedthorn.settings.tables import TableOptions
from fedthorn.tables.reading.cells import MISSING
from fedthorn.tables.reading.grid import Line, extent, filled, fold, without_place

HEADER_WITHIN = 50
"""The header is among this many lines, after any title."""
FIGURES = re.compile(r"\W*\d[\d\W]*")
"""A number or a date, in any spelling."""


def find_header(head: Sequence[Line], options: TableOptions) -> Line | None:
    """The first line that names the label, is not much narrower than the table, and is no record.

    A file that is said to have no header is given one, above its first row.
    """
    lines = _wide(head)
    if lines and (options.columns or not options.header):
        names = options.columns or [""] * max(extent(line.cells) for line in lines)
        fits = len(names) >= extent(lines[0].cells) and len(names) <= len(lines[0].cells)
        return Line(lines[0].number - 1, list(names)) if fits else None
    wanted = {fold(options.label), without_place(fold(options.label))}
    for place, line in enumerate(lines):
        if labels := [n for n, cell in enumerate(line.cells) if fold(cell) in wanted]:
            return None if _is_record(line, lines[place + 1 :], labels[0]) else line
    return None


def no_header(options: TableOptions, heads: Iterable[Sequence[Line]]) -> FedthornError:
    """A near miss is quoted only from a line that is plainly a header."""
    tables = [lines for head in heads if (lines := _wide(head))]
    if options.columns and tables:
        width = max(extent(lines[0].cells) for lines in tables)
        return FedthornError(
            f"--columns gives {len(options.columns)} names, but the first row has {width} cells"
        )
    headers = [first for first, *below in tables if not _is_record(first, below)]
    names = [str(cell).strip() for line in headers for cell in line.cells]
    return FedthornError(
        _near_miss(str(options.label), names)
        or f"the table has no header with the column {options.label!r} beside others: check "
        "--label, and that commas, semicolons, tabs or | split the cells. If no line names the "
        "columns, name them with --columns, or pass --no-header and the label's position"
    )


def no_column(name: str, names: Iterable[str]) -> FedthornError:
    return FedthornError(_near_miss(name, names) or f"the table has no column {name!r}")


def _near_miss(name: str, names: Iterable[str]) -> str | None:
    spelt = {fold(each): each for each in names}
    close = get_close_matches(fold(name), spelt, n=1)
    return f"the table has no column {name!r}; did you mean {spelt[close[0]]!r}?" if close else None


def _is_record(line: Line, below: Sequence[Line], label: int | None = None) -> bool:
    """Whether the line is like those below it, going by each cell and the column under it."""
    cells = [fold(cell) for cell in line.cells[: extent(line.cells)]]
    if _counts_up([cell for cell in cells if cell]):
        return False
    rows = [row.cells for row in below if row.cells != line.cells]
    signs = [_sign(cell, [row[n] for row in rows if n < len(row)]) for n, cell in enumerate(cells)]
    if label is not None and signs.pop(label) not in ("recurs", "figure"):
        return signs.count("recurs") > len(signs) / 2 and "word over figures" not in signs
    if alike := signs.count("recurs") + signs.count("figure"):
        return alike > signs.count("word over figures")
    return not {"word over figures", "stands out"} & set(signs)


def _sign(cell: str, under: Sequence[Any]) -> str | None:
    column = [text for text in map(fold, under) if text not in MISSING]
    if cell in MISSING or not column:
        return None
    if sum(bool(FIGURES.fullmatch(text)) for text in column) > len(column) / 2:
        return "figure" if FIGURES.fullmatch(cell) else "word over figures"
    if cell in column:
        return "recurs"
    return "stands out" if len(set(column)) <= len(column) / 2 else None


def _counts_up(cells: Sequence[str]) -> bool:
    """Columns may be named 0, 1, 2, as pandas names them, or by the year."""
    numbers = [int(cell) for cell in cells if re.fullmatch("[0-9]{1,4}", cell)]
    return len(numbers) == len(cells) > 2 and all(b == a + 1 for a, b in pairwise(numbers))


def _wide(head: Sequence[Line]) -> list[Line]:
    counts = [sum(map(filled, line.cells)) for line in head]
    least = max(1, max(counts, default=0) / 2)
    return [line for line, count in zip(head, counts, strict=True) if count > least]
