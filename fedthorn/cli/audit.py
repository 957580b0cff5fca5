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
    from fedthorn.tables import Table

PERCENT = 100
GATE_FAILED = 3
"""The exit status when --fail-above fails, which tells a leak from an error (1 or 2)."""
TABLE_HELP = "A CSV, TSV, Excel or Parquet file. Default: a bundled table of 569 patients."
RECORDING_HELP = (
    "Audit real updates: a folder that Curious wrote. The table is then the site's own."
)
SCHEMA_HELP = "With a recording, the file from TableEncoder.save. Default: the recording's."
HOLDOUT_HELP = "With a recording, rows that the site did not train on. Default: synthetic ones."


@flags_of(AuditSettings)
def audit(
    table: Annotated[Path | None, typer.Argument(help=TABLE_HELP)] = None,
    recording: Annotated[Path | None, typer.Option(help=RECORDING_HELP)] = None,
    schema: Annotated[Path | None, typer.Option(help=SCHEMA_HELP)] = None,
    holdout: Annotated[Path | None, typer.Option(help=HOLDOUT_HELP)] = None,
    **flags: Any,
) -> None:
    """Find what a server could learn from updates made from a table, and what stops it."""
    with progress("Auditing", PERCENT) as advance:
        folder = auditing.audit(
            table,
            encoder=schema,
            recording=recording,
            holdout=holdout,
            watcher=_Terminal(advance),
            **flags,
        )
    show(_result(folder))
    if failure := folder.summary["failure"]:
        _say(f"failed: {failure}")
        raise typer.Exit(GATE_FAILED)


class _Terminal(auditing.Watcher):
    """A bar where there is a terminal, and a line for each finished step, as a log wants."""

    def __init__(self, advance: Advance) -> None:
        self.advance = advance

    def read(self, dataset: "Table") -> None:
        _say(f"Read {len(dataset.labels):,} rows:")
        width = max(len(note.name) for note in dataset.notes)
        for note in dataset.notes:
            _say(f"  {note.name:<{width}}  {note.kind:<8}  {note.detail}".rstrip())

    def advanced(self, share: float, title: str) -> None:
        self.advance(round(PERCENT * share), title)

    def found(self, finding: dict[str, Any]) -> None:
        from fedthorn.report.audit import VERDICTS

        detail = finding["reason"] or (
            f"records {percent(finding['questions']['rows']['share'])}, "
            f"members {percent(finding['membership_tpr'])}, accuracy {percent(finding['accuracy'])}"
        )
        if count := finding["inconclusive_trials"]:
            detail += f"; {count} of {finding['trials']} trials inconclusive"
        _say(f"{finding['title']}: {VERDICTS[finding['verdict']].short.lower()} ({detail})")


def _say(line: str) -> None:
    print(_printable(line), file=sys.stderr)


def _printable(text: str) -> str:
    """A column's name must not be able to send the terminal commands."""
    return "".join(each if each.isprintable() else "?" for each in text)


def _result(folder: OutputFolder) -> dict[str, object]:
    from fedthorn.report.audit import flags
    from fedthorn.report.audit_answers import QUESTIONS, VERDICTS, explanation, headline, stated

    summary = folder.summary
    lines: dict[str, object] = {"Verdict": headline(summary)}
    if summary["reason"]:
        lines["Because"] = summary["reason"]
    for name, question in QUESTIONS.items():
        for finding in (findings := stated(summary)):
            answer = finding["questions"][name]
            where = f", {finding['title'].lower().removesuffix(' a round')}" * (len(findings) > 1)
            words = f"{VERDICTS[answer['verdict']].answer}. {explanation(name, answer)}"
            lines[question.short + where] = _printable(words)
    if advice := summary["recommended"]:
        if not advice["useful"]:
            lines["Caution"] = "no setting that held trains a model better than one fixed answer"
        kept = advice["name"] == "stated"
        lines["Recommended"] = "keep your settings" if kept else flags(advice["changes"])
    return {**lines, "Report": folder.report}
