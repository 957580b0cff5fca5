"""A network for tables that learns a vector for each level of a category."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedthorn.errors import require
from fedthorn.tasks.models import mlp


class EntityEmbeddings(nn.Module):
    """Guo and Berkhahn, Entity Embeddings of Categorical Variables, 2016, under dense layers.

    An input is a level's index if `levels` gives it any, and else a number.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int,
        levels: Sequence[int] = (),
        size: int = 8,
        hidden: str = "100-100",
    ) -> None:
        super().__init__()
        require(size > 0, "an embedding's size must be at least 1")
        levels = levels or [0] * math.prod(shape)
        self.categories = [place for place, count in enumerate(levels) if count]
        self.numbers = [place for place, count in enumerate(levels) if not count]
        self.offsets = [sum(levels[:place]) for place in self.categories]
        self.embedding = nn.Embedding(sum(levels), size) if self.categories else None
        self.dense = mlp((len(self.numbers) + size * len(self.categories),), classes, hidden)

    def forward(self, rows: Tensor) -> Tensor:
        if self.embedding is None:
            return self.dense(rows)
        indices = rows[:, self.categories].long() + torch.tensor(self.offsets, device=rows.device)
        vectors = self.embedding(indices).flatten(1)
        return self.dense(torch.cat([rows[:, self.numbers], vectors], dim=1))
