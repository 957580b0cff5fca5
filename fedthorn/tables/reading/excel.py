"""An Excel workbook's one sheet that holds the table, with merged cells as they look."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.worksheet.cell_range import CellRange

from fedthorn.errors import require
from fedthorn.settings.tables import TableOptions
from fedthorn.tables.reading.grid import MAX_COLUMNS, Grid, Line, assemble, filled
from fedthorn.tables.reading.header import HEADER_WITHIN, find_header, no_header

MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']\s*/?>""")


def read_workbook(path: Path, options: TableOptions) -> Grid:
    with (
        warnings.catch_warnings(action="ignore"),  # they are about styles, or they quote cells
        closing(load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        sheets = {s.title: _Sheet(s) for s in book.worksheets if options.sheet in (None, s.title)}
        require(sheets, f"{path} has no sheet {options.sheet!r}: it has {book.sheetnames}")
        heads = {name: sheet.head() for name, sheet in sheets.items()}
        found = {name: line for name, head in heads.items() if (line := find_header(head, options))}
        if not found:
            raise no_header(options, heads.values())
        require(
            len(found) == 1,
            f"the sheets {list(found)} all have {options.label!r}: pick with --sheet",
        )
        ((name, header),) = found.items()
        return assemble(header, sheets[name].lines(len(header.cells)), "row")


class _Sheet:
    def __init__(self, sheet: Any) -> None:
        sheet.reset_dimensions()  # some programs record too small a size, which would lose rows
        self.sheet = sheet
        #: The merged ranges by their first row. openpyxl lists them only for a sheet held whole.
        self.merged: dict[int, list[CellRange]] = defaultdict(list)
        with sheet._get_source() as source:
            for match in MERGED.finditer(source.read()):
                cells = CellRange(match[1].decode())
                self.merged[cells.min_row].append(cells)

    def head(self) -> list[Line]:
        """The first lines. Where names are merged down over several, the last stands for all."""
        lines = list(islice(self.lines(), HEADER_WITHIN))
        return [line for line in lines if not self._heads_groups(line.number)]

    def lines(self, width: int = 0) -> Iterator[Line]:
        """Excel stores a merged range's value in its first cell alone. Here every cell has it."""
        open_ranges: list[tuple[CellRange, Any]] = []
        for number, stored in enumerate(self.sheet.iter_rows(values_only=True), start=1):
            cells = [*stored, *[None] * (width - len(stored))]
            if open_ranges or number in self.merged:
                open_ranges = [each for each in open_ranges if each[0].max_row >= number]
                own = sum(map(filled, cells))
                starting = [r for r in self.merged.get(number, ()) if r.min_col <= len(cells)]
                open_ranges += [(r, cells[r.min_col - 1]) for r in starting]
                for merged, value in open_ranges if own else ():
                    # A title or a footnote is alone in its row, and is not a row's worth of cells.
                    alone = own == 1 and merged.min_row == number and filled(value)
                    last = min(merged.min_col if alone else merged.max_col, MAX_COLUMNS + 1)
                    cells += [None] * (last - len(cells))
                    cells[merged.min_col - 1 : last] = [value] * (last - merged.min_col + 1)
            yield Line(number, cells)

    def _heads_groups(self, row: int) -> bool:
        """Whether a row has names over groups of columns, beside names that are merged down."""
        ranges = self.merged.get(row, ())
        return any(r.max_row > row for r in ranges) and any(
            r.max_col > r.min_col and r.max_row == row for r in ranges
        )
