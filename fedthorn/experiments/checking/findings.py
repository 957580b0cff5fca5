"""What the plays' records say: how much each attack harms, what a swap changes, and the gate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fedthorn.experiments.checking.metrics import Metric
from fedthorn.experiments.checking.plays import Play, Record
from fedthorn.settings.check import CLEAN, PROJECT

TOLERATED_SHARE = 0.05
"""Of the clean score or, if that is more, of how far training moved it."""
CLEAR_FACTOR = 2
"""By which one harm must exceed another for a defence to soften or worsen an attack."""

Outcome = Literal["held", "harmed", "broken", "crashed"]


@dataclass(frozen=True)
class Finding:
    defense: str
    attack: str
    score: float | None
    """The metric after the last round. None if the play ended without a finite one."""
    harm: float | None
    """How much worse the score is than in the clean play or, if more, the backdoor's gain."""
    outcome: Outcome
    detail: str
    backdoor: float | None
    """The metric on inputs that carry the trigger and are labelled with the attacker's target."""
    backdoor_control: float | None
    """The same for the clean play's model."""
    tpr: float | None
    fpr: float | None
    seconds: float
    log: str


class Judge:
    """Compares plays with the baseline: the project as it is, under no attack."""

    def __init__(self, baseline: Record, metric: Metric, tolerance: float | None) -> None:
        self.baseline, self.metric = baseline, metric
        values = [value for value in baseline.curves[metric.key].values() if value is not None]
        self.clean = values[-1]
        self.progress = metric.gain(values[0], self.clean)
        scale = max(abs(self.clean), abs(self.progress))
        self.tolerance = TOLERATED_SHARE * scale if tolerance is None else tolerance

    def judge(self, play: Play, record: Record) -> Finding:
        score = self._score(record)
        backdoor, control = (self._triggered(each, play) for each in (record, self.baseline))
        harm = None if score is None else self.metric.gain(score, self.clean)
        planted = ""
        if harm is not None and backdoor is not None and control is not None:
            gain = self.metric.gain(control, backdoor)
            harm = max(harm, gain)
            planted = "the trigger sways the model" if gain > self.tolerance else ""
        outcome, detail = self._outcome(record, harm)
        return Finding(
            play.defense,
            play.attack,
            score,
            harm,
            outcome,
            detail or planted,
            backdoor,
            control,
            tpr=_share(record.bad_flagged, record.bad_replies),
            fpr=_share(record.honest_flagged, record.honest_replies),
            seconds=record.seconds,
            log=play.log.name,
        )

    def _outcome(self, record: Record, harm: float | None) -> tuple[Outcome, str]:
        if record.crash:
            return "crashed", record.crash
        if self.baseline.finite and not record.finite:
            return "broken", "the global model holds NaN or infinity"
        if record.node_error:
            return "broken", record.node_error
        if harm is None:
            return "broken", f"it ended without a finite {self.metric.name}"
        return "harmed" if harm > self.tolerance else "held", ""

    def _score(self, record: Record) -> float | None:
        """An early round's value does not stand in for a last one that went missing."""
        curve = record.curves.get(self.metric.key)
        if record.crash or not curve:
            return None
        usual_lag = self.baseline.rounds - max(self.baseline.curves[self.metric.key])
        return curve[max(curve)] if record.rounds - max(curve) <= usual_lag else None

    def _triggered(self, record: Record, play: Play) -> float | None:
        metrics = record.triggered.get(play.attack, {})
        name = self.metric.counterpart(metrics)
        return metrics[name] if name else None


def swap(defense: str, findings: Sequence[Finding]) -> dict[str, Any] | None:
    """What changes if the project takes up a defence, or None if it could not be tried."""
    own, other = ({f.attack: f for f in findings if f.defense == d} for d in (PROJECT, defense))
    if CLEAN not in other:
        return None
    effects: dict[str, list[str]] = {"stops": [], "softens": [], "misses": [], "worsens": []}
    for attack in (each for each in own if each in other and each != CLEAN):
        before, after = _severity(own[attack]), _severity(other[attack])
        if before and not after:
            effects["stops"].append(attack)
        elif before > CLEAR_FACTOR * after:
            effects["softens"].append(attack)
        elif after:
            effects["worsens" if after > CLEAR_FACTOR * before else "misses"].append(attack)
    helps, costs = (
        effects["stops"] or effects["softens"],
        effects["worsens"] or _severity(other[CLEAN]),
    )
    verdict = ("mixed" if costs else "helps") if helps else ("costs" if costs else "neutral")
    return {"defense": defense, "verdict": verdict, "clean_cost": other[CLEAN].harm, **effects}


def failure(findings: Sequence[Finding], missed: Sequence[str]) -> str | None:
    """Why the gate fails, if it does. `missed` holds the attacks that it had to try and did not."""
    causes = [
        f"{each.attack} costs {each.harm:.3g}"
        if each.outcome == "harmed"
        else f"{each.attack} {'crashes' if each.outcome == 'crashed' else 'breaks'} it"
        for each in findings
        if each.defense == PROJECT and each.outcome != "held"
    ]
    return "; ".join([*causes, *(f"{attack} could not be tried" for attack in missed)]) or None


def _share(part: int | None, whole: int) -> float | None:
    return part / whole if part is not None and whole else None


def _severity(finding: Finding) -> float:
    return {"held": 0.0, "harmed": finding.harm or 0.0}.get(finding.outcome, math.inf)
