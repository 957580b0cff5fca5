"""Limits on colluders who hide among many skewed clients, where no one of them can be flagged."""

import math

import torch
from torch import Tensor

from fedthorn.aggregation.sizes import middle, weighted_median
from fedthorn.aggregation.thorn.constants import (
    LIMIT,
    MEMORY,
    NOISE,
    SPREADS,
    TINY,
)
from fedthorn.aggregation.thorn.geometry import Geometry


def running_oddness(g: Geometry) -> Tensor:
    """The running mean of Σ max(z, 0) over the measures, above the median.

    A client's say in each median falls as doubt in it grows, so colluders soon cannot set them.
    """
    say = ((1 - g.records.doubt) * g.usual).clamp(min=NOISE**2)
    measured = measures(g, say)
    above = measured - weighted_median(measured, say)
    deviation = 1.4826 * weighted_median(above.abs(), say) + NOISE
    total = (above / deviation).clamp(0, 2 * SPREADS).sum(0)
    return (total - weighted_median(total, say)).lerp(g.records.oddness, MEMORY**2)


def measures(g: Geometry, say: Tensor) -> Tensor:
    """Sign discord, surprise, unexplained backing, pull against the mean, and twinship.

    Honest clients who pull together are closely tied to the others, for or against. Colluders who
    mask a common push with noise have weight behind their direction, but no such ties.
    """
    sizes = torch.stack([g.counts - g.median_count, g.lengths - g.median_length])
    pull = sizes.clamp(max=math.log(LIMIT)).sum(0).exp()
    backing = g.cosines.clamp(min=0) @ pull / g.cosines.square().sum(1).clamp(min=1)
    against_mean = (say - g.cosines @ say) / say.sum()
    twinship = g.cosines.topk(g.n // 6 + 1).values[:, -1].clamp(-0.99, 0.99).atanh()
    unexplained = backing.clamp(min=TINY).log()
    return torch.stack([-g.sign_support, g.surprise, unexplained, against_mean, twinship])


def doubt(oddness: Tensor) -> Tensor:
    """From 0 to 1, and always 0 for half of the clients, so that a majority cannot be framed."""
    return (oddness - 1 / 2).clamp(0, 1) * (oddness > middle(oddness))


def pooling(g: Geometry, doubt: Tensor) -> Tensor:
    """The factor that leaves clients in doubt one vote between them, of at most median size."""
    privilege = (g.counts - g.median_count).clamp(min=0)
    return (1 - doubt + doubt / doubt.sum().clamp(min=1)) * (-doubt * privilege).exp()


def thinning(g: Geometry, pull: Tensor) -> Tensor:
    """min(1, median backing / backing)², where backing is Σ max(cosine, 0)·pull.

    A client's own pull counts for no more than the median one, so that size alone is no fault.
    """
    voting = pull > 0
    backing = g.cosines.clamp(min=0) @ pull - (pull - middle(pull[voting])).clamp(min=0)
    return (middle(backing[voting]) / backing.clamp(min=TINY)).clamp(max=1).square()
