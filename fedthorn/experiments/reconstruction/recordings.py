"""Attacks the updates in a recording, and writes what it finds where only the owner can read it."""

import math
import time
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from fedthorn.catalog import Spec
from fedthorn.errors import FedthornError, require
from fedthorn.experiments.launch.threads import sharing_cores
from fedthorn.experiments.reconstruction.attacker import CaptureAttacker
from fedthorn.leakage import Reconstruction, TableEncoder
from fedthorn.report import draw
from fedthorn.runs import recording
from fedthorn.runs.folder import OutputFolder, Row, require_unused
from fedthorn.runs.recording import Capture, Recording
from fedthorn.settings.reconstruction import ReconstructSettings
from fedthorn.settings.selection import select

CLOSE_FIT = 0.01
"""Rows that leave at most this share of an update unexplained are said to reproduce it."""


def reconstruct_recording(
    captures: str | Path,
    schema: str | Path | None = None,
    on_update: Callable[[int, int], None] | None = None,
    **given: Any,
) -> OutputFolder:
    """Attack a recording. `given` settings override those that a run left beside it.

    `on_update` is told how many updates are done, and of how many.
    """
    recorded = Recording(captures)
    settings = _choose_settings(recorded, given)
    require_unused(settings.out)
    if schema is None:
        schema = recorded.path / recording.SCHEMA
        require(schema.exists(), "name the table's schema, from TableEncoder.save, with --schema")
    attacker = CaptureAttacker(settings, TableEncoder.load(schema))
    chosen, matching = _choose_captures(recorded, settings)
    for capture in chosen:
        attacker.check(capture)

    sources = {"captures": str(recorded.path.absolute()), "schema": str(Path(schema).absolute())}
    folder = OutputFolder.create(settings.out, "reconstruct", sources | settings.to_dict())
    folder.path.chmod(0o700)
    facts = {
        "matching_updates": matching,
        "recording_stopped": recorded.stopped,
        "unreadable_replies": recorded.unreadable,
        "assumed": _assumed(settings),
    }
    results: list[Row] = []
    status = "failed"
    try:
        with sharing_cores():
            for capture in chosen:
                if on_update:
                    on_update(len(results), len(chosen))
                results.append(_attack(attacker, capture, len(results) + 1, folder))
        status = "inconclusive" if all(row["inconclusive"] for row in results) else "completed"
    finally:
        folder.write_summary({"status": status, **_totals(results), **facts})
        draw(folder)
        for file in folder.path.iterdir():
            file.chmod(0o600)
    return folder


def settings_left(recorded: Recording) -> dict[str, Any]:
    """The training settings that a run left beside its recording."""
    # A recording may come from a stranger, so it may name neither a path nor code to import.
    stored = recorded.beside(recording.TRAINING).get("settings", {})
    left = {name: stored[name] for name in recording.TRAINING_SETTINGS if name in stored}
    if ":" in Spec.parse(str(left.get("model"))).name:
        del left["model"]
    return left


def _choose_settings(recorded: Recording, given: Mapping[str, Any]) -> ReconstructSettings:
    given = {name: value for name, value in given.items() if value is not None}
    settings = ReconstructSettings.of(settings_left(recorded), given)
    require(settings.model, "name the clients' network with --model package.module:name")
    return settings


def _choose_captures(
    recorded: Recording, settings: ReconstructSettings
) -> tuple[list[Capture], int]:
    """The updates to attack, and how many there are to choose from. Damage anywhere is refused."""
    matching = recorded.captures(select(settings.rounds), select(settings.clients))
    chosen = list(islice(matching, settings.limit))
    stopped = f" (recording stopped: {recorded.stopped})" if recorded.stopped else ""
    require(recorded.rounds, f"{recorded.path} holds no update{stopped}: record again")
    require(chosen, f"{recorded.path} holds no update of those rounds and clients{stopped}")
    return chosen, len(chosen) + sum(1 for _ in matching)


def _assumed(settings: ReconstructSettings) -> list[str]:
    """The main training settings that nobody gave, so that their defaults are only guesses."""
    main = ("local_epochs", "batch_size", "learning_rate") if settings.sends == "weights" else ()
    return [name.replace("_", "-") for name in main if name not in settings.model_fields_set]


def _attack(attacker: CaptureAttacker, capture: Capture, number: int, folder: OutputFolder) -> Row:
    started = time.perf_counter()
    outcome: dict[str, Any] = dict.fromkeys(("rows", "certified", "method", "mismatch"))
    try:
        found = attacker.attack(capture)
        inconclusive = found.inconclusive
    except FedthornError as error:  # one odd reply must not cost the others' results
        inconclusive = str(error)
    if not inconclusive:
        folder.append("rows", _rows(found, number))
        outcome = {
            "rows": len(found.table),
            "certified": int(found.certified.sum()),
            "method": found.method,
            "mismatch": found.mismatch if math.isfinite(found.mismatch) else None,
        }
    row = {
        "update": number,
        "round": capture.round,
        "clients": " ".join(map(str, capture.clients)),
        **outcome,
        "inconclusive": inconclusive,
        "seconds": time.perf_counter() - started,
    }
    folder.append("updates", [row])
    return row


def _rows(found: Reconstruction, number: int) -> list[Row]:
    """The recovered rows after four columns of ours, the surest first."""
    ours = pd.DataFrame(
        {
            "update": number,
            "certified": found.certified.astype(int),
            "confidence": found.confidence.mean(axis=1).astype(float).round(3),
            "class": found.labels,
        }
    )
    theirs = found.table.rename(columns=lambda name: f"{name} (column)" if name in ours else name)
    rows = pd.concat([ours, theirs], axis=1)
    rows = rows.sort_values(["certified", "confidence"], ascending=False, kind="stable")
    return rows.astype(object).where(rows.notna(), None).to_dict("records")


def _totals(results: list[Row]) -> dict[str, Any]:
    attacked = [row for row in results if not row["inconclusive"]]
    rows, certified = (sum(row[name] for row in attacked) for name in ("rows", "certified"))
    close = [
        row for row in attacked if row["mismatch"] is not None and row["mismatch"] <= CLOSE_FIT
    ]
    fitting = sum(row["rows"] - row["certified"] for row in close)
    return {
        "updates": len(results),
        "inconclusive": len(results) - len(attacked),
        "rows": rows if attacked else None,
        "certified_rows": certified if attacked else None,
        "certified_share": certified / rows if attacked else None,
        "fitting_rows": fitting if attacked else None,
        "close_fit": CLOSE_FIT,
        "seconds": sum(row["seconds"] for row in results),
    }
