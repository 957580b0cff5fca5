"""The five leakage experiments of the thesis, repeated with seeds, controls and two attackers."""

from collections.abc import Callable
from typing import Any

from fedthorn.experiments.launch.threads import sharing_cores
from fedthorn.runs.folder import OutputFolder, require_unused
from fedthorn.settings.study import StudySettings

OnProgress = Callable[[int, int], None]
"""Called with the number of cases done and the number in all."""


def study(name: str, on_progress: OnProgress | None = None, **given: Any) -> OutputFolder:
    """Run a study and draw its report: `study("ring", datasets="adult").summary`."""
    settings = StudySettings.of(given, {"name": name if ":" in name else name.lower()})
    require_unused(settings.out)

    from fedthorn.experiments.studies.schedule import run_study

    with sharing_cores():
        return run_study(settings, on_progress)
