"""The geometric median, as in RFA (Pillutla, Kakade and Harchaoui, IEEE TSP 2022)."""

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require

TOLERANCE = 1e-6
CLIENTS_PER_STEP = 16
"""A Gram matrix costs about as much as one step on the updates themselves per this many clients."""


class GeometricMedian(Defense):
    """The z that minimises Σ ‖u_i − z‖, by Weiszfeld's steps from z = 0.

    Each step is z ← Σ c_i·u_i / Σ c_i, with c_i = 1 / max(ν, ‖u_i − z‖).

    Args:
        iterations: the most steps. It stops sooner once the weights have settled.
        smoothing: ν, as a share of the round's median norm.
    """

    def __init__(self, iterations: int = 100, smoothing: float = 1e-6) -> None:
        require(iterations >= 1, f"the geometric median needs an iteration, not {iterations}")
        require(smoothing > 0, f"the geometric median's smoothing must be positive: {smoothing}")
        self.iterations = iterations
        self.smoothing = smoothing

    def aggregate(self, updates: Updates) -> Verdict:
        few_steps = self.iterations * CLIENTS_PER_STEP < len(updates)
        gram = None if few_steps else updates.gram()
        squares = updates.norms().square() if gram is None else gram.diagonal()
        floor = self.smoothing * squares.median().sqrt()
        if floor == 0:  # half of the clients are at zero, so the median is
            return Verdict.weighted(updates, squares == 0, None)

        shares = _weigh(squares, floor)
        for _ in range(self.iterations - 1):
            along = updates.dot(updates.combine(shares)) if gram is None else gram @ shares
            previous, shares = shares, _weigh(squares - 2 * along + shares @ along, floor)
            if torch.allclose(shares, previous, rtol=TOLERANCE, atol=0):
                break
        return Verdict.weighted(updates, shares, None)


def _weigh(squared_distances: Tensor, floor: Tensor) -> Tensor:
    weights = squared_distances.clamp(min=floor.square()).rsqrt()
    return weights / weights.sum()
