"""LIE and IPM tuned each round against the defence (Allouah et al., AISTATS 2023; ByzFL)."""

from abc import ABC, abstractmethod

from torch import Tensor

from fedthorn.attacks.adaptive.rehearsal import Rehearsal, most_damaging
from fedthorn.attacks.base import Attack, View

STEP = 10**0.5
GRID = tuple(sign * STEP**power for sign in (1, -1) for power in range(-2, 5))
"""Strengths from 0.1 to 100, of either sign."""


class Optimized(Attack, ABC):
    """Send the member of a family that moves the defence's aggregate furthest from the mean."""

    studies_defense = True
    needs_peers = True

    def craft(self, view: View) -> Tensor:
        rehearsal = Rehearsal(view, self.vectors(view), int(self.rng.integers(2**63)))
        strength = most_damaging(
            lambda strength: rehearsal.displacement(self.coefficients(strength)), GRID, STEP
        )
        return rehearsal.forgery(self.coefficients(strength))

    @abstractmethod
    def vectors(self, view: View) -> list[Tensor]:
        """What the family's members are made of."""

    @abstractmethod
    def coefficients(self, strength: float) -> list[float]:
        """How much of each vector the member of this strength holds."""


class OptimizedLIE(Optimized):
    """Send μ − z·σ, with the most damaging z."""

    def vectors(self, view: View) -> list[Tensor]:
        return [view.mean, view.std]

    def coefficients(self, strength: float) -> list[float]:
        return [1.0, -strength]


class OptimizedIPM(Optimized):
    """Send −ε·μ, with the most damaging ε."""

    def vectors(self, view: View) -> list[Tensor]:
        return [view.mean]

    def coefficients(self, strength: float) -> list[float]:
        return [-strength]
