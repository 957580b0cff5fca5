"""Plays one run of a sweep and hands its files back, so that no shared disk is needed."""

import json
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fedthorn.errors import FedthornError
from fedthorn.experiments.launch.engines import run
from fedthorn.experiments.sweeps.layers import run_recording_layers
from fedthorn.runs.folder import FORMAT
from fedthorn.settings.federation import RunSettings

KEPT = (".csv", ".html", ".json")
"""Models are not kept: those of a large grid would fill a disk."""

Files = dict[str, str]


@dataclass(frozen=True)
class PlannedRun:
    """One run to play."""

    name: str
    settings: Mapping[str, Any]
    layer_indices: Sequence[str]
    threads: int


def play(order: PlannedRun) -> Files:
    """The text of the run's files. A run that raises gives a summary that says why."""
    # The thread count decides how sums are split, and so the last bits of every result.
    threads = torch.get_num_threads()
    torch.set_num_threads(order.threads)
    try:
        with tempfile.TemporaryDirectory(prefix="fedthorn-run-") as scratch:
            settings = {**order.settings, "out": scratch}
            if order.layer_indices:
                folder = run_recording_layers(RunSettings.of(settings), order.layer_indices)
            else:
                folder = run(settings)
            kept = [file for file in folder.path.iterdir() if file.suffix in KEPT]
            return {file.name: file.read_text("utf-8") for file in kept}
    except FedthornError as error:
        return failure(str(error))
    except Exception as error:
        return {**failure(f"{type(error).__name__}: {error}"), "error.txt": traceback.format_exc()}
    finally:
        torch.set_num_threads(threads)


def failure(cause: str) -> Files:
    summary = {"format": FORMAT, "kind": "run", "status": "failed", "cause": cause}
    return {"summary.json": json.dumps(summary)}
