"""Which classes each client holds, as far as its updates of the output biases tell."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.aggregation.trigger_test.dense import Dense
from fedthorn.aggregation.trigger_test.evidence import unit
from fedthorn.aggregation.updates import Updates
from fedthorn.core.state import Stateful

RECORD_BYTES = 2**22
ENTRY_BYTES = 2**10
"""What a client takes in the record, beyond a byte for each class."""


@dataclass(frozen=True)
class Labels:
    """Both are clients × classes."""

    pushes: Tensor
    """This round's unit updates of the classes' biases."""
    held: Tensor
    """Whether a push has ever been upward, which it cannot be without an example of the class."""

    def holders(self, pushes: Tensor) -> Tensor:
        """For each row of `pushes`, the clients who hold the class that it pushes up most."""
        return self.held[:, pushes.argmax(1)].T

    def rare(self) -> Tensor:
        """Who pushes up a class that at most one other client holds."""
        return ((self.pushes > 0) & (self.held.sum(0) <= 2)).any(1)

    def single(self) -> Tensor:
        """Who pushes up just one class, of more than two."""
        return ((self.pushes > 0).sum(1) == 1) & (self.pushes.size(1) > 2)


class LabelRecord(Stateful):
    """Remembers the classes held by the clients seen last. One round would not do: once attackers
    have pushed their target up, all its honest holders push it down."""

    remembers = ("held",)

    def __init__(self) -> None:
        self.held: dict[int, Tensor] = {}

    def read(self, updates: Updates, rows: Sequence[int], heads: Sequence[Dense]) -> Labels:
        biases = [updates.columns(head.bias.span)[list(rows)] for head in heads]
        pushes = unit(torch.cat(biases, dim=1).cpu())
        if pushes.size(1) == 1:  # a single output stands for two classes
            pushes = torch.cat([pushes, -pushes], dim=1)
        held = pushes > 0
        for row, classes in zip(rows, held, strict=True):
            client = updates.clients[row]
            classes |= self.held.pop(client, classes).cpu()
            self.held[client] = classes.clone()
        room = max(1, RECORD_BYTES // (held.size(1) + ENTRY_BYTES))
        for client in list(self.held)[:-room]:
            del self.held[client]
        return Labels(pushes, held)
