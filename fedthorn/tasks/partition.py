"""Ways to share a dataset's rows out among clients."""

import numpy as np
from numpy.typing import NDArray

from fedthorn.errors import require

Rows = NDArray[np.int64]

FITTING_STEPS = 200
LEAST_PROPORTION = 1e-9
"""Keeps a class that no client drew from being lost."""


def geometric_sizes(rows: int, clients: int, ratio: float) -> Rows:
    """Sizes that sum to `rows` and fall by one factor, the first being `ratio` times the last."""
    shares = np.geomspace(ratio, 1, clients)
    exact = rows * shares / shares.sum()
    require(
        exact[-1] >= 1,
        f"{rows} training rows are too few for {clients} clients with size-ratio {ratio:g}",
    )
    return _rounded(exact)


def with_rare_class(rows: Rows, labels: Rows, share: float, rng: np.random.Generator) -> Rows:
    """The rows, shuffled, with so few of class 0 that they are this `share` of the whole."""
    rare, others = rows[labels[rows] == 0], rows[labels[rows] != 0]
    kept = round(len(others) * share / (1 - share))
    present = len(rare) / len(rows)
    require(kept <= len(rare), f"rare-share cannot exceed class 0's own share, {present:.3f}")
    return rng.permutation(np.concatenate([rare[:kept], others]))


def iid(
    rows: Rows, clients: int, rng: np.random.Generator, sizes: Rows | None = None
) -> list[Rows]:
    return np.array_split(rng.permutation(rows), clients if sizes is None else sizes.cumsum()[:-1])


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


def sized_dirichlet(
    rows: Rows, labels: Rows, sizes: Rows, alpha: float, rng: np.random.Generator
) -> list[Rows]:
    """Label skew among clients of given sizes.

    A table of clients by classes is drawn as in `dirichlet`. Iterative proportional fitting then
    scales it until it sums to the sizes one way, and to the classes' counts the other.
    """
    _, labels, counts = np.unique(labels[rows], return_inverse=True, return_counts=True)
    table = rng.dirichlet(np.full(len(sizes), alpha), len(counts)) + LEAST_PROPORTION
    for _ in range(FITTING_STEPS):
        table *= sizes / table.sum(0)
        table *= (counts / table.sum(1))[:, None]
    owner = np.empty(len(rows), dtype=np.int64)
    for label, exact in enumerate(table):
        members = rng.permutation(np.flatnonzero(labels == label))
        owner[members] = np.repeat(np.arange(len(sizes)), _rounded(exact))

    # Rounding leaves some clients a few rows over, which go to those that are short.
    shards = [rng.permutation(shard) for shard in _grouped(rows, owner, len(sizes))]
    kept = [shard[:size] for shard, size in zip(shards, sizes, strict=True)]
    spare = np.concatenate([shard[size:] for shard, size in zip(shards, sizes, strict=True)])
    missing = sizes - [len(shard) for shard in kept]
    added = np.split(spare, missing.cumsum()[:-1])
    return [np.concatenate(parts) for parts in zip(kept, added, strict=True)]


def natural(rows: Rows, owners: Rows, clients: int, rng: np.random.Generator) -> list[Rows]:
    """Keep each owner's rows together. With fewer clients than owners, a client gets several."""
    distinct, owner = np.unique(owners[rows], return_inverse=True)
    require(
        clients <= len(distinct),
        f"the data has {len(distinct)} owners, too few for a natural partition into {clients}",
    )
    return _grouped(rows, (rng.permutation(len(distinct)) % clients)[owner], clients)


def cut_in_proportion(shards: list[Rows], sizes: Rows) -> list[Rows]:
    """The most rows of each shard that leave them in the proportions of `sizes`."""
    scale = min(len(shard) / size for shard, size in zip(shards, sizes, strict=True))
    return [shard[: max(1, round(scale * size))] for shard, size in zip(shards, sizes, strict=True)]


def _rounded(exact: NDArray[np.floating]) -> Rows:
    """Whole numbers with the same sum, each within 1 of its exact value."""
    return np.diff(np.floor(exact.cumsum() + 0.5).astype(np.int64), prepend=0)


def _grouped(rows: Rows, owner: Rows, clients: int) -> list[Rows]:
    ends = np.cumsum(np.bincount(owner, minlength=clients))
    return np.split(rows[np.argsort(owner, kind="stable")], ends[:-1])
