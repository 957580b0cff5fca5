"""The coordinate-wise trimmed mean and median (Yin, Chen, Ramchandran and Bartlett, ICML 2018)."""

from fedthorn.aggregation.base import CountingDefense, Defense, Verdict
from fedthorn.aggregation.kernels import order_statistics
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class TrimmedMean(CountingDefense):
    """Per coordinate, the plain mean without the f largest and f smallest values. Needs n > 2f.

    Args:
        beta: the share of a round to cut from each end, in place of a number of attackers.
    """

    def __init__(self, assumed_malicious: int | None = None, beta: float | None = None) -> None:
        super().__init__(assumed_malicious)
        require(
            beta is None or assumed_malicious is None,
            "the trimmed mean takes either beta or a number of attackers, not both",
        )
        require(0 <= (beta or 0) < 0.5, f"beta must be at least 0 and below 0.5, not {beta}")
        self.beta = beta

    def aggregate(self, updates: Updates) -> Verdict:
        if self.beta is None:
            updates, trim = self.assume(updates)
        else:
            trim = int(self.beta * len(updates))
        return Verdict(order_statistics.trimmed_mean(updates, trim))


class Median(Defense):
    """Per coordinate, the middle value or the mean of the middle two."""

    def aggregate(self, updates: Updates) -> Verdict:
        return Verdict(order_statistics.median(updates))
