"""The report of a sweep, whole or partial, with its summary and its tables as files."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedthorn.core.files import write_text
from fedthorn.report.arena import Standing
from fedthorn.report.drawing.pages import render
from fedthorn.report.drawing.tables import Table
from fedthorn.report.results import Result, conditions, describe, levels, load, split
from fedthorn.report.sweeps.comparisons import Comparison
from fedthorn.report.sweeps.curves import galleries
from fedthorn.runs.folder import OutputFolder
from fedthorn.runs.sweep_folder import SweepFolder

COLUMNS = (
    *("accuracy", "settled_accuracy", "backdoor_success", "fpr", "tpr", "attacker_weight"),
    *("dropped", "seconds", "defense_seconds"),
)
FORMATS = {"csv": Table.csv, "md": Table.markdown, "tex": Table.latex}
PLAIN_STEM = re.compile(r"[A-Za-z0-9._-]{0,100}")


def page(given: OutputFolder) -> str:
    """The page. `summary.json`, `results.csv` and `tables/` are brought up to date with it."""
    folder = SweepFolder(given.path)
    results = load(folder)
    groups = compare(folder, results)
    summary = _summarise(results, groups)
    sections = [(group, _tables(group)) for group in groups]
    folder.write_summary(summary)
    folder.replace_table("results", [_row(result) for result in results])
    _write_tables(folder.path / "tables", [table for _, tables in sections for table in tables])
    return render(
        "sweep.html",
        folder=folder,
        grid=folder.settings,
        summary=summary,
        values={name: levels(results, name) for name in results[0].values},
        sections=[(group, tables) for group, tables in sections if tables],
        galleries=galleries(folder, results),
    )


def compare(folder: SweepFolder, results: Sequence[Result]) -> list[Comparison]:
    """A comparison for each combination of the settings swept beside defence, attack and seed."""
    names = conditions(results)
    groups = split(results, *names)
    return [Comparison(folder, own, describe(names, values)) for values, own in groups.items()]


def leading_tables(folder: OutputFolder) -> list[Table]:
    """Each group's ranking or, without an oracle, its accuracies."""
    sweep = SweepFolder(folder.path)
    return [table for group in compare(sweep, load(sweep)) for table in group.tables()[:1]]


def _tables(group: Comparison) -> list[Table]:
    """The group's tables, named so that no two groups share a file."""
    words = group.label.replace(" = ", "-").replace(", ", "_")
    if not PLAIN_STEM.fullmatch(words):
        words = hashlib.sha256(words.encode()).hexdigest()[:12]
    ending = f"_{words}" if words else ""
    return [replace(table, name=table.name + ending) for table in group.tables()]


def _write_tables(path: Path, tables: Sequence[Table]) -> None:
    path.mkdir(exist_ok=True)
    for table in tables:
        for suffix, write in FORMATS.items():
            write_text(path / f"{table.name}.{suffix}", write(table))


def _summarise(results: Sequence[Result], groups: Sequence[Comparison]) -> dict[str, Any]:
    runs = list({result.run: result for result in results}.values())
    failures = [{"run": r.run, "cause": r.summary["cause"]} for r in runs if r.status == "failed"]
    pending = sum(run.status == "pending" for run in runs)
    names = conditions(results)
    return {
        "status": "running" if pending else "failed" if failures else "completed",
        "cells": len(results),
        "runs": len(runs),
        "finished": sum(run.finished for run in runs),
        "pending": pending,
        "failures": failures,
        "seconds": sum(run.score("seconds") or 0 for run in runs),
        "rankings": [
            {
                "where": {name: group.results[0].values[name] for name in names},
                "standings": [_standing(standing) for standing in group.standings],
            }
            for group in groups
            if group.standings
        ],
    }


def _standing(standing: Standing) -> dict[str, Any]:
    means = {name: getattr(value, "mean", value) for name, value in vars(standing).items()}
    worst = standing.worst_loss
    return {**means, "worst_loss_interval": worst.interval, "seeds": worst.count}


def _row(result: Result) -> dict[str, Any]:
    scores = {name: result.score(name) for name in COLUMNS}
    return {**result.values, "status": result.status, **scores, "run": result.run}
