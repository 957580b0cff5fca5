"""Long, heavy updates that make the server overshoot. Aimed at Thorn."""

from typing import Literal

import torch
from torch import Tensor

from fedthorn.aggregation import Updates
from fedthorn.aggregation.kernels.linear import unit
from fedthorn.attacks.adaptive.undertow import Undertow
from fedthorn.attacks.base import View, rescaled
from fedthorn.core.layout import Layer

RIDGE = 0.6  # Thorn's, in a round of thirty


class Surge(Undertow):
    """Wear undertow's noise masks, and take all the length and count that a defence allows.

    The push opposes nothing that the honest clients agree on, so it looks like one more class.

    Args:
        goal: "overshoot" pushes along the line on which the honest updates differ most, to the
            side that the round already leans to. "trend" is undertow's push, less its part
            against what the honest updates have in common.
        dose: the length of the push, as a share of the layer's.
        share: the share of each matrix's coordinates that is pushed.
        memory: what is kept of the trend from one round to the next.
        length: of every layer, in its median norms.
        count: the claimed sample count, in medians.
    """

    def __init__(
        self,
        goal: Literal["overshoot", "trend"] = "overshoot",
        dose: float = 0.6,
        share: float = 1.0,
        memory: float = 0.85,
        length: float = 4.0,
        count: float = 4.0,
    ) -> None:
        super().__init__(dose, share, memory, "noise", length=length)
        self.goal = goal
        self.count = count

    def aim(self, honest: Updates) -> Tensor:
        if self.goal == "trend":
            return super().aim(honest)
        units = unit(honest.values)
        line: Tensor = torch.linalg.eigh(honest.cosines()).eigenvectors[:, -1].to(units) @ units
        return line * (line @ (self.victims(honest) @ units)).sign()

    def push(self, aim: Tensor, peers: Tensor) -> Tensor:
        push = super().push(aim, peers)
        if self.goal == "trend":
            common = _common_ground(peers)
            push -= (push @ common).clamp(max=0) * common
        return push

    def length_of(self, layer: Layer, view: View) -> float:
        return self.length

    def claim(self, view: View) -> Tensor:
        return view.claiming(self.count)


def _common_ground(peers: Tensor) -> Tensor:
    """The unit vector that helps all these updates alike: the ridge regression of 1 on them."""
    units = unit(peers)
    ridged = units @ units.T + RIDGE * torch.eye(len(units)).to(units)
    return rescaled(torch.linalg.solve(ridged, units.new_ones(len(units))) @ units, 1.0)
