"""Plays the suite's runs on every core, and keeps each result as it comes."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import joblib
import torch
from pydantic import TypeAdapter, ValidationError

from fedthorn import __version__
from fedthorn.aggregation import build_defense
from fedthorn.core.files import write_text
from fedthorn.errors import FedthornError, require
from fedthorn.experiments.suite import KIND
from fedthorn.experiments.suite.judging import compare, judge
from fedthorn.experiments.suite.playing import Result, baselines, load_once, play
from fedthorn.experiments.suite.scenarios import Scenario, load_scenarios
from fedthorn.federation.scoring import SETTLED_SCORES
from fedthorn.report import draw
from fedthorn.runs import checksums
from fedthorn.runs.folder import OutputFolder, Row, csv_text
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.suite import SuiteSettings

RUN_SCORES = ("score", *SETTLED_SCORES, "fpr", "tpr")
RESULT = TypeAdapter(Result)


@dataclass(frozen=True)
class PlannedRun:
    scenario: Scenario
    seed: int
    defense: str

    def file_in(self, folder: OutputFolder) -> Path:
        """Named for all that decides the result, so that an edited scenario is played anew."""
        digest = checksums.of_json(asdict(self))
        return folder.path / "results" / f"{digest[-16:]}.json"


def launch(settings: SuiteSettings, on_run: Callable[[int, int], None]) -> OutputFolder:
    scenarios = _chosen(settings)
    _rehearse(settings, scenarios)
    planned = [
        PlannedRun(scenario, seed, defense)
        for scenario in scenarios.values()
        for seed in settings.all_seeds
        for defense in dict.fromkeys([*baselines(scenario), *settings.defense])
    ]
    folder = _open(settings)
    to_do = [run for run in planned if not run.file_in(folder).exists()]
    done = len(planned) - len(to_do)
    on_run(done, len(planned))
    try:
        for index, result in enumerate(_play_all(to_do, settings)):
            write_text(to_do[index].file_in(folder), json.dumps(asdict(result)))
            on_run(done + index + 1, len(planned))
    finally:
        _tally(folder, settings, scenarios, planned)
        draw(folder)
    return folder


def _chosen(settings: SuiteSettings) -> dict[str, Scenario]:
    scenarios = load_scenarios(settings.part, settings.scenarios)
    require(scenarios, f"no scenario is in the part {settings.part}")
    for word in settings.only:
        require(
            any(word in name for name in scenarios),
            f"no scenario's name contains {word!r}: choose from {', '.join(scenarios)}",
        )
    words = settings.only or ("",)
    return {name: each for name, each in scenarios.items() if any(w in name for w in words)}


def _rehearse(settings: SuiteSettings, scenarios: Mapping[str, Scenario]) -> None:
    """Meet a mistyped option or a missing dataset before anything is written."""
    for defense in settings.defense:
        build_defense(defense, server_update=lambda updates: updates.mean())
    for scenario in scenarios.values():
        run = RunSettings.of(scenario.settings)
        load_once(run.task, settings.data_dir or run.data_dir)


def _open(settings: SuiteSettings) -> OutputFolder:
    if settings.resume and settings.out:
        folder = OutputFolder(settings.out.absolute())
        begun = folder.versions["fedthorn"]
        require(
            begun == __version__,
            f"fedthorn {begun} began this suite, and its results may differ from those of "
            f"{__version__}: choose another --out",
        )
        folder.write_summary({"status": "running"})
        folder.write_settings(KIND, settings.to_dict())
    else:
        folder = OutputFolder.create(settings.out, KIND, settings.to_dict())
    (folder.path / "results").mkdir(exist_ok=True)
    return folder


def _play_all(runs: Sequence[PlannedRun], settings: SuiteSettings) -> Iterator[Result]:
    workers = min(settings.workers or joblib.cpu_count(), len(runs))
    if "__main__:" in str((runs, settings)):  # no worker can import a notebook's classes
        workers = 1
    jobs = (joblib.delayed(_play)(run, settings.data_dir) for run in runs)
    return joblib.Parallel(max(1, workers), return_as="generator")(jobs)


def _play(run: PlannedRun, data_dir: Path | None) -> Result:
    with _one_quiet_thread():
        more = {"data_dir": data_dir} if data_dir else {}
        return play(run.scenario, run.seed, run.defense, **more)


@contextmanager
def _one_quiet_thread() -> Iterator[None]:
    """The thread count decides the last bits of a result. Advice on speed would come every run."""
    logger = logging.getLogger("fedthorn.training")
    threads, level = torch.get_num_threads(), logger.level
    torch.set_num_threads(1)
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        logger.setLevel(level)


def _tally(
    folder: OutputFolder,
    settings: SuiteSettings,
    scenarios: Mapping[str, Scenario],
    planned: Sequence[PlannedRun],
) -> None:
    results = [_read(file) for run in planned if (file := run.file_in(folder)).exists()]
    comparisons = [r for r in compare(scenarios, results) if r["defense"] in settings.defense]
    verdicts = judge(comparisons)
    judged = [result for result in results if result.defense in settings.defense]
    tables: dict[str, Sequence[Row]] = {
        "runs": [_run_row(result) for result in results],
        "clients": [_key(result) | each for result in judged for each in result.decisions],
        "comparisons": comparisons,
        "verdicts": verdicts,
    }
    for name, rows in tables.items():
        write_text(folder.table(name), csv_text([*rows[:1], *(row.values() for row in rows)]))
    folder.write_summary(
        {
            "status": "completed" if len(results) == len(planned) else "running",
            "runs": len(planned),
            "finished": len(results),
            "verdicts": verdicts,
            "comparisons": comparisons,
            "refusals": [_run_row(result) for result in judged if result.status == "refused"],
            "scenarios": {name: dict(each.settings) for name, each in scenarios.items()},
        }
    )


def _read(file: Path) -> Result:
    try:
        return RESULT.validate_json(file.read_bytes())
    except ValidationError as error:
        raise FedthornError(f"{file} is damaged: delete it, and resume to play it anew") from error


def _key(result: Result) -> dict[str, object]:
    return {"scenario": result.scenario, "seed": result.seed, "defense": result.defense}


def _run_row(result: Result) -> Row:
    scores = {name: result.scores.get(name) for name in RUN_SCORES}
    return {**_key(result), "status": result.status, **scores, "cause": result.cause}
