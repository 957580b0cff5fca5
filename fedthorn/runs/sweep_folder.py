"""A sweep's folder: its plan, and under `runs/` a run folder for each run that has ended."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock, FileLock

from fedthorn.core.files import PARTIAL_FILES, write_text
from fedthorn.errors import FedthornError, require
from fedthorn.runs import checksums, run_files
from fedthorn.runs.folder import FINISHED, FORMAT, OutputFolder, Row, csv_text, default_path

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
            cls.require_usable(folder.path)
            if (folder.path / "plan.json").exists():
                folder._require_among(cells)
            folder.write_settings("sweep", settings)
            listed = [asdict(cell) for cell in cells]
            plan = {"format": FORMAT, "cells": listed, checksums.KEY: checksums.of_json(listed)}
            write_text(folder.path / "plan.json", json.dumps(plan))
            folder.write_summary({"status": "running"})
        return folder

    @staticmethod
    def require_usable(path: Path | None) -> None:
        """Refuse a folder that holds anything but a sweep."""
        if path is None or not path.exists():
            return
        refusal = f"{path} is not empty, and holds no sweep to continue: choose another --out"
        require(path.is_dir(), refusal)
        # A shard that is just beginning has made the lock, and its settings come next.
        if any(each.name != LOCK and not each.match(PARTIAL_FILES) for each in path.iterdir()):
            require(
                (path / "settings.json").exists() and OutputFolder(path).kind == "sweep", refusal
            )

    def lock(self) -> BaseFileLock:
        """Held while writing the files that all shards share."""
        return FileLock(self.path / LOCK)

    @property
    def cells(self) -> list[Cell]:
        return [Cell(**cell) for cell in self._read("plan.json", "cells", cells=list)["cells"]]

    def run(self, name: str) -> OutputFolder:
        return OutputFolder(self.path / "runs" / name)

    def result(self, name: str) -> dict[str, Any]:
        """A run's summary, and the release of `fedthorn` that played it.

        The status is "pending" until it ends. A damaged run counts as failed, so it is replayed.
        """
        run = self.run(name)
        if not (run.path / "summary.json").exists():
            return {"status": "pending"}
        try:
            summary = run_files.summary(run)
            release = run.versions.get("fedthorn") if summary["status"] in FINISHED else None
        except FedthornError as error:
            return {"status": "failed", "cause": str(error)}
        return {**summary, "fedthorn": release}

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
        # By their values too, since a key changes with a release's defaults.
        known = {name for cell in cells for name in (cell.key, repr(cell.values))}
        lost = next((c.values for c in self.cells if not {c.key, repr(c.values)} & known), {})
        example = ", ".join(f"{name} = {value}" for name, value in lost.items())
        require(
            not lost,
            f"{self.path} holds another sweep, with a cell that this one lacks ({example}): "
            "choose another --out",
        )
