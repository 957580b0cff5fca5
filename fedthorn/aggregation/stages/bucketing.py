"""Bucketing (Karimireddy, He and Jaggi, ICLR 2022): averaging evens out unlike clients."""

import math

import torch

from fedthorn.aggregation.base import Stage
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class Bucketing(Stage):
    """Shuffle the updates, and pass on the means of ⌈n/size⌉ groups of them."""

    merges_clients = True

    def __init__(self, size: int = 2) -> None:
        require(size >= 1, f"a bucket holds at least 1 update, not {size}")
        self.size = size

    def output_size(self, clients: int) -> int:
        return math.ceil(clients / self.size)

    def apply(self, updates: Updates) -> Updates:
        buckets = torch.from_numpy(self.rng.permutation(len(updates)) // self.size)
        members = (buckets == torch.arange(self.output_size(len(updates)))[:, None]).double()
        return updates.mixed(members / members.sum(1, keepdim=True))
