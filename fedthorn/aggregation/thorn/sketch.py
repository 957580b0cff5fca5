"""A CountSketch (Charikar, Chen and Farach-Colton, 2002) of each update, which keeps its angles."""

from bisect import bisect_right

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedthorn.aggregation.kernels import linear
from fedthorn.aggregation.thorn.constants import FULL_VOICE, TINY
from fedthorn.aggregation.updates import Updates

WIDTH = 4096
"""A model of up to this many values is sketched exactly. Past it, a cosine is off by about 1/64."""
PERIOD = 2**17 - 1
"""Random signs repeat after this many coordinates. It is prime, so those of a bucket differ."""


def sketch(updates: Updates, key: int, *, signs: bool) -> Tensor:
    """The sketches of the updates and, if asked, of their signs, as `(1 or 2, n, WIDTH)`.

    Coordinate c, times a secret random sign and its layer's scale, is added to bucket c mod WIDTH.
    It takes one pass, a block at a time.
    """
    n, size, device = len(updates), updates.layout.size, updates.device
    scales = _layer_scales(updates)[: 1 + signs].to(device, torch.float32)
    block = linear.CPU_BLOCK if device.type == "cpu" else linear.GPU_BLOCK
    width = WIDTH * max(1, block // (n * WIDTH))
    flips = np.resize(random_signs(key, size), min(size, PERIOD + width))
    flips_here = torch.from_numpy(flips).to(device)
    layers = updates.layout.layers
    stops = [layer.stop for layer in layers]

    total = torch.zeros(len(scales), n, WIDTH, device=device)
    for span in linear.spans(0, size, width):
        length, offset = span.stop - span.start, span.start % PERIOD
        factors = flips_here[offset : offset + length].repeat(len(scales), 1)
        for at in range(bisect_right(stops, span.start), bisect_right(stops, span.stop - 1) + 1):
            within = slice(max(layers[at].start - span.start, 0), stops[at] - span.start)
            factors[:, within] *= scales[:, at, None]
        values = updates.columns(span)
        total[0] += _folded(values * factors[0])
        if signs:
            total[1] += _folded(values.sign().mul_(factors[1]))
    return total.cpu().double()


def random_signs(key: int, size: int) -> np.ndarray:
    draws = np.random.default_rng(key).integers(2, size=min(size, PERIOD), dtype=np.int8)
    return (2 * draws - 1).astype(np.float32)


def _layer_scales(updates: Updates) -> Tensor:
    """Factors that give each layer the same voice, in the updates and in their signs."""
    layers = updates.layout.layers
    sizes = torch.tensor([layer.stop - layer.start for layer in layers], dtype=torch.float64)
    voices = (sizes / FULL_VOICE).clamp(max=1).sqrt()
    norms = torch.stack([updates.norms(layer) for layer in layers])
    shares = (norms / updates.norms().clamp(min=TINY)).square().mean(1).sqrt()
    # Signs in a layer that few train, such as a task's head, would set those few apart.
    common = 2 * (norms > 0).sum(1) > (updates.norms() > 0).sum()
    of_values = (voices / shares).where(shares > TINY, 0.0)
    return torch.stack([of_values, common * voices / sizes.sqrt()])


def _folded(block: Tensor) -> Tensor:
    if short := -block.shape[1] % WIDTH:
        block = pad(block, (0, short))
    return block.unflatten(1, (-1, WIDTH)).sum(1)
