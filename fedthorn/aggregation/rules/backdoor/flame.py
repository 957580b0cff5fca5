"""FLAME (Nguyen et al., USENIX Security 2022): cluster, clip, and add noise against backdoors."""

from dataclasses import replace

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict, explain
from fedthorn.aggregation.rules.detectors.model_angles import ModelAngles
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class FLAME(Defense):
    """Keep the `majority_cluster` by cosine distance between whole models. Clip its updates to S,
    the median norm of all, average them, and add N(0, (λS)²) to every coordinate.

    Args:
        noise: λ.
    """

    reads_gram = True

    def __init__(self, noise: float = 0.001) -> None:
        require(noise >= 0, f"FLAME's noise cannot be negative: {noise}")
        self.noise = noise

    def aggregate(self, updates: Updates) -> Verdict:
        each = torch.eye(len(updates), dtype=torch.float64)
        kept = majority_cluster(ModelAngles.of(updates).distances(each))
        median = updates.norms().median()
        reasons = explain(~kept, "its model lies outside the majority's cluster")
        verdict = Verdict.weighted(updates.clipped(median), kept, reasons)
        noise = self.randn_like(verdict.aggregate).mul_(self.noise * median.item())
        return replace(verdict, aggregate=verdict.aggregate + noise)


def majority_cluster(distances: Tensor) -> Tensor:
    """The first cluster to hold more than half of the clients, as the closest pairs are linked.

    This is what HDBSCAN returns with the paper's settings: one sample to a core point, and
    clusters of more than half, of which there can be only one.
    """
    from scipy.cluster.hierarchy import fcluster, linkage  # a slow import

    n = len(distances)
    if n == 1:
        return torch.ones(1, dtype=torch.bool)
    merges = linkage(distances[tuple(torch.triu_indices(n, n, 1))].numpy(), "single")
    height = next(height for _, _, height, size in merges if 2 * size > n)
    labels = torch.from_numpy(fcluster(merges, height, "distance"))
    return labels == labels.mode().values
