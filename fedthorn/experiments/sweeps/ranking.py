"""Ranks defences by their worst loss of accuracy against the oracle.

An operator does not know which attack will come, so the worst case is what counts. Each run is
compared with the oracle's run on the same seed, which has the same clients, data and batches.
"""

from collections.abc import Sequence

from fedthorn.catalog import ORACLE
from fedthorn.core.estimates import Estimate
from fedthorn.experiments.sweeps.results import Result, estimate, levels, split
from fedthorn.runs.sweep_figures import ACCURACY, Standing
from fedthorn.settings.federation import NO_ATTACK, NO_DEFENSE

BASELINES = (NO_DEFENSE, ORACLE)
"""With no attack these are the same run."""


def rank(results: Sequence[Result]) -> list[Standing]:
    """The defences of one group, best first. Those with runs missing come last."""
    backdoors = {r.values["attack"] for r in results if r.score("backdoor_success") is not None}
    attacks = [a for a in levels(results, "attack") if a != NO_ATTACK and a not in backdoors]
    results = whole_seeds(results)
    by_attack = losses(results)
    clean = [result for result in results if result.values["attack"] == NO_ATTACK]
    baseline = [result for result in clean if result.values["defense"] in BASELINES]
    standings = []
    for (defense,), own in split(results, "defense").items():
        found = {a: by_attack[defense, a] for a in attacks if (defense, a) in by_attack}
        if defense == ORACLE or not found:
            continue
        worst = max(found, key=lambda attack: found[attack].mean)
        attacked = [result for result in own if result.values["attack"] in attacks]
        unattacked = [result for result in own if result.values["attack"] == NO_ATTACK]
        standings.append(
            Standing(
                defense,
                worst_loss=found[worst],
                worst_attack=worst,
                runs_missing=sum(not result.finished for result in attacked),
                clean_cost=paired_loss(baseline, unattacked),
                clean_fpr=estimate(unattacked, "fpr"),
                fpr=estimate(attacked, "fpr"),
                tpr=estimate(attacked, "tpr"),
                seconds_per_round=Estimate.of(map(_seconds_per_round, attacked)),
            )
        )
    return sorted(standings, key=lambda s: (s.runs_missing > 0, s.worst_loss.mean))


def losses(results: Sequence[Result]) -> dict[tuple[str, str], Estimate]:
    """Each defence's loss under each attack, against the oracle under the same attack."""
    cells = split(results, "defense", "attack")
    return {
        (defense, attack): loss
        for (defense, attack), own in cells.items()
        if (loss := paired_loss(cells.get((ORACLE, attack), []), own))
    }


def paired_loss(reference: Sequence[Result], own: Sequence[Result]) -> Estimate | None:
    """The reference's accuracy minus ours, over the seeds that both have."""
    theirs, ours = _by_seed(reference), _by_seed(own)
    return Estimate.of(theirs[seed] - ours[seed] for seed in ours if seed in theirs)


def whole_seeds(results: Sequence[Result]) -> Sequence[Result]:
    """The results of the seeds with no run still to come, so that all defences face the same.

    Until one seed is whole, all that there is.
    """
    waiting = {result.values["seed"] for result in results if result.status == "pending"}
    return [result for result in results if result.values["seed"] not in waiting] or results


def _by_seed(results: Sequence[Result]) -> dict[int, float]:
    scores = {result.values["seed"]: result.score(ACCURACY) for result in results}
    return {seed: score for seed, score in scores.items() if score is not None}


def _seconds_per_round(result: Result) -> float | None:
    seconds, rounds = result.score("defense_seconds"), result.score("rounds")
    return seconds / rounds if seconds is not None and rounds else None
