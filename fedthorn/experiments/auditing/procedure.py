"""One audit: the stated training first, then each mitigation, then the report."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any

from fedthorn.errors import FedthornError
from fedthorn.experiments.auditing import Watcher, evidence, verdict
from fedthorn.experiments.auditing.advice import client_code, node_config
from fedthorn.experiments.auditing.findings import Finding, examine, without_answers
from fedthorn.experiments.auditing.mitigations import STATED, Variant, mitigations, stated_trainings
from fedthorn.experiments.auditing.questions.imputation import sensitive_columns
from fedthorn.experiments.auditing.questions.reading import Role
from fedthorn.experiments.auditing.scenarios.base import Scenario
from fedthorn.experiments.auditing.scenarios.recorded import Recorded
from fedthorn.experiments.auditing.scenarios.simulated import Simulated
from fedthorn.experiments.auditing.scenarios.subject import Subject
from fedthorn.report import draw
from fedthorn.runs.folder import OutputFolder, Row
from fedthorn.settings.audit import AuditSettings
from fedthorn.tables import Table

ROW_FIGURES = ("cell_accuracy", "control_accuracy", "exact_rows", "excess")
MEMBERSHIP_FIGURES = ("membership_auc", "membership_tpr", "membership_control_tpr")
WATCHED_COLUMNS = 3
"""Unless some are named, a mitigation is tested on this many: those that leaked most."""
USUAL_MITIGATIONS = 5


def audit_simulation(subject: Subject, watcher: Watcher) -> OutputFolder:
    settings = subject.settings
    # Built before the folder is, so that a refusal leaves nothing behind.
    stated = [
        (each, Simulated(subject, each.applied(settings))) for each in stated_trainings(subject)
    ]
    first = stated[0][1]
    resolved = {"site-rows": first.site_rows, "rounds": first.rounds}
    audit = _Audit(subject.table, first, subject.stated() | resolved, watcher)
    audit.planned = len(stated) + USUAL_MITIGATIONS * settings.mitigate
    audit.state(stated)
    if not verdict.blind(audit.findings[0]):
        size = median(norm for norm in first.update_norms if norm < math.inf)
        entries = sum(weight.numel() for weight in first.network.weights)
        tried = mitigations(subject, stated[0][0], first, size / math.sqrt(entries))
        audit.planned = len(stated) + len(tried)
        for variant in tried:
            audit.try_out(variant, subject)
    # Settings may be kept only if every training that they stand for held.
    holds = audit.summary["verdict"] in verdict.HELD
    options = audit.findings[: 1 if holds else 0] + audit.findings[len(stated) :]
    if best := verdict.recommend(options, audit.summary["majority_rate"]):
        audit.summary["recommended"] = _advice(best, subject, audit.summary["majority_rate"])
    return audit.conclude()


def audit_recording(recorded: Recorded, watcher: Watcher) -> OutputFolder:
    audit = _Audit(recorded.table, recorded, recorded.stated(), watcher)
    audit.summary["recording"] = recorded.facts()
    audit.state([(STATED, recorded)])
    return audit.conclude()


class _Audit:
    def __init__(self, table: Table, first: Scenario, stated: Row, watcher: Watcher) -> None:
        self.table, self.settings, self.watcher = table, first.settings, watcher
        self.columns = sensitive_columns(first.cohorts.members, self.settings.sensitive)
        self.folder = OutputFolder.create(self.settings.out, "audit", stated)
        if self.settings.show_values:
            self.folder.path.chmod(0o700)
        self.planned = 1
        self.findings: list[dict[str, Any]] = []
        self.summary: dict[str, Any] = {}

    def state(self, trainings: Sequence[tuple[Variant, Scenario]]) -> None:
        """Examine the stated trainings, so that an interrupted audit still has its verdict."""
        roles = zip(trainings, (Role.STATED, Role.BESIDE), strict=False)
        examined = [self._examine(variant, scenario, role) for (variant, scenario), role in roles]
        first, trials, notes = trainings[0][1], examined[0].trials, self.table.notes
        columns = evidence.column_exposure(notes, trials)
        self.folder.append("columns", columns)
        worst = max(self.findings, key=verdict.rank)
        plainest = max(self.findings, key=lambda finding: finding["membership_tpr"] or 0)
        shown = next((trial for trial in trials if trial.score), None)
        self.summary |= {
            "verdict": worst["verdict"],
            "reason": worst["reason"],
            **{name: self.findings[0][name] for name in ROW_FIGURES},
            **{name: plainest[name] for name in MEMBERSHIP_FIGURES},
            "metric": "r2" if first.training.label_range else "accuracy",
            "majority_rate": first.majority_rate(),
            "rows": len(self.table),
            "unlabelled_rows": self.table.unlabelled,
            "cohorts": first.cohorts.counts(),
            "findings": self.findings,
            "columns": columns,
            "examples": evidence.examples(shown, notes, self.settings.show_values) if shown else [],
            "recommended": None,
            "failure": None,
        }
        leaking = [c for each in examined for c in each.questions["attribute"].get("columns", ())]
        if leaking and not self.settings.sensitive:
            leaking.sort(key=lambda column: column["control"] - column["share"])
            self.columns = list(dict.fromkeys(each["column"] for each in leaking))[:WATCHED_COLUMNS]
        self.folder.write_summary({"status": "running", **self.summary})

    def try_out(self, variant: Variant, subject: Subject) -> None:
        try:
            scenario = Simulated(subject, variant.applied(subject.settings))
        except FedthornError as error:
            self._record(variant, without_answers(verdict.NOT_TRIED, str(error)), False)
        else:
            self._examine(variant, scenario, Role.MITIGATION)
        self.folder.write_summary({"status": "running", **self.summary})

    def conclude(self) -> OutputFolder:
        if (limit := self.settings.fail_above) is not None:
            stated = [finding for finding in self.findings if finding["stated"]]
            failures = [
                f"{each['title'].lower()}: {failure}" if len(stated) > 1 else failure
                for each in stated
                if (failure := verdict.gate(each, limit))
            ]
            self.summary["failure"] = ". With ".join(failures) or None
        self.folder.write_summary({"status": "completed", **self.summary})
        draw(self.folder)
        return self.folder

    def _examine(self, variant: Variant, scenario: Scenario, role: Role) -> Finding:
        self.watcher.advanced(len(self.findings) / self.planned, variant.title)
        finding = examine(scenario, self.columns, role)
        scenario.transcripts.clear()
        self._record(variant, finding, role is not Role.MITIGATION)
        return finding

    def _record(self, variant: Variant, finding: Finding, stated: bool) -> None:
        line = {"name": variant.name, "title": variant.title, **finding.figures}
        self.folder.append("findings", [line])
        numbered = enumerate(finding.lines)
        self.folder.append(
            "trials", [{"setting": variant.name, "trial": n, **t} for n, t in numbered]
        )
        about = {"about": variant.about, "changes": variant.changes, "stated": stated}
        self.findings.append(line | about | {"questions": finding.questions})
        self.watcher.found(self.findings[-1])


def _advice(best: Row, subject: Subject, majority: float) -> dict[str, Any]:
    whole = {"site-rows": best["site_rows"], "rounds": best["rounds"]}
    settings = AuditSettings.of(subject.settings.to_dict(), best["changes"], whole)
    classes, norm = len(subject.table.classes), best["update_norm"]
    return {
        "name": best["name"],
        "changes": best["changes"],
        "useful": verdict.useful(best, majority),
        "code": client_code(settings, subject.settings, classes, len(subject.table), norm),
        "node_config": node_config(settings, norm),
    }
