"""LASA (Xu, Zhang and Hu, WACV 2025): sparsify each update, then filter layer by layer."""

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.kernels import linear
from fedthorn.aggregation.kernels.linear import squared_norms
from fedthorn.aggregation.updates import Updates
from fedthorn.core.layout import Layer
from fedthorn.errors import require


class LASA(Defense):
    """Clip to the median norm and zero each client's smallest weights. In each layer, average
    the clients whose norm and balance of signs are both near the median, or all if none are.

    A client is flagged if it is left out of more than half of the layers.

    Args:
        sparsity: the share of each client's values in weight matrices and kernels to zero.
        norm_radius, sign_radius: what counts as near, in standard deviations.
    """

    def __init__(
        self, sparsity: float = 0.3, norm_radius: float = 1.0, sign_radius: float = 1.0
    ) -> None:
        require(0 <= sparsity < 1, f"LASA's sparsity is at least 0 and below 1, not {sparsity}")
        require(norm_radius > 0 and sign_radius > 0, "LASA's radii must be positive")
        self.sparsity = sparsity
        self.norm_radius = norm_radius
        self.sign_radius = sign_radius

    def aggregate(self, updates: Updates) -> Verdict:
        layers = updates.layout.layers
        sparse = _Sparse(updates.clipped(updates.norms().median()), self.sparsity)
        statistics = torch.stack([sparse.statistics(layer) for layer in layers]).cpu()
        squares, signs, non_zero = statistics.unbind(1)
        kept = _near(squares.sqrt(), self.norm_radius)
        kept &= _near(signs / non_zero.clamp(min=1), self.sign_radius)
        kept |= ~kept.any(1, keepdim=True)

        aggregate = torch.empty(updates.layout.size, device=updates.device)
        shares = (kept / kept.sum(1, keepdim=True)).to(aggregate)
        for layer, weights in zip(layers, shares, strict=True):
            for span in updates.spans(layer):
                aggregate[span] = weights @ sparse.columns(span, layer)
        reasons = [
            f"an unusual norm or balance of signs in {times} of {len(layers)} layers"
            if 2 * times > len(layers)
            else ""
            for times in (~kept).sum(0).tolist()
        ]
        return Verdict(aggregate, None, reasons)


class _Sparse:
    """The updates without their smallest weights, made block by block and never stored."""

    def __init__(self, updates: Updates, sparsity: float) -> None:
        self.updates = updates
        thinned = [layer for layer in updates.layout.layers if len(layer.shape) > 1]
        zeroed = int(sparsity * sum(layer.stop - layer.start for layer in thinned))
        self.thinned = set(thinned if zeroed else ())
        self.least_kept = torch.zeros(len(updates), 1, device=updates.device)
        for row in range(len(updates) if zeroed else 0):
            update = updates.row(row)
            sizes = torch.cat([update[layer.span] for layer in thinned]).abs_()
            self.least_kept[row] = linear.kth_smallest(sizes, zeroed + 1)

    def columns(self, span: slice, layer: Layer) -> Tensor:
        block = self.updates.columns(span)
        return block.abs().ge_(self.least_kept).mul_(block) if layer in self.thinned else block

    def statistics(self, layer: Layer) -> Tensor:
        """Each client's squared norm, sum of signs and count of non-zero values in one layer."""

        def part(span: slice) -> Tensor:
            block = self.columns(span, layer)
            signs = block.sign()
            return torch.stack([squared_norms(block), signs.sum(1), signs.abs().sum(1)])

        return self.updates.total(part, layer)


def _near(values: Tensor, radius: float) -> Tensor:
    """Whether each is under `radius` standard deviations from the median of its row."""
    distances = (values - values.quantile(0.5, dim=1, keepdim=True)).abs()
    return (distances < radius * values.std(1, correction=0, keepdim=True)) | (distances == 0)
