"""The child process of `fedthorn.experiments.launch.flower`: one run in Flower's Ray simulation."""

import json
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import joblib
import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.simulation.run_simulation import _run_simulation
from flwr.supercore.telemetry import EventType

from fedthorn.client_app.app import app as client_app
from fedthorn.errors import FedthornError
from fedthorn.federation.federation import Federation
from fedthorn.federation.limits import require_feasible
from fedthorn.federation.rounds import Run
from fedthorn.server_app.simulated import SimulatedEngine
from fedthorn.settings.federation import RunSettings

MOST_WORKERS_PER_GPU = 8
MOST_NODES = 32
"""Flower takes ten messages a second from a node, and each node slows its search for them."""


def simulate(settings: RunSettings, tell: Callable[..., None]) -> None:
    # Built first, so that bad settings are refused before Ray starts.
    federation = Federation(settings)
    require_feasible(federation)
    engine = SimulatedEngine(federation)
    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        engine.connect(grid)
        run = Run(federation, engine)
        tell(folder=str(run.folder.path))
        run.play(lambda row: tell(row=row))
        tell(finished=True)

    nodes = min(settings.round_size, MOST_NODES)
    # What `flwr run` calls, in place of the deprecated `run_simulation`. The command itself would
    # need a SuperLink and a bundle, which cannot hold the user's own modules.
    ending = EventType.FLWR_SIMULATION_RUN_LEAVE
    _run_simulation(nodes, ending, client_app, server_app, backend_config=_pool(federation))


def _pool(federation: Federation) -> dict[str, Any]:
    """One worker per core, no more than a round has clients, with the GPUs shared among them."""
    workers = min(joblib.cpu_count(), federation.settings.round_size)
    share = 0.0
    if federation.device.index is not None:
        # A worker with a share sees only the GPU that Ray picks for it, and as cuda:0.
        workers = min(workers, MOST_WORKERS_PER_GPU)
    elif federation.device.type == "cuda":
        share = 1 / min(MOST_WORKERS_PER_GPU, math.ceil(workers / torch.cuda.device_count()))
    return {
        "init_args": {"address": "local", "num_cpus": workers},
        "client_resources": {"num_cpus": 1, "num_gpus": share},
    }


def _cause(error: BaseException) -> str:
    """One line on what went wrong, from beneath the errors in which Flower wraps it."""
    if isinstance(error, FedthornError | OSError):
        return str(error)
    if error.__cause__:
        return _cause(error.__cause__)
    return f"Flower's simulation failed: {error!r}"


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever libraries print goes to the log
    threading.Thread(target=_die_with_parent, daemon=True).start()

    def tell(**event: Any) -> None:
        print(json.dumps(event), file=events, flush=True)

    try:
        simulate(RunSettings.of(json.loads(sys.argv[1])), tell)
    except Exception as error:
        # The parent ends this process. If Ray has failed, the ServerApp's thread waits for ever.
        traceback.print_exc()
        tell(error=_cause(error))


if __name__ == "__main__":
    main()
