"""Ways to share a dataset's rows out among clients."""

import numpy as np
from numpy.typing import NDArray

from fedthorn.errors import require

Rows = NDArray[np.int64]


def iid(rows: Rows, clients: int, rng: np.random.Generator) -> list[Rows]:
    return np.array_split(rng.permutation(rows), clients)


def dirichlet(
    rows: Rows, labels: Rows, clients: int, alpha: float, rng: np.random.Generator
) -> list[Rows]:
    """Split each class by proportions from Dir(alpha): the smaller alpha, the more skewed.

    A client left with fewer rows than there are classes is topped up from the largest one.
    Redrawing until none is, the usual remedy, never ends with many clients or a small alpha.
    """
    labels = labels[rows]
    classes = np.unique(labels)
    owner = np.empty(len(rows), dtype=np.int64)
    for label in classes:
        members = rng.permutation(np.flatnonzero(labels == label))
        ends = np.cumsum(rng.dirichlet(np.full(clients, alpha))) * len(members)
        owner[members] = np.searchsorted(ends[:-1], np.arange(len(members)) + 0.5)
    shards = [rng.permutation(shard) for shard in _grouped(rows, owner, clients)]

    least = max(1, min(len(classes), len(rows) // (2 * clients)))
    sizes = np.array([len(shard) for shard in shards])
    for client in range(clients):
        while (missing := least - len(shards[client])) > 0:
            donor = int(sizes.argmax())
            given = min(missing, len(shards[donor]) - least)
            shards[client] = np.concatenate([shards[client], shards[donor][:given]])
            shards[donor] = shards[donor][given:]
            sizes[[client, donor]] += given, -given
    return shards


def natural(rows: Rows, owners: Rows, clients: int, rng: np.random.Generator) -> list[Rows]:
    """Keep each owner's rows together. With fewer clients than owners, a client gets several."""
    distinct, owner = np.unique(owners[rows], return_inverse=True)
    require(
        clients <= len(distinct),
        f"the data has {len(distinct)} owners, too few for a natural partition into {clients}",
    )
    return _grouped(rows, (rng.permutation(len(distinct)) % clients)[owner], clients)


def _grouped(rows: Rows, owner: Rows, clients: int) -> list[Rows]:
    ends = np.cumsum(np.bincount(owner, minlength=clients))
    return np.split(rows[np.argsort(owner, kind="stable")], ends[:-1])
