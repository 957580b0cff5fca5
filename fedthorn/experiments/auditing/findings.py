"""One scenario's finding: the four answers, the model's accuracy, and what its ε promises."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedthorn.core.seeds import derive
from fedthorn.experiments.auditing import verdict
from fedthorn.experiments.auditing.questions import inference, reading
from fedthorn.experiments.auditing.questions.reading import Role
from fedthorn.experiments.auditing.scenarios.base import Scenario
from fedthorn.experiments.tabular import Trial
from fedthorn.leakage.inference.canaries import canary_epsilon
from fedthorn.leakage.inference.rates import FALSE_POSITIVES
from fedthorn.training.privacy.dp_sgd import Steps

QUESTIONS = ("rows", "membership", "attribute", "rare")
NO_UPDATE = "The model's update is zero or not a number, so there was nothing to attack."
REFUTED = "Canaries show more leakage than the stated ε allows."
ANSWER_FIGURES = {
    "membership_auc": ("membership", "auc"),
    "membership_tpr": ("membership", "share"),
    "membership_control_tpr": ("membership", "control"),
    "membership_fedmia_tpr": ("membership", "fedmia"),
    "membership_quarter_tpr": ("membership", "quarter"),
    "attribute_column": ("attribute", "column"),
    "attribute_accuracy": ("attribute", "share"),
    "attribute_control": ("attribute", "control"),
    "rare_accuracy": ("rare", "share"),
    "rare_control": ("rare", "control"),
    "trials": ("rows", "trials"),
    "inconclusive_trials": ("rows", "inconclusive_trials"),
}
"""The answers' figures that are columns of findings.csv too."""
OTHER_FIGURES = (
    "trained_rounds",
    "update_rows",
    "update_norm",
    "accuracy",
    "epsilon",
    "delta",
    "person_epsilon",
    "allowed_tpr",
    "canary_epsilon",
    "canary_lower_bound",
    "site_rows",
    "rounds",
    "steps",
    "doubt",
)


@dataclass
class Finding:
    """`figures` is a line of findings.csv. `trials` are those behind its figures on rows."""

    figures: dict[str, Any]
    questions: dict[str, dict[str, Any]]
    trials: list[Trial] = field(default_factory=list)
    lines: list[dict[str, Any]] = field(default_factory=list)


def without_answers(kind: str, reason: str) -> Finding:
    questions = {name: verdict.unanswered(reason, kind) for name in QUESTIONS}
    return Finding(_figures(verdict.without_figures(kind, reason), questions), questions)


def examine(scenario: Scenario, columns: Sequence[str], role: Role) -> Finding:
    """Play a scenario, and ask the four questions of it. `columns` are the sensitive ones."""
    scenario.play()
    if not 0 < scenario.update_norms[0] < math.inf:
        return without_answers(verdict.INCONCLUSIVE, NO_UPDATE)
    inferred = {
        "membership": inference.membership(scenario, baselines=role is not Role.MITIGATION),
        "attribute": inference.attribute(scenario, columns),
        "rare": inference.rare(scenario),
    }
    readings = reading.read(scenario, role, verdict.overall(inferred.values())["verdict"])
    questions = {"rows": reading.answer(readings), **inferred}
    single = reading.worst([each for each in readings if not each.found["combined_rounds"]])
    budget, doubts = _budget(scenario), []
    if doubt := scenario.doubt(verdict.leaks(inferred["membership"])):
        doubts.append(verdict.unanswered(doubt))
    if budget and budget["canary_lower_bound"] > budget["epsilon"]:
        doubts.append(verdict.unanswered(REFUTED))
    epsilon = None if doubts else budget.get("person_epsilon")
    found = single.found | budget | verdict.overall([*doubts, *questions.values()], epsilon)
    found |= {
        "update_rows": scenario.update_rows,
        "update_norm": max(norm for norm in scenario.update_norms if norm < math.inf),
        "accuracy": scenario.accuracy(),
        "site_rows": scenario.site_rows,
        "rounds": scenario.rounds,
        "steps": scenario.steps,
        "doubt": doubts[0]["reason"] if doubts else None,
    }
    lines = [line for each in readings for line in each.lines]
    return Finding(_figures(found, questions), questions, single.trials, lines)


def _budget(scenario: Scenario) -> dict[str, Any]:
    """The plan's ε, for a row and for the person with most rows, and the canaries' check of it."""
    if (plan := scenario.plan) is None:
        return {}
    persons, settings = scenario.cohorts.members.persons, scenario.settings
    rows = 1 if persons is None else int(np.bincount(persons).max())
    steps = Steps(plan.noise_multiplier, plan.sample_rate, scenario.steps * scenario.rounds)
    canaries = canary_epsilon(steps, settings.clip_norm, plan.delta, derive(settings.seed, "coins"))
    # Group privacy: k rows have kε, with δ (1 + eᵋ + ... + e⁽ᵏ⁻¹⁾ᵋ).
    allowed = FALSE_POSITIVES
    for _ in range(rows):
        allowed = min(
            1.0, math.exp(min(plan.epsilon, verdict.LARGEST_EPSILON)) * allowed + plan.delta
        )
    return {
        "epsilon": plan.epsilon,
        "delta": plan.delta,
        "person_epsilon": rows * plan.epsilon,
        "allowed_tpr": allowed,
        "canary_epsilon": canaries.estimate,
        "canary_lower_bound": canaries.lower_bound,
    }


def _figures(found: dict[str, Any], questions: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The same columns for every finding, in one order."""
    own = {name: found.get(name) for name in (*verdict.without_figures("", ""), *OTHER_FIGURES)}
    return own | {name: questions[key].get(part) for name, (key, part) in ANSWER_FIGURES.items()}
