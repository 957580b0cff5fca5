"""Plays one scenario with one seed and one defence, in this process."""

import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from fedthorn.catalog import ORACLE
from fedthorn.errors import FedthornError
from fedthorn.experiments.suite.scenarios import Scenario
from fedthorn.federation.federation import Federation, load_task
from fedthorn.federation.local_engine import LocalEngine
from fedthorn.federation.rounds import Run
from fedthorn.federation.scoring import SETTLED_ROUNDS, SETTLED_SCORES
from fedthorn.runs.folder import OutputFolder, Row, number
from fedthorn.settings.federation import NO_DEFENSE, RunSettings

BASELINES = (NO_DEFENSE, ORACLE)

load_once = cache(load_task)


@dataclass(frozen=True)
class Result:
    """What came of one run. Every field can be stored as JSON."""

    scenario: str
    seed: int
    defense: str
    status: str
    """completed; collapsed, if the fault blew the model up; or refused, for the `cause` given."""
    cause: str = ""
    scores: dict[str, float | None] = field(default_factory=dict)
    """`score`, the model's `SETTLED_SCORES`, and the defence's `fpr` and `tpr`."""
    curve: list[float | None] = field(default_factory=list)
    """The score after each round in which the model was tested."""
    decisions: list[dict[str, Any]] = field(default_factory=list)
    """For each round and client: rows, malicious, attacking, weight, flagged and reason."""

    @property
    def score(self) -> float | None:
        """Balanced accuracy or 1 − relative error, as a mean over the last third of the rounds."""
        return self.scores.get("score")


def baselines(scenario: Scenario) -> tuple[str, ...]:
    """What a defence is compared with. Where there is no fault, the oracle is FedAvg."""
    return BASELINES if scenario.has_fault else (NO_DEFENSE,)


def play(scenario: Scenario, seed: int, defense: str, **overrides: Any) -> Result:
    """Play the run that `fedthorn run` would, with any more settings, and keep no folder."""
    with tempfile.TemporaryDirectory(prefix="fedthorn-suite-") as scratch:
        own = {"seed": seed, "defense": defense, "out": Path(scratch)}
        usual = {"device": "cpu", "evaluate-every": RunSettings.of(scenario.settings).rounds}
        settings = RunSettings.of(usual, scenario.settings, overrides, own)
        federation = Federation(settings, loaded=load_once(settings.task, settings.data_dir))
        try:
            folder = Run(federation, LocalEngine(federation)).play()
        except FedthornError as error:
            if defense in BASELINES:
                raise FedthornError(f"scenario {scenario.name}: {error}") from error
            return Result(scenario.name, seed, defense, "refused", str(error))
        summary = folder.summary
        tests = [{n: number(row[n]) for n in SETTLED_SCORES} for row in folder.rows("rounds")]
        late = min(SETTLED_ROUNDS, max(1, settings.rounds // 3))
        settled = [summary] if summary["status"] == "collapsed" else tests[-late:]
        scores = {name: _mean([test[name] for test in settled]) for name in SETTLED_SCORES}
        rates = {name: summary[name] for name in ("fpr", "tpr")}
        return Result(
            *(scenario.name, seed, defense, summary["status"], summary.get("cause", "")),
            scores={"score": _mean([_score(test) for test in settled]), **scores, **rates},
            curve=[_score(test) for test in tests],
            decisions=_decisions(folder, federation),
        )


def _score(test: Row) -> float | None:
    """An error beyond that of guessing the mean counts as no worse."""
    error = test["relative_error"]
    return test["balanced_accuracy"] if error is None else max(0.0, 1 - error)


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _decisions(folder: OutputFolder, federation: Federation) -> list[dict[str, Any]]:
    return [
        {
            **{name: int(row[name]) for name in ("round", "client", "malicious", "attacking")},
            "rows": len(federation.shards[int(row["client"])]),
            "weight": number(row["weight"]),
            "flagged": int(row["flagged"]) if row["flagged"] else None,
            "reason": row["reason"],
        }
        for row in folder.rows("clients")
    ]
