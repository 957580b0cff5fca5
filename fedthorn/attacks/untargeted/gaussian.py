"""Random updates (Blanchard, El Mhamdi, Guerraoui and Stainer, NeurIPS 2017)."""

from torch import Tensor

from fedthorn.attacks.base import Attack, View
from fedthorn.errors import require


class Gaussian(Attack):
    """Each member sends its own draw from N(0, std²·I)."""

    def __init__(self, std: float = 1.0) -> None:
        require(std >= 0, f"a standard deviation cannot be negative, but std is {std}")
        self.std = std

    def craft(self, view: View) -> Tensor:
        return self.randn_like(view.own.values).mul_(self.std)
