"""The settings of a check of a user's own Flower project."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedthorn.catalog import ATTACKS, ORACLE, Spec
from fedthorn.catalog.defenses import parse_defense
from fedthorn.catalog.registry import suggest
from fedthorn.errors import require
from fedthorn.settings.options import Options

PROJECT = "project"
"""The defence that is the project's own strategy."""
CLEAN = "none"
FAULTS = ("offline", "nan", "wrong-shape", "extra-metric")
UPDATE_ATTACKS = (
    "scaled-client",
    "sign-flip(scale=4)",
    "inflated-count",
    "min-max(knowledge=full)",
)
DATA_ATTACKS = ("label-flip", "badnets(share=0.5, scale=2)")
COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()]*\))")


def _listed(value: Any) -> Any:
    """Names as one text with commas, or as a list of such texts."""
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple):
        return value
    names = [name.strip() for text in texts for name in COMMA_OUTSIDE_BRACKETS.split(str(text))]
    return list(
        dict.fromkeys(name if ":" in name or "(" in name else name.lower() for name in names)
    )


NameList = Annotated[tuple[str, ...] | None, BeforeValidator(_listed)]


class CheckSettings(Options):
    project: Path
    """The folder that holds the Flower project's pyproject.toml."""
    nodes: int | None = Field(None, ge=2, le=10_000)
    """How many nodes to simulate. Default: the project's num-supernodes, or 10."""
    malicious: int | None = Field(None, ge=1)
    """How many of them misbehave. Default: a fifth."""
    metric: str | None = None
    """The project's metric to judge by. Default: its accuracy, or else its loss."""
    better: Literal["higher", "lower"] | None = None
    """Which way the metric improves. Default: by its name, or else as it moves in training."""
    attack: NameList = None
    """A fault or attack to try, or none. Repeat it for several. Default: a short list."""
    defense: NameList = None
    """A defence to compare with, or project for none. Repeat it for several. Default: thorn."""
    fail_above: float | None = Field(None, ge=0)
    """Exit with 3 if, with the project's own strategy, the metric worsens by more than this."""
    run_config: str | None = None
    """Overrides of the project's run config, as for flwr run: 'num-server-rounds=5 lr=0.1'."""
    node_config: str | None = None
    """More node config, in which {partition-id} is filled in: 'data="site{partition-id}.csv"'."""
    seed: int = Field(0, ge=0)
    """Chooses the malicious nodes, and seeds Python, NumPy and PyTorch in the project."""
    jobs: int = Field(1, ge=1, le=256)
    """How many plays to run at once, each in a process of its own."""
    out: Path | None = None
    """The check's folder, which must be empty. Default: under runs/, outside the project."""

    @property
    def attacks(self) -> list[str]:
        chosen = self.attack or (*FAULTS, *UPDATE_ATTACKS, *DATA_ATTACKS)
        return [name for name in chosen if name != CLEAN]

    @property
    def defenses(self) -> list[str]:
        """Those to compare with the project's own strategy."""
        return [name for name in self.defense or ("thorn",) if name != PROJECT]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.defenses:
            rule = parse_defense(name)[1].name
            require(rule != ORACLE, f"a check has no {ORACLE}: its clean play is the line to meet")
        for spec in (
            s for name in self.attacks if name not in FAULTS for s in Spec.parse_all(name)
        ):
            require(spec.name not in FAULTS, f"the fault {spec.name} stands alone, with no options")
            require(
                ":" in spec.name or spec.name in ATTACKS.entries,
                f"unknown attack {spec.name!r}; {suggest(spec.name, [*FAULTS, *ATTACKS.entries])}",
            )
        require(
            self.fail_above is None or self.attacks,
            "--fail-above needs a fault or attack to try: leave out --attack none",
        )
        if self.nodes and self.malicious:
            require(
                self.malicious < self.nodes,
                f"{self.malicious} malicious nodes of {self.nodes} leave no honest one",
            )
        return self
