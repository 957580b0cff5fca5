"""How a client trains: the one description that runs, audits and attacks all take."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Self, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from fedthorn.errors import FedthornError
from fedthorn.settings import training as setting
from fedthorn.settings.options import explain

ALL_ROWS = 1_000_000
"""A batch size that holds any client's rows."""
ADAM_RATE = 0.001
ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class Recipe:
    """A client's local training. `fedthorn.settings.training` says what each field means."""

    local_epochs: setting.LocalEpochs = 1
    batch_size: setting.BatchSize = 32
    learning_rate: setting.LearningRate = 0.05
    momentum: setting.Momentum = 0.9
    weight_decay: setting.WeightDecay = 1e-5
    lr_decay: setting.LearningRateDecay = 0.97
    max_grad_norm: setting.MaxGradNorm = 10.0
    local_optimizer: setting.LocalOptimizer = "sgd"
    loss: setting.LossName = "cross-entropy"
    shuffle: setting.Shuffle = True

    def __post_init__(self) -> None:
        for name, validator in self._validators().items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, validator.validate_python(value))
            except ValidationError as error:
                raise FedthornError(explain(name, error.errors()[0])) from None

    def with_settings(self, settings: object, **changes: Any) -> Self:
        """A copy with every field that `settings` sets under the same name, and then `changes`."""
        found = {field.name: getattr(settings, field.name, None) for field in fields(self)}
        return replace(self, **{k: v for k, v in found.items() if v is not None} | changes)

    def in_round(self, round: int) -> Self:
        """A copy whose rate is learning_rate · lr_decay^(round − 1)."""
        rate = self.learning_rate * self.lr_decay ** (round - 1)
        return replace(self, learning_rate=max(rate, sys.float_info.min))

    @property
    def step_rule(self) -> Hashable:
        """What shapes a step, apart from its learning rate."""
        descent = self.local_optimizer, self.momentum, self.weight_decay
        return self.batch_size, self.loss, self.max_grad_norm, descent

    @classmethod
    @cache
    def _validators(cls) -> dict[str, TypeAdapter[Any]]:
        finite = ConfigDict(allow_inf_nan=False)
        kinds = get_type_hints(cls, include_extras=True)
        return {name: TypeAdapter(kind, config=finite) for name, kind in kinds.items()}
