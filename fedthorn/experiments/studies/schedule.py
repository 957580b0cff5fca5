"""Plays every case of a study on every table and seed, in this process or in several."""

import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from fedthorn.catalog import STUDIES
from fedthorn.errors import require
from fedthorn.experiments.studies import OnProgress
from fedthorn.experiments.studies.cases import THESIS_TABLES, CaseRun, Study
from fedthorn.experiments.studies.tally import tally
from fedthorn.federation.federation import pick_device
from fedthorn.report import draw
from fedthorn.runs.folder import OutputFolder, Row
from fedthorn.settings.study import StudySettings
from fedthorn.tasks.tables import load_table

Tables = Mapping[str, Sequence[Row]]


class CaseJob(NamedTuple):
    settings: StudySettings
    dataset: str
    case: int
    seed: int


def run_study(settings: StudySettings, on_progress: OnProgress | None = None) -> OutputFolder:
    study = STUDIES.load(settings.name)
    require(isinstance(study, Study), f"{settings.name} is not a Study")
    # Whatever can be refused is, before there is a folder.
    pick_device(settings.device)
    classes = {name: load_table(name, settings.data_dir).classes for name in settings.tables}
    # Seed by seed, so that an interrupted study has every point, with fewer repeats.
    jobs = [
        CaseJob(settings, dataset, case, seed)
        for seed in settings.all_seeds
        for dataset in settings.tables
        for case in range(len(study.cases(settings.full)))
    ]
    resolved = {"datasets": settings.tables, "seeds": len(settings.all_seeds)}
    folder = OutputFolder.create(settings.out, "study", settings.to_dict() | resolved)
    about = {
        "question": study.question,
        "method": study.method,
        "x_label": study.x_label,
        "classes": classes,
        "thesis_models": {
            name: study.thesis_models.get(THESIS_TABLES.get(name, ""), []) for name in classes
        },
    }
    folder.write_summary({"status": "running", **about})
    for done, tables in enumerate(_play_all(jobs, settings.jobs), start=1):
        for name, rows in tables.items():
            folder.append(name, rows)
        if on_progress:
            on_progress(done, len(jobs))
    folder.write_summary({"status": "completed", **about, **tally(folder)})
    draw(folder)
    return folder


def _play_all(jobs: Sequence[CaseJob], processes: int) -> Iterator[Tables]:
    if processes == 1:
        yield from map(_play, jobs)
        return
    # A forked process cannot use CUDA, nor the thread pools that PyTorch has started.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _use_one_thread)
    try:
        yield from pool.map(_play, jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def _use_one_thread() -> None:
    torch.set_num_threads(1)


def _play(job: CaseJob) -> Tables:
    case = STUDIES.load(job.settings.name).cases(job.settings.full)[job.case]
    case_run = CaseRun(job.settings, job.dataset, case, job.seed)
    if case.play:
        case.play(case_run)
    else:
        case_run.attack(case_run.network())
    return case_run.tables
