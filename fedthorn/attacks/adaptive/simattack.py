"""SimAttack (Yan, Wang, Yuan and Li, KDD 2024, Appendix B): FedRoLA's authors against FedRoLA."""

import math

import torch
from torch import Tensor

from fedthorn.aggregation.updates import cosine
from fedthorn.attacks.base import Attack, View, largest, length
from fedthorn.errors import require

SMALLEST_SHARE, SHARE_STEP = 0.01, 0.1
QUANTILE = 0.05
GRID_POINTS = 100


class SimAttack(Attack):
    """Algorithm 4. Send μ − λ·sign(μ) on a share of the coordinates, the honest update elsewhere.

    λ is the largest that keeps a cosine of `tau` with μ, and leaves the forgery as like every
    known update as all but 5% of their pairs are like each other.

    Args:
        tau: the least cosine between the forgery and μ.
        max_share: where the share starts, and its cap. It seldom falls, so at the authors' 0.99
            the attackers are near copies. A lower cap hides them better and poisons less.
    """

    needs_peers = True
    remembers = ("share", "last_weights", "last_poison")

    def __init__(self, tau: float = 0.01, max_share: float = 0.99) -> None:
        require(0 < tau < 1, f"SimAttack's tau is a cosine between 0 and 1, not {tau}")
        require(
            SMALLEST_SHARE <= max_share <= 1,
            f"SimAttack's max-share is between {SMALLEST_SHARE} and 1, not {max_share}",
        )
        self.tau = tau
        self.max_share = max_share
        self.share = max_share
        self.last_weights: Tensor | None = None
        self.last_poison: Tensor | None = None

    def craft(self, view: View) -> Tensor:
        self.adjust_share(view.own.global_weights)
        signs = self.select_signs(view)
        attacked = signs != 0
        poison = view.mean.sub(signs, alpha=self.search(view, signs)).mul_(attacked)
        self.last_weights, self.last_poison = view.own.global_weights, poison
        return torch.where(attacked, poison, view.own.values, out=view.blank())

    def adjust_share(self, weights: Tensor) -> None:
        """Algorithm 5: attack more coordinates if the model followed the last poison."""
        if self.last_weights is not None and self.last_poison is not None:
            followed = (weights - self.last_weights) @ self.last_poison > 0
            share = self.share + (SHARE_STEP if followed else -SHARE_STEP)
            self.share = min(max(share, SMALLEST_SHARE), self.max_share)

    def select_signs(self, view: View) -> Tensor:
        """sign(μ) on the coordinates where |μ| is largest in each layer, and 0 elsewhere."""
        signs = view.mean.sign()
        for layer in view.own.layout.layers:
            signs[layer.span] *= largest(view.mean[layer.span], self.share)
        return signs

    def search(self, view: View, signs: Tensor) -> float:
        """Equation 7, on a grid from 0 to Lemma 1's λ."""
        known = view.known
        with_mean, with_signs = known.gram().mean(1), known.dot(signs)
        square, overlap, size = (
            with_mean.mean().item(),
            with_signs.mean().item(),
            length(signs) ** 2,
        )
        if square <= 0 or overlap <= 0:
            return 0.0
        limit = largest_reach(square, overlap, size, self.tau)
        if len(known) == 1:
            return limit
        reaches = torch.linspace(0, limit, GRID_POINTS + 1, dtype=torch.float64)[:, None]
        lengths = (square - 2 * reaches * overlap + reaches**2 * size).clamp(min=0).sqrt()
        likeness = cosine(with_mean - reaches * with_signs, lengths * known.norms())
        first, second = torch.triu_indices(len(known), len(known), offset=1)
        fits = likeness.amin(1) >= known.cosines()[first, second].quantile(QUANTILE)
        return (reaches.flatten() * fits).max().item()


def largest_reach(square: float, overlap: float, size: float, tau: float) -> float:
    """Lemma 1: the λ with cos(μ − λs, μ) = τ, from ‖μ‖², μ·s and ‖s‖², without its singularity."""
    sine = math.sqrt(1 - tau**2)
    return square * sine / (overlap * sine + tau * math.sqrt(max(0, square * size - overlap**2)))
