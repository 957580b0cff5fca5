"""`fedthorn report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedthorn.cli.output import show
from fedthorn.runs.folder import OutputFolder


def report(
    folder: Annotated[Path, typer.Argument(help="A run, sweep, audit or study folder.")],
) -> None:
    """Redraw a folder's report from the results it holds so far."""
    from fedthorn.experiments.reporting import redraw_stored

    show({"Report": redraw_stored(OutputFolder(folder.absolute()))})
