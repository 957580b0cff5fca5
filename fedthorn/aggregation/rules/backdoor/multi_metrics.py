"""Multi-Metrics (Huang, Li, Chen, Shi and Gao, ICCV 2023): three distances, whitened."""

import torch

from fedthorn.aggregation.base import Defense, Verdict, explain, lowest
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class MultiMetrics(Defense):
    """For each update, x holds its summed cosine distance, L1 distance and difference in norm to
    the others. Average, by sample count, those of the lowest xᵀC⁻¹x, for the covariance C of x.

    Args:
        keep: the share of the round to average.
    """

    needs_bound = True
    reads_gram = True

    def __init__(self, keep: float = 0.3) -> None:
        require(0 < keep <= 1, f"Multi-Metrics's keep must be above 0 and at most 1, not {keep}")
        self.keep = keep

    def aggregate(self, updates: Updates) -> Verdict:
        def manhattan(span: slice) -> torch.Tensor:
            block = updates.columns(span)
            return torch.cdist(block, block, p=1)

        norms = updates.norms()
        distances = [
            1 - updates.cosines(),
            updates.total(manhattan).cpu(),
            (norms[:, None] - norms).abs(),
        ]
        x = torch.stack(distances).sum(2)
        # The score does not depend on the three's units, but which of them count as zero does.
        x /= x.amax(1, keepdim=True).clamp(min=1e-300)
        scores = (x * (torch.linalg.pinv(x.cov(correction=0), hermitian=True) @ x)).sum(0)
        kept = lowest(scores, max(1, int(self.keep * len(updates))))
        reasons = explain(~kept, "it is not among the nearest to the others by three distances")
        return Verdict.weighted(updates, kept * updates.counts, reasons)
