"""Adaptive federated averaging (Muñoz-González, Co and Lupu, 2019)."""

from typing import Literal

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.rules.detectors.model_angles import ModelAngles
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class AFA(Defense):
    """Remove outliers in similarity to the mean until none is left, and learn whom to trust.

    A client weighs its count × α/(α + β), where α and β count the rounds in which it was kept and
    removed. It is blocked for good once Beta(α, β) is `block_at` sure that it is mostly bad.

    Args:
        xi: how many standard deviations from the median make an outlier in the first pass.
        xi_step: what each further pass adds to that.
        prior: where α and β start.
        block_at: the certainty at which a client is blocked. At 1, none is.
        compare: take cosines between whole "models", as in the paper, or between "updates".
    """

    needs_bound = True
    reads_gram = True
    tracks_clients = True
    remembers = ("records",)

    def __init__(
        self,
        xi: float = 2.0,
        xi_step: float = 0.5,
        prior: float = 3.0,
        block_at: float = 0.95,
        compare: Literal["models", "updates"] = "models",
    ) -> None:
        require(xi > 0 and prior > 0, "AFA's xi and prior must be positive")
        require(xi_step >= 0, f"AFA's xi-step cannot be negative: {xi_step}")
        require(0.5 < block_at <= 1, f"AFA's block-at is above 0.5 and at most 1, not {block_at}")
        require(compare in ("models", "updates"), f"AFA compares models or updates, not {compare}")
        self.xi = xi
        self.xi_step = xi_step
        self.prior = prior
        self.block_at = block_at
        self.compare = compare
        self.records: dict[int, list[float]] = {}

    def aggregate(self, updates: Updates) -> Verdict:
        from scipy.special import betainc  # a slow import

        records = [self.records.setdefault(c, [self.prior, self.prior]) for c in updates.clients]
        alpha, beta = torch.tensor(records, dtype=torch.float64).T
        blocked = torch.from_numpy(betainc(alpha.numpy(), beta.numpy(), 0.5) > self.block_at)
        weights = updates.counts * alpha / (alpha + beta)
        kept = self._filter(updates, weights, ~blocked)

        reasons = []
        for record, barred, good in zip(records, blocked.tolist(), kept.tolist(), strict=True):
            if barred:
                reasons.append(f"blocked after {record[1] - self.prior:.0f} rounds as an outlier")
            else:
                record[0 if good else 1] += 1
                reasons.append("" if good else "an outlier in its similarity to the round's mean")
        return Verdict.weighted(updates, weights * kept, reasons)

    def _filter(self, updates: Updates, weights: Tensor, kept: Tensor) -> Tensor:
        if self.compare == "models":
            angles = ModelAngles.of(updates)
        else:
            angles = ModelAngles(updates.gram(), torch.zeros_like(weights), 0.0)
        xi = self.xi
        while kept.any():
            mean = weights * kept / weights[kept].sum()
            # The cosine less 1: the same order and spread, with all of its digits.
            similarity = -angles.distances(mean[None])[:, 0]
            among_kept = similarity[kept]
            median, reach = among_kept.quantile(0.5), xi * among_kept.std(correction=0)
            side = -1 if among_kept.mean() < median else 1
            outliers = kept & (side * (similarity - median) > reach)
            if not outliers.any():
                break
            kept = kept & ~outliers
            xi += self.xi_step
        return kept
