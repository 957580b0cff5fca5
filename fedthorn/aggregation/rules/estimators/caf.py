"""CAF, the covariance-bound agnostic filter (Allouah, Guerraoui and Stephan, ICML 2025)."""

import math

import torch
from torch import Tensor

from fedthorn.aggregation.base import CountingDefense, Verdict, explain
from fedthorn.aggregation.updates import Updates

FLAGGED_BELOW = 0.5  # of the median weight


class CAF(CountingDefense):
    """Filter along the direction of most variance, and return the mean that had the least.

    From weights c = 1, while Σc > n − 2f: with m the weighted mean and v the top eigenvector of
    the weighted covariance, τ_i = (v·(u_i − m))² and c_i ← c_i·(1 − τ_i / max τ).
    """

    reads_gram = True

    def aggregate(self, updates: Updates) -> Verdict:
        updates, attackers = self.assume(updates)
        gram = updates.gram()
        weights = best = torch.ones(len(updates), dtype=torch.float64)
        least = math.inf
        while weights.sum() > len(updates) - 2 * attackers:
            variance, spreads = top_direction(gram, weights / weights.sum())
            if variance < least:
                least, best = variance, weights
            furthest = spreads[weights > 0].max()
            if not furthest > 0:
                break
            weights = weights * (1 - spreads / furthest).clamp(min=0)
        filtered = best < FLAGGED_BELOW * best.median()
        reasons = explain(filtered, "far out along the direction of most variance")
        return Verdict.weighted(updates, best, reasons)


def top_direction(gram: Tensor, shares: Tensor) -> tuple[float, Tensor]:
    """The weighted covariance's top eigenvalue, and each update's squared distance from the
    weighted mean along its eigenvector, up to one common factor.

    The d × d covariance has the non-zero eigenvalues of an n × n matrix, which is solved exactly.
    """
    along = gram @ shares
    centered = gram - along[:, None] - along + shares @ along
    roots = shares.sqrt()
    values, vectors = torch.linalg.eigh(roots[:, None] * centered * roots)
    return values[-1].item(), (centered @ (roots * vectors[:, -1])).square()
