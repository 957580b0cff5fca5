"""Sign flipping: each client undoes its own training, with no collusion."""

from torch import Tensor

from fedthorn.attacks.base import Attack, View


class SignFlip(Attack):
    """Each member sends −scale·u_i."""

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def craft(self, view: View) -> Tensor:
        return view.own_times(-self.scale)
