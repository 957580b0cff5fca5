"""Krum and Multi-Krum (Blanchard, El Mhamdi, Guerraoui and Stainer, NeurIPS 2017)."""

import math

from torch import Tensor

from fedthorn.aggregation.base import CountingDefense, Verdict, explain, lowest
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class MultiKrum(CountingDefense):
    """The plain mean of the updates with the lowest `krum_scores`. Needs n ≥ 2f + 3.

    Args:
        select: how many to average. By default n − f.
    """

    reads_gram = True

    def __init__(self, assumed_malicious: int | None = None, select: int | None = None) -> None:
        super().__init__(assumed_malicious)
        require(select is None or select >= 1, f"Multi-Krum must select at least 1, not {select}")
        self.select = select

    def tolerated(self, clients: int) -> int:
        return (clients - 3) // 2

    def check(self, clients: int) -> None:
        super().check(clients)
        require(
            (self.select or 0) <= clients,
            f"Multi-Krum cannot select {self.select} of {clients} clients a round: select fewer",
        )

    def aggregate(self, updates: Updates) -> Verdict:
        updates, attackers = self.assume(updates)
        # Never more than n − f: in a short round, a fixed number would let the attackers in.
        count = min(self.select or len(updates), len(updates) - attackers)
        kept = lowest(krum_scores(updates.squared_distances(), attackers), count)
        reason = f"not among the {count} closest to their neighbours"
        return Verdict.weighted(updates, kept, explain(~kept, reason))


class Krum(MultiKrum):
    """The one update with the lowest score."""

    def __init__(self, assumed_malicious: int | None = None) -> None:
        super().__init__(assumed_malicious, select=1)


def krum_scores(squared_distances: Tensor, attackers: int) -> Tensor:
    """s_i = Σ ‖u_i − u_j‖² over the n − f − 2 nearest j ≠ i, or over the nearest one."""
    neighbours = max(1, len(squared_distances) - attackers - 2)
    to_others = squared_distances.clone().fill_diagonal_(math.inf)
    return to_others.topk(neighbours, largest=False).values.sum(1)
