"""Plays a user's own Flower project, unedited, under faults and attacks."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedthorn.experiments.checking.findings import Finding
from fedthorn.runs.folder import OutputFolder

__all__ = ["Finding", "check"]


def check(
    project: str | os.PathLike[str],
    on_finding: Callable[[Finding], None] | None = None,
    **settings: Any,
) -> OutputFolder:
    """Find what would break a project, and whether a defence helps: `check("app").summary`.

    Takes the flags of `fedthorn check` as keywords. With `fail_above`, the summary's `failure`
    says why the gate fails, or is None. A project that fails by itself raises `FedthornError`.
    """
    from fedthorn.experiments.checking.procedure import conduct
    from fedthorn.settings.check import CheckSettings

    return conduct(CheckSettings.of(settings, {"project": Path(project)}), on_finding)
