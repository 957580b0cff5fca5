"""A model as a pure function of its weights: its outputs, and its gradient on a batch."""

import copy
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.func import functional_call, grad, replace_all_batch_norm_modules_, vmap
from torch.nn.modules.batchnorm import _BatchNorm

from fedthorn.errors import FedthornError, require
from fedthorn.training.functional.losses import LOSSES
from fedthorn.training.functional.training import Training

Weights = list[Tensor]

#: Rows' separate gradients are held about this many entries at a time.
ROW_GRADIENT_ENTRIES = 2**22


class FunctionalModel:
    """A private copy of a model, as a pure function of its trainable weights."""

    def __init__(self, model: nn.Module, training: Training, width: int) -> None:
        self.model = copy.deepcopy(model)
        for module in self.model.modules():
            if module.training and not any(module.children()):
                # Training never reads running statistics, and updating them is a side effect.
                replace_all_batch_norm_modules_(module)
        trainable = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        if not trainable:
            raise FedthornError("The model has no trainable parameter, so it sends no update.")
        self.model.requires_grad_(False)
        self.names = list(trainable)
        self.weights: Weights = list(trainable.values())
        self.clip_norm = training.clip_norm
        self.loss = LOSSES[training.loss]
        try:
            with torch.random.fork_rng(devices=[]):
                outputs = self.outputs(self.weights, self.weights[0].new_zeros(2, width))
        except (RuntimeError, IndexError) as error:
            raise FedthornError(
                f"The model does not take rows of {width} inputs ({str(error).splitlines()[0]}): "
                "use the encoder that it was trained with."
            ) from error
        #: One target vector per class, or the two ends of a numeric label.
        self.targets = self.loss.targets(outputs.shape[1], training.classes).to(outputs)
        self.regression = training.label_range is not None
        if self.regression:
            require(outputs.shape[1] == 1, "a numeric label needs a model with one output")
            self.targets = outputs.new_tensor(training.label_range)[:, None]

    @property
    def least_batch(self) -> int:
        """Batch normalisation cannot train on one row."""
        return 1 + any(isinstance(module, _BatchNorm) for module in self.model.modules())

    def layers(self, vector: Tensor) -> Weights:
        """Return views of a flattened update or model, in the shapes of the weights."""
        parts = vector.split_with_sizes([weight.numel() for weight in self.weights])
        return [part.view_as(weight) for part, weight in zip(parts, self.weights, strict=True)]

    def outputs(self, weights: Weights, inputs: Tensor) -> Tensor:
        if weights is self.weights:
            return self.model(inputs).reshape(len(inputs), -1)
        named = dict(zip(self.names, weights, strict=True))
        return functional_call(self.model, named, (inputs,)).reshape(len(inputs), -1)

    def mean_loss(self, weights: Weights, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss.per_row(self.outputs(weights, inputs), targets).mean()

    def row_gradients(
        self, weights: Weights, inputs: Tensor, targets: Tensor
    ) -> Iterator[tuple[Weights, Tensor]]:
        """Yield, a few rows at a time, their stacked gradients and their factors under clipping."""
        each = vmap(grad(self.mean_loss), in_dims=(None, 0, 0), randomness="different")
        size = max(1, ROW_GRADIENT_ENTRIES // sum(part.numel() for part in weights))
        for rows, wanted in zip(inputs.split(size), targets.split(size), strict=True):
            gradients = each(list(weights), rows[:, None], wanted[:, None])
            squares = torch.stack([part.flatten(1).square().sum(1) for part in gradients]).sum(0)
            yield gradients, self.clipping(squares)

    def clipping(self, squares: Tensor) -> Tensor:
        """Return min(1, C / length) for gradients of these squared lengths."""
        if self.clip_norm is None:
            return torch.ones_like(squares)
        return self.clip_norm * squares.clamp_min(self.clip_norm**2).rsqrt()

    def gradient(self, weights: Weights, inputs: Tensor, targets: Tensor) -> Weights:
        """Return the batch's mean gradient."""
        if self.clip_norm is None:
            return list(grad(self.mean_loss)(list(weights), inputs, targets))
        mean = [part.new_zeros(()) for part in weights]
        for gradients, factors in self.row_gradients(weights, inputs, targets):
            pairs = zip(mean, gradients, strict=True)
            mean = [sum_ + torch.tensordot(factors / len(inputs), part, 1) for sum_, part in pairs]
        return mean

    def converted(self, dtype: torch.dtype) -> Self:
        """Return a copy that computes in ``dtype``."""
        other = copy.deepcopy(self)
        other.model.to(dtype)
        other.targets = other.targets.to(dtype)
        return other

    def targets_of(self, labels: Tensor) -> Tensor:
        """Return each label's target vector."""
        return labels[:, None].to(self.targets) if self.regression else self.targets[labels]

    def classes(self, labels: ArrayLike | Tensor, rows: int) -> Tensor:
        """Return ``labels`` as class numbers that fit the model's outputs, or as its numbers."""
        values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels).reshape(-1)
        if self.regression:
            require(len(values) == rows, f"give one label for each of the {rows} rows")
            return self.targets.new_tensor(values)
        count = len(self.targets)
        if len(values) != rows or not np.isin(values, np.arange(count)).all():
            raise FedthornError(
                f"The labels do not fit: give one for each of the {rows} rows, as class numbers "
                f"from 0 to {count - 1}."
            )
        return torch.from_numpy(values.astype(np.int64)).to(self.targets.device)


def flattened(parts: Iterable[Tensor]) -> Tensor:
    """Join tensors into one vector."""
    return torch.cat([part.flatten() for part in parts])
