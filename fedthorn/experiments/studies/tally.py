"""Works out a study's means from the trials that it holds so far, and stores them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fedthorn.core.estimates import Estimate
from fedthorn.runs.folder import OutputFolder, Row, grouped, number

TRUE_ROWS = "true rows"
TRIAL_FIGURES = ("cell_accuracy", "control_accuracy", "excess", "exact_rows", "thesis", "rows")
MEMBERSHIP_FIGURES = ("membership_auc", "membership_tpr")
MODEL_FIGURES = (
    *("inputs", "majority_rate", "accuracy", "precision", "recall", "specificity", "f1"),
    *("true_negatives", "false_positives", "false_negatives", "true_positives"),
)
BIN = ("dataset", "seed", "column", "label", "value")


def tally(folder: OutputFolder) -> dict[str, list[Row]]:
    """Write `figures.json`. Returns its headline tables: means with their 95% intervals."""
    tests = grouped(folder.rows("models"), "dataset", "model")
    headline: dict[str, list[Row]] = {
        "points": list(_points(folder.rows("trials"))),
        "membership": [
            key | {"x": int(key["x"])} | _means(own, MEMBERSHIP_FIGURES)
            for key, own in grouped(folder.rows("membership"), "dataset", "setting", "x")
        ],
        "models": [key | _means(own, MODEL_FIGURES) for key, own in tests],
    }
    shares = folder.rows("distributions")
    bins = grouped(shares, "dataset", "column", "label", "source", "value")
    distributions = [key | _means(own, ["share"]) for key, own in bins]
    folder.write_figures(
        {**headline, "distributions": distributions, "distances": list(_distances(shares))}
    )
    return headline


def _points(trials: Sequence[Row]) -> Iterator[Row]:
    for key, own in grouped(trials, "dataset", "setting", "x", "attacker"):
        counts = {"trials": len(own), "inconclusive": sum(bool(t["inconclusive"]) for t in own)}
        yield key | {"x": int(key["x"])} | counts | _means(own, TRIAL_FIGURES)


def _distances(shares: Sequence[Row]) -> Iterator[Row]:
    """Total variation, ½ Σ |share − true share|, as a mean over classes and seeds."""
    true = {tuple(map(r.get, BIN)): float(r["share"]) for r in shares if r["source"] == TRUE_ROWS}
    guessed = (row for row in shares if row["source"] != TRUE_ROWS)
    for key, rows in grouped(guessed, "dataset", "column", "source"):
        gap = sum(abs(float(r["share"]) - true.get(tuple(map(r.get, BIN)), 0.0)) for r in rows)
        yield key | {"distance": gap / 2 / len(grouped(rows, "seed", "label"))}


def _means(rows: Sequence[Row], names: Iterable[str]) -> dict[str, Any]:
    means = {}
    for name in names:
        estimate = Estimate.of(number(row[name]) for row in rows)
        means[name] = estimate.mean if estimate else None
        means[f"{name}_interval"] = estimate.interval if estimate else None
    return means
