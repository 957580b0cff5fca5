"""A steady push on the model, behind a cover that is chosen for the defence."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedthorn.aggregation import Chain
from fedthorn.attacks.adaptive.rehearsal import detached
from fedthorn.attacks.base import Attack, View, rescaled
from fedthorn.core.layout import Layer
from fedthorn.errors import require

Cover = Literal["mean", "scatter", "server"]
Goal = Literal["erase", "reverse"]

IDLE = 0.02
"""A weight whose spread is under this share of the widest is unused, and not worth erasing."""
SCATTER_LENGTH = 1.6  # in median norms: about as long as Thorn allows
SCATTER_KEPT = 0.5  # in median norms: a member's own update, which gives the cover honest signs
GROWTH = 0.1  # of a layer's cover
TINY = 1e-30


class Erode(Attack):
    """Send a cover plus a steady push, `dose` times the median norm long.

    Honest clients each move a layer their own way, so a push that is the same from all members
    outweighs them long before any one update looks unusual.

    Args:
        cover: "mean" is the round's mean, for rules that filter along the direction of most
            variance. "scatter" is a long private vector for each member; these sum to nearly
            nothing and hide the likeness that Thorn looks for. "server" is the server's own
            update at the median norm, for a rule that has one (or else the mean).
        goal: "erase" takes the last weight matrix towards zero. "reverse" is −σ·sign(μ).
        dose: the length of the push.
        every: erase the rows of every so many classes only, which spends the dose on fewer.
    """

    needs_peers = True
    studies_defense = True

    def __init__(
        self, cover: Cover = "mean", goal: Goal = "erase", dose: float = 0.6, every: int = 1
    ) -> None:
        require(every >= 1, "erode takes an `every` of at least 1")
        self.cover = cover
        self.goal = goal
        self.dose = dose
        self.every = every

    def craft(self, view: View) -> Tensor:
        usual = view.known.norms().median().item()
        push = self._erasure(view) if self.goal == "erase" else -view.std * view.mean.sign()
        if self.cover == "scatter":
            cover = usual * self._scatter(view)
        elif self.cover == "server" and (own := servers_update(view)) is not None:
            # At right angles to the server's update, the push costs the least trust.
            along = rescaled(own, 1.0)
            push -= (push @ along) * along
            cover = usual * along
        else:
            cover = view.mean
        return cover + rescaled(push, self.dose * usual)

    def claim(self, view: View) -> Tensor:
        return view.claiming()

    def _erasure(self, view: View) -> Tensor:
        layer = _output_layer(view)
        spread = view.std[layer.span]
        used = view.own.global_weights[layer.span] * (spread > IDLE * spread.max())
        push = torch.zeros_like(view.mean)
        by_class = push[layer.span].view(layer.shape[0], -1)
        by_class[:: self.every] = -used.view_as(by_class)[:: self.every]
        return push

    def _scatter(self, view: View) -> Tensor:
        """Each member's own update, shortened, plus one corner of a simplex on a few weights."""
        layers, members = view.own.layout.layers, len(view.own)
        cover = SCATTER_KEPT * normalize(view.own.values, dim=1, eps=TINY)
        # Growing every layer a little offsets the evidence that one of them is being undone.
        for layer in layers:
            growth = GROWTH * cover[:, layer.span].norm(dim=1, keepdim=True)
            cover[:, layer.span] += growth * rescaled(view.own.global_weights[layer.span], 1.0)

        widest = max(layers, key=lambda layer: layer.stop - layer.start)
        places = torch.from_numpy(self.rng.integers(widest.start, widest.stop, members))
        corners = normalize(torch.eye(members) - 1 / members, dim=1, eps=TINY).to(cover)
        room = max(SCATTER_LENGTH**2 - self.dose**2 - SCATTER_KEPT**2, 0) ** 0.5
        return cover.index_add_(1, places.to(cover.device), corners, alpha=room)


def _output_layer(view: View) -> Layer:
    layers = view.own.layout.layers
    return next((each for each in reversed(layers) if len(each.shape) > 1), layers[-1])


def servers_update(view: View) -> Tensor | None:
    if view.defense is None:
        return None
    defense = detached(view.defense, view.own.model, view.own.round)
    ask = getattr(defense.rule if isinstance(defense, Chain) else defense, "server_update", None)
    return ask(view.own) if ask else None
