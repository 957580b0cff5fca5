"""Scenarios: named run settings, read from a TOML file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedthorn import catalog
from fedthorn.catalog.registry import suggest
from fedthorn.errors import FedthornError, require
from fedthorn.settings.federation import RunSettings
from fedthorn.settings.options import public_name, read_toml

BUNDLED = Path(catalog.__file__).with_name("bundled") / "suite" / "scenarios.toml"
SET_BY_THE_SUITE = ("defense", "seed", "out", "resume", "engine", "record", "topology")


@dataclass(frozen=True)
class Scenario:
    """One federation and what goes wrong in it, if anything."""

    name: str
    settings: Mapping[str, Any]
    held_out: bool = False

    @property
    def part(self) -> str:
        return "held-out" if self.held_out else "tuning"

    @property
    def has_fault(self) -> bool:
        return bool(RunSettings.of(self.settings).attackers)


def load_scenarios(part: str = "all", path: Path | None = None) -> dict[str, Scenario]:
    """The scenarios of a file, by default the bundled one: `tuning`, `held-out` or `all`."""
    path = path or BUNDLED
    content = read_toml(path)
    setups, tables = content.pop("setup", {}), content.pop("scenario", {})
    shaped = all(
        isinstance(group, dict) and all(isinstance(table, dict) for table in group.values())
        for group in (setups, tables)
    )
    require(
        shaped and tables and not content,
        f"{path} must hold tables named [scenario.NAME] and [setup.NAME], and nothing else",
    )
    scenarios = []
    for name, table in tables.items():
        try:
            scenarios.append(_scenario(name, table, setups))
        except FedthornError as error:
            raise FedthornError(f"{path}, scenario {name}: {error}") from error
    return {each.name: each for each in scenarios if part in ("all", each.part)}


def _scenario(name: str, table: Mapping[str, Any], setups: Mapping[str, Any]) -> Scenario:
    like = str(table.get("like", ""))
    require(not like or like in setups, f"there is no setup {like!r}; {suggest(like, setups)}")
    given = {public_name(k): v for each in (setups.get(like, {}), table) for k, v in each.items()}
    given.pop("like", None)
    held_out = given.pop("held-out", False)
    require(isinstance(held_out, bool), f"held-out is true or false, not {held_out!r}")
    for setting in SET_BY_THE_SUITE:
        require(setting not in given, f"leave out {setting}, which the suite sets")
    RunSettings.of(given)
    return Scenario(name, given, held_out)
