"""Scores the model, and a defence's decisions against the truth, which it never sees itself."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fedthorn.runs.folder import OutputFolder, Row

SETTLED_ROUNDS = 10
"""Accuracy jumps from round to round, so comparisons use its mean over this many last rounds."""
SETTLED_SCORES = ("backdoor_success", "balanced_accuracy", "worst_recall", "relative_error")
"""A summary gives these as such means."""
SCORES = ("accuracy", *SETTLED_SCORES)
"""What a test of the model may measure."""


def score_classes(predicted: Tensor, y: Tensor) -> dict[str, float]:
    """Accuracy, and the mean and the least of the recalls of the classes that occur in `y`."""
    rows = y.bincount()
    right = y[predicted == y].bincount(minlength=len(rows))
    recalls = right[rows > 0].double() / rows[rows > 0]
    return {
        "accuracy": int(right.sum()) / len(y),
        "balanced_accuracy": recalls.mean().item(),
        "worst_recall": recalls.min().item(),
    }


def score_values(predicted: Tensor, y: Tensor) -> dict[str, float]:
    """The relative error ‖ŷ − y‖ / ‖ȳ − y‖: 0 is exact, and 1 is no better than the mean."""
    errors = predicted.nan_to_num(torch.finfo(predicted.dtype).max).double() - y
    return {"relative_error": (errors.norm() / (y.double() - y.double().mean()).norm()).item()}


def score_round(clients: Sequence[Row]) -> dict[str, Any]:
    """A round's counts and rates, from its rows of the clients table."""
    judged = [row for row in clients if row["flagged"] is not None]
    attackers = [row["flagged"] for row in judged if row["attacking"]]
    honest = [row["flagged"] for row in judged if not row["malicious"]]
    weighed = all(row["weight"] is not None for row in clients)
    share = sum(row["weight"] or 0.0 for row in clients if row["attacking"])
    return {
        "fpr": _ratio(sum(honest), len(honest)),
        "tpr": _ratio(sum(attackers), len(attackers)),
        "attacker_weight": share if weighed else None,
        "honest_judged": len(honest),
        "honest_flagged": sum(honest),
        "attackers_judged": len(attackers),
        "attackers_flagged": sum(attackers),
        "dropped": sum(row["dropped"] for row in clients),
    }


def summarise(folder: OutputFolder) -> dict[str, Any]:
    """The run so far. Its rates pool every (round, client) pair."""
    rounds = folder.rows("rounds")

    def column(name: str) -> list[float]:
        return [float(row[name]) for row in rounds if row.get(name)]

    def mean(name: str, last: int = 0) -> float | None:
        return fmean(column(name)[-last:]) if column(name) else None

    return {
        "rounds": len(rounds),
        "accuracy": mean("accuracy", last=1),
        "settled_accuracy": mean("accuracy", last=SETTLED_ROUNDS),
        **{name: mean(name, last=SETTLED_ROUNDS) for name in SETTLED_SCORES},
        "fpr": _ratio(sum(column("honest_flagged")), sum(column("honest_judged"))),
        "tpr": _ratio(sum(column("attackers_flagged")), sum(column("attackers_judged"))),
        "attacker_weight": mean("attacker_weight"),
        "dropped": int(sum(column("dropped"))),
        "seconds": sum(column("seconds")),
        "defense_seconds": sum(column("defense_seconds")),
    }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
