"""A client's local training, written once: the audit runs it and the attacks differentiate it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fedthorn.core.seeds import torch_seeded
from fedthorn.errors import FedthornError
from fedthorn.training.functional.model import FunctionalModel, Weights
from fedthorn.training.functional.training import Training
from fedthorn.training.privacy.distortions import add_noise, distort
from fedthorn.training.recipe import ADAM_BETAS, ADAM_EPSILON

SMOOTHING = 0.1


@dataclass(frozen=True)
class LocalStep:
    """One optimiser step: its epoch and the indices of its rows."""

    epoch: int
    rows: Tensor


StepGradient = Callable[[Weights, LocalStep], Weights]


def client_update(
    model: nn.Module,
    inputs: Tensor,
    labels: ArrayLike | Tensor,
    training: Training | None = None,
    *,
    seed: int = 0,
) -> dict[str, Tensor]:
    """Return what an observer sees after ``training`` on these rows. ``model`` is not changed.

    ``seed`` fixes shuffling, dropout and noise, so this is for simulations only: noise from a
    known seed protects nothing.
    """
    training = training or Training()
    network = FunctionalModel(model, training, inputs.shape[1])
    inputs = inputs.to(network.targets)
    targets = network.targets_of(network.classes(labels, len(inputs)))
    generator = torch.Generator().manual_seed(seed)

    def gradient(weights: Weights, step: LocalStep) -> Weights:
        mean = network.gradient(weights, inputs[step.rows], targets[step.rows])
        if not (training.noise_multiplier and training.clip_norm):
            return mean
        spread = training.noise_multiplier * training.clip_norm / len(step.rows)
        return add_noise(mean, spread, generator)

    steps = schedule(training, len(inputs), generator if training.shuffle else None)
    with torch_seeded(seed, inputs.device):
        update = observe(
            network.weights, steps, gradient, training, lambda u: distort(u, training, generator)
        )
    return dict(zip(network.names, update, strict=True))


def schedule(
    training: Training, rows: int, shuffler: torch.Generator | None = None
) -> list[list[LocalStep]]:
    """Return each client's steps."""
    if rows < training.clients:
        raise FedthornError(
            f"{rows} rows cannot be split among {training.clients} clients: "
            "count the rows of all clients together."
        )
    clients = []
    for own in torch.arange(rows).tensor_split(training.clients):
        steps = []
        for epoch in range(training.local_epochs):
            order = own if shuffler is None else own[torch.randperm(len(own), generator=shuffler)]
            steps += [LocalStep(epoch, batch) for batch in order.split(training.batch_size)]
        clients.append(steps)
    return clients


def observe(
    start: Weights,
    clients: Sequence[Sequence[LocalStep]],
    gradient: StepGradient,
    training: Training,
    before_sending: Callable[[Weights], Weights] = list,
    smooth: bool = False,
) -> Weights:
    """Train every client and combine their updates as the observer sees them.

    Adam's first steps are nearly signs, with no useful derivative; ``smooth`` rounds them off.
    """
    ring = training.topology == "ring"
    total = before_sending(_train(start, clients[0], gradient, training, smooth))
    for steps in clients[1:]:
        weights = _add(start, total) if ring else start
        total = _add(total, before_sending(_train(weights, steps, gradient, training, smooth)))
    return total if ring or len(clients) == 1 else [part / len(clients) for part in total]


def _train(
    start: Weights,
    steps: Sequence[LocalStep],
    gradient: StepGradient,
    training: Training,
    smooth: bool,
) -> Weights:
    if training.sends == "gradient" and len(steps) == 1:
        return gradient(start, steps[0])
    optimizers = [
        _Adam(smooth) if training.local_optimizer == "adam" else _Sgd(training.momentum)
        for _ in start
    ]
    weights = start
    total = [part.new_zeros(()) for part in start]
    for step in steps:
        gradients = gradient(weights, step)
        if training.sends == "gradient":
            total = _add(total, gradients, 1 / len(steps))
        if training.weight_decay:
            gradients = _add(gradients, weights, training.weight_decay)
        moves = [each.direction(part) for each, part in zip(optimizers, gradients, strict=True)]
        weights = _add(weights, moves, -training.learning_rate)
    return total if training.sends == "gradient" else _add(weights, start, -1)


def _add(left: Weights, right: Weights, scale: float = 1) -> Weights:
    return [a.add(b, alpha=scale) for a, b in zip(left, right, strict=True)]


class _Sgd:
    def __init__(self, momentum: float) -> None:
        self.momentum = momentum
        self.velocity: Tensor | float = 0.0

    def direction(self, gradient: Tensor) -> Tensor:
        if not self.momentum:
            return gradient
        self.velocity = gradient + self.momentum * self.velocity
        return self.velocity


class _Adam:
    def __init__(self, smooth: bool) -> None:
        self.smooth = smooth
        self.steps = 0
        self.mean: Tensor | float = 0.0
        self.square: Tensor | float = 0.0

    def direction(self, gradient: Tensor) -> Tensor:
        fast, slow = ADAM_BETAS
        self.steps += 1
        self.mean = (1 - fast) * gradient + fast * self.mean
        self.square = (1 - slow) * gradient.square() + slow * self.square
        square = self.square / (1 - slow**self.steps)
        if self.smooth:
            square = square + (SMOOTHING * square.detach().mean().sqrt() + ADAM_EPSILON) ** 2
        return self.mean / (1 - fast**self.steps) / (square.sqrt() + ADAM_EPSILON)
