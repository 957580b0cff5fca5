"""One audit: the stated training first, then each mitigation, then the report."""

import math
from typing import Any

from fedthorn.errors import FedthornError
from fedthorn.experiments.auditing import Watcher, evidence, verdict
from fedthorn.experiments.auditing.advice import client_code, node_config
from fedthorn.experiments.auditing.mitigations import Mitigation, mitigations
from fedthorn.experiments.auditing.scenario import Scenario
from fedthorn.experiments.auditing.subject import Subject
from fedthorn.experiments.tabular import Trial
from fedthorn.report import draw
from fedthorn.runs.folder import OutputFolder
from fedthorn.settings.audit import AuditSettings

STATED = Mitigation("stated", "Your settings", {})
NO_UPDATE = "The model's update is zero or not a number, so there was nothing to attack."
NO_GRIP = "With this model and effort, the attack cannot read even a few unprotected records."
HEADLINE_FIGURES = (
    "verdict",
    "reason",
    "cell_accuracy",
    "control_accuracy",
    "exact_rows",
    "excess",
)
OPTIONAL_FIGURES = (
    "leaking_column",
    "column_excess",
    "trained_rounds",
    "update_rows",
    "update_norm",
    "accuracy",
    "epsilon",
    "delta",
)


def run_audit(subject: Subject, watcher: Watcher) -> OutputFolder:
    # Built before the folder is, so that a refusal leaves nothing behind.
    stated = Scenario(subject, subject.settings)
    audit = _Audit(subject, stated, watcher)
    audit.describe(audit.examine(STATED, stated))
    # No leak can be shown to have stopped where none could have been seen.
    if audit.findings[0]["verdict"] != verdict.INCONCLUSIVE:
        for mitigation in audit.mitigations:
            audit.try_out(mitigation)
    audit.conclude()
    draw(audit.folder)
    return audit.folder


class _Audit:
    def __init__(self, subject: Subject, stated: Scenario, watcher: Watcher) -> None:
        self.subject, self.stated, self.watcher = subject, stated, watcher
        self.settings = subject.settings
        self.folder = OutputFolder.create(self.settings.out, "audit", subject.stated())
        if self.settings.show_values:
            self.folder.path.chmod(0o700)
        self.findings: list[dict[str, Any]] = []
        self.summary: dict[str, Any] = {}

    @property
    def mitigations(self) -> list[Mitigation]:
        return mitigations(self.subject, self.stated.update_size)

    def examine(self, mitigation: Mitigation, scenario: Scenario) -> list[Trial]:
        """Attack a setting's updates, finish its training, and record the finding."""
        if not 0 < scenario.update_size < math.inf:
            self._record(mitigation, verdict.without_figures(verdict.INCONCLUSIVE, NO_UPDATE))
            return []
        trials, found = self._attack(mitigation, scenario)
        failed = mitigation is STATED and found["verdict"] == verdict.ATTACK_FAILED
        if failed and not scenario.attack_works():
            found |= {"verdict": verdict.INCONCLUSIVE, "reason": NO_GRIP}
        accuracy = scenario.finish_training()
        # Updates can grow as the model learns, until they stand out of the noise that hid them.
        # A mitigation that leaks at all is ruled out, but the gate needs the stated one's worst.
        partly = mitigation is STATED and found["verdict"] == verdict.PARTLY_EXPOSED
        if (found["verdict"] == verdict.ATTACK_FAILED or partly) and accuracy is not None:
            late_trials, late = self._attack(mitigation, scenario, done=len(trials))
            if verdict.severity(late) > verdict.severity(found):
                trials, found = late_trials, late
        found |= {"update_rows": scenario.settings.update_rows, "update_norm": scenario.update_norm}
        found |= {"accuracy": accuracy}
        if plan := scenario.plan:
            found |= {"epsilon": plan.epsilon, "delta": plan.delta}
        self._record(mitigation, found)
        return trials

    def try_out(self, mitigation: Mitigation) -> None:
        try:
            scenario = Scenario(self.subject, self._changed(mitigation.changes))
        except FedthornError as error:
            self._record(mitigation, verdict.without_figures(verdict.NOT_TRIED, str(error)))
        else:
            self.examine(mitigation, scenario)
        self.folder.write_summary({"status": "running", **self.summary})

    def describe(self, trials: list[Trial]) -> None:
        """Summarise the stated training, so that an interrupted audit still has its verdict."""
        dataset, stated = self.subject.dataset, self.findings[0]
        columns = evidence.column_exposure(dataset.notes, trials)
        self.folder.append("columns", columns)
        shown = self.settings.show_values
        self.summary = {
            **{name: stated[name] for name in HEADLINE_FIGURES},
            "majority_rate": self.subject.majority,
            "rows": len(dataset.labels),
            "unlabelled_rows": dataset.unlabelled,
            "findings": self.findings,
            "columns": columns,
            "examples": evidence.examples(trials[0], dataset.notes, shown) if trials else [],
            "recommended": None,
            "failure": None,
        }
        self.folder.write_summary({"status": "running", **self.summary})

    def conclude(self) -> None:
        if best := verdict.recommend(self.findings, self.subject.majority):
            settings, dataset = self._changed(best["changes"]), self.subject.dataset
            self.summary["recommended"] = {
                "name": best["name"],
                "changes": best["changes"],
                "code": client_code(settings, self.settings, dataset.classes, len(dataset.labels)),
                "node_config": node_config(settings, best["update_norm"]),
            }
        if self.settings.fail_above is not None:
            self.summary["failure"] = verdict.gate(self.findings[0], self.settings.fail_above)
        self.folder.write_summary({"status": "completed", **self.summary})

    def _attack(
        self, mitigation: Mitigation, scenario: Scenario, done: int = 0
    ) -> tuple[list[Trial], dict[str, Any]]:
        """The trials at one stage of training, after `done` earlier ones, and their verdict."""
        trials = []
        for number in range(done, done + self.settings.trials):
            self._advance(mitigation, number)
            trials.append(scenario.attack(number))
            stage = {"trained_rounds": scenario.rounds_done}
            row = {"setting": mitigation.name, "trial": number, **stage, **trials[-1].to_row()}
            self.folder.append("trials", [row])
        epsilon = scenario.plan.epsilon if scenario.plan else None
        column = verdict.leaking_column([trial.score for trial in trials if trial.score])
        return trials, verdict.judge([trial.to_row() for trial in trials], epsilon, column) | stage

    def _changed(self, changes: dict[str, Any]) -> AuditSettings:
        rounds = {"rounds": self.settings.total_rounds}
        return AuditSettings.of(self.settings.to_dict(), rounds, changes)

    def _record(self, mitigation: Mitigation, found: dict[str, Any]) -> None:
        absent = dict.fromkeys(OPTIONAL_FIGURES)
        finding = {"name": mitigation.name, "title": mitigation.title, **absent, **found}
        self.folder.append("findings", [finding])
        self.findings.append({**finding, "about": mitigation.about, "changes": mitigation.changes})
        self.watcher.found(self.findings[-1])

    def _advance(self, mitigation: Mitigation, trials_done: int) -> None:
        done = len(self.findings) + trials_done / (2 * self.settings.trials)
        self.watcher.advanced(done / (len(self.mitigations) + 1), mitigation.title)
