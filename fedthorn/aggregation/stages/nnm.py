"""Nearest neighbour mixing (Allouah et al., AISTATS 2023)."""

from fedthorn.aggregation.base import AssumesAttackers, Stage, lowest
from fedthorn.aggregation.updates import Updates


class NNM(AssumesAttackers, Stage):
    """Replace each update by the mean of its n − f nearest, itself included."""

    reads_gram = True

    def apply(self, updates: Updates) -> Updates:
        updates, attackers = self.assume(updates)
        count = len(updates) - attackers
        itself_first = updates.squared_distances().fill_diagonal_(-1)
        return updates.mixed(lowest(itself_first, count).double() / count)
