"""Adaptive robust clipping (Allouah et al., ICLR 2025)."""

from fedthorn.aggregation.base import AssumesAttackers, Stage
from fedthorn.aggregation.updates import Updates


class ARC(AssumesAttackers, Stage):
    """Clip the k = ⌊2(f/n)(n − f)⌋ longest updates to the length of the next."""

    def apply(self, updates: Updates) -> Updates:
        n = len(updates)
        updates, attackers = self.assume(updates)
        clipped = 2 * attackers * (n - attackers) // n
        return updates.clipped(updates.norms().kthvalue(n - clipped).values)
