"""An output folder: the settings, tidy tables and summary of one run, sweep, audit or study."""

import csv
import io
import json
import platform
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from importlib import metadata
from numbers import Real
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from fedthorn import __version__
from fedthorn.core.files import PARTIAL_FILES, write_json, write_text
from fedthorn.errors import FedthornError, require
from fedthorn.runs import checksums
from fedthorn.runs.migrations import migrate

FORMAT = 1
FINISHED = ("completed", "collapsed")
"""The statuses of a run that has nothing left to play."""
PACKAGES = ("flwr", "numpy", "pandas", "ray", "scikit-learn", "torch")
CREATION_LOCK = ".lock.partial"
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Row = Mapping[str, Any]
Shape = TypeVar("Shape")


class OutputFolder:
    """Holds `settings.json`, `summary.json`, any number of CSV tables, and `report.html`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, path: Path | None, kind: str, settings: Row) -> Self:
        """Start a folder at `path`, or under `runs/`. Earlier results are never written over."""
        from filelock import FileLock  # brings in asyncio, which `--help` should not wait for

        folder = cls((path or default_path(kind)).absolute())
        require_unused(folder.path)
        folder.path.mkdir(parents=True, exist_ok=True)
        # Of two runs aimed at one folder only one finds it unused, and a kill leaves it so.
        lock = folder.path / CREATION_LOCK
        with FileLock(lock):
            require_unused(folder.path)
            folder.write_settings(kind, settings)
        lock.unlink(missing_ok=True)
        folder.write_summary({"status": "running"})
        return folder

    @property
    def kind(self) -> str:
        return self._origin()["kind"]

    @property
    def settings(self) -> dict[str, Any]:
        return migrate(self._origin()["settings"])

    @property
    def checksum(self) -> str:
        """Of the settings as they are stored."""
        return checksums.of_json(self._origin()["settings"])

    @property
    def versions(self) -> dict[str, str]:
        return self._origin()["versions"]

    @property
    def resumed(self) -> list[dict[str, Any]]:
        """Each time that other `versions` took the run up, and `after_round`."""
        return self._origin().get("resumed", [])

    @property
    def summary(self) -> dict[str, Any]:
        if not (self.path / "summary.json").exists():  # killed before its first one
            return {"format": FORMAT, "kind": self.kind, "status": "running"}
        return self._read("summary.json", status=str)

    @property
    def finished(self) -> bool:
        return self.summary["status"] in FINISHED

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def write_settings(self, kind: str, settings: Row) -> None:
        self._write_origin({"kind": kind, "settings": settings, "versions": installed_versions()})

    def note_resumed(self, after_round: int) -> None:
        """Record the versions that play the remaining rounds, if they are not the last ones."""
        origin, versions = self._origin(), installed_versions()
        if versions != [origin, *self.resumed][-1]["versions"]:
            resumed = [*self.resumed, {"after_round": after_round, "versions": versions}]
            changes = {"resumed": resumed} if after_round else {"versions": versions, "resumed": []}
            self._write_origin(origin | changes)

    def write_summary(self, summary: Row) -> None:
        write_json(self.path / "summary.json", {"format": FORMAT, "kind": self.kind, **summary})

    def write_figures(self, figures: Any) -> None:
        """Store what the page shows beyond the summary: a dataclass or a dict."""
        content = {"format": FORMAT, **to_jsonable_python(figures)}
        write_text(self.path / "figures.json", json.dumps(content))

    def figures(self, shape: type[Shape]) -> Shape:
        return TypeAdapter(shape).validate_python(self._read("figures.json"))

    def table(self, name: str) -> Path:
        return self.path / f"{name}.csv"

    def append(self, table: str, rows: Sequence[Row]) -> None:
        """Add rows, all with the same keys, to a table. A new key is empty in the earlier rows."""
        if not rows:
            return
        header = self._header(table)
        if new := [name for name in map(as_text, rows[0]) if str(name) not in header]:
            header += map(str, new)
            self.rewrite(table, header, self.rows(table))
        named = ({str(as_text(name)): cell for name, cell in row.items()} for row in rows)
        with self.table(table).open("a", encoding="utf-8", newline="") as file:
            file.write(csv_text(map(row.get, header) for row in named))

    def keep_rows(self, table: str, keep: Callable[[Row], bool]) -> None:
        """Remove the rows that `keep` rejects, and a last line that a crash cut short."""
        if self.table(table).exists():
            self.rewrite(table, self._header(table), filter(keep, self.rows(table)))

    def rewrite(self, table: str, header: Sequence[str], rows: Iterable[Row]) -> None:
        """Replace a table with rows that were read from it."""
        # Verbatim, or a negative number, which is text by now, would be taken for a formula.
        write_text(self.table(table), _verbatim([header, *(map(r.get, header) for r in rows)]))

    def rows(self, table: str) -> list[dict[str, str]]:
        """A table's rows as text, without empty ones or a last one that a crash cut short."""
        path = self.table(table)
        content = path.read_bytes() if path.exists() else b""
        whole, newline, last = content.rpartition(b"\n")
        # Some editors save a file without its last newline.
        keeps_last = bool(last) and self.summary["status"] != "running"
        try:
            text = (whole + newline).decode() + (last.decode(errors="ignore") if keeps_last else "")
            lines = csv.reader(io.StringIO(text.removeprefix("\ufeff"), newline=""))
            header, *rows = [line for line in lines if "".join(line).strip()] or [[]]
        except (UnicodeError, csv.Error) as error:
            raise FedthornError(f"{path} is not CSV in UTF-8 ({error}): save it so") from error
        if rows and len(rows[-1]) < len(header) and not self.finished:
            rows.pop()
        for place, row in enumerate(rows, 1):
            if len(row) != len(header):
                raise FedthornError(
                    f"row {place} of {path} has {len(row)} cells under a header of {len(header)}: "
                    "restore the file, or save it with the header first and commas between cells",
                )
        return [dict(zip(header, row, strict=True)) for row in rows]

    def _header(self, table: str) -> list[str]:
        if not self.table(table).exists():
            return []
        with self.table(table).open(encoding="utf-8-sig", newline="") as file:
            return next(csv.reader(file), [])

    def _origin(self) -> dict[str, Any]:
        require(
            (self.path / "settings.json").exists(),
            f"{self.path} is not a fedthorn output folder: it has no settings.json",
        )
        return self._read("settings.json", "settings", kind=str, settings=dict, versions=dict)

    def _write_origin(self, content: Row) -> None:
        checksum = {checksums.KEY: checksums.of_json(content["settings"])}
        write_json(self.path / "settings.json", {"format": FORMAT, **content, **checksum})

    def _read(self, name: str, summed: str = "", /, **parts: type) -> dict[str, Any]:
        """A JSON file that has these `parts`, and whose `summed` part matches its checksum."""
        path = self.path / name
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise FedthornError(f"cannot read {path} ({error}): restore the file") from error
        for part, kind in {"format": Real, **parts}.items():
            require(
                isinstance(content, dict) and isinstance(content.get(part), kind),
                f"{path} has no valid {part!r}: it was edited, or fedthorn did not write it",
            )
            written = content["format"]
            require(written == FORMAT, f"{path} has format {written}: upgrade fedthorn to open it")
        if summed and checksums.KEY in content:
            require(
                content[checksums.KEY] == checksums.of_json(content[summed]),
                f"{path} does not match its checksum, so it no longer describes these results: "
                "undo the edit, and give other settings a new --out",
            )
        return content


def default_path(kind: str) -> Path:
    return Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{kind}-{secrets.token_hex(2)}")


def require_unused(path: Path | None) -> None:
    """Refuse a path that holds anything but the remains of interrupted writes."""
    if path is not None and path.exists():
        require(
            path.is_dir() and all(each.match(PARTIAL_FILES) for each in path.iterdir()),
            f"{path} already exists and is not empty: choose another --out",
        )


def number(cell: str | None) -> float | None:
    """The value of a table's cell, which is empty where the value is undefined."""
    return float(cell) if cell else None


def grouped(rows: Iterable[Row], *names: str) -> list[tuple[dict[str, Any], list[Row]]]:
    """Each combination of the named columns' values, with the rows that have it."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in names)].append(row)
    return [(dict(zip(names, key, strict=True)), members) for key, members in groups.items()]


def as_text(cell: Any) -> Any:
    """Stop a spreadsheet from running a text cell as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def csv_text(lines: Iterable[Iterable[Any]]) -> str:
    return _verbatim(map(as_text, line) for line in lines)


def _verbatim(lines: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()


@cache
def installed_versions() -> Mapping[str, str]:
    versions = {"fedthorn": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # the local engine runs without Flower
            versions[package] = metadata.version(package)
    return versions
