"""Lets colluders who run in different processes act as one adversary."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedthorn.aggregation import Defense, Updates
from fedthorn.attacks.adversary import Adversary, Forgery
from fedthorn.core.layout import Model
from fedthorn.errors import require


class Coordinator:
    """A round has two phases: every colluder deposits what it trained, then each fetches.

    No call waits for another client, so one worker can serve all the colluders in turn.
    """

    def __init__(self, adversary: Adversary) -> None:
        self.adversary = adversary
        self._begin(0)

    def _begin(self, round: int) -> None:
        self.round = round
        self.model: Model = {}
        self.deposits: dict[int, Updates] = {}
        self.forged: dict[int, Forgery] | None = None
        self.defense: Defense | None = None

    def deposit(self, round: int, updates: Updates) -> None:
        """Hand in a colluder's update or, in a simulation with full knowledge, honest ones."""
        if round != self.round:
            self._begin(round)
        self.model = updates.model
        for row, client in enumerate(updates.clients):
            self.deposits[client] = updates.select([row])

    def study(self, defense: Defense) -> None:
        """Show the adversary the server's defence as it stands before this round's verdict."""
        self.defense = defense

    def fetch(self, round: int, client: int, round_size: int) -> tuple[dict[str, Tensor], float]:
        """The arrays and sample count that the client is to send. The first call forges all."""
        require(
            round == self.round and client in self.deposits,
            f"client {client} deposited nothing with the adversary in round {round}",
        )
        if self.forged is None:
            seen = _joined([self.deposits[each] for each in sorted(self.deposits)], self.model)
            self.forged = self.adversary.forge(seen, round_size, self.defense)
        own = self.deposits[client]
        update, count = self.forged.get(client, Forgery(own.values[0], own.counts.item()))
        buffers = {name: stack[0] for name, stack in own.buffers.items()}
        return own.layout.add(self.model, update) | buffers, count

    def state_dict(self) -> dict[str, Any]:
        return self.adversary.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adversary.load_state_dict(state)


def _joined(parts: Sequence[Updates], model: Model) -> Updates:
    return Updates(
        torch.cat([part.values for part in parts]),
        model,
        clients=[client for part in parts for client in part.clients],
        counts=torch.cat([part.counts for part in parts]),
        buffers={n: torch.cat([part.buffers[n] for part in parts]) for n in parts[0].buffers},
        round=parts[0].round,
    )
