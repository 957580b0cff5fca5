"""The limit on what one client can do, put before every rule that lacks one."""

from torch import Tensor

from fedthorn.aggregation.base import Stage
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require

NORM_LIMIT = 1.25
COUNT_LIMIT = 2.0


class Bound(Stage):
    """Clip norms at `norm` times the round's median, and counts at `count` times theirs.

    Of two middle values the lower is taken, so that half of a round cannot raise a limit.
    """

    def __init__(self, norm: float = NORM_LIMIT, count: float = COUNT_LIMIT) -> None:
        require(norm > 0 and count > 0, "a bound must be positive")
        self.norm = norm
        self.count = count

    def apply(self, updates: Updates) -> Updates:
        clipped = updates.clipped(self.norm * updates.norms().median())
        clipped.counts = cap_counts(updates.counts, self.count)
        return clipped


def cap_counts(counts: Tensor, limit: float = COUNT_LIMIT) -> Tensor:
    return counts.clamp(max=limit * counts.median())
