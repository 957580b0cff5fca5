"""What a run records, and what it leaves beside the recording for `fedthorn reconstruct`."""

from typing import Any

from fedthorn.federation.federation import Federation
from fedthorn.federation.site_files import HeldOut
from fedthorn.runs import recording
from fedthorn.runs.recorder import Recorder, RecorderOptions
from fedthorn.settings.selection import select
from fedthorn.tasks import Task


def build_recorder(federation: Federation) -> Recorder | None:
    folder = federation.settings.record
    return None if folder is None else Recorder(folder, **recorder_options(federation))


def recorder_options(federation: Federation) -> RecorderOptions:
    settings = federation.settings
    known = settings.to_dict() | {
        "classes": federation.task.classes,
        "shuffle": federation.recipe.shuffle,
    }
    training = {name: known[name] for name in recording.TRAINING_SETTINGS}
    beside = {recording.TRAINING: {"format": recording.FORMAT, "settings": training}}
    if schema := _schema(federation.task):
        beside[recording.SCHEMA] = schema
    return RecorderOptions(
        rounds=select(settings.record_rounds),
        clients=select(settings.record_clients),
        megabytes=settings.record_megabytes,
        beside=beside,
        resume=settings.resume,
    )


def _schema(task: Task) -> dict[str, Any] | None:
    from fedthorn.federation.tabular import TableTask  # brings in pandas

    if isinstance(task, HeldOut) and task.form.table:
        return task.form.table["schema"]
    return task.encoder.to_dict() if isinstance(task, TableTask) else None
