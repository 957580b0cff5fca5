"""SignGuard (Xu, Huang, Song and Lan, ICDCS 2022): attacks change the balance of signs."""

import math
from itertools import count

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require

BANDWIDTH_QUANTILE = 0.5
MOST_SHIFTS = 300


class SignGuard(Defense):
    """Average, clipped to the median norm, the clients that pass two tests: a usual norm, and
    shares of positive, zero and negative values that lie in the largest mean-shift cluster.

    Args:
        lower, upper: the usual norms, as multiples of the median.
        sample: the share of coordinates, one random stretch, on which signs are counted.
    """

    def __init__(self, lower: float = 0.1, upper: float = 3.0, sample: float = 0.1) -> None:
        require(0 <= lower < 1 < upper, "SignGuard needs 0 ≤ lower < 1 < upper")
        require(0 < sample <= 1, f"SignGuard's sample is above 0 and at most 1, not {sample}")
        self.lower = lower
        self.upper = upper
        self.sample = sample

    def aggregate(self, updates: Updates) -> Verdict:
        norms = updates.norms()
        median = norms.median()
        usual = (self.lower * median <= norms) & (norms <= self.upper * median)
        clustered = largest_cluster(self.sign_shares(updates))
        reasons = [""] * len(updates)
        for row in (~clustered).nonzero().flatten().tolist():
            reasons[row] = "its balance of signs is unlike most clients'"
        for row in (~usual).nonzero().flatten().tolist():
            reasons[row] = f"its norm is outside {self.lower} to {self.upper} times the median"
        return Verdict.weighted(updates.clipped(median), usual & clustered, reasons)

    def sign_shares(self, updates: Updates) -> Tensor:
        """Each client's count of each sign, over the largest count of that sign."""
        width = math.ceil(self.sample * updates.layout.size)
        start = int(self.rng.integers(updates.layout.size - width + 1))

        def count_signs(span: slice) -> Tensor:
            block = updates.columns(slice(max(span.start, start), min(span.stop, start + width)))
            return torch.stack([(block > 0).sum(1), (block < 0).sum(1)])

        positive, negative = updates.total(count_signs).cpu()
        counts = torch.stack([positive, width - positive - negative, negative], dim=1)
        return counts / counts.amax(0).clamp(min=1)


def largest_cluster(points: Tensor) -> Tensor:
    """Mean shift with a flat kernel, from every point at once. Points out of reach join none."""
    # scikit-learn's shifts one point at a time, and takes 175 times as long for 32 clients:
    # `python -m benchmarks mean_shift`. The tests hold this one to its clusters.
    neighbours = max(1, int(BANDWIDTH_QUANTILE * len(points)))
    bandwidth = _distances(points, points).kthvalue(neighbours).values.mean()
    if bandwidth == 0:  # three clients or fewer, or nothing to tell them apart
        return torch.ones(len(points), dtype=torch.bool)
    modes = points
    for _ in range(MOST_SHIFTS):
        in_reach = (_distances(modes, points) <= bandwidth).double()
        previous, modes = modes, in_reach @ points / in_reach.sum(1, keepdim=True)
        if torch.equal(modes, previous):
            break

    # Of modes within reach of each other, the one with more points round it stands.
    centres: list[int] = []
    apart = (_distances(modes, modes) > bandwidth).tolist()
    for _, _, mode in sorted(zip(in_reach.sum(1).tolist(), modes.tolist(), count()), reverse=True):
        if all(apart[mode][centre] for centre in centres):
            centres.append(mode)
    distance, label = _distances(points, modes[centres]).min(1)
    joined = distance <= bandwidth
    return joined & (label == label[joined].bincount().argmax())


def _distances(points: Tensor, others: Tensor) -> Tensor:
    return torch.cdist(points, others, compute_mode="donot_use_mm_for_euclid_dist")
