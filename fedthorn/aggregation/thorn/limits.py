"""How much data and how long an update Thorn lets one client count for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.aggregation.thorn.evidence import MANY, TINY, leeway
from fedthorn.aggregation.updates import Updates

# Multiples of the trusted clients' median, for counts, norms and each layer's norm. A tighter limit
# does harm: it holds back the clients whose classes are under attack, and who pull hardest.
LIMIT = 2.5
OVERSIZED = 10.0

LEAST_LAYER_LIMIT = 0.05  # of the whole update's median, for a layer that most clients leave alone
SHORT = 0.5  # an update shorter than this cannot stand for the most data
FRAMING_LIMIT = 3.0  # how far the trusted median may exceed everyone's
# Shares of a round of median clients. Among few, one update at both limits would outweigh the rest.
MOST_PULL, MOST_PULL_AMONG_FEW = 1 / 3, 1 / 5


@dataclass(frozen=True)
class Limits:
    """What each voter is allowed."""

    counts: Tensor
    factors: Tensor
    """By which its update is shortened, as a `(layers, voters)` tensor."""
    pull: Tensor
    """Its count times its length, both as limited."""
    layer_pull: Tensor
    oversized: Tensor


def limit(updates: Updates, voters: Tensor, doubt: Tensor) -> Limits:
    """The limits on these rows. One that is wholly in doubt gets the median itself."""
    trusted = voters[doubt < 0.5]
    trusted = trusted if len(trusted) >= max(3, len(voters) / 3) else voters

    def usual(values: Tensor) -> Tensor:
        everyones = values.median(-1, keepdim=True).values
        theirs = values[..., trusted].median(-1, keepdim=True).values
        return theirs.minimum(FRAMING_LIMIT * everyones)

    by_layer = updates.layer_grams().diagonal(dim1=1, dim2=2).sqrt().clamp(min=TINY)
    norms, slack = by_layer.norm(dim=0), 1 + leeway(len(voters))
    lengths, claims = norms[voters] / usual(norms), updates.counts[voters] / usual(updates.counts)
    oversized = lengths > slack * OVERSIZED
    doubt = torch.where(oversized, 1.0, doubt)

    def at_most(multiple: float) -> Tensor:
        return doubt + (1 - doubt) * multiple

    allowed = lengths.minimum(at_most(slack * LIMIT))
    counts = claims.minimum(at_most(LIMIT) * (lengths / SHORT).clamp(max=1))
    share = MOST_PULL if len(voters) >= MANY else MOST_PULL_AMONG_FEW
    counts = counts.minimum(max(1, share * len(voters)) / allowed)
    longest = (slack * LIMIT * usual(by_layer)).maximum(LEAST_LAYER_LIMIT * usual(norms))
    factors = (allowed / lengths).minimum(longest / by_layer[:, voters])
    return Limits(
        counts,
        factors,
        pull=counts * allowed,
        layer_pull=counts * factors * by_layer[:, voters],
        oversized=oversized,
    )
