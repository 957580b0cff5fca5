"""What a run has played so far: its rows, and the checkpoint that vouches for them."""

import logging
import os
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from fedthorn import __version__
from fedthorn.core.files import PARTIAL_FILES
from fedthorn.core.layout import Model
from fedthorn.errors import FedthornError, require
from fedthorn.runs import checkpoint, checksums, run_files
from fedthorn.runs.folder import OutputFolder, Row

logger = logging.getLogger(__name__)

TABLES = ("rounds", "clients")
MODEL_FILE = "model.safetensors"
HALF_WRITTEN = (PARTIAL_FILES, ".tmp??????")
"""What a kill leaves of our own writes, and of those of safetensors."""
DIGITS = 6
"""The significant digits of a score that are checked. A spreadsheet keeps few more."""


class Progress:
    """A resumed run must find its settings, its `data` and the scores so far unchanged."""

    def __init__(self, folder: OutputFolder, data: Sequence[torch.Tensor]) -> None:
        self.folder = folder
        self.path = folder.path / checkpoint.FILE_NAME
        self._settings = folder.checksum
        tensors = {str(place): each.detach().cpu().contiguous() for place, each in enumerate(data)}
        self._data = checksums.of_tensors(tensors, {})
        self._columns: Counter[str] = Counter()
        self._client_rows = 0

    def add(self, row: Row, clients: Sequence[Row]) -> None:
        self.folder.append("clients", clients)
        self.folder.append("rounds", [row])
        self._count([row], clients)

    def save(self, state: Mapping[str, Any]) -> None:
        # The rows first, so that no power cut leaves a checkpoint ahead of them.
        for table in TABLES:
            with self.folder.table(table).open("r+b") as file:
                os.fsync(file.fileno())
        written = {
            "settings": self._settings,
            "data": self._data,
            "rounds": self._columns,
            "clients": self._client_rows,
        }
        checkpoint.save(self.path, {**state, "written": written})

    def restore(self, model: Model, device: torch.device) -> dict[str, Any] | None:
        """The last state saved, if any, with the folder taken back to that moment.

        Its model must be shaped like `model`. Nothing is changed unless all is in order.
        """
        state = self._load(model, device) if self.path.exists() else None
        require(
            state or not (self.folder.path / MODEL_FILE).exists(),
            f"the run in {self.folder.path} has ended, but its summary.json does not say so: "
            f"restore that, or delete {MODEL_FILE} to play the run again",
        )
        if not state:
            for table in TABLES:
                self.folder.table(table).unlink(missing_ok=True)
        for pattern in HALF_WRITTEN:
            for partial in self.folder.path.glob(pattern):
                partial.unlink()
        if state and (begun := self.folder.versions.get("fedthorn")) != __version__:
            logger.warning("fedthorn %s began this run, and %s goes on with it", begun, __version__)
        self.folder.note_resumed(state["round"] if state else 0)
        self.folder.write_summary({"status": "running"})
        return state

    def _load(self, model: Model, device: torch.device) -> dict[str, Any]:
        # Only a run on a GPU shows which of a defence's tensors belong there.
        require(
            device.type == "cpu" or not checkpoint.all_on_cpu(self.path),
            f"this run was on a CPU, so resume it with device = cpu, or delete {self.path} to "
            f"play it from its first round on {device}",
        )
        try:
            state = checkpoint.load(self.path, device)
            require(
                state.get("written", {}).get("data", self._data) == self._data
                and _shapes(state["model"]) == _shapes(model),
                "the task's data, or the model's shape, is not what this run began with: resume "
                f"it with the same files and code{self._release_hint()}",
            )
            tables = {name: self._rows_until(state["round"], name) for name in TABLES}
            self._count(*tables.values())
            self._compare(state["round"], tables["rounds"], state.get("written", {}))
        except FedthornError as error:
            raise FedthornError(
                f"{error}. To play the run again from its first round, delete {self.path.name}"
            ) from error
        for name, rows in tables.items():
            self.folder.rewrite(name, list(rows[0]), rows)
        return state

    def _release_hint(self) -> str:
        begun = self.folder.versions.get("fedthorn", __version__)
        hint = f", and with fedthorn {begun}, since {__version__} may read a table differently"
        return hint if begun != __version__ else ""

    def _rows_until(self, round: int, table: str) -> list[dict[str, str]]:
        rows = [row for row in run_files.table(self.folder, table) if int(row["round"]) <= round]
        require(
            len({row["round"] for row in rows}) == round,
            f"{self.folder.table(table)} lacks some of the {round} rounds played: restore it",
        )
        return rows

    def _compare(self, round: int, rounds: Sequence[Row], written: Mapping[str, Any]) -> None:
        require(
            written.get("settings", self._settings) == self._settings,
            f"{self.path} belongs to a run with other settings than those in settings.json",
        )
        edited = [n for n, sum in written.get("rounds", {}).items() if self._columns[n] != sum]
        require(
            len(rounds) == round and not edited,
            f"{self.folder.table('rounds')} has other values of {', '.join(edited) or 'round'} "
            "than the run wrote: restore it",
        )
        require(
            written.get("clients", self._client_rows) == self._client_rows,
            f"{self.folder.table('clients')} has other rows than the run wrote: restore it",
        )

    def _count(self, rounds: Sequence[Row], clients: Sequence[Row]) -> None:
        """Add each number, apart from timings, to its column's checksum."""
        self._client_rows += len(clients)
        for row in rounds:
            for name, cell in row.items():
                if not name.endswith("seconds"):
                    with suppress(TypeError, ValueError):  # empty, or text
                        text = f"{row['round']} {float(cell):z.{DIGITS}g}"
                        self._columns[name] += zlib.crc32(text.encode())


def _shapes(model: Model) -> dict[str, torch.Size]:
    return {name: array.shape for name, array in model.items()}
