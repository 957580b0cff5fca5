"""Operators for a stack of clients under `vmap`, where its own rules are slow or see the padding.

Its rules move images between layouts at every layer. Here all the clients' channels lie side by
side and last in memory, and each client is one group of a grouped convolution.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedthorn.training.batched.operators import (
    Operator,
    Substitutes,
    draw_mask,
    mask_shape,
    with_dropout,
)

POOLS: tuple[Operator, ...] = (
    functional.max_pool2d,
    functional.avg_pool2d,
    functional.adaptive_avg_pool2d,
)
RESHAPES: tuple[Operator, ...] = (Tensor.reshape, Tensor.flatten, torch.flatten)
COLOURS = 3


def for_stack(generators: Sequence[torch.Generator], sizes: Sequence[int]) -> Substitutes:
    """For clients with these generators, whose batches have these `sizes` before padding."""
    stack = _Stack(generators, sizes)
    operators = with_dropout(stack.drop)
    operators |= {pool: partial(stack.pool, pool) for pool in POOLS}
    operators |= {reshape: partial(stack.reshape, reshape) for reshape in RESHAPES}
    operators[Tensor.view] = operators[Tensor.reshape]
    operators[functional.linear] = stack.linear
    operators[functional.conv2d] = stack.conv2d
    operators[functional.batch_norm] = stack.batch_norm
    return Substitutes(operators)


def laid_out_like(like: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, copied if its values lie in another order in memory than those of `like`."""
    axes = zip(like.shape, like.stride(), tensor.stride(), strict=True)
    if all(length == 1 or ours == theirs for length, ours, theirs in axes):
        return tensor
    return torch.empty_like(like).copy_(tensor)


class _Stack:
    """Each operator takes and gives what one client sees, and works on all the clients at once.

    The public way out of `vmap`, an `autograd.Function`, costs more than a small layer does. Should
    the private one change, stacks fail their trial and replicas take over.
    """

    def __init__(self, generators: Sequence[torch.Generator], sizes: Sequence[int]) -> None:
        self.generators, self.sizes, self.count = generators, sizes, len(sizes)
        self.level = torch._C._functorch.current_level()

    def drop(self, x: Tensor, axes: int | None, p: float) -> Tensor:
        masks = torch.zeros(self.count, *mask_shape(x.shape, axes), dtype=x.dtype)
        for mask, generator, size in zip(masks, self.generators, self.sizes, strict=True):
            draw_mask(mask[: self._real(x, size)], p, generator)
        return x * self._each(masks)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """(weight·xᵀ)ᵀ, in which order the weight's gradient needs no transposing."""
        rows = self._all(x).reshape(self.count, -1, x.shape[-1]).mT
        if bias is None:
            product = self._all(weight).bmm(rows)
        else:
            product = self._all(bias).unsqueeze(2).baddbmm(self._all(weight), rows)
        return self._each(product.mT.contiguous().view(self.count, *x.shape[:-1], -1))

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        convolve = partial(functional.conv2d, stride=stride, padding=padding, dilation=dilation)
        if x.shape[1] != COLOURS:
            arrays = self._joined(x), self._flat(weight), self._flat(bias)
            return self._parted(convolve(*arrays, groups=self.count * groups))
        # oneDNN has a kernel for colour images, but not for groups of them.
        images = self._all(x).movedim(2, -1).contiguous().movedim(-1, 2)
        biases = [None] * self.count if bias is None else self._all(bias)
        clients = zip(images, self._all(weight), biases, strict=True)
        return self._parted(torch.cat([convolve(*each, groups=groups) for each in clients], 1))

    def batch_norm(
        self, x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, **options: Any
    ) -> Tensor:
        """Neighbours with batches of one size are normalised together, without their padding."""
        runs = [(size, len(list(run)) * x.shape[1]) for size, run in groupby(self.sizes)]
        joined, arrays = (
            self._joined(x),
            [self._flat(array) for array in (mean, variance, weight, bias)],
        )
        if len(runs) == 1:
            return self._parted(functional.batch_norm(joined, *arrays, **options))
        widths, outputs = [width for _, width in runs], []
        pieces = [[None] * len(runs) if each is None else each.split(widths) for each in arrays]
        for (size, _), part, *own in zip(runs, joined.split(widths, 1), *pieces, strict=True):
            real, padding = part.tensor_split([self._real(x, size)])
            output = functional.batch_norm(real, *own, **options)
            outputs.append(torch.cat([output, padding.detach()]) if len(padding) else output)
        return self._parted(torch.cat(outputs, 1))

    def pool(self, pool: Operator, x: Tensor, *args: Any, **options: Any) -> Tensor:
        return self._parted(pool(self._joined(x), *args, **options))

    def reshape(self, reshape: Operator, x: Tensor, *args: Any, **options: Any) -> Any:
        """An image's gradient returns in its layout, without which the layer before is slow."""
        if x.ndim == 4 and (images := self._all(x)).requires_grad:
            x = self._each(images)
            images.register_hook(partial(laid_out_like, images.detach()))
        return reshape(x, *args, **options)

    def _real(self, x: Tensor, size: int) -> int:
        """How much of the first axis a batch of this size fills."""
        return len(x) * size // max(self.sizes)

    def _all(self, seen: Tensor) -> Tensor:
        """Every client's, along a first axis."""
        tensor, axis = torch._C._functorch._unwrap_batched(seen, self.level)
        return tensor.expand(self.count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)

    def _each(self, stacked: Tensor) -> Tensor:
        return torch._C._functorch._add_batch_dim(stacked, 0, self.level)

    def _flat(self, per_channel: Tensor | None) -> Any:
        return None if per_channel is None else self._all(per_channel).flatten(0, 1)

    def _joined(self, x: Tensor) -> Tensor:
        """One batch with every client's channels, which are last in memory."""
        return self._all(x).transpose(0, 1).flatten(1, 2).movedim(1, -1).contiguous().movedim(-1, 1)

    def _parted(self, joined: Tensor) -> Tensor:
        return self._each(joined.unflatten(1, (self.count, -1)).transpose(0, 1))
