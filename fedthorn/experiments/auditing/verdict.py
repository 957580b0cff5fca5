"""From measurements to an answer for each question, one verdict, a gate and a recommendation."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.stats import binom, norm

from fedthorn.core.estimates import Estimate
from fedthorn.experiments.tabular import SCORES
from fedthorn.leakage import Score
from fedthorn.leakage.inference.rates import FALSE_POSITIVES, Rate
from fedthorn.runs.folder import Row

EXPOSED, PARTLY_EXPOSED = "exposed", "partly-exposed"
ATTACK_FAILED, GUARANTEED = "attack-failed", "guaranteed"
INCONCLUSIVE, NOT_TRIED, NOT_APPLICABLE = "inconclusive", "not-tried", "not-applicable"
RISING = (NOT_APPLICABLE, GUARANTEED, ATTACK_FAILED, INCONCLUSIVE, PARTLY_EXPOSED, EXPOSED)
LEAKED = (EXPOSED, PARTLY_EXPOSED)
HELD = (ATTACK_FAILED, GUARANTEED)
ROW_FIGURES = (*SCORES, "certified_rows")

MANY = 0.1
"""From this excess on, a leak is called exposure."""
NOTICEABLE = 0.01
"""An excess counts as a leak above this, if luck cannot explain it."""
PLAIN = 0.03
"""Above this, rows read count however few and uneven the trials, if the rows are enough."""
NOTICEABLE_AUC = 0.55
FALSE_ALARMS = 0.01
"""For each question, the chance that a site which leaks nothing is said to."""
GUESSABLE = 0.95
"""Where the control gets this share of cells, no attack has room to show an excess."""
LARGEST_EPSILON = 10.0
"""A looser budget than this bounds too little to be called a guarantee."""
WORTH_A_GUARANTEE = 0.5
"""DP-SGD is preferred if it keeps this share of the best rival's gain over the majority class."""


class ColumnLeak(NamedTuple):
    name: str
    excess: float


class Scatter(NamedTuple):
    """The standard errors that the attacked rows alone give the shares of cells and of records."""

    cells: float
    records: float

    @classmethod
    def of(cls, scores: Sequence[Score]) -> Self | None:
        if not scores:
            return None
        right = np.concatenate([score.correct.mean(axis=1) for score in scores])
        chance = fmean(score.control.rows for score in scores)
        return cls(*(float(v / len(right)) ** 0.5 for v in (right.var(), chance * (1 - chance))))


def rank(answer: Row) -> int:
    return RISING.index(answer["verdict"])


def leaks(answer: Row) -> bool:
    return answer["verdict"] in LEAKED


def unanswered(reason: str, verdict: str = INCONCLUSIVE) -> dict[str, Any]:
    return {
        "verdict": verdict,
        "reason": reason,
        **dict.fromkeys(("share", "low", "high", "control")),
    }


def judge_rate(rate: Rate, tests: int = 1) -> dict[str, Any]:
    """The answer from one of `tests` rates, any of which would count as a leak."""
    verdict = ATTACK_FAILED
    if rate.excess > NOTICEABLE and rate.luck < FALSE_ALARMS / tests:
        verdict = EXPOSED if rate.excess >= MANY else PARTLY_EXPOSED
    figures = {name: getattr(rate, name) for name in ("share", "low", "high", "control", "cases")}
    return {"verdict": verdict, "reason": None, **figures}


def judge_membership(rate: Rate, auc: float, auc_luck: float) -> dict[str, Any]:
    """Members may stand out at the top of the scores, or all through them."""
    answer = judge_rate(rate, tests=2)
    if rate.share <= FALSE_POSITIVES + NOTICEABLE:
        answer["verdict"] = ATTACK_FAILED
    stand_out = auc >= NOTICEABLE_AUC and auc_luck < FALSE_ALARMS / 2
    if stand_out and not leaks(answer):
        answer["verdict"] = PARTLY_EXPOSED
    return answer | {"auc": auc, "stand_out": stand_out}


def judge_rows(
    trials: Sequence[Row], column: ColumnLeak | None = None, scatter: Scatter | None = None
) -> dict[str, Any]:
    """Can rows be read? Each figure's mean and 95% interval, over the trials that had a result.

    `column` leaks most. With one trial, the cells' interval comes from the rows' `scatter`.
    """
    reasons = [trial["inconclusive"] for trial in trials if trial["inconclusive"]]
    counts = {"trials": len(trials), "inconclusive_trials": len(reasons)}
    if not (trials := [trial for trial in trials if not trial["inconclusive"]]):
        return without_figures(INCONCLUSIVE, reasons[0]) | counts
    figures: dict[str, Any] = {}
    for name in ROW_FIGURES:
        estimate = _estimate(trial[name] for trial in trials)
        figures |= {name: estimate.mean, f"{name}_interval": estimate.interval}
    if scatter and len(trials) == 1:
        figures["excess_interval"] = float(norm.isf(0.025)) * scatter.cells
    scatter = scatter or Scatter(0.0, 0.0)
    figures["leaking_column"], figures["column_excess"] = column or (None, None)
    records = _estimate(trial["exact_rows"] - trial["control_rows"] for trial in trials)
    verdict, reason = ATTACK_FAILED, None
    whole = _beyond(records, scatter.records)
    cells = _beyond(_estimate(trial["excess"] for trial in trials), scatter.cells)
    if whole and records.mean >= MANY:
        verdict = EXPOSED
    elif whole or cells or figures["certified_rows"] > 0 or column:
        verdict = PARTLY_EXPOSED
    elif reasons:
        verdict, reason = INCONCLUSIVE, reasons[0]
    elif figures["control_accuracy"] >= GUESSABLE:
        verdict = INCONCLUSIVE
        reason = "The rows are so alike that guessing gets nearly every value right."
    return {"verdict": verdict, "reason": reason, **figures, **counts}


def leaking_column(scores: Sequence[Score]) -> ColumnLeak | None:
    """The column with the largest excess that luck cannot explain, by a binomial test.

    The mean over columns hides it where there are many, or where the attack does worse than
    guessing on the others.
    """
    names = [name for score in scores[:1] for name in score.attack.columns]
    cells = sum(len(score.correct) for score in scores)
    found = []
    for name in names:
        right = fmean(score.attack.columns[name] for score in scores)
        control = fmean(score.control.columns[name] for score in scores)
        luck = binom.sf(round(right * cells) - 1, cells, control)
        if right - control > PLAIN and luck < FALSE_ALARMS / len(names):
            found.append(ColumnLeak(str(name), right - control))
    return max(found, key=lambda leak: leak.excess, default=None)


def severity(rows: Row) -> tuple[int, float]:
    """Orders readings of rows by their verdict, and then by the largest share that is gated."""
    return rank(rows), max(_watched_rows(rows).values()) if leaks(rows) else 0.0


def without_figures(verdict: str, reason: str) -> dict[str, Any]:
    names = [name + end for name in ROW_FIGURES for end in ("", "_interval")]
    absent = dict.fromkeys([*names, "leaking_column", "column_excess"])
    return {"verdict": verdict, "reason": reason, **absent}


def overall(answers: Iterable[Row], epsilon: float | None = None) -> dict[str, Any]:
    """The worst answer's verdict. `epsilon` is a person's budget, if a check has upheld it.

    A guarantee needs no attack to fail, so it stands where one could not be made at all. It does
    not stand over trials that were made and came out inconclusive.
    """
    answers = list(answers)
    worst = max(answers, key=rank)
    doubted = any(each.get("inconclusive_trials") for each in answers)
    if epsilon is not None and epsilon <= LARGEST_EPSILON and not (leaks(worst) or doubted):
        return {"verdict": GUARANTEED, "reason": None}
    return {"verdict": worst["verdict"], "reason": worst["reason"]}


def blind(finding: Row) -> bool:
    """Whether no leak could have been seen, so that no mitigation could be shown to stop one."""
    answers = (finding["questions"][name] for name in ("rows", "membership", "attribute"))
    unseen = finding["doubt"] or any(answer["verdict"] == INCONCLUSIVE for answer in answers)
    return finding["verdict"] == INCONCLUSIVE and bool(unseen)


def useful(finding: Row, majority: float) -> bool:
    """Whether the model is better than one answer for everyone."""
    return finding["accuracy"] is not None and finding["accuracy"] > majority + NOTICEABLE


def recommend(findings: Sequence[Row], majority: float) -> Row | None:
    """Of the settings that held and did not diverge: the smallest ε worth it, or else the best."""
    held = [each for each in findings if each["verdict"] in HELD and each["accuracy"] is not None]
    best = max(held, key=lambda finding: finding["accuracy"], default=None)
    if best is None:
        return None
    allowed = max(NOTICEABLE, (1 - WORTH_A_GUARANTEE) * (best["accuracy"] - majority))
    guarantees = [
        each
        for each in held
        if each["verdict"] == GUARANTEED
        and useful(each, majority) == useful(best, majority)
        and (best["accuracy"] - each["accuracy"] <= allowed or not useful(best, majority))
    ]
    return min(guarantees, key=lambda finding: finding["epsilon"], default=best)


def gate(finding: Row, limit: float) -> str | None:
    """Why a stated training fails `--fail-above`, or None if it passes."""
    questions = finding["questions"]
    shares = _watched_rows(finding) if finding["excess"] is not None else {}
    if leaks(rows := questions["rows"]) and rows["combined_rounds"]:
        shares |= {f"{words}, from rounds combined": s for words, s in _watched_rows(rows).items()}
    for name, words in (
        ("membership", "members found beyond the control"),
        ("attribute", f"values of {questions['attribute'].get('column')!r} beyond imputation"),
        ("rare", "rare categories told beyond the control"),
    ):
        if leaks(answer := questions[name]):
            shares[words] = answer["share"] - answer["control"]
    if leaks(members := questions["membership"]) and members.get("stand_out"):
        shares["the membership AUC beyond one half"] = members["auc"] - 0.5
    over = [f"{words}: {share:.1%}" for words, share in shares.items() if share > limit]
    if over:
        return f"{'; '.join(over)}, above the limit of {100 * limit:g}%"
    open_ended = any(
        answer["verdict"] == INCONCLUSIVE or answer.get("inconclusive_trials")
        for answer in questions.values()
    )
    # A guarantee stands in for a missing answer only if it is itself as tight as the limit.
    bounded = finding["verdict"] == GUARANTEED and finding["allowed_tpr"] - FALSE_POSITIVES <= limit
    # A small leak outranks a doubt in the verdict, but does not settle it.
    if finding["verdict"] == INCONCLUSIVE or finding["doubt"] or (open_ended and not bounded):
        return "the audit is inconclusive"
    return None


def _watched_rows(rows: Row) -> dict[str, float]:
    shares = {
        "whole records recovered": rows["exact_rows"],
        "cells beyond the control": rows["excess"],
    }
    if (column := rows["leaking_column"]) is not None:
        shares[f"cells of column {column!r} beyond the control"] = rows["column_excess"]
    return shares


def _beyond(excess: Estimate, error: float) -> bool:
    between_trials = min(PLAIN, max(NOTICEABLE, excess.interval or 0.0))
    return excess.mean > max(between_trials, float(norm.isf(FALSE_ALARMS / 2)) * error)


def _estimate(values: Iterable[float]) -> Estimate:
    estimate = Estimate.of(values)
    assert estimate is not None
    return estimate
