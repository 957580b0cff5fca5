"""Angles between clients' whole models, worked out from their updates."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import squared_norms
from fedthorn.aggregation.updates import Updates


@dataclass(frozen=True)
class ModelAngles:
    """The inner products that fix the angles between the models w + u_i."""

    gram: Tensor
    """u_i·u_j"""
    along: Tensor
    """w·u_i"""
    square: float
    """w·w"""

    @classmethod
    def of(cls, updates: Updates) -> Self:
        weights = updates.global_weights
        square = updates.total(lambda span: squared_norms(weights[None, span])).item()
        return cls(updates.gram(), updates.dot(weights), square)

    def distances(self, mix: Tensor) -> Tensor:
        """1 − cos between each client's model (rows) and each model w + mix[k]·u (columns).

        Models differ in their last digits, where a cosine has none left. So this uses
        1 − cos(x, y) = (‖x − y‖² − (‖x‖ − ‖y‖)²) / (2‖x‖‖y‖), in which w·w cancels exactly.
        """
        cross = self.gram @ mix.T
        own, other = self.gram.diagonal()[:, None], (mix.T * cross).sum(0)
        own_growth, other_growth = own + 2 * self.along[:, None], other + 2 * mix @ self.along
        own_norm = (self.square + own_growth).clamp(min=0).sqrt()
        other_norm = (self.square + other_growth).clamp(min=0).sqrt()
        longer_by = (own_growth - other_growth) / (own_norm + other_norm)
        product = own_norm * other_norm
        apart = (own + other - 2 * cross - longer_by.square()) / (2 * product)
        return torch.where(product > 0, apart, 1.0).clamp(0, 2)
