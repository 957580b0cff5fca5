"""Long, heavy updates that make the server overshoot. Aimed at Thorn."""

from typing import Literal

import torch
from torch import Tensor

from fedthorn.aggregation import Updates
from fedthorn.attacks.base import View, largest, rescaled
from fedthorn.attacks.undertow import KEPT, Undertow, _regrowth, _unit

RIDGE = 0.6  # Thorn's, in a round of thirty


class Surge(Undertow):
    """Wear undertow's noise masks, at the greatest length and count that Thorn finds plausible.

    Thorn limits such updates, but lengthens its step to make up for the limits and for masks
    that cancel. The push opposes nothing that the honest clients agree on, so it is not suspected.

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

    def craft(self, view: View) -> Tensor:
        honest = view.known.select(view.others) if view.others else view.known
        aim, sent = self._aim(honest), view.blank()
        for layer in view.own.layout.layers:
            span = layer.span
            peers, rows = honest.values[:, span], _unit(view.own.values[:, span])
            if len(layer.shape) > 1:
                push = aim[span] * largest(aim[span], self.share)
                if self.goal == "trend":
                    common = _common_ground(peers)
                    push -= (push @ common).clamp(max=0) * common
                poisoned = KEPT * rows + rescaled(push, self.dose)
                poisoned += _regrowth(poisoned, rows, peers, view.own.global_weights[span])
                room = (1 - poisoned.square().sum(1).mean()).clamp(min=0).sqrt()
                rows = poisoned + room * self._masks(poisoned, view.std[span])
            sent[:, span] = self.length * peers.norm(dim=1).median() * rows
        return sent

    def claim(self, view: View) -> Tensor:
        return (self.count * view.known.counts.median()).expand(len(view.own))

    def _aim(self, honest: Updates) -> Tensor:
        units = _unit(honest.values)
        mean = self._victims(honest) @ units
        if self.goal == "trend":
            self.trend = mean if self.trend is None else mean + self.memory * self.trend
            return -self.trend
        line: Tensor = torch.linalg.eigh(honest.cosines()).eigenvectors[:, -1].to(units) @ units
        return line * (line @ mean).sign()


def _common_ground(peers: Tensor) -> Tensor:
    """The unit vector that helps all these updates alike: the ridge regression of 1 on them."""
    units = _unit(peers)
    ridged = units @ units.T + RIDGE * torch.eye(len(units)).to(units)
    return rescaled(torch.linalg.solve(ridged, units.new_ones(len(units))) @ units, 1.0)
