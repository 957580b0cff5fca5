"""A sweep's results: one for each cell, split by setting and averaged over seeds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedthorn.core.estimates import Estimate
from fedthorn.runs.folder import FINISHED
from fedthorn.runs.sweep_folder import SweepFolder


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
