"""The settings of a leakage study."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from fedthorn.catalog import STUDIES
from fedthorn.settings.options import Options
from fedthorn.settings.tables import ColumnNames

USUAL_DATASETS = ("adult", "lsac")
QUICK_SEEDS, FULL_SEEDS = 3, 10


class StudySettings(Options):
    name: str
    """The study, or your own as package.module:name."""
    datasets: ColumnNames = None
    """Tables from adult, lsac, lawschool and german. Default: adult,lsac."""
    full: bool = False
    """Use the thesis's sizes and each attack's whole budget. This takes hours."""
    seeds: int | None = Field(None, ge=1, le=1000)
    """How many times each point is repeated. Default: 3, or 10 with --full."""
    seed: int = Field(0, ge=0)
    """The first seed."""
    effort: float = Field(1.0, gt=0, le=1000)
    """Scales the time that both attackers spend on each update."""
    jobs: int = Field(1, ge=1, le=256)
    """How many processes to run, with one thread each."""
    device: str = "cpu"
    """cpu, cuda or cuda:N."""
    data_dir: Path | None = None
    """Where the datasets' files are. Default: download them into the cache."""
    out: Path | None = None
    """The study's folder, which must not hold anything yet. Default: a new one under runs/."""

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(name.lower() for name in self.datasets or USUAL_DATASETS))

    @property
    def all_seeds(self) -> range:
        count = self.seeds or (FULL_SEEDS if self.full else QUICK_SEEDS)
        return range(self.seed, self.seed + count)

    @model_validator(mode="after")
    def _check(self) -> Self:
        STUDIES.check(self.name)
        return self
