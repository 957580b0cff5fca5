"""PoisonedFL (Xie, Fang and Gong, CVPR 2025): the same push in every round, so that it adds up."""

import math

from torch import Tensor

from fedthorn.attacks.base import Attack, View, length, rescaled, shared_draws
from fedthorn.errors import require

DECAY, SMALLEST_SCALE = 0.7, 0.5
SIGNIFICANT = 2.326
"""The normal quantile of a one-sided test at 1%."""


class PoisonedFL(Attack):
    """Send c·‖g‖·(v/‖v‖)⊙s, for fixed random signs s and the last global change g.

    v = |g − ‖g‖·b/‖b‖| estimates the honest part of g, where b is the last forgery. Every
    `period` rounds, c shrinks from `scale` unless the model has moved along s. Clients with the
    same `key` draw the same s without talking to each other.

    After rounds without an attacker, g is the mean change per round. At first it is μ.
    """

    remembers = ("scale", "signs", "last", "last_sent", "tested")

    def __init__(self, scale: float = 8.0, period: int = 50, key: int = 0) -> None:
        require(period >= 1, f"PoisonedFL's period must be at least 1 round, not {period}")
        self.scale = scale
        self.period = period
        self.key = key
        self.signs: Tensor | None = None
        self.last_sent: Tensor | None = None
        # Each a round and its global weights: of the last attack, and of the last test of c.
        self.last: tuple[int, Tensor] | None = None
        self.tested: tuple[int, Tensor] | None = None

    def craft(self, view: View) -> Tensor:
        round, weights = view.own.round, view.own.global_weights
        if self.signs is None:
            self.signs = shared_draws(self.key, weights).sign_()
        self.adjust_scale(round, weights, self.signs)

        change = honest = view.mean
        if self.last is not None and self.last_sent is not None:
            then, before = self.last
            change = (weights - before).div_(max(1, round - then))
            honest = change - rescaled(self.last_sent, length(change))
        self.last = (round, weights)
        self.last_sent = rescaled(honest.abs(), self.scale * length(change)).mul_(self.signs)
        return self.last_sent

    def adjust_scale(self, round: int, weights: Tensor, signs: Tensor) -> None:
        """Shrink c if no more coordinates have moved along s than chance would move."""
        if self.tested is not None:
            then, before = self.tested
            if round - then < self.period:
                return
            followed = int(((weights - before) * signs > 0).sum())
            chance = (len(signs) + SIGNIFICANT * math.sqrt(len(signs))) / 2
            if followed < chance and DECAY * self.scale >= SMALLEST_SCALE:
                self.scale *= DECAY
        self.tested = (round, weights)
