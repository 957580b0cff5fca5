"""Self-contained HTML reports, drawn from an output folder alone."""

import pkgutil
from pathlib import Path

from fedthorn.core.files import write_text
from fedthorn.errors import require
from fedthorn.runs.folder import OutputFolder

__all__ = ["draw"]

DRAWERS = {
    "audit": "fedthorn.report.audit:page",
    "check": "fedthorn.report.check:page",
    "reconstruct": "fedthorn.report.reconstruct:page",
    "run": "fedthorn.report.federated_run:page",
    "strategy": "fedthorn.report.strategy:page",
    "study": "fedthorn.report.study:page",
    "suite": "fedthorn.report.suite:page",
    "sweep": "fedthorn.report.sweeps.page:page",
}
"""For each kind of folder, the function that takes it to the text of its page."""


def draw(folder: OutputFolder) -> Path:
    """Write the folder's `report.html` from what it holds so far, and return the path."""
    kind = folder.kind
    require(kind in DRAWERS, f"{folder.path} holds a {kind}, which this version cannot draw")
    write_text(folder.report, pkgutil.resolve_name(DRAWERS[kind])(folder))
    return folder.report
