"""One round as Thorn sees it: the angles between updates, and their sizes beside the usual ones."""

import math

import torch
from torch import Tensor

from fedthorn.aggregation import sizes
from fedthorn.aggregation.kernels.linear import gram, unit
from fedthorn.aggregation.sizes import MANY, middle
from fedthorn.aggregation.thorn.constants import (
    FEWEST_TO_JUDGE,
    GROSS,
    LIMIT,
    MEMORY,
    OPPOSITION,
    TINY,
)
from fedthorn.aggregation.thorn.inputs import overlaps
from fedthorn.aggregation.thorn.records import Archive, folded
from fedthorn.aggregation.thorn.sketch import sketch
from fedthorn.aggregation.updates import Updates


class Geometry:
    """The clients in `rows`, who have trained. Counts and lengths are held as logarithms."""

    def __init__(
        self, updates: Updates, rows: Tensor, archive: Archive, key: int, round: int
    ) -> None:
        self.n = n = len(rows)
        self.many = n >= MANY
        self.clients = [updates.clients[row] for row in rows.tolist()]
        self.records = records = archive.read(self.clients)
        self.held = records.score >= 1
        self.usual = ~self.held | (4 * (~self.held).sum() <= n)
        """The witnesses, who set what is usual: those not flagged last time, unless too few."""
        self.skew = skew_allowance(updates)
        self.chance = GROSS / updates.layout.size
        """Added to thresholds, since in a model of very few values any angle can occur."""

        sketches = sketch(updates, rows, key, signs=self.many)
        self.sketches, self.kept = sketches.values, sketches.kept
        self.units = unit(self.sketches)
        self.cosines = cosines(self.units)
        self.support = self.majority(self.cosines)
        self.input_overlap, self.feature_overlap = self._overlaps(updates, rows)
        self.surprise = 1 - (unit(folded(self.units)) * unit(records.signature)).sum(1)
        """From 0 for a client that sends what it always has, to 2. A newcomer's is 1."""
        self.exposure = self._exposure(round)

        self.sign_discord = records.sign_discord
        if self.many:
            self.sign_support = self.majority(cosines(unit(sketches.signs)))
            """Signs weigh every coordinate alike, so skew, which moves few, hardly shows."""
            today = self.above_usual(-self.sign_support)
            self.sign_discord = today.lerp(records.sign_discord, MEMORY**2)

        self.claims, self.lengths = updates.counts[rows].log(), updates.norms()[rows].log()
        self.vouched = updates.vouched[rows]
        self.median_count = self.median(self.claims)
        self.median_length = self.median(self.lengths)
        supported = self.support > middle(self.support).clamp(min=0) / 4
        self.counts = self.claims.minimum(self._credible(supported))
        self.counts = self.claims.where(self.vouched, self.counts)
        # A site that nobody agrees with must not show what length goes with its own count.
        fitted = self.usual & supported
        fitted = self.usual if self.many or fitted.sum() < FEWEST_TO_JUDGE else fitted
        self.excess_length = sizes.excess_length(self.counts, self.lengths, fitted).exp()
        """Each length as a multiple of the usual one for its count."""

    def median(self, values: Tensor) -> Tensor:
        return middle(values[self.usual])

    def above_usual(self, values: Tensor) -> Tensor:
        return values - self.median(values)

    def majority(self, cosines: Tensor) -> Tensor:
        """The ⌊m/2⌋-th largest cosine with another of the m witnesses: how far most agree."""
        others = cosines.clone().fill_diagonal_(-1)[:, self.usual].numpy()
        rank = others.shape[1] - max(1, others.shape[1] // 2)
        others.partition(rank, axis=1)
        return torch.from_numpy(others[:, rank].copy())

    def _exposure(self, round: int) -> Tensor:
        """From 0 to 1: how far the limits on colluders apply to each of many clients.

        Where the same clients send much the same in every round, FedAvg has found their balance,
        and a limit would only upset it. So they apply to a fresh sample, and to a surprising
        update. With two classes they cannot: those who hold the rarer one are a bloc, and needed.
        """
        turnover = (self.records.last_round != round - 1).double().mean()
        unsettled = (self.above_usual(self.surprise) / OPPOSITION).maximum(2 * turnover)
        return unsettled.clamp(0, 1) * (1 - self.skew) * self.many

    def _overlaps(self, updates: Updates, rows: Tensor) -> Tensor:
        """How far a majority's inputs are like each client's, as a share of what is usual.

        They are read among few clients, in the first and the last matrix that all of them train.
        """
        matrices = [layer for layer in updates.layout.layers if len(layer.shape) > 1]
        common = [] if self.many else [m for m in matrices if updates.norms(m)[rows].all()]
        if not common:
            return torch.ones(2, self.n, dtype=torch.float64)
        ends, shares = (common[0], common[-1]), {}
        for layer in set(ends):
            shared = self.majority(overlaps(updates, rows, layer)).clamp(min=TINY)
            shares[layer] = (shared / self.median(shared)).clamp(max=1)
        return torch.stack([shares[layer] for layer in ends]) ** (1 - self.skew)

    def _credible(self, supported: Tensor) -> Tensor:
        """The most data that each client is believed to have.

        Among few, one site may dwarf the rest. That is believed so far as a majority agrees with
        it and its length bears it out: k times the steps go at least √k times as far.
        """
        ceiling = sizes.ceiling(self.claims[self.usual], LIMIT)
        if self.many:
            return ceiling
        borne_out = math.log(LIMIT) + 2 * (self.lengths - self.median_length)
        borne_out = self.median_count + borne_out.clamp(max=2 * math.log(GROSS))
        believed = self.claims.minimum(borne_out.maximum(ceiling).where(supported, ceiling))
        smaller = self.claims <= self.claims[:, None]  # a larger site is believed at least as far
        return believed.where(smaller, -math.inf).amax(1).where(supported, believed)


def cosines(units: Tensor) -> Tensor:
    return gram(units.float()).double().clamp_(-1, 1)


def skew_allowance(updates: Updates) -> float:
    """1 / (k − 1)² for k classes, since sites with unlike shares of few pull opposite ways.

    The last matrix's narrower side stands in for k.
    """
    matrices = [layer.shape for layer in updates.layout.layers if len(layer.shape) > 1]
    classes = min(matrices[-1][0], math.prod(matrices[-1][1:])) if matrices else math.inf
    return 1 / max(1, classes - 1) ** 2
