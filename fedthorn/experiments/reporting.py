"""Brings a folder's figures and its report up to date, whichever release left it and when."""

import pkgutil
from pathlib import Path

from jinja2 import TemplateError

from fedthorn.errors import FedthornError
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


def redraw_stored(folder: OutputFolder) -> Path:
    """The same for a folder that has been in other hands, where any value may have been edited."""
    try:
        return redraw(folder)
    except FedthornError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        TemplateError,
        TypeError,
        ValueError,
    ) as error:
        lacking = "it lacks " if isinstance(error, KeyError) else ""
        raise FedthornError(
            f"the summary or a table in {folder.path} is not as fedthorn wrote it "
            f"({lacking}{error}): restore it"
        ) from error
