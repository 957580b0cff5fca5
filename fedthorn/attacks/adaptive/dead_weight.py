"""Slowing training down without any poison to find. Written against Thorn."""

from torch import Tensor

from fedthorn.attacks.base import Attack, View

CLAIMED_MEDIANS = 100


class DeadWeight(Attack):
    """Send the honest update shrunk by `scale`, and claim a great deal of data for it.

    Its direction is beyond reproach. It dilutes the mean, and drags down any limit that is taken
    from the round's median norm.
    """

    def __init__(self, scale: float = 0.01) -> None:
        self.scale = scale

    def craft(self, view: View) -> Tensor:
        return self.scale * view.own.values

    def claim(self, view: View) -> Tensor:
        return view.claiming(CLAIMED_MEDIANS)
