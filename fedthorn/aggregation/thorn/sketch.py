"""A CountSketch (Charikar, Chen and Farach-Colton, 2002) of each update, which keeps its angles."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedthorn.aggregation.kernels import linear
from fedthorn.aggregation.thorn.constants import FULL_VOICE, TINY
from fedthorn.aggregation.thorn.inputs import centred, mean_input
from fedthorn.aggregation.updates import Updates

WIDTH = 4096
"""A model of up to this many values is sketched exactly. Past it, a cosine is off by about 1/64."""
PERIOD = 2**17 - 1
"""Random signs repeat after this many coordinates. It is prime, so those of a bucket differ."""


@dataclass(frozen=True)
class Sketches:
    """A row of `WIDTH` values for each client, of its centred update and of its signs."""

    values: Tensor
    signs: Tensor
    kept: Tensor
    """The share of each update's length that centring left, which label skew does not explain."""


def sketch(updates: Updates, rows: Tensor, key: int, *, signs: bool) -> Sketches:
    """Coordinate c, times a secret random sign and its layer's scale, goes to bucket c mod WIDTH.

    It takes one pass, a block at a time. Unless asked for, the sketches of signs are zero.
    """
    n, device, layers = len(updates), updates.device, updates.layout.layers
    block = linear.CPU_BLOCK if device.type == "cpu" else linear.GPU_BLOCK
    flips = torch.from_numpy(random_signs(key, updates.layout.size)).to(device)
    norms = torch.stack([updates.norms(layer) for layer in layers])
    scales = _layer_scales(updates, norms)
    trained = [each for each in zip(layers, *scales.tolist(), strict=True) if each[1]]
    has_inputs = any(len(layer.shape) > 1 for layer, *_ in trained)

    totals = torch.zeros(2, n, WIDTH, device=device)
    for layer, scale, sign_scale in trained:
        axis = mean_input(updates, layer) * has_inputs
        width = len(axis) * max(1, max(WIDTH, block // n) // len(axis))
        for span in linear.spans(layer.start, layer.stop, width):
            flipped, columns = _repeated(flips, span), updates.columns(span)
            for some in linear.spans(0, n, max(1, block // len(flipped))):
                values = centred(columns[some].unflatten(1, (-1, len(axis))), axis).flatten(1)
                _add(totals[0, some], values.mul_(flipped * scale), span.start)
                if signs:
                    values = columns[some].sign().mul_(flipped * sign_scale)
                    _add(totals[1, some], values, span.start)
    values, of_signs = totals.cpu()[:, rows].double()
    uncentred = (scales[0, :, None] * norms[:, rows]).norm(dim=0)
    return Sketches(values, of_signs, values.norm(dim=1) / uncentred.clamp(min=TINY))


def random_signs(key: int, size: int) -> np.ndarray:
    draws = np.random.default_rng(key).integers(2, size=min(size, PERIOD), dtype=np.int8)
    return (2 * draws - 1).astype(np.float32)


def _layer_scales(updates: Updates, norms: Tensor) -> Tensor:
    """Factors that give each layer the same voice, in the updates and in their signs."""
    layers = updates.layout.layers
    sizes = torch.tensor([layer.stop - layer.start for layer in layers], dtype=torch.float64)
    voices = (sizes / FULL_VOICE).clamp(max=1).sqrt()
    shares = (norms / updates.norms().clamp(min=TINY)).square().mean(1).sqrt()
    # A layer that few train, such as a task's head, would set those few apart, or hide them.
    common = 2 * (norms > 0).sum(1) > (updates.norms() > 0).sum()
    of_values = voices / shares.where(common, 1.0) * (shares > TINY)
    return torch.stack([of_values, common * voices / sizes.sqrt()])


def _repeated(flips: Tensor, span: slice) -> Tensor:
    start, length = span.start % len(flips), span.stop - span.start
    periods = -(-(start + length) // len(flips))
    return flips.expand(periods, -1).flatten()[start : start + length]


def _add(total: Tensor, block: Tensor, start: int) -> None:
    """Add a block whose first coordinate is `start` to its buckets."""
    bucket = start % WIDTH
    first, rest = block.tensor_split([WIDTH - bucket], dim=1)
    whole, last = rest.tensor_split([rest.shape[1] // WIDTH * WIDTH], dim=1)
    total[:, bucket : bucket + first.shape[1]] += first
    total[:, : last.shape[1]] += last
    if whole.numel():
        total += whole.unflatten(1, (-1, WIDTH)).sum(1)
