"""`fedthorn study`."""

from typing import Annotated, Any

import typer

from fedthorn.catalog import STUDIES
from fedthorn.cli.flags import flags_of
from fedthorn.cli.output import percent, progress, show
from fedthorn.experiments import studies
from fedthorn.runs.folder import OutputFolder
from fedthorn.settings.study import StudySettings

PERCENT = 100


@flags_of(StudySettings)
def study(
    name: Annotated[str, typer.Argument(help=f"One of {', '.join(STUDIES.entries)}.")], **flags: Any
) -> None:
    """Repeat one of the thesis's leakage experiments, with controls and a stronger attacker."""
    with progress(name, PERCENT) as advance:
        folder = studies.study(name, lambda done, of: advance(PERCENT * done // of, ""), **flags)
    show(_result(folder))


def _result(folder: OutputFolder) -> dict[str, object]:
    summary = folder.summary
    cells: dict[str, list[str]] = {}
    for point in summary["points"]:
        label = f"{point['dataset']}, {point['setting']}, {point['x']} {summary['x_label']}"
        scored = f"{percent(point['cell_accuracy']):>6} ({percent(point['control_accuracy'])})"
        if point["cell_accuracy"] is None:
            scored = "inconclusive"
        cells.setdefault(label, []).append(f"{point['attacker']} {scored}")
    lines = {label: "  ".join(scores) for label, scores in cells.items()}
    return {"Cells recovered": "attacker, share (control)", **lines, "Report": folder.report}
