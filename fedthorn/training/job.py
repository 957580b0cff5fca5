"""One client's training in one round, and what comes of it."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.core.layout import Layout, Model
from fedthorn.training.recipe import Recipe

PADDING = -1
"""Stands for the row, and for the label, where a short batch has none. A target is NaN there."""


@dataclass(frozen=True)
class Job:
    """Prepared inputs and labels (under mse, real targets) on the device, and a round's recipe."""

    x: Tensor
    y: Tensor
    recipe: Recipe
    seed: int
    frozen: Tensor | None = None
    """A flat mask of the coordinates whose gradient is zeroed at every step."""

    @property
    def steps(self) -> int:
        return self.recipe.local_epochs * math.ceil(len(self.y) / self.recipe.batch_size)

    def schedule(self, width: int) -> NDArray[np.int64]:
        """The rows of each step, in the recipe's order, with short batches padded to `width`.

        `width` is the batch size or, if one batch holds every row, any size that holds them too.
        """
        rng = np.random.default_rng(self.seed)
        rows, epochs = len(self.y), self.recipe.local_epochs
        table = np.full((epochs, self.steps // epochs * width), PADDING)
        for epoch in table:
            epoch[:rows] = rng.permutation(rows) if self.recipe.shuffle else np.arange(rows)
        return table.reshape(-1, width)

    def batches(self) -> list[Tensor]:
        """The rows of each step. An epoch's last batch may be short."""
        table = self.schedule(min(self.recipe.batch_size, max(1, len(self.y))))
        return [torch.from_numpy(rows[rows != PADDING]) for rows in table]


class Trained(NamedTuple):
    """The jobs' updates as an `(n, d)` tensor, and each buffer stacked along a first axis."""

    values: Tensor
    buffers: dict[str, Tensor]

    @classmethod
    def empty(cls, jobs: int, layout: Layout, model: Model, device: torch.device) -> Self:
        buffers = {
            name: torch.empty(jobs, *model[name].shape, dtype=model[name].dtype, device=device)
            for name in layout.buffers
        }
        if device.type == "cpu":  # NumPy asks for huge pages, which fill several times faster.
            return cls(torch.from_numpy(np.empty((jobs, layout.size), np.float32)), buffers)
        return cls(torch.empty(jobs, layout.size, device=device), buffers)
