"""One round as Thorn sees it: the angles between updates, and their sizes beside the usual ones."""

import math

import numpy as np
import torch
from torch import Tensor

from fedthorn.aggregation import sizes
from fedthorn.aggregation.kernels.linear import gram, unit
from fedthorn.aggregation.sizes import MANY, middle
from fedthorn.aggregation.thorn.constants import GROSS, LIMIT, SKEW
from fedthorn.aggregation.thorn.records import Records, folded
from fedthorn.aggregation.thorn.sketch import sketch
from fedthorn.aggregation.updates import Updates


class Geometry:
    """The clients in `rows`, who have trained. Counts and lengths are held as logarithms."""

    def __init__(self, updates: Updates, rows: Tensor, records: Records, key: int) -> None:
        self.n = n = len(rows)
        self.many = n >= MANY
        self.records = records
        self.new = ~records.signature.any(1)
        self.held = records.score >= 1
        self.usual = ~self.held if 2 * self.held.sum() < n else torch.ones_like(self.held)
        """The clients who set what is usual: those not flagged last time, if they are most."""

        self.sketches, *of_signs = sketch(updates, key, signs=self.many)[:, rows]
        self.units = unit(self.sketches)
        self.cosines = cosines(self.units)
        self.support = majority_cosine(self.cosines)
        self.sign_support = majority_cosine(cosines(unit(of_signs[0]))) if self.many else None
        self.surprise = 1 - (unit(folded(self.units)) * unit(records.signature)).sum(1)
        """From 0 for a client that sends what it always has, to 2. A newcomer's is 1."""
        self.skew = skew_allowance(updates, n)
        self.chance = 2 / updates.layout.size
        """Added to thresholds, since in a model of very few values any angle can occur."""

        self.claims, self.lengths = updates.counts[rows].log(), updates.norms()[rows].log()
        self.vouched = updates.vouched[rows]
        self.median_count = middle(self.claims[self.usual])
        self.median_length = middle(self.lengths[self.usual])
        self.counts = self.claims.minimum(self._credible()).where(~self.vouched, self.claims)
        self.excess_length = sizes.excess_length(self.counts, self.lengths, self.usual).exp()
        """Each length as a multiple of the usual one for its count."""

    def above_usual(self, values: Tensor) -> Tensor:
        return values - middle(values[self.usual])

    def supported(self) -> Tensor:
        """Whether a majority agrees with each client a quarter as well as with the median one."""
        return self.support > middle(self.support).clamp(min=0) / 4

    def shortening(self) -> Tensor:
        """The factor that holds each update to the length that its count allows."""
        factors = (LIMIT / self.excess_length).clamp(max=1)
        if self.many:
            longest = sizes.ceiling(self.lengths[self.usual], LIMIT)
            factors = factors.minimum((longest - self.lengths).exp().where(~self.vouched, 1.0))
        return factors

    def _credible(self) -> Tensor:
        """The most data that each client is believed to have.

        Among few, one site may dwarf the rest. That is believed so far as a majority agrees with
        it and its length bears it out: k times the steps go at least √k times as far.
        """
        ceiling = sizes.ceiling(self.claims[self.usual], LIMIT)
        if self.many:
            return ceiling
        borne_out = math.log(LIMIT) + 2 * (self.lengths - self.median_length)
        borne_out = self.median_count + borne_out.clamp(max=2 * math.log(GROSS))
        believed = self.claims.minimum(borne_out.maximum(ceiling).where(self.supported(), ceiling))
        smaller = self.claims <= self.claims[:, None]  # a larger site is believed at least as far
        return believed.where(smaller, -math.inf).amax(1).where(self.supported(), believed)


def cosines(units: Tensor) -> Tensor:
    return gram(units.float()).double().clamp_(-1, 1)


def majority_cosine(cosines: Tensor) -> Tensor:
    """The ⌊n/2⌋-th largest cosine with another: how far a majority, itself included, agrees."""
    rank = (len(cosines) - 1) // 2  # from the lowest, with its own cosine of 1 on top
    return torch.from_numpy(np.partition(cosines.numpy(), rank, axis=1)[:, rank].copy())


def skew_allowance(updates: Updates, clients: int) -> float:
    """SKEW / (k − 1)², for the k sides into which label skew can split the clients.

    Sites with unlike shares of two classes pull the model opposite ways, and so do three sites
    with unlike classes. The last matrix's narrower side stands in for the number of classes.
    """
    matrices = [layer.shape for layer in updates.layout.layers if len(layer.shape) > 1]
    sides = min(clients, matrices[-1][0], math.prod(matrices[-1][1:])) if matrices else clients
    return SKEW / max(1, sides - 1) ** 2
