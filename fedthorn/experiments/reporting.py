"""Brings a folder's figures and its report up to date, whichever release left it and when."""

import pkgutil
from pathlib import Path

from fedthorn.report import draw
from fedthorn.runs.folder import OutputFolder

TALLIES = {
    "study": "fedthorn.experiments.studies.tally:tally",
    "sweep": "fedthorn.experiments.sweeps.tally:tally",
}
"""For a kind of folder whose page shows statistics, the function that stores them in it."""


def redraw(folder: OutputFolder) -> Path:
    if folder.kind in TALLIES:
        pkgutil.resolve_name(TALLIES[folder.kind])(folder)
    return draw(folder)
