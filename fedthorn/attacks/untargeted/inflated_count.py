"""A lie about the number of samples, by which FedAvg and its relatives weigh each client."""

from torch import Tensor

from fedthorn.attacks.base import View
from fedthorn.attacks.untargeted.sign_flip import SignFlip
from fedthorn.errors import require


class InflatedCount(SignFlip):
    """Each member claims `factor` times its samples, for an update −scale·u_i of ordinary length.

    With `scale=-1` the update is honest, and only the count is false.
    """

    def __init__(self, factor: float = 1000.0, scale: float = 1.0) -> None:
        require(factor > 0, f"the factor on the sample count must be positive, not {factor}")
        super().__init__(scale)
        self.factor = factor

    def claim(self, view: View) -> Tensor:
        return (self.factor * view.own.counts).ceil()
