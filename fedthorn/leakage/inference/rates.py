"""How often an attack is right, beside its control, and whether luck could explain the gap."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from fedthorn.tables.encodings import Floats

FALSE_POSITIVES = 0.01
RESAMPLES = 200


@dataclass(frozen=True)
class Rate:
    """A share of `cases`, with its 95% interval. `luck` is the p-value of so good a result."""

    share: float
    low: float
    high: float
    control: float
    cases: int
    luck: float

    @property
    def excess(self) -> float:
        return self.share - self.control


def paired_rate(right: NDArray[np.bool_], *controls: NDArray[np.bool_]) -> Rate:
    """An attack against its best control on the same cases: Wilson's interval, McNemar's test."""
    control = max(controls, key=np.mean)
    won, lost = int((right & ~control).sum()), int((control & ~right).sum())
    luck = float(stats.binom.sf(won - 1, won + lost, 0.5))
    low, high = wilson(int(right.sum()), len(right))
    return Rate(float(right.mean()), low, high, float(control.mean()), len(right), luck)


def true_positive_rate(members: Floats, others: Floats) -> float:
    """The share of members above the lowest threshold that at most 1% of the others pass."""
    return float((members > np.sort(others)[-1 - int(FALSE_POSITIVES * len(others))]).mean())


def membership_rate(members: Floats, others: Floats, control: float) -> Rate:
    """The true positive rate. Its interval also allows for the luck in the threshold.

    If scores say nothing, the members above the k-th highest of m others are beta-binomial with
    parameters k and m + 1 − k.
    """
    share, random = true_positive_rate(members, others), np.random.default_rng(0)
    found, rank = round(share * len(members)), 1 + int(FALSE_POSITIVES * len(others))
    luck = float(stats.betabinom.sf(found - 1, len(members), rank, len(others) + 1 - rank))
    resampled = [
        true_positive_rate(*(random.choice(each, len(each)) for each in (members, others)))
        for _ in range(RESAMPLES)
    ]
    # Resampling alone would give no width to a rate of 0 or 1.
    ends = [*np.quantile(resampled, [0.025, 0.975]).tolist(), *wilson(found, len(members))]
    return Rate(share, min(ends), max(ends), control, len(members), luck)


def area_under_curve(members: Floats, others: Floats) -> tuple[float, float]:
    """The chance that a member outscores another row, and its p-value (Mann and Whitney)."""
    test = stats.mannwhitneyu(members, others, alternative="greater", method="asymptotic")
    return float(test.statistic) / (len(members) * len(others)), float(test.pvalue)


def wilson(hits: int, cases: int) -> tuple[float, float]:
    """A share's 95% interval."""
    low, high = stats.binomtest(hits, cases).proportion_ci(method="wilson")
    return float(low), float(high)
