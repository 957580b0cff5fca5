"""Sweeps in processes of their own: killed, side by side, and on Ray."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from fedthorn.experiments import sweep
from fedthorn.runs.sweep_folder import SweepFolder

pytestmark = pytest.mark.slow

TINY = ["--clients", "8", "--per-round", "6", "--rounds", "2", "--attack", "ipm"]
PATIENCE = 300


@contextmanager
def started(*flags, python=()):
    command = [sys.executable, *python, "-m", "fedthorn", "sweep", "--out", "out", *TINY, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    errors = process.communicate(timeout=PATIENCE)[1]
    return process.returncode, errors


def await_waiting(project, count, process):
    """The processes that have reached `mine:Waiting`, once there are `count` of them."""
    deadline = time.monotonic() + PATIENCE
    while len(marks := list(project.glob("waiting-*"))) < count:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return [psutil.Process(int(mark.name.split("-")[1])) for mark in marks]


def test_a_killed_sweep_resumes_in_shards_without_ray(own_code, tiny, scores):
    flags = ["--defense", "oracle,mine:Waiting,median", "--seeds", "2"]
    with started(*flags, "--serial") as process:
        await_waiting(own_code, 1, process)
    (own_code / "go").touch()
    with (
        started(*flags, "--shard", "1/2", python=["-X", "importtime"]) as one,
        started(*flags, "--shard", "2/2") as two,
    ):
        (code, imports), (other_code, _) = finish(one), finish(two)
    assert (code, other_code) == (0, 0)
    modules = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "torch" in modules
    assert not modules & {"ray", "flwr"}
    defenses = ["oracle", "mine:Waiting", "median"]
    serial = sweep(out="serial", serial=True, defense=defenses, attack="ipm", seeds=2, **tiny)
    assert scores(SweepFolder(own_code / "out")) == scores(serial)


def test_local_ray_stays_on_loopback_retries_and_leaves_nothing(own_code):
    defenses = "mine:Waiting,mine:Fatal,mine:Fatal(always=true)"
    with started("--defense", defenses, "--workers", "2", "--retries", "1") as process:
        (worker,) = await_waiting(own_code, 1, process)
        scratch = worker.environ()["TMPDIR"]
        family = psutil.Process(process.pid).children(recursive=True)
        sockets = [c for c in psutil.net_connections() if c.pid in {each.pid for each in family}]
        (own_code / "go").touch()
        code, errors = finish(process)
    hosts = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert code == 1
    assert "1 of 3 runs failed" in errors
    assert "its worker was lost" in errors
    statuses = [row["status"] for row in SweepFolder(own_code / "out").rows("results")]
    assert statuses == ["completed", "completed", "failed"]
    alive = psutil.wait_procs(family, timeout=30)[1]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    assert not os.access(scratch, os.F_OK)


def test_two_nodes_of_which_one_is_lost_give_the_serial_results(
    own_code, tiny, scores, monkeypatch
):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("PYTHONPATH", str(own_code))
    cluster = Cluster()
    try:
        node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 * 2**20}
        cluster.add_node(**node, include_dashboard=False)
        second = cluster.add_node(**node)
        flags = ["--defense", "mine:Waiting,fedrola-pcsi", "--seeds", "3"]
        with started(*flags, "--address", cluster.address) as process:
            await_waiting(own_code, 2, process)  # one run on each node
            cluster.remove_node(second, allow_graceful=False)
            (own_code / "go").touch()
            code, errors = finish(process)
    finally:
        cluster.shutdown()
    assert code == 0, errors
    defenses = ["mine:Waiting", "fedrola-pcsi"]
    serial = sweep(out="serial", serial=True, defense=defenses, attack="ipm", seeds=3, **tiny)
    assert scores(SweepFolder(own_code / "out")) == scores(serial)
