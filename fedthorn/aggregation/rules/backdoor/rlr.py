"""The robust learning rate (Ozdayi, Kantarcioglu and Gel, AAAI 2021)."""

import torch

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require


class RLR(Defense):
    """FedAvg's step, reversed in every coordinate in which |Σ sign(u_j)| < θ.

    Args:
        threshold: θ, as a share of the round. The paper has 8 of 40 clients, and 4 of 10.
    """

    needs_bound = True

    def __init__(self, threshold: float = 0.2) -> None:
        require(0 <= threshold <= 1, f"RLR's threshold is a share of the round, not {threshold}")
        self.threshold = threshold

    def aggregate(self, updates: Updates) -> Verdict:
        step = Verdict.weighted(updates, updates.counts).aggregate
        margins = torch.cat([block.sign().sum(0).abs() for _, block in updates.blocks()])
        return Verdict(step.where(margins / len(updates) >= self.threshold, -step))
