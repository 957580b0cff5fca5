"""Networks of which a client trains only a part: adapters on a frozen base, and task heads."""

import math

import torch
from torch import Tensor, nn

from fedthorn.core.seeds import torch_seeded
from fedthorn.errors import require

BASE_SEED = 0
"""The frozen base is the same in every run, as a downloaded one would be."""


class LowRankAdapter(nn.Module):
    """y = W·x + B·A·x, where W is frozen and B starts at zero (Hu et al., ICLR 2022).

    W is not in the state dict, so that clients exchange A and B alone.
    """

    base: Tensor

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        with torch_seeded(BASE_SEED):
            base = nn.init.kaiming_normal_(torch.empty(outputs, inputs))
        self.register_buffer("base", base, persistent=False)
        self.lora_A = nn.Linear(inputs, rank, bias=False)
        self.lora_B = nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.base) + self.lora_B(self.lora_A(x))


def lora(shape: tuple[int, ...], classes: int, rank: int = 4, hidden: int = 64) -> nn.Module:
    """Two frozen random layers, each with a low-rank adapter, under a trained output layer."""
    require(min(rank, hidden) > 0, "lora's rank and hidden must be at least 1")
    return nn.Sequential(
        nn.Flatten(),
        *(LowRankAdapter(math.prod(shape), hidden, rank), nn.ReLU()),
        *(LowRankAdapter(hidden, hidden, rank), nn.ReLU()),
        nn.Linear(hidden, classes),
    )


class TaskHeads(nn.Module):
    """A shared layer, and an output layer for each task. An input ends in its task, one-hot.

    A head gets no gradient from a client that has no rows of its task.
    """

    def __init__(
        self, shape: tuple[int, ...], classes: int, tasks: int = 5, hidden: int = 32
    ) -> None:
        super().__init__()
        require(min(tasks, hidden) > 0, "heads' tasks and hidden must be at least 1")
        require(
            len(shape) == 1 and shape[0] > tasks,
            f"heads takes rows that end in {tasks} one-hot columns, not inputs of shape {shape}",
        )
        self.shared = nn.Linear(shape[0] - tasks, hidden)
        self.heads = nn.ModuleList(nn.Linear(hidden, classes) for _ in range(tasks))

    def forward(self, x: Tensor) -> Tensor:
        inputs, task = x.tensor_split([-len(self.heads)], dim=1)
        features = self.shared(inputs).relu()
        scores = torch.stack([head(features) for head in self.heads], dim=2)
        return (scores * task.unsqueeze(1)).sum(2)
