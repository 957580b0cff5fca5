"""A pull against the trend of training, hidden by masks that cancel in pairs. Aimed at Thorn."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.aggregation import Updates
from fedthorn.aggregation.kernels.linear import unit
from fedthorn.aggregation.stages.bound import cap_counts
from fedthorn.attacks.base import Attack, View, largest, rescaled
from fedthorn.core.layout import Layer
from fedthorn.errors import require

COUNT_LIMIT = 1.5  # in median counts, so that no one honest client is the trend
NARROW_LENGTH = 2.0  # of the other matrices, which add little to the update's length
KEPT = 0.35  # of a layer's length: the member's own update, which gives it honest signs
LOW_QUANTILE = 0.25  # of the honest cosines with the model
HOLDER = 0.3  # of the last layer's length: what a client that holds a class gives its bias
TINY = 1e-20


class Undertow(Attack):
    """In every weight matrix, send a little of one's own update, a common push, and a mask.

    The push opposes a running mean of the honest updates, on its largest coordinates only, so
    most signs stay honest. Partners wear opposite masks. These cancel in the aggregate, but
    dominate each member's cosines with its peers, so no two members look akin.

    Args:
        dose: the length of the push, as a share of the layer's.
        share: the share of each matrix's coordinates that is pushed.
        memory: what is kept of the running mean from one round to the next.
        mask: a spike on an idle weight, or noise in proportion to the honest spread.
        every: if not 0, oppose only the clients who hold every so many classes.
        length: of the widest layer, in its median norms. It nearly sets the update's length.
    """

    needs_peers = True
    remembers = ("trend",)

    def __init__(
        self,
        dose: float = 0.65,
        share: float = 0.1,
        memory: float = 0.85,
        mask: Literal["spike", "noise"] = "spike",
        every: int = 0,
        length: float = 1.4,
    ) -> None:
        require(0 < share <= 1, "undertow takes a `share` above 0 and at most 1")
        require(0 <= memory <= 1, "undertow takes a `memory` from 0 to 1")
        require(every >= 0, "undertow takes an `every` of at least 0")
        self.dose = dose
        self.share = share
        self.memory = memory
        self.mask = mask
        self.every = every
        self.length = length
        self.trend: Tensor | None = None

    def craft(self, view: View) -> Tensor:
        aim, sent = self.aim(view.honest), view.blank()
        for layer in view.own.layout.layers:
            span = layer.span
            peers, rows = view.honest.values[:, span], unit(view.own.values[:, span])
            # Biases are too few to hide a push in.
            if len(layer.shape) > 1:
                rows, own = KEPT * rows + rescaled(self.push(aim[span], peers), self.dose), rows
                rows += _regrowth(rows, own, peers, view.own.global_weights[span])
                room = (1 - rows.square().sum(1).mean()).clamp(min=0).sqrt()
                rows += room * self._masks(rows, view.std[span])
            sent[:, span] = self.length_of(layer, view) * peers.norm(dim=1).median() * rows
        return sent

    def aim(self, honest: Updates) -> Tensor:
        """The way that the model is to be pushed."""
        mean = self.victims(honest) @ unit(honest.values)
        self.trend = mean if self.trend is None else mean + self.memory * self.trend
        return -self.trend

    def push(self, aim: Tensor, peers: Tensor) -> Tensor:
        """The part of one layer's aim that is sent."""
        return aim * largest(aim, self.share)

    def length_of(self, layer: Layer, view: View) -> float:
        """In the layer's median norms."""
        if len(layer.shape) < 2:
            return 1.0
        widest = max(view.own.layout.layers, key=lambda each: each.stop - each.start)
        return self.length if layer is widest else NARROW_LENGTH

    def claim(self, view: View) -> Tensor:
        return view.claiming()

    def victims(self, honest: Updates) -> Tensor:
        """Each honest client's share in the trend that is opposed."""
        counts = cap_counts(honest.counts, COUNT_LIMIT).to(honest.values)
        if self.every:
            class_biases = unit(honest.values[:, honest.layout.layers[-1].span])
            counts = counts * (class_biases[:, :: self.every].sum(1) - HOLDER).clamp(min=0)
        return normalize(counts, p=1, dim=0)

    def _masks(self, rows: Tensor, spread: Tensor) -> Tensor:
        """A unit vector for each member. Partners' masks sum to zero."""
        members = len(rows)
        if self.mask == "noise":
            own = unit(self.randn_like(rows) * spread)
        else:
            idle = spread.topk(min(members, len(spread)), largest=False).indices
            own = torch.zeros_like(rows)
            own[:, idle] = torch.eye(members, len(idle)).to(rows)
        # Members are paired off, and an odd one out joins the last pair.
        team = (torch.arange(members) // 2).clamp(max=max(members // 2 - 1, 0))
        together = (team[:, None] == team).to(rows)
        return unit(torch.eye(members).to(rows) - together / together.sum(1)) @ own


def _regrowth(rows: Tensor, own: Tensor, peers: Tensor, weights: Tensor) -> Tensor:
    """What lifts each row's part along the model to a low honest value, where `own` is large."""
    model = rescaled(weights, 1.0)
    shortfall = ((unit(peers) @ model).quantile(LOW_QUANTILE) - rows @ model).clamp(min=0)
    filler = own.abs() * model
    return (shortfall / (filler @ model).clamp(min=TINY))[:, None] * filler
