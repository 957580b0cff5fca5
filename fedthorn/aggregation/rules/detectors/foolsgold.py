"""FoolsGold (Fung, Yoon and Beschastnikh, RAID 2020): sybils push the same way for ever."""

import torch
from torch import Tensor

from fedthorn.aggregation.base import Verdict, explain
from fedthorn.aggregation.rules.detectors.history import HistoryDefense, gram_of
from fedthorn.aggregation.updates import Updates, cosine
from fedthorn.errors import require

ROUNDING = 1e-6  # cosines this close to 1 are those of copies
HIGHEST_ODDS = 0.99


class FoolsGold(HistoryDefense):
    """Weigh each client by how unlike every other's the sum of its past updates is.

    It keeps one vector for each client it has seen.

    Args:
        confidence: κ, the steepness of the logit that spreads the weights.
    """

    needs_bound = True
    remembers = ("sums",)

    def __init__(self, confidence: float = 1.0, max_history_gib: float | None = None) -> None:
        super().__init__(max_history_gib)
        require(confidence > 0, f"FoolsGold's confidence must be positive, not {confidence}")
        self.confidence = confidence
        self.sums: dict[int, Tensor] = {}

    def aggregate(self, updates: Updates) -> Verdict:
        seen = len(self.sums.keys() | updates.clients)
        self.reserve(seen, seen, updates)
        for row, client in enumerate(updates.clients):
            self.sums[client] = self.sums.get(client, 0) + updates.row(row)

        sums = [self.sums[client] for client in updates.clients]
        gram = gram_of(sums, updates)
        norms = gram.diagonal().sqrt()
        weights = self.weigh(cosine(gram, torch.outer(norms, norms)))
        reasons = explain(weights == 0, "its past updates are too like another client's")
        return Verdict.weighted(updates, weights, reasons)

    def weigh(self, cosines: Tensor) -> Tensor:
        """Algorithm 1: pardon the less suspect of each pair, then spread by a logit."""
        cosines = cosines.nan_to_num().fill_diagonal_(0)
        closest = cosines.amax(1)
        pardon = torch.where(closest[:, None] < closest, closest[:, None] / closest, 1.0)
        distinct = 1 - (cosines * pardon).amax(1)
        if distinct.max() < ROUNDING:
            return torch.zeros_like(distinct)
        odds = (distinct / distinct.max()).clamp(0, HIGHEST_ODDS)
        return (self.confidence * (odds.logit() + 0.5)).clamp(0, 1)
