"""The settings of `fedthorn reconstruct`. Those that a run has too have the same names."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from fedthorn.settings.options import Options
from fedthorn.settings.selection import Numbers


class ReconstructSettings(Options):
    """What the attacker knows about the clients' training, and how hard to try."""

    model: str | None = None
    """The network as package.module:name: a class, a function or an instance."""
    classes: int = Field(2, ge=2)
    """The number of classes, for a model that is built from it or has one output under mse."""
    loss: str = "cross-entropy"
    """The clients' loss: cross-entropy, bce, mse or ordinal."""
    sends: Literal["weights", "gradient"] = "weights"
    """Whether replies hold trained weights, or the mean gradient of the steps."""
    local_optimizer: Literal["sgd", "adam"] = "sgd"
    """The clients' optimiser."""
    local_epochs: int = Field(1, ge=1)
    """A client's passes over its rows each round."""
    batch_size: int | None = Field(None, ge=1)
    """Rows per local step. Default: all the client's rows."""
    shuffle: bool = False
    """Clients take their rows in a new order each epoch."""
    learning_rate: float = Field(0.01, gt=0)
    """The clients' learning rate in the first round."""
    lr_decay: float = Field(1.0, gt=0, le=1)
    """The factor on the learning rate after each round."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """The clients' SGD momentum."""
    weight_decay: float = Field(0.0, ge=0)
    """The clients' weight decay."""
    client_rows: int | None = Field(None, ge=1)
    """The rows that each client trained on. Default: the sample count in its reply."""

    clip_norm: float | None = Field(None, gt=0)
    """The norm to which DP-SGD clipped each row's gradient. Default: none."""
    noise_multiplier: float = Field(0.0, ge=0)
    """DP-SGD's noise, in units of clip-norm."""
    noise: float = Field(0.0, ge=0)
    """The deviation of Gaussian noise on each entry that a client sent."""
    top_k: float | None = Field(None, gt=0, le=1)
    """The share of its entries, the largest, that a client sent. Default: all."""
    quantize_bits: int | None = Field(None, ge=1)
    """The bits to which a client rounded its update. Default: no rounding."""

    rounds: Numbers | None = None
    """The rounds to attack, as in 1,5-7. Default: all."""
    clients: Numbers | None = None
    """The clients or node ids to attack. Default: all."""
    limit: int = Field(10, ge=1)
    """The most updates to attack, the earliest first."""
    method: str = "auto"
    """The attack: auto, exact, matching, tableak, inverting-gradients or dlg."""
    effort: float = Field(1.0, gt=0)
    """Scales the attack's steps, and with them its time."""
    seed: int = Field(0, ge=0)
    """Fixes the attack's random starts."""
    device: str = "auto"
    """cpu, cuda or cuda:N. Default: a GPU if there is one."""
    out: Path | None = None
    """The output folder, which must not hold anything yet. Default: a new one under runs/."""
