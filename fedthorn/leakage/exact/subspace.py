"""The row space of a dense layer's gradient, which holds every row's input to that layer.

The gradient is sum_i delta_i a_i^T, over the rows' inputs a_i and output errors delta_i. While
its rank is below the layer's width, lying in that space is a test of one row on its own.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedthorn.core.seeds import torch_seeded

#: Singular values count as signal from this multiple of the largest that noise alone gives.
NOISE_MARGIN = 2.0
#: The same for rounding, which is much larger in some entries than in others.
ROUNDING_MARGIN = 4.0
#: The dimensions that must be left over, beyond the rank, to read the noise and to reject rows.
SPARE = 3
#: A layer this many times wider than the batch is decomposed in its leading directions only.
WIDE, FEWEST_DIRECTIONS = 8, 32


@dataclass(frozen=True)
class Subspace:
    """A gradient as ``left @ diag(values) @ right.T``, plus noise of deviation ``noise``."""

    left: Tensor
    values: Tensor
    right: Tensor
    noise: float
    spare_inputs: int
    spare_outputs: int

    @classmethod
    def of(cls, gradient: Tensor, rows: int, noise: float, peeled: Tensor) -> Self:
        """Decompose the gradient of ``rows`` rows, once the errors ``peeled`` are projected out.

        ``noise`` is the least to expect. Singular values past the number of rows can only be
        noise, so where there are some they correct it.
        """
        # Units that no row reaches add width, but nothing that could tell rows apart.
        outputs = int((gradient.abs().amax(1) > 6 * noise).sum()) - len(peeled)
        inputs = int((gradient.abs().amax(0) > 6 * noise).sum())
        basis = torch.linalg.qr(peeled.T).Q
        projected = gradient - basis @ (basis.T @ gradient)
        left, values, right = leading_directions(projected, rows)
        rest = float((projected - left * values @ right.T).square().sum())

        def noise_beyond(rank: int) -> float:
            if min(inputs, outputs) < rank + SPARE:
                return noise
            entries = (inputs - rank) * (outputs - rank)
            return max(noise, math.sqrt((float(values[rank:].square().sum()) + rest) / entries))

        rounding = torch.finfo(torch.float32).eps * float(gradient.square().mean().sqrt())
        floor = max(NOISE_MARGIN * noise_beyond(rows), ROUNDING_MARGIN * rounding)
        edge = floor * (math.sqrt(max(inputs, 1)) + math.sqrt(max(outputs, 1)))
        rank = min(rows, int((values > edge).sum()))
        noise = noise_beyond(rank)
        return cls(
            left[:, :rank], values[:rank], right[:, :rank], noise, inputs - rank, outputs - rank
        )

    @property
    def rank(self) -> int:
        return len(self.values)

    @property
    def selective(self) -> bool:
        """Whether the rows, not the layer's width, set the rank, so that others can fail."""
        return self.rank > 0 and min(self.spare_inputs, self.spare_outputs) >= SPARE

    @property
    def usual_miss(self) -> float:
        """The ``expected_miss`` of a unit input along a middling direction."""
        return self.noise * math.sqrt(self.spare_inputs) / float(self.values.median())

    def outside(self, features: Tensor) -> Tensor:
        """Return the part of each input that lies outside the row space."""
        return features - features @ self.right @ self.right.T

    def dual(self, features: Tensor) -> Tensor:
        """Return the combination of the gradient's rows that gives each input, in ``left``."""
        return features @ self.right / self.values

    def expected_miss(self, features: Tensor) -> Tensor:
        """Return how far outside the row space noise alone would put each input of a true row."""
        amplified = (
            self.noise * math.sqrt(max(self.spare_inputs, 1)) * self.dual(features).norm(dim=-1)
        )
        return amplified + torch.finfo(torch.float32).eps * features.norm(dim=-1)


def leading_directions(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return U, S and V of the SVD, with at least ``rank`` columns if there are that many."""
    rank = max(rank, FEWEST_DIRECTIONS)
    if min(matrix.shape) < WIDE * rank:
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        return left, values, right.T
    with torch_seeded(0, matrix.device):
        return torch.svd_lowrank(matrix, q=2 * rank)
