"""Which settings and which folder a run has, be it new or resumed."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fedthorn.errors import FedthornError, require
from fedthorn.runs.folder import OutputFolder, require_unused
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.options import AUTO, home_expanded

MAY_CHANGE_ON_RESUME = {"out", "resume", "data-dir", "device", "round-timeout", "min-replies"}


def choose_settings(given: Mapping[str, Any]) -> RunSettings:
    """The given settings, checked. A resumed run takes the others from its folder."""
    given = {name: value for name, value in given.items() if value not in (None, AUTO)}
    if given.get("resume") and given.get("out"):
        folder = OutputFolder(home_expanded(given["out"]))
        require(
            folder.kind == "run",
            f"{folder.path} is the folder of `fedthorn {folder.kind}`, not of a run to resume",
        )
        settings = RunSettings.of(folder.settings, given)
        _require_unchanged(folder, settings)
        return _where_it_was(folder, settings)
    settings = RunSettings.of(given)
    require_unused(settings.out)
    return settings


def open_folder(settings: RunSettings) -> OutputFolder:
    """A new run folder or, to resume, the one in which the same settings were interrupted."""
    if not settings.resume or settings.out is None:
        return OutputFolder.create(settings.out, "run", settings.to_dict())
    folder = OutputFolder(settings.out.absolute())
    _require_unchanged(folder, settings)
    return folder


def _require_unchanged(folder: OutputFolder, settings: RunSettings) -> None:
    given = settings.to_dict()
    for name, stored in RunSettings.of(folder.settings).to_dict().items():
        require(
            name in MAY_CHANGE_ON_RESUME or given[name] == stored,
            f"cannot resume with {name} = {given[name]}: the run was started with {stored}",
        )


def _where_it_was(folder: OutputFolder, settings: RunSettings) -> RunSettings:
    """Left to choose its device, a run that was on the CPU stays there, and ends as it would."""
    from fedthorn.runs import checkpoint  # brings in PyTorch

    path = folder.path / checkpoint.FILE_NAME
    with suppress(FedthornError):  # a missing or damaged one is for the run itself to deal with
        if settings.device == AUTO and checkpoint.all_on_cpu(path):
            return settings.model_copy(update={"device": "cpu"})
    return settings
