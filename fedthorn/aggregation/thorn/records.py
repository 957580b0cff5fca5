"""What Thorn remembers of each client."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from fedthorn.aggregation.thorn.constants import SPREADS
from fedthorn.core.state import Stateful

MOST_REMEMBERED = 20_000
"""Past this many clients, those not seen for the longest are forgotten."""
SIGNATURE = 512
"""The values to which a sketch is folded to be kept."""


@dataclass
class Records:
    """Some clients' records, which are all zeros for a newcomer."""

    last_round: Tensor
    score: Tensor
    """From 1, the client was flagged."""
    sign_discord: Tensor
    oddness: Tensor
    doubt: Tensor
    signature: Tensor
    """The running mean of its accepted updates, in usual lengths."""

    @classmethod
    def of(cls, table: Tensor) -> Self:
        *numbers, signature = table.double().tensor_split(NUMBERS, dim=1)
        last_round, score, sign_discord, oddness, doubt = (each[:, 0] for each in numbers)
        return cls(last_round, score, sign_discord, oddness, doubt, signature)

    def table(self) -> Tensor:
        return torch.column_stack(list(vars(self).values())).float()


NUMBERS = list(range(1, len(fields(Records))))


class Archive(Stateful):
    """Every client's record, as a row of one table. The clients seen last come last."""

    remembers = ("clients", "table")

    def __init__(self) -> None:
        self.clients: list[int] = []
        self.table = torch.zeros(0, len(NUMBERS) + SIGNATURE)

    def read(self, clients: Sequence[int]) -> Records:
        return Records.of(rows_of(clients, self.clients, self.table))

    def write(self, clients: Sequence[int], records: Records) -> None:
        present = set(clients)
        absent = [row for row, client in enumerate(self.clients) if client not in present]
        self.table = torch.cat([self.table[absent], records.table()])[-MOST_REMEMBERED:]
        self.clients = [*(self.clients[row] for row in absent), *clients][-MOST_REMEMBERED:]

    def migrate(self, stored: Mapping[int, Sequence[float]]) -> None:
        """Take over release 0.1's records. Each ended in a suspicion, flagged above 0.95."""
        records = self.read(list(stored))
        records.doubt = torch.tensor([each[-1] for each in stored.values()], dtype=torch.float64)
        records.oddness = records.doubt
        records.score = SPREADS * (records.doubt > 0.95).double()
        self.write(list(stored), records)


def rows_of(clients: Sequence[int], known: Sequence[int], table: Tensor) -> Tensor:
    """These clients' rows in a table of the `known` ones, with zeros for any other."""
    rows = {client: row for row, client in enumerate(known)}
    found = torch.tensor([rows.get(client, -1) for client in clients], dtype=torch.int64)
    theirs = table.new_zeros(len(clients), table.shape[1])
    theirs[found >= 0] = table[found[found >= 0]]
    return theirs


def folded(sketches: Tensor) -> Tensor:
    """Sketches at the width of a signature."""
    return sketches.unflatten(-1, (-1, SIGNATURE)).sum(-2)
