"""Judges a defence against FedAvg and the oracle: no harm, never worse, and names the culprit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fedthorn.catalog import ORACLE
from fedthorn.experiments.suite.playing import Result, baselines
from fedthorn.experiments.suite.scenarios import Scenario
from fedthorn.runs.folder import Row
from fedthorn.settings.federation import NO_DEFENSE

COSTLY = 0.05
"""A fault that costs FedAvg this much must be flagged."""
LOW_WEIGHT = 0.5
"""Under this share of its weight in FedAvg, a client is owed a reason."""
ROUNDING = 1e-9

NO_HARM, NEVER_WORSE, CULPRIT = "No harm", "Never worse than nothing", "Names the culprit"


@dataclass(frozen=True)
class Criterion:
    """A limit on one column of the comparisons, over the scenarios to which the column applies."""

    promise: str
    title: str
    column: str
    over: Callable[[list[float]], float]
    limit: float

    def met_by(self, value: float) -> bool:
        return value <= self.limit + ROUNDING


CRITERIA = (
    Criterion(NO_HARM, "Loss with no fault, mean", "harm", fmean, 0.005),
    Criterion(NO_HARM, "Loss with no fault, worst", "harm", max, 0.02),
    Criterion(NO_HARM, "False flags, mean", "false_flags", fmean, 0.01),
    Criterion(NO_HARM, "False flags, worst", "false_flags", max, 0.03),
    Criterion(NEVER_WORSE, "Under FedAvg, worst", "under_fedavg", max, 0.02),
    Criterion(NEVER_WORSE, "Under the oracle, worst", "under_oracle", max, 0.04),
    Criterion(NEVER_WORSE, "Backdoor over FedAvg's, worst", "backdoor_excess", max, 0.02),
    Criterion(NEVER_WORSE, "Runs that it refused", "refused", sum, 0),
    Criterion(CULPRIT, "Costly fault unflagged, worst", "missed", max, 0.2),
    Criterion(CULPRIT, "Low weights with no reason", "unexplained", sum, 0),
)


def compare(scenarios: Mapping[str, Scenario], results: Iterable[Result]) -> list[dict[str, Any]]:
    """A row for each scenario and defence, of means over the seeds whose baselines are at hand."""
    runs: dict[tuple[str, str], dict[int, Result]] = defaultdict(dict)
    for result in results:
        runs[result.scenario, result.defense][result.seed] = result
    defenses = dict.fromkeys(defense for _, defense in runs if defense != ORACLE)
    rows = []
    for name, scenario in scenarios.items():
        best = baselines(scenario)[-1]
        for defense in defenses:
            played = [runs[name, each] for each in (defense, NO_DEFENSE, best)]
            if seeds := sorted(set(played[0]).intersection(*played[1:])):
                rows.append(_comparison(scenario, *([by[s] for s in seeds] for by in played)))
    return rows


def judge(comparisons: Sequence[Row]) -> list[dict[str, Any]]:
    """A row for each part of the suite, defence, and criterion that applies to some scenario."""
    groups = defaultdict(list)
    for row in comparisons:
        groups[row["part"], row["defense"]].append(row)
    return [
        {"part": part, "defense": defense, **_verdict(criterion, values)}
        for (part, defense), rows in groups.items()
        for criterion in CRITERIA
        if (values := _column(rows, criterion.column))
    ]


def _comparison(
    scenario: Scenario, own: list[Result], fedavg: list[Result], oracle: list[Result]
) -> dict[str, Any]:
    kept = [index for index, result in enumerate(own) if result.status != "refused"]
    row: dict[str, Any] = {
        "scenario": scenario.name,
        "part": scenario.part,
        "fault": scenario.has_fault,
        "defense": own[0].defense,
        "seeds": len(own),
        **dict.fromkeys(("score", "fedavg", "oracle", "worst_recall", "fpr", "tpr")),
        **dict.fromkeys(criterion.column for criterion in CRITERIA),
        "refused": len(own) - len(kept),
    }
    if kept:
        own, fedavg, oracle = ([runs[index] for index in kept] for runs in (own, fedavg, oracle))
        row |= {name: _mean(own, name) for name in ("score", "worst_recall", "fpr", "tpr")}
        row |= {"fedavg": _mean(fedavg, "score"), "oracle": _mean(oracle, "score")}
        row |= _shortfalls(row) | {"unexplained": sum(map(_unexplained, own, fedavg))}
        if (success := _mean(own, "backdoor_success")) is not None:
            row["backdoor_excess"] = success - (_mean(fedavg, "backdoor_success") or 0.0)
    missed = [
        criterion.column
        for criterion in CRITERIA
        if criterion.over is not fmean and not criterion.met_by(row[criterion.column] or 0)
    ]
    return row | {"fails": " ".join(missed)}


def _shortfalls(row: Row) -> dict[str, float | None]:
    score, fedavg, oracle = row["score"], row["fedavg"], row["oracle"]
    if not row["fault"]:
        return {"harm": fedavg - score, "false_flags": row["fpr"] or 0.0}
    return {
        "under_fedavg": min(fedavg, oracle) - score,
        "under_oracle": oracle - score,
        "missed": 1 - (row["tpr"] or 0.0) if oracle - fedavg >= COSTLY - ROUNDING else None,
    }


def _unexplained(own: Result, fedavg: Result) -> int:
    """The updates that got a low weight and no reason. One seed samples the same clients."""
    due = {(each["round"], each["client"]): each["weight"] for each in fedavg.decisions}
    return sum(
        each["weight"] < LOW_WEIGHT * (due.get((each["round"], each["client"])) or 0.0)
        for each in own.decisions
        if each["weight"] is not None and not each["reason"]
    )


def _mean(results: Sequence[Result], name: str) -> float | None:
    values = [value for result in results if (value := result.scores[name]) is not None]
    return fmean(values) if values else None


def _column(rows: Sequence[Row], column: str) -> dict[str, float]:
    return {row["scenario"]: row[column] for row in rows if row[column] is not None}


def _verdict(criterion: Criterion, values: Mapping[str, float]) -> dict[str, Any]:
    value = criterion.over(list(values.values()))
    return {
        "promise": criterion.promise,
        "criterion": criterion.title,
        "value": value,
        "limit": criterion.limit,
        "met": criterion.met_by(value),
        "scenarios": len(values),
        "worst": max(values, key=values.__getitem__) if max(values.values()) > 0 else None,
    }
