"""A copy of any network that can train on one CPU thread while other copies train on others."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fedthorn.training.batched.operators import for_one
from fedthorn.training.plain import PlainTrainer


class Replica(PlainTrainer):
    """Has its own random generator, and keeps images channels last, as oneDNN computes them."""

    def __init__(self, like: PlainTrainer) -> None:
        network = copy.deepcopy(like.network)
        for weight in network.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)
        super().__init__(network, like.device, like.precision)
        self._generator = torch.Generator()
        self._operators = for_one(self._generator)

    def _forward(self, x: Tensor) -> Tensor:
        with self._operators:
            return super()._forward(x)

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        self._generator.manual_seed(seed)
        yield
