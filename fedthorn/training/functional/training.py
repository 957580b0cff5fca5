"""How a client turned its rows into an update. The attacker is assumed to know all of it."""

import math
from dataclasses import dataclass
from typing import Literal

from fedthorn.errors import FedthornError
from fedthorn.training.functional.losses import LOSSES

CHOICES = {
    "sends": ("gradient", "weights"),
    "optimizer": ("sgd", "adam"),
    "topology": ("parallel", "ring"),
    "loss": LOSSES,
}
LEAST_WHOLE = {"batch_size": 1, "epochs": 1, "classes": 2, "clients": 1, "quantize_bits": 1}


@dataclass(frozen=True, kw_only=True)
class Training:
    """A client's local training. The default is FedSGD: one gradient over all its rows.

    Attributes:
        sends: ``gradient`` is the mean of the steps' gradients; ``weights`` is the weights after
            training minus those before, as in FedAvg.
        batch_size: Rows per step, or None for all the client's rows.
        shuffle: Whether each epoch takes the rows in a new order, unknown to the attacker.
        optimizer: ``sgd`` or ``adam``, as in ``torch.optim`` and with fresh state.
        loss: A name in ``LOSSES``.
        classes: How many classes there are. Read only for ``mse`` with a single output.
        clients: The rows are split evenly among this many clients.
        topology: ``parallel`` clients start from the same weights and only the mean of their
            updates is seen, as under secure aggregation. In a ``ring`` each starts from the last
            one's weights and the total change is seen.
        clip_norm: Each row's gradient is clipped to this length, as in DP-SGD.
        noise_multiplier: DP-SGD's noise on each step's summed gradient, in units of ``clip_norm``.
        noise: Standard deviation of Gaussian noise on every entry that a client sends.
        top_k: A client sends only this share of its entries, the largest.
        quantize_bits: A client rounds each tensor to this many bits.
    """

    sends: Literal["gradient", "weights"] = "gradient"
    batch_size: int | None = None
    epochs: int = 1
    shuffle: bool = False
    optimizer: Literal["sgd", "adam"] = "sgd"
    lr: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    loss: str = "cross-entropy"
    classes: int = 2
    clients: int = 1
    topology: Literal["parallel", "ring"] = "parallel"
    clip_norm: float | None = None
    noise_multiplier: float = 0.0
    noise: float = 0.0
    top_k: float | None = None
    quantize_bits: int | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        for name, least in LEAST_WHOLE.items():
            value = getattr(self, name)
            valid = value is None or (value >= least and value % 1 == 0)
            self._require(name, valid, f"a whole number from {least}")
        for name in ("weight_decay", "noise_multiplier", "noise"):
            self._require(name, 0 <= getattr(self, name) < math.inf, "zero or more")
        for name in ("lr", "clip_norm"):
            value = getattr(self, name)
            self._require(name, value is None or 0 < value < math.inf, "above zero")
        self._require("momentum", 0 <= self.momentum < 1, "at least 0 and below 1")
        self._require("top_k", self.top_k is None or 0 < self.top_k <= 1, "a share in (0, 1]")
        if self.noise_multiplier:
            self._require("clip_norm", self.clip_norm is not None, "set with noise_multiplier")
        if self.topology == "ring":
            self._require("sends", self.sends == "weights", "'weights' in a ring")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            value = getattr(self, name)
            raise FedthornError(f"Training setting {name} is {value!r}: it must be {expected}.")

    def steps(self, rows: int) -> int:
        """Return how many steps the client with the most of these ``rows`` takes."""
        own = math.ceil(rows / self.clients)
        return self.epochs * math.ceil(own / (self.batch_size or own))

    @property
    def lossy(self) -> bool:
        """Whether entries are dropped or rounded before sending."""
        return self.top_k is not None or self.quantize_bits is not None

    @property
    def distorted(self) -> bool:
        """Whether noise, sparsification or quantisation hides the exact update."""
        return bool(self.noise or self.noise_multiplier or self.lossy)
