"""FLAIR (Sharma et al., AsiaCCS 2023): attackers flip too many signs, or too few."""

import torch
from torch import Tensor

from fedthorn.aggregation.base import CountingDefense, Verdict, lowest
from fedthorn.aggregation.kernels.linear import squared_norms
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class FLAIR(CountingDefense):
    """a = Σ softmax(r)_i·u_i over the round's clients. Needs n > 2f.

    The f lowest and f highest `flip_scores` lose 1 − 2f/n of reputation r; the rest gain 2f/n.

    Args:
        decay: the factor on a client's reputation each time it takes part.
    """

    needs_bound = True
    tracks_clients = True
    remembers = ("reputations", "direction")

    def __init__(self, assumed_malicious: int | None = None, decay: float = 0.99) -> None:
        super().__init__(assumed_malicious)
        require(0 <= decay <= 1, f"FLAIR's decay must be from 0 to 1, not {decay}")
        self.decay = decay
        self.reputations: dict[int, float] = {}
        self.direction: Tensor | None = None

    def aggregate(self, updates: Updates) -> Verdict:
        n = len(updates)
        updates, attackers = self.assume(updates)
        scores = flip_scores(updates, self.direction)
        low, high = lowest(scores, attackers).tolist(), (~lowest(scores, n - attackers)).tolist()
        reasons = []
        for client, too_low, too_high in zip(updates.clients, low, high, strict=True):
            change = 2 * attackers / n - (too_low or too_high)
            self.reputations[client] = self.decay * self.reputations.get(client, 0.0) + change
            reason = (
                f"among the {attackers} that oppose the last step {'least' if too_low else 'most'}"
            )
            reasons.append(reason if too_low or too_high else "")

        reputations = scores.new_tensor([self.reputations[client] for client in updates.clients])
        verdict = Verdict.weighted(updates, reputations.softmax(0), reasons)
        self.direction = verdict.aggregate.sign()
        return verdict


def flip_scores(updates: Updates, direction: Tensor | None) -> Tensor:
    """Σ u_ij² over the coordinates whose sign differs from `direction`, the last step's signs."""
    if direction is None:
        return updates.norms().square()
    # Keep what is negative where the direction is 1, positive where it is −1, and all at 0.
    least = torch.where(direction < 0, 0.0, -torch.inf)
    most = torch.where(direction > 0, 0.0, torch.inf)
    return updates.total(
        lambda span: squared_norms(updates.columns(span).clamp(least[span], most[span]))
    ).cpu()
