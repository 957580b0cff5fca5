"""Scores defences against backdoors, by the success that each gains over the oracle's.

A clean model also gives the target to some triggered inputs, and to many if the trigger is learned.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from fedthorn.catalog import ORACLE
from fedthorn.core.estimates import Estimate
from fedthorn.experiments.sweeps.results import Result, split
from fedthorn.runs.folder import number
from fedthorn.runs.sweep_figures import Backdoor
from fedthorn.runs.sweep_folder import SweepFolder

SUCCESS = "backdoor_success"


def backdoors(folder: SweepFolder, results: Sequence[Result]) -> list[Backdoor]:
    """The figures of each defence against each backdoor, in one group of a sweep."""
    scored = [result for result in results if result.score(SUCCESS) is not None]
    cells = split(scored, "defense", "attack")
    return [
        Backdoor(defense, attack, _gain(own, cells.get((ORACLE, attack), [])), _course(folder, own))
        for (defense, attack), own in cells.items()
    ]


def _gain(own: Sequence[Result], oracle: Sequence[Result]) -> Estimate | None:
    ours, theirs = ({r.values["seed"]: r.summary[SUCCESS] for r in runs} for runs in (own, oracle))
    return Estimate.of(ours[seed] - theirs[seed] for seed in ours if seed in theirs)


def _course(folder: SweepFolder, own: Sequence[Result]) -> dict[int, float]:
    by_round = defaultdict(list)
    for result in own:
        for row in folder.run(result.run).rows("rounds"):
            if (success := number(row[SUCCESS])) is not None:
                by_round[int(row["round"])].append(success)
    return {round: fmean(each) for round, each in sorted(by_round.items())}
