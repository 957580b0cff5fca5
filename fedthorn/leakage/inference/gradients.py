"""Each row's gradient in a dense layer, kept as its two factors: δ aᵀ is never built."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedthorn.leakage.dense import DenseCall, row_wise, trace
from fedthorn.training.functional.model import FunctionalModel, Weights


class Candidates(NamedTuple):
    """Rows as a network takes them, each with the target that its label gives."""

    inputs: Tensor
    targets: Tensor

    def take(self, chosen: Tensor | slice) -> "Candidates":
        return Candidates(self.inputs[chosen], self.targets[chosen])


@dataclass(frozen=True)
class Factors:
    """A layer's `inputs` a, with a 1 for its bias, and the `errors` δ at its outputs, by row."""

    layer: DenseCall
    inputs: Tensor
    errors: Tensor

    def squares(self) -> Tensor:
        """‖δ aᵀ‖² for each row."""
        return self.inputs.square().sum(1) * self.errors.square().sum(1)


def factors(network: FunctionalModel, weights: Weights, rows: Candidates) -> list[Factors]:
    """The rows' gradients at `weights`, clipped as DP-SGD would, in each dense layer."""
    with torch.enable_grad():
        tracked = [weight.detach().requires_grad_() for weight in weights]
        calls, outputs = trace(network, rows.inputs, tracked)
        layers = row_wise(calls, len(outputs))
        if not layers:
            return []
        loss = network.loss.per_row(outputs, rows.targets).sum()
        errors = torch.autograd.grad(loss, [c.outputs for c in layers], materialize_grads=True)
    found = [
        Factors(layer, layer.features(layer.inputs.detach()), error)
        for layer, error in zip(layers, errors, strict=True)
    ]
    if network.clip_norm is None:
        return found
    scale = network.clipping(torch.stack([each.squares() for each in found]).sum(0))[:, None]
    return [Factors(each.layer, each.inputs, each.errors * scale) for each in found]


def mean_factors(
    network: FunctionalModel, path: Sequence[Weights], rows: Candidates, layers: int
) -> list[Factors]:
    """The first layers' factors, averaged along a path on which units switch on and off."""
    means = factors(network, path[0], rows)[:layers]
    for count, weights in enumerate(path[1:], start=2):
        means = [
            Factors(
                mean.layer,
                mean.inputs.lerp(new.inputs, 1 / count),
                mean.errors.lerp(new.errors, 1 / count),
            )
            for mean, new in zip(means, factors(network, weights, rows), strict=False)
        ]
    return means
