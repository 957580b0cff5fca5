"""What the audit finds on public tables: python -m benchmarks.audit members noise --data-dir DATA.

`members` measures membership inference alone, beside FedMIA and the control. `noise` counts the
false alarms of whole audits, on a site whose updates are drowned in noise.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd

from fedthorn.experiments import audit
from fedthorn.experiments.auditing.questions.inference import membership
from fedthorn.experiments.auditing.scenarios.simulated import Simulated
from fedthorn.experiments.auditing.scenarios.subject import Subject
from fedthorn.settings.audit import AuditSettings
from fedthorn.tables import read_table
from fedthorn.tasks.tables import load_table

USUAL = {"label": "label", "site_rows": 512, "local_epochs": 1, "rounds": 50}
MEMBERS = [
    ("adult", {}),
    ("adult", {"optimizer": "adam"}),
    ("adult", {"site_rows": 2000, "rounds": 20}),
    ("adult", {"site_rows": 2000, "rounds": 20, "optimizer": "adam"}),
    ("german", {}),
    ("german", {"optimizer": "adam"}),
    ("lsac", {}),
    ("lsac", {"optimizer": "adam"}),
    ("adult", {"epsilon": 1}),
]
NOISE_ONLY = {"site_rows": 32, "rounds": 20, "learning_rate": 1e-6, "noise": 0.01}
FIGURES = ("share", "quarter", "fedmia", "control", "auc")


def frame(name: str, data_dir: Path | None) -> pd.DataFrame:
    table = load_table(name, data_dir)
    return table.features.assign(label=table.labels)


def members(data_dir: Path | None, seeds: list[int]) -> None:
    print("table, settings, seed, found, with a quarter, FedMIA, control, AUC, CPU seconds")
    for name, changes in MEMBERS:
        table = read_table(frame(name, data_dir), AuditSettings.of(USUAL))
        for seed in seeds:
            started = time.process_time()
            subject = Subject(name, table, AuditSettings.of(USUAL, changes, {"seed": seed}))
            scenario = Simulated(subject, subject.settings)
            scenario.play()
            answer = membership(scenario, baselines=True)
            figures = (f"{answer[figure]:.3f}" for figure in FIGURES)
            print(name, changes, seed, *figures, f"{time.process_time() - started:.0f}", flush=True)


def noise(data_dir: Path | None, seeds: list[int]) -> None:
    table, verdicts = frame("adult", data_dir), Counter[str]()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as out:
            quick = {"mitigate": False, "trials": 2, "effort": 0.1, "seed": seed, "out": out}
            summary = audit(table, "label", **NOISE_ONLY, **quick).summary
        verdicts[summary["verdict"]] += 1
        answers = summary["findings"][0]["questions"]
        print(seed, {name: answer["verdict"] for name, answer in answers.items()}, flush=True)
    print(dict(verdicts))


def main() -> None:
    parts = {"members": members, "noise": noise}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments.data_dir, arguments.seeds)


if __name__ == "__main__":
    main()
