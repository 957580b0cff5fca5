"""A sweep's results: one for each cell, split by setting and averaged over seeds."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from fedthorn.runs.folder import FINISHED
from fedthorn.runs.sweep_folder import SweepFolder

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Result:
    """A cell's values, and the summary of its run."""

    values: Mapping[str, Any]
    run: str
    summary: Mapping[str, Any]

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def finished(self) -> bool:
        return self.status in FINISHED

    def score(self, name: str) -> float | None:
        return self.summary.get(name) if self.finished else None


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds. One seed gives no deviation."""

    mean: float
    deviation: float | None
    count: int

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self | None:
        known = [value for value in values if value is not None]
        if not known:
            return None
        mean, count = fmean(known), len(known)
        # Not `statistics.stdev`, whose exact fractions would take a third of a large report's time.
        squares = sum((value - mean) ** 2 for value in known)
        return cls(mean, math.sqrt(squares / (count - 1)) if count > 1 else None, count)

    @property
    def interval(self) -> float | None:
        """Half the width of the mean's 95% interval, from Student's t."""
        from scipy.special import stdtrit

        if self.deviation is None:
            return None
        quantile = float(stdtrit(self.count - 1, (1 + CONFIDENCE) / 2))
        return quantile * self.deviation / math.sqrt(self.count)


def load(folder: SweepFolder) -> list[Result]:
    cells = folder.cells
    summaries = {name: folder.result(name) for name in {cell.run for cell in cells}}
    return [Result(cell.values, cell.run, summaries[cell.run]) for cell in cells]


def estimate(results: Iterable[Result], score: str) -> Estimate | None:
    return Estimate.of(result.score(score) for result in results)


def levels(results: Iterable[Result], name: str) -> list[Any]:
    """The values that a setting takes, in the grid's order."""
    return list(dict.fromkeys(result.values[name] for result in results))


def split(results: Iterable[Result], *names: str) -> dict[tuple[Any, ...], list[Result]]:
    """The results for each combination of the named settings."""
    parts = defaultdict(list)
    for result in results:
        parts[tuple(result.values[name] for name in names)].append(result)
    return dict(parts)


def conditions(results: Sequence[Result]) -> list[str]:
    """The swept settings other than the defence, the attack and the seed."""
    names = [name for name in results[0].values if name not in ("defense", "attack", "seed")]
    return [name for name in names if len(levels(results, name)) > 1]


def describe(names: Sequence[str], values: Sequence[Any]) -> str:
    pairs = zip(names, values, strict=True)
    return ", ".join(f"{name} = {'default' if value is None else value}" for name, value in pairs)
