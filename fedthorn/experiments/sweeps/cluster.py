"""Plays runs as Ray tasks: on a Ray of our own that stays on loopback, or on a given cluster."""

import logging
import os
import socket
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import joblib
import torch

from fedthorn.core.offline import SWITCHES, offline_environment
from fedthorn.errors import FedthornError, require
from fedthorn.experiments.sweeps.worker import Files, PlannedRun, failure, play
from fedthorn.settings.placement import Placement

LOOPBACK = ("127.", "localhost:")
LOOPBACK_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
QUIET = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
"""Chooses the behaviour that Ray otherwise warns of at every start."""
CONNECT_SECONDS = 10
OBJECT_STORE_BYTES = 256 * 2**20
"""Only text files pass through it. By default Ray would set aside a third of the memory."""


def play_on_ray(orders: Sequence[PlannedRun], placement: Placement) -> Iterator[tuple[str, Files]]:
    """Each run's name and files, as it ends. Ray replays a run whose worker is lost."""
    with _connected(placement, len(orders)) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        # With no limit on calls, a worker keeps its imports and its GPU context between runs.
        task = ray.remote(max_calls=0, max_retries=placement.retries)(play)
        waiting = deque((order, _needs(order, nodes, placement)) for order in orders)
        running: dict[Any, str] = {}
        while waiting or running:
            # Ray picks among queued tasks as it likes, so a short queue keeps the order.
            window = placement.workers or 2 * max(1, ray.cluster_resources().get("CPU", 0))
            while waiting and len(running) < window:
                order, needs = waiting.popleft()
                running[task.options(**needs).remote(order)] = order.name
            (ended,), _ = ray.wait(list(running))
            try:
                files = ray.get(ended)
            except ray.exceptions.OutOfMemoryError:
                files = failure("its node ran out of memory: play fewer at once, with --workers")
            except ray.exceptions.RayError as error:
                files = failure(f"its worker was lost: {str(error).strip().splitlines()[-1]}")
            yield running.pop(ended), files


def _needs(
    order: PlannedRun, nodes: Sequence[Mapping[str, float]], placement: Placement
) -> dict[str, float]:
    """The run's share of a node. Ray would wait for ever for more than any node has."""
    device = order.settings["device"]
    gpus = any(node.get("GPU") for node in nodes)
    require(gpus or device != "cuda", "no node of the Ray cluster has a GPU: use --device cpu")
    share = 1 / placement.runs_per_gpu if gpus and device != "cpu" else 0
    most = max(node.get("CPU", 0) for node in nodes if node.get("GPU") or not share)
    # A head without CPUs may have workers that are yet to start.
    require(
        not most or order.threads <= most,
        f"cpus-per-run ({order.threads}) exceeds the {most:g} CPUs of the largest node"
        + (" with a GPU" if share else ""),
    )
    return {"num_cpus": order.threads, "num_gpus": share}


@contextmanager
def _connected(placement: Placement, runs: int) -> Iterator[Any]:
    """The `ray` module, connected. A connection that the caller made is used and left open."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"]
        return
    with ExitStack() as stack:
        stack.enter_context(_variables(QUIET))
        if placement.address:
            if placement.address != "auto":
                _require_listening(placement.address)
            stack.enter_context(_variables(_joining(placement.address)))
            options: dict[str, Any] = {"address": placement.address}
        else:
            options = stack.enter_context(_own_cluster(placement, runs))
        import ray  # only now, because it reads some of the variables as it loads

        stack.callback(ray.shutdown)
        try:
            ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise FedthornError(f"cannot use Ray at {options['address']}: {error}") from error
        yield ray


def _require_listening(address: str) -> None:
    """Ray itself would retry a mistyped address for minutes."""
    host, _, port = address.rpartition("://")[-1].rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise FedthornError(f"no Ray cluster answers at {address}: {error}") from error


def _joining(address: str) -> dict[str, str]:
    """The switches against outside calls. Other hosts' nodes must be able to reach us."""
    local = address.startswith(LOOPBACK)
    return {name: value for name, value in SWITCHES.items() if local or name != LOOPBACK_SWITCH}


@contextmanager
def _own_cluster(placement: Placement, runs: int) -> Iterator[dict[str, Any]]:
    """Ray's options and variables for this machine, with all its files in a temporary folder."""
    cpus = joblib.cpu_count()  # within this process's affinity and its container's quota
    workers = min(placement.workers or max(1, cpus // placement.cpus_per_run), runs)
    # Ray's sockets live in this folder, and a socket's path must be short.
    parent = "/tmp" if os.name == "posix" else None
    # Workers find the user's own modules wherever this process does.
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    with (
        offline_environment() as offline,
        tempfile.TemporaryDirectory("", "fedthorn-", parent, ignore_cleanup_errors=True) as scratch,
        _variables({**offline, "PYTHONPATH": path, "TMPDIR": scratch}),
    ):
        yield {
            "address": "local",
            "num_cpus": workers * placement.cpus_per_run,
            "num_gpus": torch.cuda.device_count(),
            "object_store_memory": OBJECT_STORE_BYTES,
            "include_dashboard": False,
            "_node_ip_address": "127.0.0.1",
            "_temp_dir": scratch,
        }


@contextmanager
def _variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
