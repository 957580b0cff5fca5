"""`fedthorn check`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedthorn.cli.flags import flags_of
from fedthorn.cli.output import show
from fedthorn.experiments import checking
from fedthorn.runs.folder import OutputFolder
from fedthorn.settings.check import CheckSettings
from fedthorn.settings.options import describe

GATE_FAILED = 3
"""The exit status when --fail-above fails, which tells a weakness from an error (1 or 2)."""
HELP = {name: describe(field) for name, field in CheckSettings.model_fields.items()}


@flags_of(CheckSettings)
def check(
    project: Annotated[Path, typer.Argument(help=HELP["project"])],
    attack: Annotated[list[str] | None, typer.Option(help=HELP["attack"])] = None,
    defense: Annotated[list[str] | None, typer.Option(help=HELP["defense"])] = None,
    **flags: Any,
) -> None:
    """Play your own Flower project under faults and attacks, with and without a defence."""
    folder = checking.check(project, _announce, attack=attack, defense=defense, **flags)
    show({label: _printable(text) for label, text in _result(folder).items()})
    if failure := folder.summary["failure"]:
        typer.echo(f"failed: {failure}", err=True)
        raise typer.Exit(GATE_FAILED)


def _announce(finding: checking.Finding) -> None:
    from fedthorn.report.check import figure

    line = (
        f"{finding.attack:<27} {finding.defense:<8} {figure(finding.score):>8}  {finding.outcome}"
    )
    typer.echo(_printable(f"{line}: {finding.detail}" if finding.detail else line), err=True)


def _printable(text: str) -> str:
    """A project's words must not be able to send the terminal commands."""
    return "".join(each if each.isprintable() else "?" for each in text)


def _result(folder: OutputFolder) -> dict[str, str]:
    from fedthorn.report import check as words

    summary = folder.summary
    lines = {"Verdict": words.headline(summary), "Judged by": words.yardstick(summary)}
    lines |= {f"With {each['defense']}": words.swap(each, summary) for each in summary["swaps"]}
    notes = [f"{what} not tried: {reason}" for what, reason in words.not_tried(summary)]
    for place, note in enumerate([*notes, *words.cautions(summary)], 1):
        lines[f"Note {place}"] = note
    return {**lines, "Report": str(folder.report)}
