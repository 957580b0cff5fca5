"""The processes in which a project's code runs, so that nothing it does can reach the caller.

Each starts with Flower's outside calls switched off, takes plays in lines of JSON, and keeps its
libraries loaded between them.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import LifoQueue

import psutil

from fedthorn.core.offline import SWITCHES
from fedthorn.errors import FedthornError
from fedthorn.experiments.checking.plays import Play, Record
from fedthorn.settings.check import CheckSettings

MAIN = "fedthorn.experiments.checking.stage"
VARIABLES = {
    **SWITCHES,
    "PYTHONUNBUFFERED": "1",
    "NO_COLOR": "1",
    # Poisoned plays do not belong among a team's tracked experiments.
    "WANDB_MODE": "disabled",
}


class Worker:
    """One process, which is replaced if a play ends it."""

    def __init__(self, settings: CheckSettings, scratch: Path) -> None:
        self.settings, self.scratch = settings, scratch
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def start(self) -> None:
        """Returns once the worker has accepted the settings."""
        environment = {**os.environ, **VARIABLES}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        if self.settings.jobs > 1:
            threads = max(1, (os.cpu_count() or 1) // self.settings.jobs)
            environment.setdefault("OMP_NUM_THREADS", str(threads))
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", MAIN],
                cwd=self.scratch,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
            answer = self._ask(self.settings.model_dump_json())
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        if refusal := json.loads(answer) if answer else f"a check could not start: {last_words}":
            raise FedthornError(refusal)

    def perform(self, play: Play, seconds: float | None) -> Record:
        if self._process is None and not self._closed:
            self.start()
        started = time.monotonic()
        limit = threading.Timer(seconds or threading.TIMEOUT_MAX, self._kill)
        limit.daemon = True
        limit.start()
        answer = self._ask(play.model_dump_json())
        limit.cancel()
        if answer:
            return Record.model_validate_json(answer)
        status = self.reap()
        if seconds and time.monotonic() - started >= seconds:
            return Record(crash=f"it was still running after {seconds:.0f} s")
        return Record(crash=f"its process ended with status {status}")

    def close(self) -> None:
        self._closed = True
        self._kill()

    def reap(self) -> int | None:
        """The exit status of the process, which has ended or been killed."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.communicate()
        return process.returncode

    def _kill(self) -> None:
        if (process := self._process) and process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()

    def _ask(self, line: str) -> bytes:
        """The answer, or nothing if the process has ended."""
        process = self._process
        if self._closed or not (process and process.stdin and process.stdout):
            return b""
        with suppress(BrokenPipeError):
            process.stdin.write(f"{line}\n".encode())
            process.stdin.flush()
        return process.stdout.readline()


class Workers:
    """`settings.jobs` workers. The first starts at once, and the others when they have work."""

    def __init__(self, settings: CheckSettings, scratch: Path) -> None:
        self.all = [Worker(settings, scratch) for _ in range(settings.jobs)]
        self.threads = ThreadPoolExecutor(settings.jobs)
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in reversed(self.all):
            self._idle.put(worker)

    def perform(self, plays: Iterable[Play], seconds: float | None = None) -> Iterator[Record]:
        """Each play's record, in order. A play that takes longer than `seconds` is ended."""

        def perform(play: Play) -> Record:
            worker = self._idle.get()
            try:
                return worker.perform(play, seconds)
            finally:
                self._idle.put(worker)

        return self.threads.map(perform, plays)


@contextmanager
def started(settings: CheckSettings) -> Iterator[Workers]:
    with tempfile.TemporaryDirectory(prefix="fedthorn-", ignore_cleanup_errors=True) as scratch:
        workers = Workers(settings, Path(scratch))
        try:
            workers.all[0].start()
            yield workers
        finally:
            for worker in workers.all:
                worker.close()
            workers.threads.shutdown(cancel_futures=True)
            for worker in workers.all:
                worker.reap()
