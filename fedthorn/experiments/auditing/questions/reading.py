"""An audit's first question: can rows be read, from one update or from rounds combined?"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from fedthorn.experiments.auditing import verdict
from fedthorn.experiments.auditing.scenarios.base import MOST_READ, Scenario
from fedthorn.experiments.tabular import Trial
from fedthorn.leakage.inference.rates import wilson

USUAL_TRIALS, FEW_TRIALS = 5, 2
QUICK_ROWS = 128
"""Up to this many rows, an update is quick to attack."""
SHORT, GLANCE = 0.5, 0.25
"""The least effort at which matching keeps its strength, and that for a setting ruled out."""
NO_GRIP = "With this model and effort, the attack cannot read even one unprotected record."


class Role(Enum):
    """Why a scenario is examined, which sets how long its updates are attacked for."""

    STATED = auto()
    BESIDE = auto()
    """A second stated training, shown beside the first."""
    MITIGATION = auto()


@dataclass
class Reading:
    """The attacks at one stage of training, and the verdict on them."""

    trials: list[Trial]
    found: dict[str, Any]
    lines: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, trials: list[Trial], trained_rounds: int, combined_rounds: int = 0) -> "Reading":
        scores = [trial.score for trial in trials if trial.score]
        stage = {"trained_rounds": trained_rounds, "combined_rounds": combined_rounds}
        lines = [stage | trial.to_row() for trial in trials]
        column, scatter = verdict.leaking_column(scores), verdict.Scatter.of(scores)
        found = verdict.judge_rows(lines, column, scatter)
        return cls(trials, found | stage | {"read_rows": len(trials[0].batch)}, lines)


def read(scenario: Scenario, role: Role, other_verdict: str) -> list[Reading]:
    """Attack early updates and, while that could change the answer, late ones and their mean.

    Updates can grow as the model learns, and noise averages out. DP-SGD's guarantee covers every
    round already, and a mitigation that leaks anything is ruled out: those get one short attack.
    `other_verdict` is the worst answer to the other questions.
    """
    plan, stated = scenario.plan, role is not Role.MITIGATION
    private = plan is not None and plan.epsilon <= verdict.LARGEST_EPSILON
    settled = not stated and (private or other_verdict in verdict.LEAKED)
    usual = USUAL_TRIALS if stated and scenario.update_rows <= QUICK_ROWS else FEW_TRIALS
    brief = settled or role is Role.BESIDE or scenario.update_rows > MOST_READ
    trials = scenario.settings.trials or (1 if brief else usual)
    ruled_out = settled and other_verdict in verdict.LEAKED
    effort = scenario.settings.effort * (GLANCE if ruled_out else SHORT if brief else 1)
    readings = [Reading.of(*scenario.read_rows(trials, effort, late=False))]
    if private or settled:
        return readings
    first = readings[0].found
    if stated and first["verdict"] == verdict.ATTACK_FAILED and not scenario.attack_works():
        first |= {"verdict": verdict.INCONCLUSIVE, "reason": NO_GRIP}

    def goes_on() -> bool:
        found = worst(readings).found
        if not stated:
            return found["verdict"] in verdict.HELD
        return not (verdict.leaks(found) and verdict.EXPOSED in (found["verdict"], other_verdict))

    if goes_on() and (late := scenario.read_rows(trials, effort, late=True))[0]:
        readings.append(Reading.of(*late))
    if goes_on() and (trial := scenario.read_combined()):
        rounds = scenario.transcripts[0].late.rounds
        readings.append(Reading.of([trial], rounds.start, len(rounds)))
    return readings


def worst(readings: list[Reading]) -> Reading:
    """The one that leaks most, and of equals the earliest."""
    return max(readings, key=lambda reading: verdict.severity(reading.found))


def answer(readings: list[Reading]) -> dict[str, Any]:
    """The worst reading, in the form of the other answers, with the trials of them all."""
    found = dict(worst(readings).found)
    for name in ("trials", "inconclusive_trials"):
        found[name] = sum(reading.found[name] for reading in readings)
    found["combined_excess"] = next(
        (each.found["excess"] for each in readings if each.found["combined_rounds"]), None
    )
    share, margin = found["exact_rows"], found["exact_rows_interval"]
    ends: Sequence[float | None] = (None, None)
    if share is not None:
        rows = found["read_rows"] * sum(trial.score is not None for trial in worst(readings).trials)
        # Trials that agree exactly would have no interval, so it is at least that of their rows.
        low, high = wilson(round(share * rows), rows)
        margin = margin or 0.0
        ends = max(0.0, min(low, share - margin)), min(1.0, max(high, share + margin))
    return found | {
        "share": share,
        "low": ends[0],
        "high": ends[1],
        "control": found["control_rows"],
    }
