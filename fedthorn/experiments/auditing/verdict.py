"""From trials to a verdict on one setting, and from verdicts to a recommendation."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from scipy.stats import binom

from fedthorn.core.estimates import Estimate
from fedthorn.experiments.tabular import SCORES
from fedthorn.leakage import Score
from fedthorn.runs.folder import Row

EXPOSED, PARTLY_EXPOSED = "exposed", "partly-exposed"
ATTACK_FAILED, GUARANTEED = "attack-failed", "guaranteed"
INCONCLUSIVE, NOT_TRIED = "inconclusive", "not-tried"
LEAKED = (EXPOSED, PARTLY_EXPOSED)
HELD = (ATTACK_FAILED, GUARANTEED)

MANY_RECORDS = 0.1
NOTICEABLE = 0.01
"""An excess counts as a leak above this, if its interval excludes zero."""
PLAIN = 0.03
"""Above this it counts whatever the interval, so that few or noisy trials never pass a leak."""
FALSE_ALARMS = 0.01
"""The chance, over all columns together, that one which does not leak is said to."""
GUESSABLE = 0.95
"""Where the control gets this share of cells, no attack has room to show an excess."""
LARGEST_EPSILON = 10.0
"""A looser budget than this bounds too little to be called a guarantee."""
WORTH_A_GUARANTEE = 0.5
"""DP-SGD is preferred if it keeps this share of the best rival's gain over the majority class."""


class ColumnLeak(NamedTuple):
    name: str
    excess: float


def judge(
    trials: Sequence[Row], epsilon: float | None = None, column: ColumnLeak | None = None
) -> dict[str, Any]:
    """The verdict on a setting, with each figure's mean and 95% interval. `column` leaks most."""
    if reasons := [trial["inconclusive"] for trial in trials if trial["inconclusive"]]:
        return without_figures(INCONCLUSIVE, reasons[0])
    figures: dict[str, Any] = {}
    for name in (*SCORES, "certified_rows"):
        estimate = _estimate([trial[name] for trial in trials])
        figures |= {name: estimate.mean, f"{name}_interval": estimate.interval}
    figures["leaking_column"], figures["column_excess"] = column or (None, None)
    records = _estimate([trial["exact_rows"] - trial["control_rows"] for trial in trials])
    cells = _estimate([trial["excess"] for trial in trials])
    private = epsilon is not None and epsilon <= LARGEST_EPSILON
    verdict, reason = GUARANTEED if private else ATTACK_FAILED, None
    if records.mean >= MANY_RECORDS:
        verdict = EXPOSED
    elif _leaks(records) or _leaks(cells) or figures["certified_rows"] > 0 or column:
        verdict = PARTLY_EXPOSED
    elif figures["control_accuracy"] >= GUESSABLE and not private:
        verdict = INCONCLUSIVE
        reason = "The rows are so alike that guessing gets nearly every value right."
    return {"verdict": verdict, "reason": reason, **figures}


def leaking_column(scores: Sequence[Score]) -> ColumnLeak | None:
    """The column with the largest excess that luck cannot explain, by a binomial test.

    The mean over columns hides it where there are many, or where the attack does worse than
    guessing on the others.
    """
    names = [name for score in scores[:1] for name in score.attack.columns]
    cells = sum(len(score.correct) for score in scores)
    leaks = []
    for name in names:
        found = fmean(score.attack.columns[name] for score in scores)
        control = fmean(score.control.columns[name] for score in scores)
        luck = binom.sf(round(found * cells) - 1, cells, control)
        if found - control > PLAIN and luck < FALSE_ALARMS / len(names):
            leaks.append(ColumnLeak(str(name), found - control))
    return max(leaks, key=lambda leak: leak.excess, default=None)


def severity(finding: Row) -> tuple[bool, bool, float]:
    """Orders findings by their verdict, and then by the largest share that `gate` watches."""
    verdict = finding["verdict"]
    if verdict not in LEAKED:
        return False, False, 0.0
    return True, verdict == EXPOSED, max(_watched(finding).values())


def without_figures(verdict: str, reason: str) -> dict[str, Any]:
    names = [name + end for name in (*SCORES, "certified_rows") for end in ("", "_interval")]
    return {"verdict": verdict, "reason": reason, **dict.fromkeys(names)}


def recommend(findings: Sequence[Row], majority: float) -> Row | None:
    """The best of the settings that held and whose training did not diverge."""
    held = [each for each in findings if each["verdict"] in HELD and each["accuracy"] is not None]
    best = max(held, key=lambda finding: finding["accuracy"], default=None)
    if best is None:
        return None
    allowed = max(NOTICEABLE, (1 - WORTH_A_GUARANTEE) * (best["accuracy"] - majority))
    guarantees = (each for each in held if each["verdict"] == GUARANTEED)
    return next(
        (each for each in guarantees if best["accuracy"] - each["accuracy"] <= allowed), best
    )


def gate(finding: Row, limit: float) -> str | None:
    """Why the stated training fails `--fail-above`, or None if it passes."""
    if finding["verdict"] == INCONCLUSIVE:
        return "the audit is inconclusive"
    for words, share in _watched(finding).items():
        if share > limit:
            return f"{words}: {share:.1%}, above the limit of {100 * limit:g}%"
    return None


def _watched(finding: Row) -> dict[str, float]:
    shares = {
        "whole records recovered": finding["exact_rows"],
        "cells beyond the control": finding["excess"],
    }
    if (column := finding["leaking_column"]) is not None:
        shares[f"cells of column {column!r} beyond the control"] = finding["column_excess"]
    return shares


def _leaks(excess: Estimate) -> bool:
    return excess.mean > min(PLAIN, max(NOTICEABLE, excess.interval or 0.0))


def _estimate(values: Sequence[float]) -> Estimate:
    estimate = Estimate.of(values)
    assert estimate is not None
    return estimate
