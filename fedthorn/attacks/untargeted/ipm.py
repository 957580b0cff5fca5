"""Inner-product manipulation (Xie, Koyejo and Gupta, UAI 2019)."""

from torch import Tensor

from fedthorn.attacks.base import Attack, View


class IPM(Attack):
    """Send −ε·μ. A plain mean reverses once ε exceeds honest clients per attacker."""

    def __init__(self, epsilon: float = 2.0) -> None:
        self.epsilon = epsilon

    def craft(self, view: View) -> Tensor:
        return -self.epsilon * view.mean
