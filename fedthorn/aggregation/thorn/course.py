"""The course that training has taken, against which each new update is read."""

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import unit
from fedthorn.aggregation.thorn.constants import SPREADS, TINY
from fedthorn.aggregation.thorn.geometry import Geometry
from fedthorn.aggregation.thorn.records import SIGNATURE, folded, rows_of
from fedthorn.aggregation.thorn.sketch import WIDTH
from fedthorn.core.state import Stateful


class Course(Stateful):
    """Its vectors are sketches."""

    remembers = ("progress", "longest", "step", "clients", "sent")

    def __init__(self) -> None:
        self.progress = torch.zeros(WIDTH, dtype=torch.float64)
        """The sum of all steps."""
        self.longest = 0.0
        """The highest median length of any round."""
        self.step = torch.zeros(SIGNATURE, dtype=torch.float64)
        self.clients: list[int] = []
        self.sent = torch.zeros(0, SIGNATURE)
        """What these `clients` sent in the last round, from which came that `step`."""

    def distress(self, g: Geometry) -> float:
        """The median length over its highest yet, which falls as the model fits the majority."""
        length = g.median_length.exp().item()
        return length / max(self.longest, length)

    def alignment(self, g: Geometry) -> Tensor:
        """Each update's cosine with the sum of all steps."""
        return g.units @ unit(self.progress)

    def curvature(self, g: Geometry) -> Tensor:
        """The cosine between the last step and the change in each update, or 0 if it was absent."""
        before = rows_of(g.clients, self.clients, self.sent).double()
        return unit(folded(g.sketches) - before) @ unit(self.step) * before.any(1)

    def relaxation(self, g: Geometry, factors: Tensor) -> Tensor:
        """Aitken's 1 / (1 + r), for a step that would take back r times the last one.

        Colluders need oppose nobody to make the model overshoot, further in every round.
        """
        back = -folded(factors @ g.sketches) @ self.step / self.step.square().sum().clamp(min=TINY)
        return 1 / (1 + g.exposure.mean() * back.clamp(0, SPREADS))

    def advance(self, g: Geometry, factors: Tensor) -> None:
        step = factors @ g.sketches
        self.progress, self.step = self.progress + step, folded(step)
        self.longest = max(self.longest, g.median_length.exp().item())
        self.clients, self.sent = list(g.clients), folded(g.sketches).float()
