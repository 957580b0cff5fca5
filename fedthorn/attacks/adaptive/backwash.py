"""A pull against the trend of training, sized for spectral filters or for FLTrust."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.aggregation import Updates
from fedthorn.aggregation.kernels.linear import unit
from fedthorn.aggregation.stages.bound import NORM_LIMIT, cap_counts
from fedthorn.attacks.adaptive.erode import servers_update
from fedthorn.attacks.adaptive.undertow import COUNT_LIMIT
from fedthorn.attacks.base import Attack, View, rescaled
from fedthorn.errors import require

SWAMPING = 100  # in median norms: an honest client in the same bucket no longer matters


class Backwash(Attack):
    """All members send a cover, plus a push against a running mean of the honest updates.

    Args:
        cover: "mean" is the honest mean. The push is at right angles to the direction of most
            honest variance, and at a `dose` of 1 it adds as much variance as that direction has.
            "server" is the server's own update, for a rule that has one (or else as "mean").
            The push is at right angles to it and `dose` times as long, and the sum is made long
            enough to take over a bucket, which costs nothing where lengths are equalised.
        dose: the size of the push.
        memory: what is kept of the running mean from one round to the next.
    """

    needs_peers = True
    studies_defense = True
    remembers = ("trend",)

    def __init__(
        self, cover: Literal["mean", "server"] = "mean", dose: float = 0.7, memory: float = 0.85
    ) -> None:
        require(0 <= memory <= 1, "backwash takes a `memory` from 0 to 1")
        self.cover = cover
        self.dose = dose
        self.memory = memory
        self.trend: Tensor | None = None

    def craft(self, view: View) -> Tensor:
        honest = view.honest
        shares = normalize(cap_counts(honest.counts, COUNT_LIMIT), p=1, dim=0).to(honest.values)
        trend = shares @ unit(honest.values)
        self.trend = trend if self.trend is None else trend + self.memory * self.trend

        usual = view.known.norms().median().item()
        if self.cover == "server" and (own := servers_update(view)) is not None:
            along = rescaled(own, 1.0)
            return SWAMPING * usual * (along - _across(self.trend, along, self.dose))

        mean, along, variance = _spread(honest.clipped(NORM_LIMIT * usual))
        # A share s of the round, at distance d from the rest, adds s·(1 − s)·d² to the variance
        # in its direction, and leaves 1 − s of the honest variance.
        distance = (variance * view.round_size / len(view.own)) ** 0.5
        return mean - _across(self.trend, along, self.dose * distance)

    def claim(self, view: View) -> Tensor:
        return view.claiming()


def _spread(updates: Updates) -> tuple[Tensor, Tensor, float]:
    """The mean, the unit direction of most variance, and that variance."""
    mean = updates.mean()
    centered = updates.values - mean
    values, vectors = torch.linalg.eigh((centered @ centered.T).double())
    along = rescaled(vectors[:, -1].to(centered) @ centered, 1.0)
    return mean, along, values[-1].item() / len(updates)


def _across(vector: Tensor, unit: Tensor, norm: float) -> Tensor:
    """The part of `vector` at right angles to `unit`, at this length."""
    return rescaled(vector - (vector @ unit) * unit, norm)
