"""Which classes each client holds, as far as its updates of the output layer tell."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import unit
from fedthorn.aggregation.trigger_test.dense import Dense
from fedthorn.aggregation.updates import Updates
from fedthorn.core.state import Stateful

FEATURES = 64
"""How many of each class's weights are read."""
RECORD_BYTES = 2**22
ENTRY_BYTES = 2**10
"""What a client takes in the record, beyond a byte for each class."""


@dataclass(frozen=True)
class Labels:
    """One row for each client, and where it applies one column for each class."""

    pushes: Tensor
    """This round's unit updates of the classes' biases."""
    held: Tensor
    """Whether a push has ever been upward, which it cannot be without an example of the class."""
    taught: Tensor
    """Whether it is upward now, or the class's weights rose much, on features that are never
    negative. That too takes examples, and shows holders of a class that all are pushing down."""
    single: Tensor
    """Whether the weights of just one class rose, of more than two."""

    def teachers(self, groups: Tensor) -> Tensor:
        """For each mask of clients, who teaches the class that most of them do, or push hardest."""
        votes = self.taught + self.pushes / (2 * len(self.pushes))
        return self.taught.T[(groups.to(votes) @ votes).argmax(-1)]

    def peers(self) -> Tensor:
        """For each client, who else holds the class that it pushes up hardest."""
        holders = (self.held | self.taught).T[self.pushes.argmax(1)]
        return holders & ~torch.eye(len(holders), dtype=torch.bool)


class LabelRecord(Stateful):
    """Remembers the classes that the clients seen last have pushed up."""

    remembers = ("held",)

    def __init__(self) -> None:
        self.held: dict[int, Tensor] = {}

    def read(
        self, updates: Updates, rows: Sequence[int], heads: Sequence[Dense], much: float
    ) -> Labels:
        """`much` is a share of the energy of the client's largest rise."""
        moves = zip(*(_moves(updates, row, heads) for row in rows), strict=True)
        pushes, rises, features = (torch.stack(each).cpu() for each in moves)
        mean = unit(unit(features).sum(0))
        rectified = mean.clamp(max=0).square().sum() < much**2
        held = pushes > 0
        for row, classes in zip(rows, held, strict=True):
            client = updates.clients[row]
            classes |= self.held.pop(client, classes).cpu()
            self.held[client] = classes.clone()
        room = max(1, RECORD_BYTES // (held.size(1) + ENTRY_BYTES))
        for client in list(self.held)[:-room]:
            del self.held[client]
        largest = rises.amax(1, keepdim=True)
        single = ((rises > much**2 * largest).sum(1) == 1) & (rises.size(1) > 2)
        taught = (pushes > 0) | rectified & (rises > much * largest)
        return Labels(unit(pushes), held, taught, single)


def _moves(updates: Updates, row: int, heads: Sequence[Dense]) -> tuple[Tensor, Tensor, Tensor]:
    """Each class's bias update, the energy of its weights' rises, and ΔWᵀΔb, which lies along the
    mean of the features that the layer reads."""
    biases = torch.cat([updates.part(row, head.bias) for head in heads])
    weights = torch.cat([head.read(updates, row)[:, :FEATURES] for head in heads])
    if len(biases) == 1:  # a single output stands for two classes
        biases, weights = torch.cat([biases, -biases]), torch.cat([weights, -weights])
    return biases, weights.relu().square().sum(1), biases @ weights
