"""AlignIns (Xu, Zhang and Hu, CVPR 2025): outliers in direction and in their largest signs."""

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict, explain
from fedthorn.aggregation.kernels.linear import kth_smallest
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class AlignIns(Defense):
    """Score each update by cos(u, w), and by the share of its largest coordinates whose sign is
    that of Σ sign(u_j). Keep it if |score − median| < radius·std on both. Clip those kept to
    their median norm, and average them.

    Args:
        share: the share of coordinates that count as largest.
    """

    needs_bound = True

    def __init__(self, share: float = 0.3, radius: float = 1.0) -> None:
        require(0 < share <= 1, f"AlignIns's share must be above 0 and at most 1, not {share}")
        require(radius > 0, f"AlignIns's radius must be positive, not {radius}")
        self.share = share
        self.radius = radius

    def aggregate(self, updates: Updates) -> Verdict:
        majority = torch.cat([block.sign().sum(0).sign() for _, block in updates.blocks()])
        agreement = [self._agreement(updates.row(row), majority) for row in range(len(updates))]
        kept = self._typical(updates.cosines_with(updates.global_weights))
        kept &= self._typical(torch.stack(agreement).cpu())
        if kept.any():
            updates = updates.clipped(updates.norms()[kept].median())
        reasons = explain(~kept, "its direction or its largest signs are unlike the others'")
        return Verdict.weighted(updates, kept, reasons)

    def _agreement(self, update: Tensor, majority: Tensor) -> Tensor:
        sizes = update.abs()
        count = max(1, int(self.share * len(sizes)))
        largest = sizes >= kth_smallest(sizes, len(sizes) - count + 1)
        return (largest & (update.sign() == majority)).sum().double() / largest.sum()

    def _typical(self, scores: Tensor) -> Tensor:
        distances = (scores - scores.quantile(0.5)).abs()
        return (distances < self.radius * scores.std(correction=0)) | (distances == 0)
