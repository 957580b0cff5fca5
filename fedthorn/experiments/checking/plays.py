"""What passes between a check and its workers. A play is one whole run of the project."""

from pathlib import Path

from pydantic import BaseModel

from fedthorn.settings.check import CLEAN, PROJECT

Curve = dict[int, float | None]
"""A metric by round, with None where it was not finite."""

SOURCES = ("server", "evaluate", "train")
"""Where metrics are measured, the most telling first."""


class Play(BaseModel):
    defense: str = PROJECT
    attack: str = CLEAN
    malicious: list[int] = []
    """Partition ids."""
    log: Path

    @property
    def is_baseline(self) -> bool:
        return (self.defense, self.attack) == (PROJECT, CLEAN)


class Record(BaseModel):
    """What was seen of one play."""

    curves: dict[str, Curve] = {}
    """Under `SOURCE:NAME`."""
    triggered: dict[str, dict[str, float | None]] = {}
    """For each backdoor, the clients' metrics on inputs with its trigger and its target's label."""
    strategy: str = ""
    rounds: int = 0
    trained: set[int] = set()
    """The partitions that were asked to train."""
    finite: bool = True
    """Whether the last global model was."""
    crash: str = ""
    node_error: str = ""
    """The first that an honest node raised."""
    not_tried: str = ""
    data_not_tried: dict[str, str] = {}
    """From the baseline: the attacks that cannot reach this project's data, and why."""
    bad_replies: int = 0
    honest_replies: int = 0
    bad_flagged: int | None = None
    honest_flagged: int | None = None
    seconds: float = 0.0
