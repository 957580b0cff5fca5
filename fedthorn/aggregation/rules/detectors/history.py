"""The limit on rules that keep a model-sized vector for every client they have seen."""

from collections.abc import Sequence

import psutil
import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require

GIB = 2**30
# A checkpoint copies the history once, and training needs room too.
MEMORY_SHARE = 1 / 3


class HistoryDefense(Defense):
    """A rule whose memory grows with the number of clients, though not with the rounds.

    Args:
        max_history_gib: the size at which it refuses to go on. By default a third of the
            memory of the device that holds the updates.
    """

    tracks_clients = True

    def __init__(self, max_history_gib: float | None = None) -> None:
        require(max_history_gib is None or max_history_gib > 0, "max-history-gib must be positive")
        self.max_history_gib = max_history_gib

    def reserve(self, vectors: int, clients: int, updates: Updates) -> None:
        """Refuse, before any is stored, a history of this many vectors if it does not fit."""
        needed = vectors * updates.layout.size * torch.float32.itemsize / GIB
        limit = self.max_history_gib or MEMORY_SHARE * _memory(updates.device) / GIB
        require(
            needed <= limit,
            f"{type(self).__name__} needs {needed:.3g} GiB for its history of {clients} clients, "
            f"above its limit of {limit:.3g} GiB: raise max-history-gib, or choose a rule that "
            "keeps no vector per client",
        )


def stack(vectors: Sequence[Tensor], span: slice) -> Tensor:
    """Some coordinates of each stored vector. Stacking them whole would double the history."""
    return torch.stack([vector[span] for vector in vectors])


def gram_of(vectors: Sequence[Tensor], updates: Updates) -> Tensor:
    """The inner products between stored vectors that are laid out like the updates."""

    def part(span: slice) -> Tensor:
        block = stack(vectors, span)
        return block @ block.T

    return updates.total(part).cpu()


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total
