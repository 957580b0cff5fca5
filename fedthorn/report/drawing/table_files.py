"""The files that a page's tables link to."""

from collections.abc import Iterable
from pathlib import Path

from fedthorn.core.files import write_text
from fedthorn.report.drawing.tables import Table

FORMATS = {"csv": Table.csv, "md": Table.markdown, "tex": Table.latex}


def write_tables(path: Path, tables: Iterable[Table]) -> None:
    path.mkdir(exist_ok=True)
    for table in tables:
        for suffix, write in FORMATS.items():
            write_text(path / f"{table.name}.{suffix}", write(table))
