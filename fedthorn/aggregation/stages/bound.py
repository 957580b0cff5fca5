"""The limit on what one client can do, put before every rule that lacks one."""

import torch
from torch import Tensor

from fedthorn.aggregation import sizes
from fedthorn.aggregation.base import Stage
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require

NORM_LIMIT = 1.25
COUNT_LIMIT = 2.0
MOST_LEEWAY = 3.0


class Bound(Stage):
    """Clip norms at `norm` times the round's median, and counts at `count` times theirs.

    Of two middle values the lower is taken, so that half of a round cannot raise a limit.

    That would cut a large site twice where sites are few and unequal. So under 16 clients, counts
    may reach as far as the others' spread bears out, and a norm is compared with the usual one for
    such a count. A count that the operator vouches for is never cut.

    Where one of so few sites outweighs all the others, clipping them hands it the model, and a
    fault of its own goes uncorrected. So they have `leeway`.
    """

    def __init__(self, norm: float = NORM_LIMIT, count: float = COUNT_LIMIT) -> None:
        require(norm > 0 and count > 0, "a bound must be positive")
        self.norm = norm
        self.count = count

    def apply(self, updates: Updates) -> Updates:
        norms, claims = updates.norms(), updates.counts
        usual, few = norms.median(), 2 < len(updates) < sizes.MANY
        most = sizes.ceiling(claims.log(), 1).exp() if few else claims.median()
        borne_out = claims.where(updates.vouched, claims.minimum(most))
        if (few or updates.vouched.any()) and usual > 0:
            trained = norms > 0
            excess = sizes.excess_length(borne_out.log(), (norms / usual).log(), trained).exp()
            usual = torch.maximum(usual, (norms / excess).where(trained, 0.0))
        counts = cap_counts(claims, self.count).maximum(borne_out)
        limits = self.norm * usual
        if few and usual.min() > 0:
            limits = limits * leeway(counts, norms, limits)
        clipped = updates.clipped(limits)
        clipped.counts = counts
        return clipped


def leeway(counts: Tensor, norms: Tensor, limits: Tensor) -> Tensor:
    """A factor on each limit: for all but the largest site, the most up to `MOST_LEEWAY` at which
    their Σ count · limit stays within its count · clipped norm.
    """
    others = torch.arange(len(counts), device=counts.device) != counts.argmax()
    factor = (counts * norms.minimum(limits))[~others] / (counts * limits)[others].sum()
    return factor.clamp(1, MOST_LEEWAY).where(others, 1.0)


def cap_counts(counts: Tensor, limit: float = COUNT_LIMIT) -> Tensor:
    return counts.clamp(max=limit * counts.median())
