"""Starts a run on the engine that its settings name."""

from collections.abc import Callable, Mapping
from typing import Any

from fedthorn.experiments.launch.threads import sharing_cores
from fedthorn.runs.folder import OutputFolder, Row
from fedthorn.runs.resuming import choose_settings


def run(
    settings: Mapping[str, Any] | None = None,
    on_round: Callable[[Row], None] | None = None,
    **more: Any,
) -> OutputFolder:
    """Run one experiment and draw its report: `run(defense="median", attack="lie").summary`."""
    from fedthorn.report import draw

    chosen = choose_settings({**(settings or {}), **more})
    if chosen.resume and chosen.out and OutputFolder(chosen.out).finished:
        folder = OutputFolder(chosen.out.absolute())
    elif chosen.engine == "flower":
        from fedthorn.experiments.launch.flower import run_on_flower

        folder = run_on_flower(chosen, on_round)
    else:
        from fedthorn.federation.local_engine import run_locally

        with sharing_cores():
            folder = run_locally(chosen, on_round)
    draw(folder)
    return folder
