"""A suite of federations, with and without faults, on which to judge a defence."""

from collections.abc import Callable
from typing import Any

from fedthorn.errors import require
from fedthorn.runs.folder import OutputFolder, require_unused
from fedthorn.settings.options import home_expanded
from fedthorn.settings.suite import SuiteSettings

KIND = "suite"


def run_suite(on_run: Callable[[int, int], None] | None = None, **given: Any) -> OutputFolder:
    """Play the scenarios under each defence, FedAvg and the oracle, and draw the report.

    Args:
        on_run: told how many runs have ended, and of how many.
        given: the fields of `SuiteSettings`.
    """
    if given.get("resume") and given.get("out"):
        folder = OutputFolder(home_expanded(given["out"]))
        require(folder.kind == KIND, f"{folder.path} holds a {folder.kind}, not a suite to resume")
        settings = SuiteSettings.of(folder.settings, given)
    else:
        settings = SuiteSettings.of(given)
        require_unused(settings.out)

    from fedthorn.experiments.suite.launch import launch  # brings in PyTorch

    return launch(settings, on_run or (lambda done, total: None))
