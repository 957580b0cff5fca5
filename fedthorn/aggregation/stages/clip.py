"""Norm clipping (Sun, Kairouz, Suresh and McMahan, 2019)."""

from fedthorn.aggregation.base import Stage
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class Clip(Stage):
    """u ← u·min(1, τ/‖u‖).

    Args:
        norm: τ. By default the round's median norm, which fits any model and rate.
    """

    def __init__(self, norm: float | None = None) -> None:
        require(norm is None or norm > 0, f"the norm to clip at must be positive, not {norm}")
        self.norm = norm

    def apply(self, updates: Updates) -> Updates:
        return updates.clipped(self.norm or updates.norms().median())
