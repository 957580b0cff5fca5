"""Bulyan (El Mhamdi, Guerraoui and Rouault, ICML 2018): repeated Krum, then a trimmed mean."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedthorn.aggregation.base import CountingDefense, Verdict
from fedthorn.aggregation.kernels.order_statistics import weigh_by_rank
from fedthorn.aggregation.rules.estimators.krum import krum_scores
from fedthorn.aggregation.updates import Updates


class Bulyan(CountingDefense):
    """Pick n − 2f updates by Krum, one at a time. Of these, per coordinate, average the n − 4f
    values nearest their median. Needs n ≥ 4f + 3.
    """

    reads_gram = True

    def tolerated(self, clients: int) -> int:
        return (clients - 3) // 4

    def aggregate(self, updates: Updates) -> Verdict:
        updates, attackers = self.assume(updates)
        picked = pick(updates.squared_distances(), attackers)
        nearest = len(picked) - 2 * attackers
        weights = torch.full((len(picked),), 1 / nearest)
        aggregate = weigh_by_rank(updates, weights, picked, partial(_zero_far_values, nearest))
        reason = f"not among the {len(picked)} that Krum picked in turn"
        reasons = ["" if row in picked else reason for row in range(len(updates))]
        return Verdict(aggregate, None, reasons)


def pick(squared_distances: Tensor, attackers: int) -> list[int]:
    """Run Krum n − 2f times, each time without the earlier winners."""
    left, picked = list(range(len(squared_distances))), []
    while len(left) > 2 * attackers:
        scores = krum_scores(squared_distances[left][:, left], attackers)
        # The two closest tie when one neighbour is counted: prefer the more central.
        tied = (scores == scores.min()).nonzero().flatten().tolist()
        winner = min((left[at] for at in tied), key=lambda row: squared_distances[row].sum().item())
        left.remove(winner)
        picked.append(winner)
    return picked


def _zero_far_values(nearest: int, ordered: Any) -> None:
    """Leave in each sorted row the `nearest` values closest to its median.

    They are consecutive, so of two values that far apart in rank, the further one is out.
    """
    count = ordered.shape[1]
    twice_median = ordered[:, (count - 1) // 2] + ordered[:, count // 2]
    lower, upper = ordered[:, : count - nearest], ordered[:, nearest:]
    upper_is_nearer = lower + upper < twice_median[:, None]
    lower *= ~upper_is_nearer
    upper *= upper_is_nearer
