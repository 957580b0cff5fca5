"""The settings of `fedthorn suite`."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedthorn.catalog import ORACLE
from fedthorn.catalog.defenses import parse_defense
from fedthorn.errors import require
from fedthorn.settings.lists import split_list
from fedthorn.settings.options import Options


class SuiteSettings(Options):
    defense: tuple[str, ...] = Field(("thorn",), min_length=1)
    """The defences to judge, as in thorn,median,package.module:Class. Default: thorn."""
    seeds: int = Field(3, ge=1, le=1000)
    """How many times each scenario is played."""
    seed: int = Field(0, ge=0)
    """The first seed."""
    part: Literal["tuning", "held-out", "all"] = "all"
    """Which scenarios to play. Keep to tuning while you still change your defence."""
    only: tuple[str, ...] = ()
    """Play the scenarios whose names contain one of these, as in clean,cnn. Default: all."""
    scenarios: Path | None = None
    """A TOML file of your own scenarios. Default: the bundled ones."""
    workers: int | None = Field(None, ge=1, le=256)
    """How many processes to run, with one thread each. Default: one per core."""
    data_dir: Path | None = None
    """Where the datasets' files are. Default: download them into the cache."""
    out: Path | None = None
    """The suite's folder, which must not hold anything yet. Default: a new one under runs/."""
    resume: bool = False
    """Go on in --out, with its settings unless others are given. Finished runs are kept."""

    @property
    def all_seeds(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    @field_validator("defense", "only", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        texts = given if isinstance(given, list | tuple) else [given]
        return list(dict.fromkeys(name for text in texts for name in split_list(str(text)) if name))

    @field_validator("scenarios", "data_dir")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        """So that the suite can be resumed from another folder."""
        return path and path.expanduser().absolute()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for defense in self.defense:
            _, rule = parse_defense(defense)
            require(rule.name != ORACLE, "the oracle is always played: name a defence to judge")
        require(self.out or not self.resume, "resume needs out: the folder to go on in")
        return self
