"""A simulated site: one round of its real local training, protection included."""

import torch
from torch import Tensor

from fedthorn.leakage.dense import DenseStack
from fedthorn.leakage.inference.gradients import Candidates
from fedthorn.training.functional.model import FunctionalModel, Weights, flattened
from fedthorn.training.functional.simulation import LocalStep, observe
from fedthorn.training.functional.training import Training
from fedthorn.training.privacy.distortions import add_noise, distort


class Site:
    """Rows that one client holds, or that `training.clients` share whose sum the server sees.

    Each round a client draws `round_rows` of its rows and passes over them in one order, or takes
    them all and shuffles them for each epoch. Under DP-SGD every step samples rows on its own.

    Attributes:
        norms: The length of each update before any noise was added to it.
    """

    def __init__(
        self,
        network: FunctionalModel,
        stack: DenseStack | None,
        rows: Candidates,
        training: Training,
        round_rows: int,
        seed: int,
    ) -> None:
        self.network, self.rows, self.training = network, rows, training
        self.differentiate = (stack or network).gradient
        self.round_rows = round_rows
        self.steps = training.steps(round_rows * training.clients)
        self.generator = torch.Generator().manual_seed(seed)
        self.norms: list[float] = []
        self._shares = torch.arange(len(rows.inputs)).tensor_split(training.clients)
        self._least_batch = network.least_batch

    def update(self, weights: Tensor) -> Tensor:
        """What the server sees after a round that starts from `weights`.

        Both are one vector, which takes a few operations for each step and not for each layer.
        """
        clients = [self._steps(own) for own in self._shares]
        return observe([weights], clients, self._gradient, self.training, self._send)[0]

    def _steps(self, own: Tensor) -> list[LocalStep]:
        training, drawn, steps = self.training, self._shuffled(own)[: self.round_rows], []
        for epoch in range(training.epochs):
            batches = (self._shuffled(drawn) if training.shuffle else drawn).split(
                training.batch_size
            )
            if training.noise_multiplier:
                draws = (torch.rand(len(own), generator=self.generator) for _ in batches)
                batches = tuple(own[draw * len(own) < training.batch_size] for draw in draws)
            steps += [LocalStep(epoch, batch) for batch in batches]
        return steps

    def _gradient(self, weights: Weights, step: LocalStep) -> Weights:
        training = self.training
        if len(step.rows) < self._least_batch:
            mean = torch.zeros_like(weights[0])
        else:
            mean = flattened(
                self.differentiate(self.network.layers(weights[0]), *self.rows.take(step.rows))
            )
        if not (training.noise_multiplier and training.clip_norm):
            return [mean]
        spread = training.noise_multiplier * training.clip_norm / training.batch_size
        return add_noise([mean * (len(step.rows) / training.batch_size)], spread, self.generator)

    def _send(self, update: Weights) -> Weights:
        self.norms.append(float(update[0].norm()))
        if not (self.training.noise or self.training.lossy):
            return update
        return [flattened(distort(self.network.layers(update[0]), self.training, self.generator))]

    def _shuffled(self, rows: Tensor) -> Tensor:
        return rows[torch.randperm(len(rows), generator=self.generator)]
