"""Min-Max and Min-Sum (Shejwalkar and Houmansadr, NDSS 2021), solved without a search."""

from abc import ABC, abstractmethod
from typing import Literal

from torch import Tensor

from fedthorn.attacks.base import Attack, Direction, View


class WithinHonestSpread(Attack, ABC):
    """Send μ + γ·p, as far along p as a bound taken from the known updates allows.

    The `direction` p is −σ ("std"), −μ ("mean") or −sign(μ) ("sign").
    """

    needs_peers = True

    def __init__(self, direction: Direction = "std") -> None:
        self.direction = direction

    def craft(self, view: View) -> Tensor:
        unit = view.against(self.direction)
        distances = view.known.squared_distances()
        from_mean = (distances.mean(1) - distances.mean() / 2).clamp(min=0)
        along = view.known.dot(unit)
        return view.mean + self.reach(distances, from_mean, along - along.mean()) * unit

    @abstractmethod
    def reach(self, distances: Tensor, from_mean: Tensor, along: Tensor) -> float:
        """γ, from ‖u_i − u_j‖², ‖u_i − μ‖² and (u_i − μ)·p, for a unit vector p."""


class MinMax(WithinHonestSpread):
    """No known update is further from the forgery than the two furthest are from each other."""

    def reach(self, distances: Tensor, from_mean: Tensor, along: Tensor) -> float:
        slack = (distances.max() - from_mean).clamp(min=0)
        return (along + (along.square() + slack).sqrt()).min().item()


class MinSum(WithinHonestSpread):
    """The forgery's summed squared distance to the known updates is at most the largest one's.

    That is the paper's bound. Its authors' code takes the smallest: `bound="min"`.
    """

    def __init__(self, direction: Direction = "std", bound: Literal["max", "min"] = "max") -> None:
        super().__init__(direction)
        self.bound = bound

    def reach(self, distances: Tensor, from_mean: Tensor, along: Tensor) -> float:
        return (from_mean.max() if self.bound == "max" else from_mean.min()).sqrt().item()
