"""A Little Is Enough (Baruch, Baruch and Goldberg, NeurIPS 2019)."""

from statistics import NormalDist

from torch import Tensor

from fedthorn.attacks.base import Attack, View


class LIE(Attack):
    """Send μ − z·σ, a shift that hides within the honest spread of each coordinate.

    By default z is the paper's: the largest at which enough honest clients lie further from the
    mean to give the attackers a majority.
    """

    needs_peers = True

    def __init__(self, z: float | None = None) -> None:
        self.z = z

    def craft(self, view: View) -> Tensor:
        z = largest_hidden_shift(view.round_size, len(view.own)) if self.z is None else self.z
        return view.mean - z * view.std


def largest_hidden_shift(clients: int, attackers: int) -> float:
    """z = Φ⁻¹((n − f − s)/(n − f)), where s = ⌊n/2⌋ + 1 − f honest supporters are needed."""
    honest = clients - attackers
    supporters = max(1, clients // 2 + 1 - attackers)
    if supporters >= honest:
        return 0.0
    return NormalDist().inv_cdf((honest - supporters) / honest)
