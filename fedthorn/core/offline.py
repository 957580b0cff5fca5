"""The environment in which Flower and Ray contact no outside host."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedthorn.core.files import CACHE_VARIABLE, cache_dir
from fedthorn.errors import require

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # `ray start` sends one report even when opted out.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    # Keeps Ray on loopback, where it need not open a socket to learn its own address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def offline_environment() -> Iterator[dict[str, str]]:
    """This process's variables plus the switches, to set before Flower or Ray is imported.

    Ray asks cloud metadata addresses where it is running unless the home folder holds a cluster
    file. No variable stops that, so HOME points at a temporary folder with an empty one.
    """
    require(
        sys.platform != "win32",
        "Windows ignores HOME, so fedthorn cannot keep Ray from calling cloud metadata addresses "
        "there: use WSL, or the local engine with one worker",
    )
    with tempfile.TemporaryDirectory(prefix="fedthorn-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {**os.environ, **SWITCHES, CACHE_VARIABLE: str(cache_dir()), "HOME": home}
