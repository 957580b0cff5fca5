"""`fedthorn run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedthorn.cli.flags import flags_of
from fedthorn.cli.output import percent, progress, show
from fedthorn.experiments.launch import engines
from fedthorn.runs import run_files
from fedthorn.runs.folder import OutputFolder, Row
from fedthorn.runs.resuming import choose_settings
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.options import public_name, read_settings

SCORES = {
    "Accuracy": "accuracy",
    "Balanced accuracy": "balanced_accuracy",
    "Worst class's recall": "worst_recall",
    "Relative error": "relative_error",
    "Backdoor success": "backdoor_success",
    "Attackers flagged (TPR)": "tpr",
    "Honest flagged (FPR)": "fpr",
}
SETTLED = ("balanced_accuracy", "worst_recall", "relative_error")
"""Means over the last ten rounds, which stand beside the last round's accuracy."""


@flags_of(RunSettings)
def run(
    file: Annotated[Path | None, typer.Argument(help="A TOML file of settings.")] = None,
    **flags: Any,
) -> None:
    """Train one federation, with a defence against an attack. Flags override the file."""
    given = read_settings(file) if file else {}
    given |= {public_name(name): value for name, value in flags.items()}
    settings = choose_settings(given)
    with progress(f"{settings.defense} against {settings.attack}", settings.rounds) as advance:

        def on_round(row: Row) -> None:
            advance(row["round"], f"accuracy {percent(row['accuracy'])}" if row["accuracy"] else "")

        folder = engines.run(given, on_round)
    show(result(folder))


def result(folder: OutputFolder) -> dict[str, object]:
    settings, summary = folder.settings, run_files.summary(folder)
    attack = f"{settings['attack']} by {settings['malicious']} of {settings['clients']} clients"
    lines: dict[str, object] = {
        "Task": f"{settings['task']} ({settings['model']})",
        "Rounds": str(summary.get("rounds")),
        "Defence": settings["defense"],
        "Attack": attack if settings["malicious"] else "none",
    }
    for label, key in SCORES.items():
        if (score := summary.get(key)) is not None:
            text = f"{score:.3g}" if key == "relative_error" else percent(score)
            lines[label] = f"{text} in the last rounds" if key in SETTLED else text
    if summary.get("dropped"):
        lines["Replies dropped"] = summary["dropped"]
    if summary["status"] == "collapsed":
        lines["Collapsed"] = summary.get("cause")
    return {**lines, "Report": folder.report}
