"""The distance that gradient matching minimises: each layer's error, mildly whitened."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.leakage.exact.subspace import leading_directions
from fedthorn.leakage.problem import Problem
from fedthorn.training.functional.model import Weights

#: Eigenvalues, as multiples of their mean, are raised by DAMPING and then to the power -POWER.
DAMPING = 0.4
SIGN_DAMPING = 2.0
POWER = 0.5
#: Only this many leading directions are whitened; the rest share one weight.
MAX_DIRECTIONS = 256
#: A layer with few entries counts for less: its share of the largest one's, to this power.
SIZE_POWER = 0.7
#: How much the noise's energy counts against the signal's, in damping and in a layer's weight.
NOISE_DAMPING = 15.0
NOISE_WEIGHT = 3.0


class _Whitener:
    """Multiplies by (C / mean(C) + damping)^-POWER, given C's leading eigenvectors.

    ``shares`` are their eigenvalues over C's trace.
    """

    def __init__(self, vectors: Tensor, shares: Tensor, damping: float) -> None:
        size = len(vectors)
        weights = (shares * size + damping)[:MAX_DIRECTIONS] ** -POWER
        self.rest = damping**-POWER if len(shares) <= MAX_DIRECTIONS else float(weights[-1])
        self.vectors = vectors[:, :MAX_DIRECTIONS]
        self.changes = (self.vectors * (weights - self.rest)).T
        self.mean = self.rest + float((weights - self.rest).sum()) / size
        self.dense = None
        if size <= 2 * len(weights):
            self.dense = self.vectors @ self.changes + self.rest * torch.eye(size).to(vectors)

    def __call__(self, matrix: Tensor) -> Tensor:
        if self.dense is not None:
            return matrix @ self.dense
        return torch.addmm(matrix, matrix @ self.vectors, self.changes, beta=self.rest)


@dataclass(frozen=True)
class _Layer:
    parts: list[int]
    left: _Whitener
    right: _Whitener
    weight: float


class Metric:
    """Weighs errors against the observed gradient's own spectrum.

    A few directions hold most of a gradient's length and say little about single rows. Damping
    them brings out the rest. Stronger whitening roughens the search and amplifies noise.
    """

    def __init__(self, problem: Problem, observed: Weights) -> None:
        pairs = [[i for i in (c.weight, c.bias) if i is not None] for c in problem.dense_calls]
        paired = {index for pair in pairs for index in pair}
        groups = pairs + [[index] for index in range(len(observed)) if index not in paired]
        largest = max(_matrix(observed, parts).numel() for parts in groups)
        self.entries = sum(part.numel() for part in observed)
        # Signs tell less than values, and a small layer's no more than a large one's.
        signs = not problem.linear or problem.training.quantize_bits == 1
        least_damping, size_power = (SIGN_DAMPING, 1.0) if signs else (DAMPING, SIZE_POWER)
        self.layers = []
        for parts in groups:
            matrix = _matrix(observed, parts)
            variance = problem.noise[parts[0]] ** 2 if problem.linear else 0.0
            energy, noise = float(matrix.square().sum()), variance * matrix.numel()
            if energy == 0:
                continue
            damping = least_damping + NOISE_DAMPING * noise / max(energy - noise, energy / 100)
            if min(matrix.shape) == 1:
                # A vector is its own only direction, so whitening would just hide it.
                damping += matrix.numel()
            left, values, right = leading_directions(matrix, problem.rows)
            sides = [_Whitener(vectors, values**2 / energy, damping) for vectors in (left, right)]
            signal = float((sides[0](sides[1](matrix).T).T * matrix).sum())
            gain = sides[0].mean * sides[1].mean
            signal = max(signal - noise * gain, 0) * (largest / matrix.numel()) ** size_power
            weight = 1 / (signal + NOISE_WEIGHT * variance * largest * gain)
            self.layers.append(_Layer(parts, sides[0], sides[1], weight))

    def __call__(self, residual: Weights) -> tuple[Tensor, Weights]:
        """Return the squared distance, and half its gradient with respect to ``residual``."""
        distance = residual[0].new_zeros(())
        pulls: dict[int, Tensor] = {}
        for layer in self.layers:
            matrix = _matrix(residual, layer.parts)
            pull = layer.right(layer.left(matrix.T).T).mul_(layer.weight)
            distance += torch.dot(pull.flatten(), matrix.flatten())
            widths = [residual[index].numel() // len(matrix) for index in layer.parts]
            pulls.update(zip(layer.parts, pull.split(widths, dim=1), strict=True))
        return distance, [
            pulls[index].reshape(part.shape) if index in pulls else torch.zeros_like(part)
            for index, part in enumerate(residual)
        ]


def _matrix(gradient: Weights, parts: list[int]) -> Tensor:
    tensors = [torch.atleast_1d(gradient[index]) for index in parts]
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], dim=1)
