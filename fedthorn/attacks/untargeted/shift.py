"""A common shift under honest updates, so that colluders differ as much as honest clients do."""

import torch
from torch import Tensor

from fedthorn.attacks.base import Attack, Direction, View


class Shift(Attack):
    """Each member sends u_i + scale·m·p, where m is the median known norm.

    The unit vector p is along −μ ("mean"), −σ ("std") or −sign(μ) ("sign").
    """

    needs_peers = True

    def __init__(self, scale: float = 1.0, direction: Direction = "mean") -> None:
        self.scale = scale
        self.direction = direction

    def craft(self, view: View) -> Tensor:
        size = self.scale * view.known.norms().median().item()
        return torch.add(
            view.own.values, view.against(self.direction), alpha=size, out=view.blank()
        )
