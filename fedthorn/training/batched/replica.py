"""A copy of any network that can train on one CPU thread while other copies train on others."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fedthorn.training.batched.operators import for_one, thin
from fedthorn.training.plain import PlainTrainer


class Replica(PlainTrainer):
    """Has its own random generator, and may keep thin convolutions channels last."""

    def __init__(self, like: PlainTrainer, channels_last: bool) -> None:
        network = copy.deepcopy(like.network)
        for weight in network.parameters():
            if channels_last and thin(weight):
                weight.data = weight.data.to(memory_format=torch.channels_last)
        super().__init__(network, like.device, like.precision)
        self.channels_last = channels_last
        self._generator = torch.Generator()
        self._operators = for_one(self._generator)

    def _forward(self, x: Tensor) -> Tensor:
        if self.channels_last and x.ndim == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        with self._operators:
            return super()._forward(x)

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        self._generator.manual_seed(seed)
        yield
