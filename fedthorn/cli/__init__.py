"""Argument parsing and terminal output. Commands import their heavy libraries when they run."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer
import typer.core

from fedthorn import __version__
from fedthorn.cli import (
    audit,
    check,
    deploy,
    listing,
    privacy,
    reconstruct,
    report,
    run,
    study,
    suite,
    sweep,
)
from fedthorn.errors import FedthornError
from fedthorn.experiments.launch.threads import yield_if_busy

# Or Typer 0.20 escapes plain help for Rich, and prints `\[required]`.
typer.core.HAS_RICH = False

app = typer.Typer(
    help="Harden and audit federated learning on Flower.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("check")(check.check)
app.command("run")(run.run)
app.command("sweep")(sweep.sweep)
app.command("suite")(suite.suite)
app.add_typer(deploy.app, name="deploy")
app.add_typer(privacy.app, name="privacy")
app.command("audit")(audit.audit)
app.command("reconstruct")(reconstruct.reconstruct)
app.command("study")(study.study)
app.command("report")(report.report)
app.command("list")(listing.list_names)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedthorn {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    yield_if_busy()
    # So that package.module:name finds the user's own code, as `python -m` would.
    sys.path.append(os.getcwd())  # noqa: PTH109
    # Python's last collection would spend a third of a second on PyTorch's objects.
    atexit.register(gc.freeze)
    try:
        app(prog_name="fedthorn")
    except (FedthornError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
