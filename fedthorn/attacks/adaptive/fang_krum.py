"""The attack on Krum of Fang, Cao, Jia and Gong (USENIX Security 2020)."""

import math

import torch
from torch import Tensor

from fedthorn.attacks.base import Attack, View, length
from fedthorn.errors import require

HALVINGS = 20
"""The paper stops at λ = 1e-5. A relative limit suits updates of any size."""


class FangKrum(Attack):
    """Send −λ·sign(μ), halving λ from the paper's upper bound until Krum would pick it.

    Under partial knowledge Krum is played on the attackers' honest updates and one forgery, then
    on more copies of it until one is picked. Every trial needs only inner products.

    Args:
        reach: a fixed λ in place of the search. FedRoLA's code sends 0.01 under partial knowledge.
    """

    needs_peers = True

    def __init__(self, reach: float | None = None) -> None:
        require(reach is None or reach > 0, f"Fang's reach must be positive, not {reach}")
        self.reach = reach

    def craft(self, view: View) -> Tensor:
        signs = view.mean.sign()
        return signs.mul_(-(self.reach or self.search(view, signs)))

    def search(self, view: View, signs: Tensor) -> float:
        rows = view.others or list(range(len(view.known)))
        between = view.known.squared_distances()[rows][:, rows]
        squares = view.known.gram().diagonal()[rows]
        along, size = view.known.dot(signs)[rows], length(signs) ** 2

        reach = 0.0
        for copies in [len(view.own)] if view.others else range(1, len(view.own) + 1):
            bound = upper_bound(between, squares, copies) / math.sqrt(len(signs))
            for halvings in range(HALVINGS + 1):
                reach = bound / 2**halvings
                if krum_picks_copy(between, squares + 2 * reach * along + reach**2 * size, copies):
                    return reach
        return reach


def upper_bound(between: Tensor, squares: Tensor, copies: int) -> float:
    """The paper's Theorem 1, times √d: no longer forgery can be picked."""
    honest = len(between)
    closest = _scores(between.sqrt(), honest - 2).min()
    return (closest / max(1, honest - copies - 1) + squares.max().sqrt()).item()


def krum_picks_copy(between: Tensor, to_forgery: Tensor, copies: int) -> bool:
    """From the squared distances among the honest updates, and from each to the forgery."""
    honest = len(between)
    distances = torch.zeros((honest + copies,) * 2, dtype=torch.float64)
    distances[:honest, :honest] = between
    distances[honest:, :honest] = to_forgery
    distances[:honest, honest:] = to_forgery[:, None]
    scores = _scores(distances, honest - 2)
    return bool(scores[honest] < scores[:honest].min())


def _scores(distances: Tensor, neighbours: int) -> Tensor:
    """Each row's sum over its nearest neighbours. The nearest of all is itself, at zero."""
    return distances.sort(1).values[:, : max(1, neighbours) + 1].sum(1)
