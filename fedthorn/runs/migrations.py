"""Stored settings, brought up to date as they are read. The files themselves never change."""

import re
from typing import Any

from fedthorn.catalog import ATTACKS, DEFENSES, STAGES, TASKS, Spec

BUILT_IN = re.compile(r"(?<![\w.])(fedthorn\.(?:aggregation|attacks|tasks)\.)\w+(:\w+)")
"""Version 0.1 kept each built-in in a module directly under its package."""


def migrate(settings: Any) -> Any:
    """The settings, with every built-in that is named by an earlier path named by today's."""
    if isinstance(settings, dict):
        return {name: migrate(value) for name, value in settings.items()}
    if isinstance(settings, list):
        return [migrate(value) for value in settings]
    return BUILT_IN.sub(_present_path, settings) if isinstance(settings, str) else settings


def _present_path(stored: re.Match[str]) -> str:
    package, name = stored.groups()
    entries = (
        e for registry in (ATTACKS, DEFENSES, STAGES, TASKS) for e in registry.entries.values()
    )
    paths = (Spec.parse(entry).name for entry in entries)
    return next((p for p in paths if p.startswith(package) and p.endswith(name)), stored[0])
