"""Everything that an attack may use, gathered and checked once. The true rows are not here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.func import vmap

from fedthorn.errors import FedthornError
from fedthorn.leakage.dense import DenseCall, DenseStack, row_wise, trace
from fedthorn.leakage.space import RowSpace
from fedthorn.tables.encoder import TableEncoder
from fedthorn.training.functional.model import FunctionalModel, Weights
from fedthorn.training.functional.simulation import LocalStep, observe, schedule
from fedthorn.training.functional.training import Training
from fedthorn.training.privacy.distortions import quantization_step

PROBE_ROWS = 64
#: The typical relative error of a number stored in float32.
ROUNDING = torch.finfo(torch.float32).eps / 3


@dataclass(frozen=True)
class Guess:
    """An attack's answer: encoded rows, their classes, a confidence per cell, and proofs.

    ``unexplained`` is the share of the update's energy that the attack's best fit could not
    account for, or None if the attack cannot tell.
    """

    rows: Tensor
    labels: Tensor
    confidence: Tensor
    certified: Tensor
    method: str
    unexplained: float | None = 0.0

    @classmethod
    def unproved(
        cls,
        rows: Tensor,
        labels: Tensor,
        confidence: Tensor,
        method: str,
        unexplained: float | None,
    ) -> "Guess":
        certified = torch.zeros_like(labels, dtype=torch.bool)
        return cls(rows, labels, confidence, certified, method, unexplained)

    def joined(self, rest: "Guess") -> "Guess":
        return Guess(
            rows=torch.cat([self.rows, rest.rows]),
            labels=torch.cat([self.labels, rest.labels]),
            confidence=torch.cat([self.confidence, rest.confidence]),
            certified=torch.cat([self.certified, rest.certified]),
            method="+".join(dict.fromkeys([self.method, rest.method])),
            unexplained=0.0 if len(self.rows) else rest.unexplained,
        )


@dataclass(frozen=True)
class Problem:
    """One update to attack. ``labels`` are the rows' classes in order, if the attacker has them."""

    network: FunctionalModel
    update: Weights
    encoder: TableEncoder
    space: RowSpace
    rows: int
    training: Training
    labels: Tensor | None
    effort: float
    #: Whether a model that is a plain dense stack may be run as one.
    shortcuts: bool = True

    def budget(self, default: int) -> int:
        """Scale a number of steps or starts by the effort asked for."""
        return max(1, round(default * self.effort))

    @cached_property
    def stack(self) -> DenseStack | None:
        return DenseStack.find(self.network, self.probe) if self.shortcuts else None

    @cached_property
    def dense_calls(self) -> list[DenseCall]:
        """The dense layers that train and run once, on a matrix of rows, with sample values."""
        return row_wise(trace(self.network, self.probe)[0], PROBE_ROWS)

    @cached_property
    def probe(self) -> Tensor:
        return self.space.sample(PROBE_ROWS)

    @cached_property
    def clients(self) -> list[list[LocalStep]]:
        return schedule(self.training, self.rows)

    @cached_property
    def steps(self) -> list[LocalStep]:
        return [step for client in self.clients for step in client]

    @property
    def linear(self) -> bool:
        """Whether the update is a weighted sum of the steps' gradients. Adam's weights are not."""
        return self.training.sends == "gradient" or self.training.local_optimizer == "sgd"

    @property
    def one_point(self) -> bool:
        """Whether the update is from the mean gradient of all rows at the global weights."""
        relay = self.training.topology == "ring" and self.training.clients > 1
        even = self.rows % self.training.clients == 0
        return self.training.steps(self.rows) == 1 and even and not relay

    @cached_property
    def coefficients(self) -> tuple[float, Tensor]:
        """Return ``a`` and ``b`` in: update = a * weights + sum_t b[t] * gradient_t.

        SGD is linear, so training on unit vectors reads them off, whatever the momentum, decay
        and topology. For Adam they are SGD's, which gives the right sign only.
        """
        size = len(self.steps) + 1
        slots = iter(range(1, size))

        def unit(slot: int) -> Weights:
            return [(torch.arange(size) == slot).double()]

        training = replace(self.training, local_optimizer="sgd")
        (found,) = observe(unit(0), self.clients, lambda *_: unit(next(slots)), training)
        return float(found[0]), found[1:]

    @cached_property
    def gradient(self) -> Weights:
        """The update as a weighted mean of gradients, in float64."""
        return self.as_gradient([part.double() for part in self.update])

    def as_gradient(self, update: Weights) -> Weights:
        """Take weight decay and the learning rate out of an update."""
        decay, steps = self.coefficients
        pairs = zip(update, self.network.weights, strict=True)
        return [part.sub(weight, alpha=decay) / float(steps.sum()) for part, weight in pairs]

    def weights_at(self, progress: float) -> Weights:
        """Estimate the client's weights ``progress`` of the way through, along a straight line."""
        training = self.training
        if self.one_point or (training.sends == "gradient" and training.local_optimizer == "adam"):
            return self.network.weights
        if training.sends == "gradient":
            progress *= (
                -training.learning_rate * training.steps(self.rows) / (1 - training.momentum)
            )
        pairs = zip(self.network.weights, self.update, strict=True)
        return [weight + progress * part for weight, part in pairs]

    @cached_property
    def noise(self) -> list[float]:
        """For each tensor of ``gradient``, the deviation of an entry's noise and rounding."""
        training, (_, steps) = self.training, self.coefficients
        total = abs(float(steps.sum()))
        sent = training.clients if training.topology == "ring" else 1 / training.clients
        added = sent * (training.noise / total) ** 2
        sizes = torch.tensor([len(step.rows) for step in self.steps])
        private = training.noise_multiplier * (training.clip_norm or 0) / total
        added += private**2 * float((steps / sizes).square().sum())
        deviations = []
        for weight, part in zip(self.network.weights, self.update, strict=True):
            rounding = ROUNDING * _size(part)
            if training.sends == "weights":
                rounding += ROUNDING * _size(weight) * math.sqrt(len(steps))
            gap = quantization_step(part, training.quantize_bits) if training.quantize_bits else 0
            deviations.append(math.sqrt(added + (rounding**2 + sent * gap**2 / 12) / total**2))
        return deviations

    def replay(self, rows: Tensor, targets: Tensor, smooth: bool = True) -> Weights:
        """Return the undistorted update that these rows would give, differentiably.

        ``rows`` is ``(copies, rows, width)``, with one copy or one for each epoch, and ``targets``
        is ``(rows, outputs)``. Both may have a leading dimension of independent guesses.
        ``smooth`` is as in ``observe``.
        """
        if rows.ndim == 4 and self.stack is None:
            return list(vmap(self.replay)(rows, targets, smooth=smooth))
        differentiate = (self.stack or self.network).gradient
        copies = rows.unbind(-3)

        def gradient(weights: Weights, step: LocalStep) -> Weights:
            part = slice(int(step.rows[0]), int(step.rows[-1]) + 1)
            inputs = copies[step.epoch % len(copies)][..., part, :]
            return differentiate(weights, inputs, targets[..., part, :])

        return observe(self.network.weights, self.clients, gradient, self.training, smooth=smooth)


def _size(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def read_update(
    model: nn.Module, network: FunctionalModel, update: Mapping[str, Tensor]
) -> Weights:
    """Return the update in the network's order, refusing one that belongs to another model."""
    if not isinstance(update, Mapping):
        raise FedthornError(
            f"The update is a {type(update).__name__}: pass a dict from parameter name to tensor."
        )
    missing = [name for name in network.names if update.get(name) is None]
    unknown = [name for name in update if name not in model.state_dict()]
    if missing or unknown:
        raise FedthornError(
            f"The update does not belong to this model: it lacks {missing[:3]} and has the "
            f"unknown names {unknown[:3]}. Pass the model that the client trained."
        )
    parts = [torch.as_tensor(update[name]).detach() for name in network.names]
    for name, part, weight in zip(network.names, parts, network.weights, strict=True):
        if part.shape != weight.shape:
            raise FedthornError(
                f"The update does not belong to this model: {name} has shape {tuple(part.shape)}, "
                f"not {tuple(weight.shape)}. Pass the model that the client trained."
            )
    return [part.to(network.targets) for part in parts]
