"""What a study is made of, and the table, network and attackers that each of its cases gets."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from fedthorn.core.seeds import derive, stream
from fedthorn.experiments import tabular
from fedthorn.experiments.studies.metrics import confusion, rates
from fedthorn.experiments.tabular import STRANGERS, Integers, Trial
from fedthorn.federation.federation import pick_device
from fedthorn.leakage import Training
from fedthorn.runs.folder import Row
from fedthorn.settings.audit import USUAL_MODEL
from fedthorn.settings.study import StudySettings
from fedthorn.tables import Table
from fedthorn.tasks.tables import load_table

ADULT, LAW = "adult", "lawschool"
THESIS_TABLES = {"adult": ADULT, "lawschool": LAW, "lsac": LAW}
"""Whose figures in the thesis a table is shown beside. LSAC is other law-school data."""


@dataclass(frozen=True)
class ComparedAttack:
    method: str
    least_effort: float
    full_up_to: float = 0
    """In the quick form, effort falls in proportion to the rows from this many on."""

    def quick_effort(self, rows: int) -> float:
        return min(1, max(self.least_effort, self.full_up_to / rows))


ATTACKERS = {
    "tableak": ComparedAttack("tableak-unadapted", least_effort=0.1, full_up_to=6.4),
    "fedthorn": ComparedAttack("auto", least_effort=0.5),
}


@dataclass(frozen=True)
class Case:
    """One point of one chart. `play` measures it; by default it attacks an untrained network."""

    setting: str
    x: int = 0
    rows: int = 0
    training: Training = field(default_factory=Training)
    encoding: str = "one-hot"
    thesis: Mapping[str, float] = field(default_factory=dict)
    """The percentage of cells that the thesis reports, by table."""
    play: Callable[["CaseRun"], object] | None = None


@dataclass(frozen=True)
class Study:
    question: str
    method: str
    """What is done, in a sentence or two for the report."""
    x_label: str
    cases: Callable[[bool], Sequence[Case]]
    """The cases of the full form, or of the quick one."""
    thesis_models: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    """The models that the thesis reports, by table."""


class CaseRun:
    """One case on one table with one seed. What it records becomes rows of the study's tables."""

    def __init__(self, settings: StudySettings, dataset: str, case: Case, seed: int) -> None:
        self.settings, self.dataset, self.case, self.seed = settings, dataset, case, seed
        self.rows, self.test_rows = _encoded(dataset, case.encoding, settings.data_dir)
        self.tables: dict[str, list[Row]] = defaultdict(list)

    def network(self) -> nn.Module:
        """The thesis's network, untrained."""
        seed = derive(self.seed, "model")
        model = tabular.build_network(USUAL_MODEL, self.rows.encoder.width, classes=2, seed=seed)
        return model.to(pick_device(self.settings.device))

    def draw(self, round: int = 0) -> tuple[Table, Table]:
        """The client's rows, and other rows of the table."""
        return self.rows.draw(self.case.rows, STRANGERS, stream(self.seed, "batch", round))

    def attack(self, model: nn.Module, round: int = 0) -> dict[str, Trial]:
        """Both attackers on one update. As in the thesis, they are given the true labels."""
        case, trials = self.case, {}
        batch, others = self.draw(round)
        published = case.thesis.get(THESIS_TABLES.get(self.dataset, ""))
        for name, attacker in ATTACKERS.items():
            share = 1 if self.settings.full else attacker.quick_effort(case.rows)
            effort = self.settings.effort * share
            given = {"method": attacker.method, "effort": effort, "labels": batch.labels}
            seed, started = derive(self.seed, "trial", round), time.process_time()
            trials[name] = tabular.attack(model, batch, others, case.training, seed, **given)
            self.record(
                "trials",
                setting=case.setting,
                x=case.x,
                attacker=name,
                thesis=None if published is None else published / 100,
                **trials[name].to_row(),
                cpu_seconds=time.process_time() - started,
            )
        return trials

    def grade(self, name: str, predicted: Integers) -> None:
        """Record a model's answers for the test rows. Class 1 is the positive one."""
        labels = self.test_rows.labels
        self.record(
            "models",
            model=name,
            inputs=self.rows.encoder.width,
            majority_rate=tabular.majority_rate(self.rows.labels, labels),
            **rates(confusion(labels, predicted)),
        )

    def grade_network(self, name: str, model: nn.Module) -> None:
        predicted = tabular.predict(model, self.test_rows, self.case.training)
        if predicted is not None:
            self.grade(name, predicted)

    def record(self, table: str, /, **values: Any) -> None:
        self.tables[table].append({"dataset": self.dataset, "seed": self.seed, **values})


@cache
def _encoded(dataset: str, encoding: str, data_dir: Path | None) -> tuple[Table, Table]:
    table = load_table(dataset, data_dir).encoded(encoding)
    return table.train, table.test
