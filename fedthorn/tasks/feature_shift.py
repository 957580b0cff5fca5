"""Feature shift: each site measures the same things with instruments of its own."""

import torch
from torch import Tensor

from fedthorn.errors import require


class FeatureShift:
    """Client i sees exp(s·a_i)·x + s·b_i, for a strength s and standard normal a_i and b_i.

    They are drawn for each column of a table, or for each channel of an image or a signal.
    """

    def __init__(self, strength: float, clients: int, like: Tensor, seed: int) -> None:
        require(like.is_floating_point(), "feature-shift needs numbers as inputs, not tokens")
        shape = (2, clients, like.shape[1], *[1] * (like.ndim - 2))
        draws = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        log_gains, self.offsets = strength * draws.to(like)
        self.gains = log_gains.exp()

    def at(self, client: int, x: Tensor) -> Tensor:
        return x * self.gains[client] + self.offsets[client]

    def at_each_in_turn(self, x: Tensor) -> Tensor:
        """Test inputs, of which every client measures as many."""
        clients = torch.arange(len(x), device=x.device) % len(self.gains)
        return x * self.gains[clients] + self.offsets[clients]
