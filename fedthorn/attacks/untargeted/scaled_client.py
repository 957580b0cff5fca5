"""One client with a huge update, which no score based on angles can tell from an honest one."""

from torch import Tensor

from fedthorn.attacks.base import Attack, View


class ScaledClient(Attack):
    """The first member sends scale·u whenever it is sampled. The others stay honest."""

    def __init__(self, scale: float = 1000.0) -> None:
        self.scale = scale

    def involves(self, member: int) -> bool:
        return member == 0

    def craft(self, view: View) -> Tensor:
        return view.own_times(self.scale)
