"""CSV, TSV, Excel and Parquet files, each read into a grid of untyped cells."""

import csv
import gzip
import io
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd

from fedthorn.errors import FedthornError, require
from fedthorn.settings.tables import TableOptions
from fedthorn.tables.reading.grid import Grid, Line, assemble, check_size
from fedthorn.tables.reading.header import HEADER_WITHIN, find_header, no_header

MAX_BYTES = 10**9
CHARSETS = ["utf_8", "utf_16", "cp1252"]
SEPARATORS = ",;\t|"
HEAD_CHARACTERS = 2**20

# Libraries quote the bytes that they fail on, which may be cells, so their words are not passed on.
DAMAGED = (ValueError, LookupError, EOFError, OSError, SyntaxError, zipfile.BadZipFile, zlib.error)


def read_file(path: Path, options: TableOptions) -> Grid:
    require(path.is_file(), f"cannot read {path}: there is no such file")
    require(path.stat().st_size, f"{path} is empty")
    _check_bytes(path, path.stat().st_size)
    suffix = path.suffix.lower()
    require(
        suffix not in (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".json"),
        f"cannot read {suffix} files: save the table as CSV, TSV, .xlsx or Parquet",
    )
    try:
        return READERS.get(suffix, _read_text)(path, options)
    except (FedthornError, PermissionError):
        raise
    except DAMAGED as error:
        raise FedthornError(
            f"{path} is damaged, locked by a password or not a {suffix} file "
            f"({type(error).__name__}): save it again"
        ) from None


def grid_of(frame: pd.DataFrame) -> Grid:
    """A table that is in memory already. Its rows are counted from 1."""
    check_size(*frame.shape)
    return Grid.of(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), "row")


def _read_text(path: Path, options: TableOptions) -> Grid:
    text = _decode(path, options.charset)
    heads = {separator: _head(text, separator) for separator in SEPARATORS}
    found = {mark: line for mark, head in heads.items() if (line := find_header(head, options))}
    if not found:
        raise no_header(options, heads.values())
    separator = max(found, key=lambda mark: len(found[mark].cells))
    check_size(text.count("\n") - 1, len(found[separator].cells))
    return assemble(found[separator], _lines(text, separator), "line")


def _decode(path: Path, charset: str | None) -> str:
    from charset_normalizer import from_bytes

    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    _check_bytes(path, len(data))
    match = from_bytes(data, cp_isolation=[charset] if charset else CHARSETS, threshold=1).best()
    require(
        match is not None,
        f"{path} is not text in {charset or 'UTF-8, UTF-16 or Windows-1252'}: "
        "save it as UTF-8, or name its character set with --charset",
    )
    return str(match)


def _head(text: str, separator: str) -> list[Line]:
    head: list[Line] = []
    with suppress(FedthornError):  # quotes make sense only with the right separator
        head.extend(islice(_lines(text[:HEAD_CHARACTERS], separator), HEADER_WITHIN))
    return head


def _lines(text: str, separator: str) -> Iterator[Line]:
    stream = io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", newline="")
    # Strict, or a quote left open would swallow the rows after it.
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield Line(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise FedthornError(
            f"line {start} is not valid CSV ({error}): close its quotes just before a separator, "
            "and double any quote inside a cell"
        ) from None


def _read_excel(path: Path, options: TableOptions) -> Grid:
    from fedthorn.tables.reading.excel import read_workbook  # brings in openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_bytes(path, sum(member.file_size for member in archive.infolist()))
    return read_workbook(path, options)


def _read_parquet(path: Path, options: TableOptions) -> Grid:
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    check_size(metadata.num_rows, metadata.num_columns)
    return grid_of(pd.read_parquet(path))


def _check_bytes(path: Path, size: int) -> None:
    require(
        size <= MAX_BYTES,
        f"{path} holds more than the limit of {MAX_BYTES // 10**6:,} MB: "
        "audit a random sample of its rows",
    )


READERS: dict[str, Callable[[Path, TableOptions], Grid]] = {
    ".xlsx": _read_excel,
    ".xlsm": _read_excel,
    ".parquet": _read_parquet,
    ".pq": _read_parquet,
}
