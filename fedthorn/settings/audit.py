"""The settings of a privacy audit."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from fedthorn.catalog import MODELS, Spec
from fedthorn.errors import require
from fedthorn.settings import training
from fedthorn.settings.privacy import Protection
from fedthorn.settings.tables import TableOptions

USUAL_MODEL = "mlp(hidden=100-100)"
USUAL_RATES = {"sgd": 0.1, "adam": 0.001}
USUAL_STEPS = 500
FEWEST_ROUNDS = 10
MOST_ROWS = 2048
MOST_STEPS = 2048


class AuditSettings(Protection, TableOptions):
    """The training to audit. The table stands for the rows that one client holds."""

    batch_size: training.BatchSize = 32
    local_steps: int = Field(1, ge=1)
    """Batches that a client trains on, in each epoch, before it sends an update."""
    local_epochs: training.LocalEpochs = 1
    optimizer: training.LocalOptimizer = "sgd"
    learning_rate: float | None = Field(None, ge=0)
    """The clients' learning rate. Default: 0.1, or 0.001 for Adam."""
    momentum: training.Momentum = 0.0
    encoding: Literal["one-hot", "binary", "ordinal", "target"] = "one-hot"
    """How categories become the network's inputs."""
    loss: training.LossName = "cross-entropy"
    model: str = USUAL_MODEL
    """The network, or your own as package.module:name."""
    summed_clients: int = Field(1, ge=1)
    """The server sees only the sum of this many clients' updates, as under secure aggregation."""
    rounds: int | None = Field(None, ge=1)
    """Rounds in the whole training, for its accuracy and epsilon. Default: enough for 500 steps."""
    trained_rounds: int = Field(0, ge=0)
    """How far training has gone when the update is attacked."""

    mitigate: bool = True
    """Try three mitigations after the verdict. Default: yes."""
    full: bool = False
    """Try every mitigation."""
    trials: int = Field(5, ge=2, le=1000)
    """Updates attacked under each setting."""
    effort: float = Field(1.0, gt=0, le=1000)
    """Scales the time that the attacker spends on each update."""
    fail_above: float | None = Field(None, ge=0, le=1)
    """Fail if whole records, all cells' excess over the control, or a column's pass this share."""
    seed: int = Field(0, ge=0)
    """Fixes the model, the batches, the simulated noise and the attack."""
    device: str = "cpu"
    """cpu, cuda or cuda:N."""
    out: Path | None = None
    """The audit's folder, which must not hold anything yet. Default: a new one under runs/."""

    @property
    def update_rows(self) -> int:
        """How many rows are behind each update that the server sees."""
        return self.batch_size * self.local_steps * self.summed_clients

    @property
    def round_steps(self) -> int:
        return self.local_steps * self.local_epochs

    @property
    def rate(self) -> float:
        return USUAL_RATES[self.optimizer] if self.learning_rate is None else self.learning_rate

    @property
    def total_rounds(self) -> int:
        usual = max(FEWEST_ROUNDS, USUAL_STEPS // self.round_steps, self.trained_rounds + 1)
        return self.rounds or usual

    @model_validator(mode="after")
    def _check(self) -> Self:
        MODELS.check(Spec.parse(self.model).name)
        require(
            self.update_rows <= MOST_ROWS,
            f"an update from {self.update_rows:,} rows (batch-size × local-steps × summed-clients) "
            f"is above the limit of {MOST_ROWS:,}: audit a smaller one, which as a rule leaks more",
        )
        require(
            self.round_steps * self.summed_clients <= MOST_STEPS,
            f"an update from more than {MOST_STEPS:,} steps is above the limit: lower local-epochs",
        )
        require(
            self.trained_rounds < self.total_rounds,
            f"trained-rounds ({self.trained_rounds}) must be fewer than rounds ({self.rounds})",
        )
        require(
            not (self.epsilon and self.local_epochs > 1),
            "DP-SGD draws a new batch for every step: count its epochs in local-steps",
        )
        require(
            not (self.momentum and self.optimizer == "adam"),
            "momentum is a setting of sgd: leave it out with adam",
        )
        return self
