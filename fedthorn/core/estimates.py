"""A mean over repeats, with its spread."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Self

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """One value gives neither a deviation nor an interval."""

    mean: float
    deviation: float | None
    count: int
    interval: float | None
    """Half the width of the mean's 95% interval: t(0.975, count − 1) · deviation / √count."""

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self | None:
        known = [value for value in values if value is not None]
        if len(known) < 2:
            return cls(fmean(known), None, 1, None) if known else None
        from scipy.special import stdtrit

        mean, count = fmean(known), len(known)
        # Not `statistics.stdev`, whose exact fractions would take a third of a large report's time.
        deviation = math.sqrt(sum((value - mean) ** 2 for value in known) / (count - 1))
        quantile = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
        return cls(mean, deviation, count, quantile * deviation / math.sqrt(count))
