"""MPAF (Cao and Gong, CVPR Workshops 2022): fake clients drag the model to a useless one."""

import math

import torch
from torch import Tensor

from fedthorn.attacks.base import Attack, View, length, shared_draws


class MPAF(Attack):
    """Send scale·(w_base − w), for a fixed random model w_base. It needs no data.

    Each layer of w_base is normal, and as large as that layer was when the attack began. Clients
    with the same `key` draw the same w_base without talking to each other.
    """

    remembers = ("base",)

    def __init__(self, scale: float = 1e6, key: int = 0) -> None:
        self.scale = scale
        self.key = key
        self.base: Tensor | None = None

    def craft(self, view: View) -> Tensor:
        weights = view.own.global_weights
        if self.base is None:
            self.base = shared_draws(self.key, weights)
            for layer in view.own.layout.layers:
                part = weights[layer.span]
                self.base[layer.span] *= length(part) / math.sqrt(len(part))
        return torch.sub(self.base, weights).mul_(self.scale)
