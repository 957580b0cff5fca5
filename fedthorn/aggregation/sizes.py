"""How much data and how long an update are ordinary, in a federation of unequal sites.

Everything here is in logarithms, in which a ratio is a difference.
"""

import math

import torch
from torch import Tensor

MANY = 16
"""From this many clients a round, no one of them holds much of a federation's data."""


def middle(values: Tensor) -> Tensor:
    """The median. Of only two values it is the lower, so that one client cannot raise it."""
    return values.quantile(0.5) if len(values) > 2 else values.min()


def weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """Along the last axis, which is kept: the lowest value that has half the weight up to it."""
    ordered, order = values.sort(-1)
    reached = weights[order].cumsum(-1)
    return ordered.gather(-1, (reached < reached[..., -1:] / 2).sum(-1, keepdim=True))


def ceiling(logs: Tensor, limit: float) -> Tensor:
    """median + max(log limit, twice the distance to the nearer quartile).

    Sizes may reach as far above the median as they reach on both sides of it. A minority can
    drag one quartile away, but not both.
    """
    median = middle(logs)
    spread = torch.minimum(median - logs.quantile(0.25), logs.quantile(0.75) - median)
    return median + (2 * spread).clamp(min=math.log(limit))


def excess_length(counts: Tensor, lengths: Tensor, usual: Tensor | slice = slice(None)) -> Tensor:
    """Each log length, less the line a + γ·log count through the `usual` clients.

    γ is Theil and Sen's slope, held between 0 (a fixed number of steps) and 1 (whole epochs).
    """
    x, y = counts[usual], lengths[usual]
    larger = x[:, None] > x
    slopes = (y[:, None] - y)[larger] / (x[:, None] - x)[larger]
    slope = slopes.median().clamp(0, 1) if len(slopes) else torch.zeros(())
    residuals = lengths - slope * counts
    return residuals - middle(residuals[usual])
