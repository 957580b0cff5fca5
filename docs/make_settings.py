"""Writes settings.md from the settings classes. Run it through `make docs`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic.fields import FieldInfo

from fedthorn.settings.audit import AuditSettings
from fedthorn.settings.check import CheckSettings
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.options import Options, choices, declaration, describe
from fedthorn.settings.placement import Placement
from fedthorn.settings.privacy import NODE_PREFIX, SitePrivacy
from fedthorn.settings.reconstruction import ReconstructSettings
from fedthorn.settings.study import StudySettings
from fedthorn.settings.suite import SuiteSettings

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

<!-- Generated from fedthorn/settings by `make docs`. -->

A setting has one name. `per-round` is `--per-round 16` as a flag, `per-round = 16` in a TOML file
or Flower's run config, and `per_round=16` in Python. The value `"auto"` stands for the default.
A switch is `--published` or `--no-published` as a flag, and `true` or `false` in a file.

Every command takes `out`, an empty folder for its results. The default is a new one under `runs/`.
Other shared settings are described once, and a later command's own default follows in brackets.
"""
SECTIONS = (
    ("`fedthorn run`", RunSettings, ""),
    ("`fedthorn sweep`, besides a run's settings", Placement, ""),
    ("`fedthorn suite`", SuiteSettings, ""),
    ("`fedthorn check`", CheckSettings, ""),
    ("`fedthorn audit`", AuditSettings, ""),
    ("`fedthorn reconstruct`", ReconstructSettings, ""),
    ("`fedthorn study`", StudySettings, ""),
    ("A site's node config", SitePrivacy, NODE_PREFIX),
)
BOUNDS = {"ge": "from", "lt": "below", "le": "up to"}


@dataclass(frozen=True)
class Setting:
    """Two commands share a setting if only its default differs between them."""

    name: str
    values: str
    meaning: str
    default: str = field(compare=False)


def values(declared: FieldInfo) -> str:
    """A setting's choices, or its bounds unless they say only that it is positive."""
    bounds = [
        f"{word} {getattr(bound, name):,}"
        for name, word in BOUNDS.items()
        for bound in declared.metadata or declaration(declared).metadata
        if hasattr(bound, name) and (name != "ge" or bound.ge > 1)
    ]
    text = ", ".join(choices(declared)) or " ".join(bounds)
    return text and f" ({text})"


def settings(options: type[Options]) -> Iterator[Setting]:
    options.model_rebuild()
    for declared in options.model_fields.values():
        meaning, _, default = describe(declared).partition(" Default: ")
        if declared.annotation is bool:
            default = "on" if declared.default else "off"
        if declared.alias != "out":
            yield Setting(str(declared.alias), values(declared), meaning, default.removesuffix("."))


def section(options: type[Options], prefix: str, defaults: dict[Setting, str]) -> str:
    """A table of the settings that are not yet in `defaults`, then the names of the others."""
    lines, shared = ["| Setting | Default | Meaning |", "|---|---|---|"], []
    for each in settings(options):
        name = f"`{prefix}{each.name}`"
        if each not in defaults:
            defaults[each] = each.default
            lines.append(f"| {name}{each.values} | {each.default} | {each.meaning} |")
        elif each.default == defaults[each]:
            shared.append(name)
        else:
            shared.append(f"{name} ({each.default or 'none'})")
    if shared:
        lines.append(f"\nAs above: {', '.join(shared)}.")
    return "\n".join(lines)


def page() -> str:
    defaults: dict[Setting, str] = {}
    sections = [
        f"## {title}\n\n{section(options, prefix, defaults)}\n"
        for title, options, prefix in SECTIONS
    ]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
