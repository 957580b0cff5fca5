"""Writes a recording: for its owner alone, within a budget, and never in training's way."""

import json
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from logging import getLogger
from pathlib import Path
from typing import Any, TypedDict

from fedthorn.core.files import replacing
from fedthorn.core.layout import Model
from fedthorn.errors import FedthornError, require
from fedthorn.runs import recording
from fedthorn.runs.recording import Capture, Recording

logger = getLogger("flwr.fedthorn")

MEGABYTES = 1000.0
HEADER_BYTES = 256
"""More than a file's header spends on one array, apart from its name."""
MANIFEST_BYTES = 1000
"""Kept free for the manifest's reason for stopping."""


class RecorderOptions(TypedDict, total=False):
    rounds: Container[int] | None
    clients: Container[int] | None
    megabytes: float
    beside: Mapping[str, Any] | None
    resume: bool


class Recorder:
    """A folder that cannot be used is refused before training starts. After that no fault is
    raised: recording stops, and the log, `stopped` and the recording itself say why.

    Args:
        path: a folder that is missing or empty.
        rounds: the rounds to record. Default: all.
        clients: the clients, or Flower node ids, to record. Default: all.
        megabytes: the most that the folder may hold.
        beside: JSON files to leave in the folder, by name.
        resume: continue the recording at `path`, in place of its rounds that are played again.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        rounds: Container[int] | None = None,
        clients: Container[int] | None = None,
        megabytes: float = MEGABYTES,
        beside: Mapping[str, Any] | None = None,
        resume: bool = False,
    ) -> None:
        require(megabytes > 0, "a recording's budget in megabytes must be positive")
        for name, chosen in (("rounds", rounds), ("clients", clients)):
            valid = chosen is None or (
                isinstance(chosen, Container) and not isinstance(chosen, str)
            )
            require(valid, f"the {name} to record must be a list or a range, not {chosen!r}")
        self.path = Path(path).absolute()
        self.rounds, self.clients, self.megabytes = rounds, clients, megabytes
        self.stopped = ""
        self.unreadable = 0
        self.recorded: list[int] = []
        """The round of each file written so far."""
        self._beside = beside or {}
        self._resume = resume and (self.path / recording.MANIFEST).exists()
        self._used: int | None = None
        if not self._resume:
            self._require_unused()

    def open(self, round: int) -> None:
        """Make the folder, unless that is done. Call it before each round's training."""
        if self._used is not None:
            return
        try:
            if self._resume:
                self._rewind(round)
            else:
                self._create()
            self._used = MANIFEST_BYTES + sum(file.stat().st_size for file in self.path.iterdir())
        except OSError as error:
            raise FedthornError(f"cannot record in {self.path}: {error}") from error
        logger.info("Recording updates in %s, up to %g MB", self.path, self.megabytes)

    def wants(self, round: int, client: int | None = None) -> bool:
        if self.stopped or (self.rounds is not None and round not in self.rounds):
            return False
        return client is None or self.clients is None or client in self.clients

    def add(self, captures: Sequence[Capture], unreadable: int = 0) -> None:
        """Write one exchange's captures, or as many as the budget has room for."""
        assert self._used is not None, "open() comes first"
        with self.guarded():
            self.unreadable += unreadable
            kept = _fitting(captures, self.megabytes * 1e6 - self._used)
            if kept:
                path = recording.file_path(self.path, len(self.recorded))
                with _private(path) as partial:
                    recording.save(partial, kept)
                self._used += path.stat().st_size + HEADER_BYTES
                self.recorded.append(kept[0].round)
            if kept or unreadable:
                self._write_manifest()
            if len(kept) < len(captures):
                self._stop(f"its {self.megabytes:g} MB were used up in round {captures[0].round}")

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Let any fault in the block stop the recording, and not the training."""
        try:
            yield
        except Exception as error:
            self._stop(f"{type(error).__name__}: {error}"[: MANIFEST_BYTES // 2])

    def _stop(self, cause: str) -> None:
        self.stopped = cause
        logger.warning("Recording in %s has stopped, and training goes on: %s", self.path, cause)
        with suppress(OSError):  # the cause may be a full disk
            self._write_manifest()

    def _require_unused(self) -> None:
        used = self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir()))
        require(not used, f"{self.path} already exists and is not empty: record in another folder")

    def _create(self) -> None:
        self._require_unused()
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.chmod(0o700)
        # Of two recorders aimed at one folder at the same moment, only one gets past this.
        (self.path / recording.MANIFEST).touch(mode=0o600, exist_ok=False)
        self._write_manifest()
        for name, content in self._beside.items():
            _write_json(self.path / name, content)

    def _rewind(self, round: int) -> None:
        earlier = Recording(self.path)
        if round == 1 and earlier.rounds:  # a run that finished no round may not have made it
            self._require_unused()
        self.stopped, self.unreadable = earlier.stopped, earlier.unreadable
        # A recording that has stopped will not get its later rounds again, so it keeps them.
        self.recorded = [each for each in earlier.rounds if each < round or self.stopped]
        self._write_manifest()
        for number in range(len(self.recorded), len(earlier.rounds)):
            recording.file_path(self.path, number).unlink(missing_ok=True)

    def _write_manifest(self) -> None:
        manifest = {
            "format": recording.FORMAT,
            "rounds": self.recorded,
            "stopped": self.stopped,
            "unreadable": self.unreadable,
        }
        _write_json(self.path / recording.MANIFEST, manifest)


def _fitting(captures: Sequence[Capture], room: float) -> Sequence[Capture]:
    """The first captures, as many as fit in `room` bytes."""
    counted = set()
    for number, capture in enumerate(captures):
        room -= HEADER_BYTES * len(capture.clients)
        for model in (capture.sent, capture.returned):
            room -= 0 if id(model) in counted else _size(model)
            counted.add(id(model))
        if room < 0:
            return captures[:number]
    return captures


def _size(model: Model) -> int:
    return sum(array.nbytes + len(json.dumps(name)) + HEADER_BYTES for name, array in model.items())


@contextmanager
def _private(path: Path) -> Iterator[Path]:
    with replacing(path) as partial:
        yield partial
        partial.chmod(0o600)


def _write_json(path: Path, content: Any) -> None:
    with _private(path) as partial:
        partial.write_text(json.dumps(content) + "\n", encoding="utf-8")
