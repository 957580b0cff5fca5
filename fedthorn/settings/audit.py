"""The settings of a privacy audit."""

import math
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from fedthorn.catalog import MODELS, Spec
from fedthorn.errors import require
from fedthorn.settings import training
from fedthorn.settings.privacy import Protection
from fedthorn.settings.tables import ColumnNames, TableOptions

USUAL_MODEL = "mlp(hidden=100-100)"
USUAL_RATES = {"sgd": 0.1, "adam": 0.001}
USUAL_SITE_ROWS = 512
USUAL_STEPS = 500
FEWEST_ROUNDS = 10
MOST_EPOCHS = 1000
MOST_STEPS = 5_000_000
"""Over all sites and rounds: about half an hour with the usual network."""


class AuditSettings(Protection, TableOptions):
    """The training to audit, in a federation whose sites hold parts of the table."""

    site_rows: int | None = Field(None, ge=2)
    """Rows at the audited site. Default: 512, or two fifths of a small table."""
    sites: int = Field(4, ge=2, le=100)
    """Sites in the simulated federation."""
    batch_size: training.BatchSize = 32
    local_steps: int | None = Field(None, ge=1)
    """Batches that a site draws in each round. Default: all its rows."""
    local_epochs: training.LocalEpochs | None = None
    """Default: 1; without local-steps, one step is audited beside it."""
    optimizer: training.LocalOptimizer = "sgd"
    learning_rate: float | None = Field(None, ge=0)
    """The clients' learning rate. Default: 0.1, or 0.001 for Adam."""
    momentum: training.Momentum = 0.0
    weight_decay: training.WeightDecay = 0.0
    encoding: Literal["one-hot", "binary", "ordinal", "target"] = "one-hot"
    """How categories become the network's inputs."""
    loss: training.LossName | None = None
    """Default: cross-entropy, or mse for a numeric label."""
    model: str = USUAL_MODEL
    """The network: mlp, linear, embeddings, or your own as package.module:name."""
    summed_clients: int = Field(1, ge=1)
    """The server sees only the sum of this many sites' updates, as under secure aggregation."""
    rounds: int | None = Field(None, ge=1)
    """Rounds in the whole training. Default: enough for 500 steps, and at least 10."""
    trained_rounds: int = Field(0, ge=0)
    """How far training has gone when rows are first read from an update."""

    client: int | None = None
    """In a recording, the site's node id. Default: the client that fits the table."""
    sends: training.Sends = "weights"
    """What a recording's replies hold: trained weights, or the mean gradient of the steps."""

    sensitive: ColumnNames = None
    """The columns to infer of a known person. Default: the label and up to 15 others."""
    mitigate: bool = True
    """Try larger batches, noise and three budgets of DP-SGD after the verdict."""
    full: bool = False
    """Try every mitigation."""
    trials: int | None = Field(None, ge=2, le=1000)
    """Updates to read rows from. Default: 5, and fewer for large updates and mitigations."""
    effort: float = Field(1.0, gt=0, le=1000)
    """Scales the time that the attacker spends reading rows from each update."""
    fail_above: float | None = Field(None, ge=0, le=1)
    """Fail if any leak passes this share, or if any question is inconclusive."""
    seed: int = Field(0, ge=0)
    """Fixes the sites, the model, the batches, the simulated noise and the attacks."""
    device: str = "cpu"
    """cpu, cuda or cuda:N."""
    out: Path | None = None
    """The audit's folder, which must not hold anything yet. Default: a new one under runs/."""

    @property
    def epochs(self) -> int:
        return self.local_epochs or 1

    @property
    def rate(self) -> float:
        return USUAL_RATES[self.optimizer] if self.learning_rate is None else self.learning_rate

    def round_rows(self, site_rows: int) -> int:
        """How many of its rows a site of this size trains on in a round."""
        return min(site_rows, self.batch_size * (self.local_steps or site_rows))

    def round_steps(self, site_rows: int) -> int:
        return self.epochs * math.ceil(self.round_rows(site_rows) / self.batch_size)

    def total_rounds(self, site_rows: int) -> int:
        usual = USUAL_STEPS // self.round_steps(site_rows)
        return self.rounds or max(FEWEST_ROUNDS, usual, self.trained_rounds + 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        MODELS.check(Spec.parse(self.model).name)
        require(
            self.epochs <= MOST_EPOCHS,
            f"{self.epochs:,} epochs a round are above the limit of {MOST_EPOCHS:,}: "
            "lower --local-epochs",
        )
        require(
            self.trained_rounds < (self.rounds or math.inf),
            f"trained-rounds ({self.trained_rounds}) must be fewer than rounds ({self.rounds})",
        )
        require(
            not (self.epsilon and self.local_steps and self.epochs > 1),
            "DP-SGD draws a new batch for every step: give local-steps or local-epochs, not both",
        )
        require(
            not (self.momentum and self.optimizer == "adam"),
            "momentum is a setting of sgd: leave it out with adam",
        )
        return self
