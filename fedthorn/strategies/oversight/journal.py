"""The folder that `out=` names: a strategy's decisions as rounds finish, and their report."""

import secrets
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from logging import getLogger
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedthorn.core.files import PARTIAL_FILES, write_text
from fedthorn.errors import FedthornError, require
from fedthorn.report import draw
from fedthorn.runs import checkpoint
from fedthorn.runs.folder import OutputFolder, Row, csv_text
from fedthorn.strategies.oversight.findings import by_site

logger = getLogger("flwr.fedthorn")

KIND = "strategy"
TABLES = ("rounds", "clients", "metrics")
LOCK_NAME = ".lock"
FEW_ROWS = 100
"""Up to this many decisions, the report is redrawn after every round."""
PAUSE, LONGEST_PAUSE = 20, 60.0
"""Past that, it rests for this many times what drawing took, or at most this many seconds."""


class Journal:
    """Only ever adds rows. A folder that cannot be used is refused before any client trains.

    After that no fault is raised: the log says what was not recorded, and training goes on.

    Attributes:
        run: tells this run from any other. A strategy's state holds it, to continue the folder.
    """

    def __init__(self, path: str | Path) -> None:
        self.folder = OutputFolder(Path(path).expanduser().absolute())
        self.run = ""
        self._lock: FileLock | None = None
        self._rows, self._torn = 0, False
        self._due, self._stale = 0.0, False
        self._require_ours()

    @property
    def is_open(self) -> bool:
        return self._lock is not None

    @property
    def checkpoint(self) -> Path:
        return self.folder.path / checkpoint.FILE_NAME

    def open(self, settings: Row) -> int:
        """Start or continue the folder, and return the last round that it holds."""
        if self._lock is None:
            try:
                self._open(settings)
            except OSError as error:
                raise FedthornError(f"cannot write to {self.folder.path}: {error}") from error
        return self._round

    def add_round(self, row: Row, clients: Sequence[Row]) -> None:
        self._round, self._stale = row["round"], True
        with self._guarded(f"round {self._round}"):
            if self._torn:
                self._mend()
            self.folder.append("clients", clients)
            self.folder.append("rounds", [row])
            self._rows += len(clients)

    def add_metrics(self, round: int, source: str, metrics: Mapping[str, Any]) -> None:
        """Record those of a round's averaged metrics that are single numbers."""
        numbers = {k: v for k, v in metrics.items() if isinstance(v, int | float)}
        rows = [
            {"round": round, "source": source, "metric": k, "value": v} for k, v in numbers.items()
        ]
        self._stale |= bool(rows)
        with self._guarded(f"the metrics of round {round}"):
            self.folder.append("metrics", rows)

    def save(self, state: Any) -> None:
        with self._guarded("the checkpoint"):
            checkpoint.save(self.checkpoint, state)
            self.checkpoint.chmod(0o600)  # it holds the defence's random state

    def redraw(self) -> None:
        started = time.monotonic()
        if self._stale and (self._rows <= FEW_ROWS or started >= self._due):
            with self._guarded("the report"):
                _sum_up(self.folder)
            now = time.monotonic()
            self._due, self._stale = now + min(PAUSE * (now - started), LONGEST_PAUSE), False

    def close(self, status: str, **extra: str) -> None:
        if self._lock is not None:
            self._at_exit.detach()
            with self._guarded("the report"):
                self.folder.write_summary({"status": status, "run": self.run, **extra})
                logger.info("Report: %s", _sum_up(self.folder))
            self._lock.release()
            self._lock = None

    def _open(self, settings: Row) -> None:
        path = self.folder.path
        fresh = not self._require_ours()
        if fresh:
            OutputFolder.create(path, KIND, settings)
        # One lock for the whole process, in which a new strategy may take over from an old one.
        lock = FileLock(path / LOCK_NAME, blocking=False, thread_local=False, is_singleton=True)
        try:
            lock.acquire()
        except Timeout:
            raise FedthornError(f"another process is writing to {path}: stop it first") from None
        try:
            self._continue(settings, fresh)
        except BaseException:
            lock.release()
            raise
        self._lock = lock
        logger.info("Recording every decision in %s", path)
        # Under a wrapper of Flower's, or the older API, nobody says that the run is over.
        self._at_exit = weakref.finalize(self, _leave, self.folder, lock)

    def _continue(self, settings: Row, fresh: bool) -> None:
        folder, run = self.folder, self.folder.summary.get("run")
        if not fresh and run != self.run:
            advice = "load its state to continue it, or choose another out"
            require(not folder.finished, f"{folder.path} holds a finished run: {advice}")
            require(not self.checkpoint.exists(), f"{folder.path} holds a checkpoint: {advice}")
            require(
                not self.run and folder.settings == settings,
                f"{folder.path} holds a run with another state or other settings: {advice}",
            )
            logger.warning("%s is continued, but the defence starts with no memory", folder.path)
        self.run = run or secrets.token_hex(8)
        self._mend()
        clients = folder.rows("clients")
        self._rows = len(clients)
        self._round = max((int(r["round"]) for r in clients + folder.rows("rounds")), default=0)
        folder.write_settings(KIND, settings)
        folder.write_summary({"status": "running", "run": self.run})

    def _mend(self) -> None:
        """Drop any last line that a crash or a full disk cut short."""
        for table in TABLES:
            self.folder.keep_rows(table, lambda row: True)
        self._torn = False

    def _require_ours(self) -> bool:
        """Whether a strategy has written to the folder before. Anything else in it is refused."""
        path = self.folder.path
        if not path.exists() or (
            path.is_dir() and all(p.match(PARTIAL_FILES) for p in path.iterdir())
        ):
            return False
        require(
            (path / "settings.json").is_file() and self.folder.kind == KIND,
            f"{path} already exists and holds something else: choose another out",
        )
        return True

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._torn = True
            logger.error(
                "Cannot write %s to %s, and training goes on: %r", what, self.folder.path, error
            )


def _sum_up(folder: OutputFolder) -> Path:
    """Bring `sites.csv`, the summary and the report up to date with the rows."""
    sites, rounds = by_site(folder), folder.rows("rounds")
    if sites:
        write_text(folder.table("sites"), csv_text([sites[0], *(s.values() for s in sites)]))
    troubled = ({k: site[k] for k in ("client", "site", "finding")} for site in sites)
    totals = {
        "rounds": len(rounds),
        "skipped_rounds": sum(bool(row["failure"]) for row in rounds),
        "sites": len(sites),
        "flagged": sum(site["flagged"] for site in sites),
        "dropped": sum(site["dropped"] for site in sites),
        "needs_a_look": [site for site in troubled if site["finding"]],
    }
    folder.write_summary(folder.summary | totals)
    return draw(folder)


def _leave(folder: OutputFolder, lock: FileLock) -> None:
    with suppress(OSError, FedthornError):  # the folder may be gone by now
        _sum_up(folder)
    lock.release()
