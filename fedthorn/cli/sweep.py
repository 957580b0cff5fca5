"""`fedthorn sweep`."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from fedthorn import __version__
from fedthorn.cli.flags import flags_of
from fedthorn.cli.output import progress, show
from fedthorn.errors import FedthornError
from fedthorn.experiments import sweeps
from fedthorn.runs.folder import OutputFolder
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.lists import split_list
from fedthorn.settings.placement import Placement

NEVER_LISTS = ("data_dir", "out", *Placement.model_fields)
MOST_PRINTED = 4


class SweepFlags(RunSettings, Placement):
    out: Path | None = None
    """The sweep's folder. Runs that it holds are not played again. Default: one under runs/."""
    resume: bool = True
    """Has no effect: a sweep always resumes."""
    seeds: int | None = None
    """Play this many seeds, from 0."""


@flags_of(SweepFlags)
def sweep(
    source: Annotated[str | None, typer.Argument(help="A TOML file or a bundled sweep.")] = None,
    add_defense: Annotated[
        list[str] | None, typer.Option(help="More defences, such as package.module:Class.")
    ] = None,
    add_attack: Annotated[list[str] | None, typer.Option(help="More attacks.")] = None,
    **flags: Any,
) -> None:
    """Play a grid of runs and compare them. Flags override the file, and take lists: 0.1,0.5."""
    flags.pop("resume", None)
    if not source and not flags.keys() - NEVER_LISTS:
        raise FedthornError("name a TOML file or a bundled sweep, such as arena-quick")
    given = {name: text if name in NEVER_LISTS else _split(text) for name, text in flags.items()}
    with ExitStack() as stack:
        # The number of runs is known only once the grid has been checked.
        bar = cache(lambda total: stack.enter_context(progress(source or "sweep", total)))
        folder = sweeps.sweep(
            source,
            add_defense=_names(add_defense),
            add_attack=_names(add_attack),
            on_run=lambda done, total: bar(total)(done, ""),
            **given,
        )
    _show(folder)


def _split(text: str | bool) -> Any:
    parts = split_list(text) if isinstance(text, str) else []
    return parts if len(parts) > 1 else text


def _names(texts: list[str] | None) -> list[str]:
    return [name for text in texts or () for name in split_list(text)]


def _show(folder: OutputFolder) -> None:
    from fedthorn.report.sweeps.page import leading_tables

    summary = folder.summary
    if summary["status"] != "running":
        for table in leading_tables(folder)[:MOST_PRINTED]:
            typer.echo(f"{table.title}\n{table.text()}")
    runs = f"{summary['finished']} of {summary['runs']} finished"
    if summary["releases"].keys() - {__version__}:
        runs += "".join(f", {n} by fedthorn {each}" for each, n in summary["releases"].items())
    show({"Runs": runs, "Report": folder.report})
    if failures := summary["failures"]:
        raise FedthornError(
            f"{len(failures)} of {summary['runs']} runs failed, among them {failures[0]['run']}: "
            f"{failures[0]['cause']}. The same command tries them again"
        )
