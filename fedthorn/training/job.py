"""One client's training in one round, and what comes of it."""

import math
import weakref
from collections.abc import Callable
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


class Recycler:
    """Lends a round the last one's memory, once nothing refers to it. Fresh pages are slow."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.float32)
        self._borrower: Callable[[], object] = lambda: None

    def empty(self, rows: int, columns: int) -> Tensor:
        if self._borrower() is not None or len(self._memory) < rows * columns:
            self._memory = np.empty(rows * columns, np.float32)  # NumPy asks for huge pages.
        lent = self._memory[: rows * columns]
        self._borrower = weakref.ref(lent)  # The tensor's storage keeps it alive, for every view.
        return torch.from_numpy(lent).view(rows, columns)


class Trained(NamedTuple):
    """The jobs' updates as an `(n, d)` tensor, and each buffer stacked along a first axis."""

    values: Tensor
    buffers: dict[str, Tensor]

    @classmethod
    def empty(
        cls,
        jobs: int,
        layout: Layout,
        model: Model,
        device: torch.device,
        recycler: Recycler | None = None,
    ) -> Self:
        buffers = {
            name: torch.empty(jobs, *model[name].shape, dtype=model[name].dtype, device=device)
            for name in layout.buffers
        }
        if device.type == "cpu":
            return cls((recycler or Recycler()).empty(jobs, layout.size), buffers)
        return cls(torch.empty(jobs, layout.size, device=device), buffers)
