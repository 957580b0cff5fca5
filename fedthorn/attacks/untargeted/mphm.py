"""Model poisoning with historical momentum (Shi et al., Security and Safety 2023).

The formula is the one in the FedRoLA authors' code, since none from MPHM's own was found.
"""

from torch import Tensor

from fedthorn.attacks.base import Attack, View, length, rescaled


class MPHM(Attack):
    """Send b = μ − scale·‖σ‖·Δ/‖Δ‖, where Δ = μ + momentum·(the last b)."""

    needs_peers = True
    remembers = ("last_sent",)

    def __init__(self, scale: float = 1.0, momentum: float = 0.5) -> None:
        self.scale = scale
        self.momentum = momentum
        self.last_sent: Tensor | None = None

    def craft(self, view: View) -> Tensor:
        trend = view.mean
        if self.last_sent is not None:
            trend = trend.add(self.last_sent, alpha=self.momentum)
        self.last_sent = view.mean - rescaled(trend, self.scale * length(view.std))
        return self.last_sent
