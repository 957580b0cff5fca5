"""Divide and conquer (Shejwalkar and Houmansadr, NDSS 2021): spectral outliers on subsamples."""

import torch
from torch import Tensor

from fedthorn.aggregation.base import CountingDefense, Verdict, explain, lowest
from fedthorn.aggregation.rules.estimators.caf import top_direction
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class DnC(CountingDefense):
    """On each random sample of coordinates, drop the ⌊c·f⌋ updates that lie furthest along the
    top singular vector of the centred updates. Average those that were never dropped.

    Args:
        iterations: the number of samples. Each drops its own, so several drop many honest clients.
        coordinates: the size of each.
        filter_fraction: c.
    """

    needs_bound = True  # a huge value in a coordinate that no sample holds goes unseen

    def __init__(
        self,
        assumed_malicious: int | None = None,
        iterations: int = 1,
        coordinates: int = 10_000,
        filter_fraction: float = 1.0,
    ) -> None:
        super().__init__(assumed_malicious)
        require(
            min(iterations, coordinates, filter_fraction) > 0,
            "DnC's iterations, coordinates and filter-fraction must be positive",
        )
        self.iterations = iterations
        self.coordinates = coordinates
        self.filter_fraction = filter_fraction

    def aggregate(self, updates: Updates) -> Verdict:
        n = len(updates)
        updates, attackers = self.assume(updates)
        count = max(1, n - int(self.filter_fraction * attackers))
        grams = torch.stack([self._sampled_gram(updates) for _ in range(self.iterations)]).cpu()
        equal = torch.full((n,), 1 / n, dtype=torch.float64)
        kept = torch.stack([lowest(top_direction(gram, equal)[1], count) for gram in grams]).all(0)
        reasons = explain(~kept, "far out along the main direction of a sample of coordinates")
        return Verdict.weighted(updates, kept, reasons)

    def _sampled_gram(self, updates: Updates) -> Tensor:
        size = updates.layout.size
        index = self.rng.choice(size, min(self.coordinates, size), replace=False)
        index.sort()
        sample = updates.columns(torch.from_numpy(index).to(updates.device)).double()
        return sample @ sample.T
