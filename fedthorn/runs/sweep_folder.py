"""A sweep's folder: its plan, and under `runs/` a run folder for each run that has ended."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock, FileLock

from fedthorn.core.files import write_text
from fedthorn.errors import FedthornError, require
from fedthorn.runs.folder import FORMAT, OutputFolder, Row, csv_text, default_path, require_unused

LOCK = ".lock"


@dataclass(frozen=True)
class Cell:
    """One combination of a grid's values."""

    values: Mapping[str, Any]
    key: str
    """Stands for the cell's settings."""
    run: str
    """The name of its run folder, which it shares with cells whose result must be the same."""


class SweepFolder(OutputFolder):
    """Runs are named after their settings, so any process can tell which are still to do."""

    @classmethod
    def open(cls, path: Path | None, settings: Row, cells: Sequence[Cell]) -> Self:
        """Start a sweep, or take up one whose cells are all among these."""
        folder = cls((path or default_path("sweep")).absolute())
        cls.require_usable(folder.path)
        folder.path.mkdir(parents=True, exist_ok=True)
        with folder.lock():
            if (folder.path / "plan.json").exists():
                folder._require_among(cells)
            folder.write_settings("sweep", settings)
            plan = {"format": FORMAT, "cells": [asdict(cell) for cell in cells]}
            write_text(folder.path / "plan.json", json.dumps(plan))
            folder.write_summary({"status": "running"})
        return folder

    @staticmethod
    def require_usable(path: Path | None) -> None:
        """Refuse a folder that holds anything but a sweep."""
        try:
            require_unused(path)
        except FedthornError:  # Looked for only now, since another shard may just have begun.
            if path is None or not any((path / name).exists() for name in (LOCK, "plan.json")):
                raise

    def lock(self) -> BaseFileLock:
        """Held while writing the files that all shards share."""
        return FileLock(self.path / LOCK)

    @property
    def cells(self) -> list[Cell]:
        return [Cell(**cell) for cell in self._read("plan.json")["cells"]]

    def run(self, name: str) -> OutputFolder:
        return OutputFolder(self.path / "runs" / name)

    def result(self, name: str) -> dict[str, Any]:
        """A run's summary, with the status "pending" if it has not ended."""
        run = self.run(name)
        return run.summary if (run.path / "summary.json").exists() else {"status": "pending"}

    def store(self, name: str, files: Mapping[str, str]) -> None:
        """Keep a run's files. The summary goes last, since it marks the run as done."""
        path = self.run(name).path
        path.mkdir(parents=True, exist_ok=True)
        for stale in {file.name for file in path.glob("[!.]*")} - files.keys():
            (path / stale).unlink(missing_ok=True)  # from an attempt that failed
        for file in sorted(files, key=lambda file: file == "summary.json"):
            write_text(path / file, files[file])

    def replace_table(self, table: str, rows: Sequence[Row]) -> None:
        write_text(self.table(table), csv_text([rows[0], *(row.values() for row in rows)]))

    def _require_among(self, cells: Sequence[Cell]) -> None:
        keys = {cell.key for cell in cells}
        lost = next((cell.values for cell in self.cells if cell.key not in keys), {})
        example = ", ".join(f"{name} = {value}" for name, value in lost.items())
        require(
            not lost,
            f"{self.path} holds another sweep, with a cell that this one lacks ({example}): "
            "choose another --out",
        )
