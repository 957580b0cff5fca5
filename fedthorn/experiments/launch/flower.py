"""Runs Flower's simulation in a child process, and leaves nothing of it behind.

The child starts with Flower's and Ray's outside calls switched off, which cannot be done once
this process has imported either. It reports back in lines of JSON.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fedthorn.core.offline import offline_environment
from fedthorn.core.requirements import require_ray, require_tested_flower
from fedthorn.errors import FedthornError
from fedthorn.experiments.launch.threads import wait_policy
from fedthorn.runs.folder import OutputFolder, Row
from fedthorn.settings.federation import RunSettings

LOG_NAME = "flower.log"
RAY_SETTINGS = {
    # Workers that ask for no share of a GPU may still use the one that the run names.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # A small model travels with its message, which spares two trips through the object store.
    "RAY_max_direct_call_object_size": str(4 * 2**20),
    # By default Ray's workers give way to every other program, and starve on a busy machine.
    "RAY_worker_niceness": "0",
    # These feed only Ray's dashboard.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    # Flower's workers need variables of their own, so those started ahead would never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
"""Defaults for Ray, which the user's own variables override."""


def run_on_flower(settings: RunSettings, on_round: Callable[[Row], None] | None) -> OutputFolder:
    require_tested_flower("the flower engine")
    require_ray("the flower engine")
    news: dict[str, str] = {}
    with tempfile.TemporaryFile() as log:
        try:
            with _simulation(settings, log) as lines:
                for event in map(json.loads, lines):
                    if "row" not in event:
                        news |= event
                    elif on_round:
                        on_round(event["row"])
                    if "finished" in news or "error" in news:
                        break  # Flower's own shutdown takes seconds, and has nothing to save
        finally:
            log.seek(0)
            if "folder" in news:
                with Path(news["folder"], LOG_NAME).open("ab") as kept:
                    shutil.copyfileobj(log, kept)
        if "finished" not in news:
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise FedthornError(news.get("error") or f"Flower's simulation failed: {last_words}")
    return OutputFolder(Path(news["folder"]))


@contextmanager
def _simulation(settings: RunSettings, log: IO[bytes]) -> Iterator[IO[bytes]]:
    command = [
        sys.executable,
        "-m",
        "fedthorn.experiments.launch.simulation",
        settings.model_dump_json(),
    ]
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    defaults = RAY_SETTINGS | wait_policy()
    with (
        offline_environment() as environment,
        # Ray leaves its logs behind, and cannot start if its sockets' paths are long.
        tempfile.TemporaryDirectory("", "fedthorn-", "/tmp", ignore_cleanup_errors=True) as scratch,
        subprocess.Popen(
            command,
            env={**defaults, "RAY_TMPDIR": scratch, **environment, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as child,
    ):
        assert child.stdout is not None
        try:
            yield child.stdout
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
