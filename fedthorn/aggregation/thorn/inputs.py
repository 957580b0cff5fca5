"""What updates show of the inputs behind them, whatever the labels.

A layer's update is Σ error ⊗ input over a client's examples, so its rows are sums of inputs.
"""

import math

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import CPU_BLOCK, gram, spans, unit
from fedthorn.aggregation.thorn.constants import DAMPING, ROWS_READ, TINY
from fedthorn.aggregation.updates import Updates
from fedthorn.core.layout import Layer

MOST_COLUMNS = 4096


def mean_input(updates: Updates, layer: Layer) -> Tensor:
    """The unit vector of each column's root mean square, with every update at length 1.

    A site with unusual shares of the classes errs the same way on all of its examples, so its
    update lies along their mean. A bias has the one input 1.
    """
    width = math.prod(layer.shape[1:])
    energy = torch.zeros(width, device=updates.device)
    if width == 1:
        return energy + 1
    shrink = updates.norms().clamp(min=TINY).reciprocal().to(energy)[:, None, None]
    stride = -(-layer.shape[0] // ROWS_READ)
    rows_at_once = stride * max(1, CPU_BLOCK // (len(updates) * width * stride))
    for row in range(0, layer.shape[0], rows_at_once):
        last = min(row + rows_at_once - stride, layer.shape[0] - 1)
        span = slice(layer.start + row * width, layer.start + (last + 1) * width)
        read = updates.columns(span).unflatten(1, (-1, width))[:, ::stride]
        for some in spans(0, len(updates), max(1, CPU_BLOCK // width)):
            energy += (read[some] * shrink[some]).square_().sum((0, 1))
    return unit(energy.sqrt())


def centred(rows: Tensor, mean: Tensor) -> Tensor:
    """A copy in which each row keeps only `DAMPING` of its part along the `mean` input.

    None of it would leave attackers a direction in which they could not be seen.
    """
    return torch.addcmul(rows, (rows @ mean)[..., None], mean, value=DAMPING - 1)


def overlaps(updates: Updates, rows: Tensor, layer: Layer) -> Tensor:
    """The cosines between the clients' DᵀD, for the longest rows D of their centred updates."""
    axis, read = mean_input(updates, layer), []
    for row in rows.tolist():
        part = updates.part(row, layer).flatten(1)
        longest = part[part.norm(dim=1).topk(min(ROWS_READ, len(part))).indices]
        longest /= updates.norms(layer)[row].item()
        read.append(centred(longest, axis)[:, :: -(-len(axis) // MOST_COLUMNS)])
    products = gram(torch.cat(read)).double().square()
    products = products.view(len(rows), -1, len(rows), len(read[0])).sum((1, 3)).cpu()
    lengths = products.diagonal().sqrt().clamp(min=TINY)
    return products / lengths.outer(lengths)
