"""Training losses, written so that a label can be a mixture of classes while it is unknown."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional


class Loss(ABC):
    """A loss per row, between a network's outputs and a target vector that stands for a class."""

    def targets(self, outputs: int, classes: int) -> Tensor:
        """Return each class's target. ``classes`` matters only where ``outputs`` cannot tell."""
        return torch.eye(outputs) if outputs > 1 else torch.tensor([[0.0], [1.0]])

    @abstractmethod
    def per_row(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each row; the last dimension is reduced."""

    @abstractmethod
    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the derivative of ``per_row`` with respect to ``outputs``."""


class CrossEntropy(Loss):
    """Softmax cross-entropy on logits or log-probabilities; with one logit, the logistic loss."""

    def per_row(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if outputs.shape[-1] == 1:
            return (functional.softplus(outputs) - targets * outputs).sum(-1)
        return -(targets * outputs.log_softmax(-1)).sum(-1)

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.sigmoid() if outputs.shape[-1] == 1 else outputs.softmax(-1)) - targets


class BinaryCrossEntropy(Loss):
    """``nn.BCELoss``, for a network that ends in a sigmoid."""

    EDGE = 1e-7

    def per_row(self, outputs: Tensor, targets: Tensor) -> Tensor:
        chance = outputs.clamp(self.EDGE, 1 - self.EDGE)
        return -(targets * chance.log() + (1 - targets) * (-chance).log1p()).mean(-1)

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        chance = outputs.clamp(self.EDGE, 1 - self.EDGE)
        return (chance - targets) / (chance * (1 - chance) * outputs.shape[-1])


class MeanSquaredError(Loss):
    """Squared error against the one-hot label or, with one output, against the class's number."""

    def targets(self, outputs: int, classes: int) -> Tensor:
        return torch.eye(outputs) if outputs > 1 else torch.arange(float(classes))[:, None]

    def per_row(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().mean(-1)

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets) * (2 / outputs.shape[-1])


class OrdinalLoss(Loss):
    """K - 1 logits for K ordered classes; logit k answers "is the class above k?"."""

    def targets(self, outputs: int, classes: int) -> Tensor:
        return torch.ones(outputs + 1, outputs).tril(-1)

    def per_row(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (functional.softplus(outputs) - targets * outputs).mean(-1)

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.sigmoid() - targets) / outputs.shape[-1]


LOSSES: dict[str, Loss] = {
    "cross-entropy": CrossEntropy(),
    "bce": BinaryCrossEntropy(),
    "mse": MeanSquaredError(),
    "ordinal": OrdinalLoss(),
}
