"""A site that is stuck, and answers every round with the same saved weights."""

import torch
from torch import Tensor

from fedthorn.attacks.base import Attack, View


class StaleModel(Attack):
    """Each member sends (w_s + u_s) − w, where s is the first round in which it took part."""

    remembers = ("saved",)

    def __init__(self) -> None:
        self.saved: dict[int, Tensor] = {}

    def craft(self, view: View) -> Tensor:
        weights = view.own.global_weights
        for client, update in zip(view.own.clients, view.own.values, strict=True):
            self.saved.setdefault(client, weights + update)
        return torch.stack([self.saved[client] for client in view.own.clients]) - weights
