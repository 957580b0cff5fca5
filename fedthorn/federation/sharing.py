"""Which rows the server and each client get."""

from dataclasses import replace

import numpy as np

from fedthorn.core.seeds import stream
from fedthorn.errors import FedthornError, require
from fedthorn.settings.federation import RunSettings
from fedthorn.tasks import Task, partition
from fedthorn.tasks.partition import Rows

ROOT_ROWS = 100
"""Rows kept for a server that trains (FLTrust). Every run sets them aside, so that runs with one
seed share their clients whatever the defence."""
LARGEST_ROOT_SHARE = 0.02


def share_out(task: Task, settings: RunSettings) -> tuple[Rows, list[Rows]]:
    """The server's root rows, and each client's rows."""
    rng = stream(settings.seed, "partition")
    held_out = max(1, min(ROOT_ROWS, int(LARGEST_ROOT_SHARE * len(task.train))))
    root, rows = np.split(rng.permutation(len(task.train)), [held_out])
    if settings.rare_share is not None:
        require(not task.regression, f"rare-share needs classes, and {settings.task} has none")
        rows = partition.with_rare_class(rows, task.train.y.numpy(), settings.rare_share, rng)
    rows, clients = rows[: settings.train_rows], settings.clients
    require(clients <= len(rows), f"{len(rows)} training rows are too few for {clients} clients")
    shards = [shard[: settings.client_rows] for shard in _partition(task, rows, settings, rng)]
    return root, _faulty_first(shards, settings.faulty)


def with_test_rows(task: Task, most: int | None) -> Task:
    """The task with at most this many test rows, which are the same for every seed."""
    if most is None:
        return task
    rows, test = stream(0, "test").permutation(len(task.test))[:most], task.test
    return replace(task, test=replace(test, x=test.x[rows], y=test.y[rows], owners=None))


def _partition(
    task: Task, rows: Rows, settings: RunSettings, rng: np.random.Generator
) -> list[Rows]:
    clients, sizes = settings.clients, None
    if settings.size_ratio is not None:
        sizes = rng.permutation(partition.geometric_sizes(len(rows), clients, settings.size_ratio))
    if settings.partition == "iid":
        return partition.iid(rows, clients, rng, sizes)
    if settings.partition == "dirichlet":
        if sizes is None:
            return partition.dirichlet(rows, task.strata.numpy(), clients, settings.alpha, rng)
        return partition.sized_dirichlet(rows, task.strata.numpy(), sizes, settings.alpha, rng)
    if task.train.owners is None:
        raise FedthornError(f"{settings.task} has no owners to partition by: use dirichlet or iid")
    shards = partition.natural(rows, task.train.owners.numpy(), clients, rng)
    return shards if sizes is None else partition.cut_in_proportion(shards, sizes)


def _faulty_first(shards: list[Rows], faulty: str) -> list[Rows]:
    """The adversary controls the first clients, so those get the shards that `faulty` names."""
    if faulty == "any":
        return shards
    by_size = sorted(shards, key=len)
    aim = {"smallest": 0, "middle": len(shards) // 2, "largest": len(shards)}[faulty]
    return [by_size[rank] for rank in sorted(range(len(shards)), key=lambda r: abs(r - aim))]
