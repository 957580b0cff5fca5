"""The course of a check: the baseline, then every attack against every defence."""

import random
import re
from collections.abc import Callable
from dataclasses import asdict
from itertools import count, product
from pathlib import Path
from typing import Any

from fedthorn.core.requirements import require_tested_flower
from fedthorn.errors import FedthornError, require
from fedthorn.experiments.checking import findings, metrics, workers
from fedthorn.experiments.checking.findings import Finding, Judge
from fedthorn.experiments.checking.plays import Play, Record
from fedthorn.experiments.checking.project import Project
from fedthorn.report import draw
from fedthorn.runs.folder import OutputFolder, default_path, require_unused
from fedthorn.settings.check import CLEAN, DATA_ATTACKS, PROJECT, CheckSettings

KIND = "check"
USUAL_NODES, MALICIOUS_SHARE = 10, 0.2
PATIENCE, GRACE_SECONDS = 20, 120
"""A play has hung once it has taken this many times as long as the baseline, and this much more."""


def conduct(asked: CheckSettings, on_finding: Callable[[Finding], None] | None) -> OutputFolder:
    require_tested_flower("fedthorn check")
    settings = _resolved(asked, Project.read(asked.project))
    require_unused(settings.out)
    with workers.started(settings) as pool:
        folder = OutputFolder.create(settings.out, KIND, settings.to_dict())
        check = _Check(settings, folder, on_finding)
        try:
            check.play(pool)
        except BaseException as error:
            check.save(status="failed", cause=str(error) or "it was interrupted")
            raise
    check.save(status="completed")
    return folder


def _resolved(settings: CheckSettings, project: Project) -> CheckSettings:
    nodes = settings.nodes or project.nodes or USUAL_NODES
    out = settings.out or default_path(KIND)
    if not settings.out and out.resolve().is_relative_to(project.folder):
        out = project.folder.parent / out
    resolved = {
        "project": project.folder,
        "nodes": nodes,
        "malicious": settings.malicious or max(1, round(MALICIOUS_SHARE * nodes)),
        "out": out.resolve(),
    }
    return CheckSettings.of(settings.to_dict(), resolved)


class _Check:
    def __init__(
        self,
        settings: CheckSettings,
        folder: OutputFolder,
        on_finding: Callable[[Finding], None] | None,
    ) -> None:
        self.settings, self.folder, self.on_finding = settings, folder, on_finding
        self.facts: dict[str, Any] = {}
        self.findings: list[Finding] = []
        self.not_tried: dict[tuple[str, str], str] = {}
        self._serials = count()
        (folder.path / "logs").mkdir()

    def play(self, pool: workers.Workers) -> None:
        first = self._new_play(PROJECT, CLEAN, [])
        (baseline,) = pool.perform([first])
        judge = self._judge_by(baseline, first.log)
        malicious = self._recruit(baseline)
        self._note(first, baseline, judge)

        unfit = baseline.data_not_tried | {
            attack: f"no client's evaluate returns {judge.metric.name}, to measure a backdoor by"
            for attack, names in baseline.triggered.items()
            if not judge.metric.counterpart(names)
        }
        plays = []
        defenses = [PROJECT, *self.settings.defenses]
        for attack, defense in product([CLEAN, *self.settings.attacks], defenses):
            if attack in unfit:
                self.not_tried[defense, attack] = unfit[attack]
            elif (defense, attack) != (PROJECT, CLEAN):
                plays.append(self._new_play(defense, attack, malicious))
        records = pool.perform(plays, PATIENCE * baseline.seconds + GRACE_SECONDS)
        for play, record in zip(plays, records, strict=True):
            self._note(play, record, judge)

    def save(self, **status: str) -> None:
        self._write_summary(**status)
        draw(self.folder)

    def _write_summary(self, **status: str) -> None:
        swaps = (findings.swap(defense, self.findings) for defense in self.settings.defenses)
        summary = {
            **status,
            **self.facts,
            "findings": [asdict(each) for each in self.findings],
            "not_tried": [
                {"defense": defense, "attack": attack, "reason": reason}
                for (defense, attack), reason in self.not_tried.items()
            ],
            "swaps": [each for each in swaps if each],
            "failure": self._gate(),
        }
        self.folder.write_summary(summary)

    def _gate(self) -> str | None:
        if self.settings.fail_above is None:
            return None
        optional = () if self.settings.attack else DATA_ATTACKS
        missed = [a for defense, a in self.not_tried if defense == PROJECT and a not in optional]
        return findings.failure(self.findings, missed)

    def _new_play(self, defense: str, attack: str, malicious: list[int]) -> Play:
        words = re.sub(r"[^a-z0-9]+", "-", f"{defense} {attack}".lower())[:80].strip("-")
        log = self.folder.path / "logs" / f"{next(self._serials):02}-{words}.log"
        return Play(defense=defense, attack=attack, malicious=malicious, log=log)

    def _judge_by(self, baseline: Record, log: Path) -> Judge:
        if cause := baseline.crash or baseline.not_tried:
            raise FedthornError(f"the project fails with no attack: {cause} (see {log})")
        require(baseline.rounds, f"the project's ServerApp asked no node to train (see {log})")
        metric = metrics.choose(baseline.curves, self.settings.metric, self.settings.better)
        judge = Judge(baseline, metric, self.settings.fail_above)
        self.facts = {
            "strategy": baseline.strategy or None,
            "rounds": baseline.rounds,
            "metric": metric.name,
            "metric_source": metric.source,
            "better": "higher" if metric.higher_is_better else "lower",
            "tolerance": judge.tolerance,
            "learns": judge.progress > judge.tolerance,
        }
        return judge

    def _recruit(self, baseline: Record) -> list[int]:
        """Random partitions, but first those that get to train, which all plays sample alike."""
        assert self.settings.nodes
        order = list(range(self.settings.nodes))
        random.Random(self.settings.seed).shuffle(order)
        order.sort(key=lambda partition: partition not in baseline.trained)
        self.facts["malicious_partitions"] = chosen = sorted(order[: self.settings.malicious])
        return chosen

    def _note(self, play: Play, record: Record, judge: Judge) -> None:
        if record.not_tried:
            self.not_tried[play.defense, play.attack] = record.not_tried
            return
        finding = judge.judge(play, record)
        self.findings.append(finding)
        self.folder.append("findings", [asdict(finding)])
        names = {"defense": play.defense, "attack": play.attack}
        curve = record.curves.get(judge.metric.key, {})
        self.folder.append("rounds", [{**names, "round": r, "score": v} for r, v in curve.items()])
        self._write_summary(status="running")
        if self.on_finding:
            self.on_finding(finding)
