"""Convolutions for a stack of clients, whose channels lie side by side and last in memory.

Each client is one group of a grouped convolution.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.utils import _pair

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
"""The output channels that oneDNN computes at once, however few a layer has."""
COLOURS = 3


def joined(images: Tensor) -> Tensor:
    """`(clients, rows, channels, …)` as one batch with every client's channels."""
    batch = images.transpose(0, 1).flatten(1, 2)
    if batch.ndim > 2 and batch.is_contiguous():
        last = transposed(batch.flatten(2)).unflatten(1, batch.shape[2:])
        return last.movedim(-1, 1)
    return batch.movedim(1, -1).contiguous().movedim(-1, 1)


def parted(batch: Tensor, clients: int) -> Tensor:
    """The inverse of `joined`, as a view."""
    return batch.unflatten(1, (clients, -1)).transpose(0, 1)


def channels_first(images: Tensor) -> Tensor:
    """The same images, each of which can be viewed as flat."""
    batch = joined(images)
    first = transposed(batch.movedim(1, -1).flatten(1, -2))
    return parted(first.view(batch.shape), len(images))


def transposed(matrices: Tensor) -> Tensor:
    """`matrices.mT.contiguous()`, by the one operator that transposes with vector instructions."""
    count, rows, columns = matrices.shape
    pixels = matrices.reshape(count, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixels, rows).permute(0, 2, 3, 1).view(count, columns, rows)


def conv2d(
    batch: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """PyTorch's, but a 1×1 kernel's stride is taken by slicing.

    On several threads, oneDNN corrupts the heap in its gradient if a few channels are last.
    """
    if weight.shape[2:] == (1, 1) and (padding == "valid" or not any(_pair(padding))):
        steps = _pair(stride)  # A list of one serves for both axes.
        batch, stride = batch[..., :: steps[0], :: steps[-1]], 1
    return functional.conv2d(batch, weight, bias, stride, padding, dilation, groups)


def adaptive_pool(pool: Callable[..., Tensor], batch: Tensor, output_size: Any) -> Tensor:
    """PyTorch's, but the mean of a whole image is taken as a sum.

    Its gradient is then a view. A mean's is written out channels first, which slows every layer
    that it passes through.
    """
    if output_size not in (1, (1,), (1, 1)) or batch.stride(1) != 1:
        return pool(batch, output_size)
    return batch.sum([*range(2, batch.ndim)], keepdim=True) / batch.shape[2:].numel()


def convolve(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Each client's `conv2d`, joined."""
    clients, outputs, channels, height, _ = weight.shape
    options = stride, padding, dilation
    if channels == COLOURS and LANES < 16:
        # Without AVX-512, oneDNN has a kernel for colour images but not for groups of them.
        biases = [None] * clients if bias is None else bias
        each = zip(images.movedim(2, -1).contiguous().movedim(-1, 2), weight, biases, strict=True)
        return torch.cat([conv2d(*arrays, *options, groups) for arrays in each], 1)
    plain = groups == 1 and _pair(dilation)[0] == 1 and not isinstance(padding, str)
    if plain and 2 * outputs <= LANES:
        rows = (images.shape[3] + 2 * _pair(padding)[0] - height) // _pair(stride)[0] + 1
        if rows % 2 == 0:
            return _two_rows_at_once(joined(images), weight, bias, *options)
    bias = None if bias is None else bias.flatten()
    return conv2d(joined(images), weight.flatten(0, 1), bias, *options, clients * groups)


def _two_rows_at_once(
    batch: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any
) -> Tensor:
    """Fill the idle lanes with copies of each kernel that are shifted down to the next row."""
    down, across = _pair(stride)
    shifted = [functional.pad(weight, (0, 0, shift, down - shift)) for shift in (0, down)]
    kernels = torch.stack(shifted, 2).flatten(0, 2)
    bias = None if bias is None else bias.repeat_interleave(2)
    pairs = functional.conv2d(
        batch, kernels, bias, (2 * down, across), padding, dilation, len(weight)
    )
    count, _, height, width = pairs.shape
    rows = transposed(pairs.movedim(1, -1).reshape(count * height, -1, 2))
    return rows.view(count, 2 * height, width, -1).movedim(-1, 1)
