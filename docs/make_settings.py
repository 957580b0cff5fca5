"""Writes settings.md from the settings classes. Run it through `make docs`."""

from pathlib import Path

from pydantic.fields import FieldInfo

from fedthorn.cli.flags import metavar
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

<!-- Generated from the classes in fedthorn/settings by `make docs`. Edit those, not this. -->

A setting has one name. `per-round` is `--per-round 16` as a flag, `per-round = 16` in a TOML file
or Flower's run config, and `per_round=16` in Python. The value `"auto"` stands for the default.
A switch is `--published` or `--no-published` as a flag, and `true` or `false` in a file.
`fedthorn list` names the tasks, models, defences and attacks.
"""
SECTIONS = (
    ("`fedthorn run`", "`flwr run .` takes these too. See [Running](running.md).", RunSettings, ""),
    (
        "`fedthorn sweep`",
        "A [sweep](sweeps.md) takes a run's settings, and these, which say where its runs go.",
        Placement,
        "",
    ),
    ("`fedthorn suite`", "See [the suite](suite.md).", SuiteSettings, ""),
    ("`fedthorn check`", "See [the check](check.md).", CheckSettings, ""),
    ("`fedthorn audit`", "See [the audit](audit.md).", AuditSettings, ""),
    ("`fedthorn reconstruct`", "See [recordings](recordings.md).", ReconstructSettings, ""),
    ("`fedthorn study`", "The name is the command's argument.", StudySettings, ""),
    ("A site's node config", "These set [a site's privacy](privacy.md).", SitePrivacy, NODE_PREFIX),
)
KINDS = {"N": "integer", "X": "number", "PATH": "path", "TEXT": "text"}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def values(field: FieldInfo) -> str:
    """What a setting accepts, as in `number > 0, ≤ 1`."""
    if field.annotation is bool:
        return f"switch, {'on' if field.default else 'off'} by default"
    if words := choices(field):
        return ", ".join(f"`{word}`" for word in words)
    bounds = [
        f"{sign} {getattr(limit, name):,}"
        for name, sign in BOUNDS.items()
        for limit in field.metadata or declaration(field).metadata
        if hasattr(limit, name)
    ]
    return f"{KINDS[metavar(field)]} {', '.join(bounds)}".strip()


def table(options: type[Options], prefix: str) -> str:
    options.model_rebuild()
    lines = ["| Setting | Values | Meaning |", "|---|---|---|"]
    for field in options.model_fields.values():
        meaning = describe(field).replace("|", "\\|")
        lines.append(f"| `{prefix}{field.alias}` | {values(field)} | {meaning} |")
    return "\n".join(lines)


def page() -> str:
    sections = [
        f"## {title}\n\n{lead}\n\n{table(options, prefix)}\n"
        for title, lead, options, prefix in SECTIONS
    ]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
