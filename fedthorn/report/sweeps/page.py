"""The report of a sweep, whole or partial, with its tables as files."""

import hashlib
import re
from dataclasses import replace

from fedthorn.report.drawing.pages import render
from fedthorn.report.drawing.table_files import write_tables
from fedthorn.report.drawing.tables import Table
from fedthorn.report.sweeps.comparisons import Comparison
from fedthorn.report.sweeps.curves import galleries
from fedthorn.runs.folder import OutputFolder
from fedthorn.runs.sweep_figures import SweepFigures
from fedthorn.runs.sweep_folder import SweepFolder

PLAIN_STEM = re.compile(r"[A-Za-z0-9._-]{0,100}")


def page(folder: OutputFolder) -> str:
    """The page. The files in `tables/`, which it links to, are written with it."""
    figures = folder.figures(SweepFigures)
    sections = [(group, _tables(group)) for group in _comparisons(folder, figures)]
    write_tables(folder.path / "tables", [table for _, tables in sections for table in tables])
    return render(
        "sweep.html",
        folder=folder,
        grid=folder.settings,
        summary=folder.summary,
        values=figures.values,
        sections=[(group, tables) for group, tables in sections if tables],
        galleries=galleries(figures),
    )


def leading_tables(folder: OutputFolder) -> list[Table]:
    """Each group's first table: its ranking or, without an oracle, its accuracies."""
    groups = _comparisons(folder, folder.figures(SweepFigures))
    return [table for group in groups for table in group.tables()[:1]]


def _comparisons(folder: OutputFolder, figures: SweepFigures) -> list[Comparison]:
    papers = SweepFolder(folder.path) if any(figures.values.get("published", ())) else None
    return [Comparison(group, papers) for group in figures.groups]


def _tables(group: Comparison) -> list[Table]:
    """The group's tables, named so that no two groups share a file."""
    words = group.label.replace(" = ", "-").replace(", ", "_")
    if not PLAIN_STEM.fullmatch(words):
        words = hashlib.sha256(words.encode()).hexdigest()[:12]
    ending = f"_{words}" if words else ""
    return [replace(table, name=table.name + ending) for table in group.tables()]
