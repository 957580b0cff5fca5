"""Axes: from values to positions, with round numbers for ticks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

TICKS = 5
ROUND_STEPS = (1, 2, 5, 10)


@dataclass(frozen=True)
class Axis:
    """A range of values, and the label to put at each tick."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    log: bool = False

    def place(self, value: float) -> float:
        """How far along the axis the value lies, from 0 to 100."""
        if self.high == self.low:
            return 50.0
        scale = math.log if self.log else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(100 * min(max(share, 0.0), 1.0), 2)

    @classmethod
    def around(cls, values: Iterable[float], percent: bool = False) -> Self:
        """The smallest range with round ends that holds the values."""
        values = list(values) or [0.0, 1.0]
        step = _step(max(values) - min(values) or abs(values[0]) / 10 or 1.0)
        first = math.floor(round(min(values) / step, 6))
        last = max(math.ceil(round(max(values) / step, 6)), first + 1)
        ticks = [index * step for index in range(first, last + 1)]
        labels = [f"{100 * tick:g}%" if percent else f"{tick:g}" for tick in ticks]
        return cls(ticks[0], ticks[-1], list(zip(ticks, labels, strict=True)))

    @classmethod
    def along(cls, values: Iterable[float], log: bool = False) -> Self:
        """From the first value to the last. A few values get a tick each."""
        points = sorted(set(values)) or [0.0]
        low, high = points[0], points[-1]
        ticks = points
        if len(points) > 2 * TICKS and log:
            ticks = points[:: math.ceil(len(points) / TICKS)]
        elif len(points) > 2 * TICKS:
            step = _step(high - low)
            ticks = [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return cls(low, high, [(tick, f"{tick:g}") for tick in ticks], log)

    @classmethod
    def of_names(cls, names: Sequence[str]) -> Self:
        """Evenly spaced names, at 0, 1, 2 and so on."""
        return cls(-0.5, len(names) - 0.5, list(enumerate(names)))


def _step(span: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(span / TICKS))
    steps = [factor * magnitude for factor in ROUND_STEPS]
    return next((step for step in steps if round(span / step, 6) <= TICKS), steps[-1])
