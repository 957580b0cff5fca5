"""Centered clipping (Karimireddy, He and Jaggi, ICML 2021)."""

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.kernels.linear import squared_norms
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class CenteredClipping(Defense):
    """From the last aggregate v, repeat v ← v + mean_i clip(u_i − v, τ).

    Args:
        tau: the radius τ. By default the median of ‖u_i − v‖, which fits any model and rate.
        iterations: the number of repeats.
    """

    remembers = ("center",)

    def __init__(self, tau: float | None = None, iterations: int = 3) -> None:
        require(tau is None or tau > 0, f"centered clipping's tau must be positive, not {tau}")
        require(iterations >= 1, f"centered clipping needs an iteration, not {iterations}")
        self.tau = tau
        self.iterations = iterations
        self.center: Tensor | None = None

    def aggregate(self, updates: Updates) -> Verdict:
        shares = torch.zeros(len(updates), dtype=torch.float64)
        for _ in range(self.iterations):
            distances = _distances(updates, self.center)
            radius = self.tau or distances.median()
            pulls = torch.where(distances > radius, radius / distances, 1.0) / len(updates)
            stays = 1 - pulls.sum().item()
            shares = stays * shares + pulls
            moved = updates.combine(pulls)
            self.center = moved if self.center is None else moved.add_(self.center, alpha=stays)
        assert self.center is not None
        return Verdict(self.center, shares / shares.sum())


def _distances(updates: Updates, center: Tensor | None) -> Tensor:
    if center is None:
        return updates.norms()
    square = updates.total(lambda span: squared_norms(center[None, span])).item()
    return (updates.norms().square() - 2 * updates.dot(center) + square).clamp(min=0).sqrt()
