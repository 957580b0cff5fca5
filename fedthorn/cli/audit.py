"""`fedthorn audit`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedthorn.cli.flags import flags_of
from fedthorn.cli.output import Advance, percent, progress, show
from fedthorn.experiments import auditing
from fedthorn.runs.folder import OutputFolder
from fedthorn.settings.audit import AuditSettings

if TYPE_CHECKING:
    from fedthorn.tables.reading import Dataset

PERCENT = 100
GATE_FAILED = 3
"""The exit status when --fail-above fails, which tells a leak from an error (1 or 2)."""
TABLE_HELP = "A CSV, TSV, Excel or Parquet file. Default: a bundled table of 569 patients."


@flags_of(AuditSettings)
def audit(
    table: Annotated[Path | None, typer.Argument(help=TABLE_HELP)] = None, **flags: Any
) -> None:
    """Find what a server could read out of updates made from a table, and what stops it."""
    with progress("Auditing", PERCENT) as advance:
        folder = auditing.audit(table, watcher=_Terminal(advance), **flags)
    show(_result(folder))
    if failure := folder.summary["failure"]:
        _say(f"failed: {failure}")
        raise typer.Exit(GATE_FAILED)


class _Terminal(auditing.Watcher):
    """A bar where there is a terminal, and a line for each finished step, as a log wants."""

    def __init__(self, advance: Advance) -> None:
        self.advance = advance

    def read(self, dataset: "Dataset") -> None:
        _say(f"Read {len(dataset.labels):,} rows:")
        width = max(len(note.name) for note in dataset.notes)
        for note in dataset.notes:
            _say(f"  {note.name:<{width}}  {note.kind:<8}  {note.detail}".rstrip())

    def advanced(self, share: float, title: str) -> None:
        self.advance(round(PERCENT * share), title)

    def found(self, finding: dict[str, Any]) -> None:
        from fedthorn.report.audit import VERDICTS

        detail = finding["reason"] or (
            f"{percent(finding['exact_rows'])} of records, cells {finding['excess']:+.1%} "
            f"over the control, accuracy {percent(finding['accuracy'])}"
        )
        if finding["verdict"] == "partly-exposed" and (column := finding["leaking_column"]):
            detail += f"; column {column!r} {finding['column_excess']:+.1%}"
        _say(f"{finding['title']}: {VERDICTS[finding['verdict']].short.lower()} ({detail})")


def _say(line: str) -> None:
    """A column's name must not be able to send the terminal commands."""
    print("".join(each if each.isprintable() else "?" for each in line), file=sys.stderr)


def _result(folder: OutputFolder) -> dict[str, object]:
    from fedthorn.report.audit import flags, headline

    summary = folder.summary
    lines: dict[str, object] = {"Verdict": headline(summary)}
    if summary["reason"]:
        lines["Because"] = summary["reason"]
    if summary["cell_accuracy"] is not None:
        control = percent(summary["control_accuracy"])
        lines["Whole records"] = percent(summary["exact_rows"])
        lines["Cells"] = f"{percent(summary['cell_accuracy'])} (control {control})"
    if advice := summary["recommended"]:
        lines["Recommended"] = flags(advice["changes"]) or "keep your settings"
    return {**lines, "Report": folder.report}
