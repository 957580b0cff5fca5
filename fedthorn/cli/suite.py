"""`fedthorn suite`."""

from contextlib import ExitStack
from functools import cache
from typing import Annotated, Any

import typer

from fedthorn.cli.flags import flags_of
from fedthorn.cli.output import progress, show
from fedthorn.experiments.suite import run_suite
from fedthorn.settings.suite import SuiteSettings

DEFENSE_HELP = "The defences to judge, as in thorn,median,package.module:Class. Default: thorn."


@flags_of(SuiteSettings)
def suite(
    defense: Annotated[list[str] | None, typer.Option(help=DEFENSE_HELP)] = None, **flags: Any
) -> None:
    """Judge defences in many federations: few unequal sites, Adam, accidents and attacks."""
    from fedthorn.report.suite import verdict_tables

    if defense:
        flags["defense"] = defense
    with ExitStack() as stack:
        bar = cache(lambda total: stack.enter_context(progress("suite", total)))
        folder = run_suite(lambda done, total: bar(total)(done, ""), **flags)
    for table in verdict_tables(folder.summary):
        typer.echo(f"{table.title}\n{table.text()}")
    show({"Runs": folder.summary["finished"], "Report": folder.report})
