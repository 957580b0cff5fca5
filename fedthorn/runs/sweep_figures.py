"""A sweep's `figures.json`: every mean, loss and ranking that its report shows."""

from dataclasses import dataclass, field
from typing import Any

from fedthorn.core.estimates import Estimate

ACCURACY = "settled_accuracy"
"""The score that a sweep compares."""


@dataclass(frozen=True)
class Standing:
    """One defence's line in the ranking. Losses are fractions of the test set."""

    defense: str
    worst_loss: Estimate
    worst_attack: str
    runs_missing: int
    """Its runs under attack that failed or are still to come. One may be the true worst case."""
    clean_cost: Estimate | None
    clean_fpr: Estimate | None
    fpr: Estimate | None
    tpr: Estimate | None
    seconds_per_round: Estimate | None


@dataclass(frozen=True)
class Contest:
    """One defence against one attack, over the seeds."""

    defense: str
    attack: str
    scores: dict[str, Estimate]
    """Each number in the runs' summaries, by its name there."""
    loss: Estimate | None
    """The oracle's accuracy minus this defence's, over the whole seeds."""
    collapsed: int
    failed: int
    run: str | None
    """The first of its runs that finished."""


@dataclass(frozen=True)
class Backdoor:
    """One defence against one backdoor, over the seeds."""

    defense: str
    attack: str
    gain: Estimate | None
    """Its success less the oracle's, on the same trigger and seed."""
    by_round: dict[int, float]
    """The mean success in each round that was tested."""


@dataclass(frozen=True)
class Group:
    """The contests that share a value of every other swept setting."""

    where: dict[str, Any]
    seeds: int
    whole_seeds: int
    standings: list[Standing]
    contests: list[Contest]
    backdoors: list[Backdoor] = field(default_factory=list)


@dataclass(frozen=True)
class LayerIndex:
    """One of FedRoLA's indices in one contest, for the `honest` or the `malicious` clients."""

    where: dict[str, Any]
    index: str
    by_layer: dict[str, dict[int, Estimate | None]]
    by_round: dict[str, dict[int, dict[int, float | None]]]
    """The mean over seeds, for each layer and round."""


@dataclass(frozen=True)
class SweepFigures:
    values: dict[str, list[Any]]
    """What each setting takes, in the grid's order."""
    groups: list[Group]
    layers: list[LayerIndex]
