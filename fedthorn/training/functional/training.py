"""How a client turned its rows into an update. The attacker is assumed to know all of it."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

from pydantic import PositiveInt

from fedthorn.catalog.registry import suggest
from fedthorn.errors import FedthornError, require
from fedthorn.settings import training as setting
from fedthorn.training.recipe import ALL_ROWS, Recipe

SHORT_NAMES = {"epochs": "local_epochs", "lr": "learning_rate", "optimizer": "local_optimizer"}


@dataclass(frozen=True, init=False)
class Training(Recipe):
    """A recipe, and what an observer sees of it. The default is FedSGD: one gradient of all rows.

    `epochs`, `lr` and `optimizer` are short for `local_epochs`, `learning_rate` and
    `local_optimizer`. A `batch_size` of None holds all the client's rows.
    """

    batch_size: setting.BatchSize = ALL_ROWS
    learning_rate: setting.LearningRate = 0.01
    momentum: setting.Momentum = 0.0
    weight_decay: setting.WeightDecay = 0.0
    lr_decay: setting.LearningRateDecay = 1.0
    max_grad_norm: setting.MaxGradNorm = 0.0
    shuffle: setting.Shuffle = False

    sends: setting.Sends = "gradient"
    classes: setting.Classes = 2
    label_range: tuple[float, float] | None = None
    """The ends of a label that is a number, not a class. It needs `mse` and one output."""
    clients: PositiveInt = 1
    """The rows are split evenly among this many clients."""
    topology: Literal["parallel", "ring"] = "parallel"
    """Parallel clients start from the same weights and only the mean of their updates is seen, as
    under secure aggregation. In a ring each starts from the last one's, and the total is seen."""
    clip_norm: setting.ClipNorm | None = None
    noise_multiplier: setting.NoiseMultiplier = 0.0
    noise: setting.Noise = 0.0
    top_k: setting.TopK | None = None
    quantize_bits: setting.QuantizeBits | None = None

    def __init__(self, **given: Any) -> None:
        given |= {name: given.pop(short) for short, name in SHORT_NAMES.items() if short in given}
        if given.get("batch_size") is None:
            given["batch_size"] = ALL_ROWS
        known = [field.name for field in fields(self)]
        for name, value in given.items():
            if name not in known:
                raise FedthornError(f"unknown training setting {name!r}; {suggest(name, known)}")
            object.__setattr__(self, name, value)
        self.__post_init__()
        require(self.clip_norm or not self.noise_multiplier, "noise_multiplier needs clip_norm")
        require(self.topology != "ring" or self.sends == "weights", "a ring topology sends weights")
        require(not self.label_range or self.loss == "mse", "a numeric label needs the mse loss")
        require(not self.max_grad_norm, "the attacks do not model max_grad_norm: leave it at 0")

    @property
    def epochs(self) -> int:
        return self.local_epochs

    @property
    def lr(self) -> float:
        return self.learning_rate

    @property
    def optimizer(self) -> str:
        return self.local_optimizer

    def steps(self, rows: int) -> int:
        """Return how many steps the client with the most of these ``rows`` takes."""
        return self.local_epochs * math.ceil(math.ceil(rows / self.clients) / self.batch_size)

    @property
    def lossy(self) -> bool:
        """Whether entries are dropped or rounded before sending."""
        return self.top_k is not None or self.quantize_bits is not None

    @property
    def distorted(self) -> bool:
        """Whether noise, sparsification or quantisation hides the exact update."""
        return bool(self.noise or self.noise_multiplier or self.lossy)
