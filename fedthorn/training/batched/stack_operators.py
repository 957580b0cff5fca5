"""Operators for a stack of clients under `vmap`, where its own rules are slow or see the padding.

Its rules move images between layouts at every layer. Here they stay as `images.joined` has them.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.nn import functional
from torch.nn.modules.utils import _single

from fedthorn.training.batched import images, products
from fedthorn.training.batched.operators import (
    TANHS,
    Operator,
    Substitutes,
    draw_mask,
    group_norm,
    mask_shape,
    tanh,
    with_dropout,
)

POOLS: tuple[Operator, ...] = (functional.max_pool2d, functional.avg_pool2d, functional.avg_pool1d)
ADAPTIVE_POOLS = (functional.adaptive_avg_pool2d, functional.adaptive_avg_pool1d)
RESHAPES: tuple[Operator, ...] = (Tensor.reshape, Tensor.flatten, torch.flatten)


def for_stack(generators: Sequence[torch.Generator], sizes: Sequence[int]) -> Substitutes:
    """For clients with these generators, whose batches have these `sizes` before padding."""
    stack = _Stack(generators, sizes)
    own: dict[Operator, Operator] = {pool: partial(stack.pool, pool) for pool in POOLS}
    for pool in ADAPTIVE_POOLS:
        own[pool] = partial(stack.pool, partial(images.adaptive_pool, pool))
    own[functional.linear] = stack.linear
    own[functional.conv2d] = stack.conv2d
    own[functional.conv1d] = stack.conv1d
    own[functional.max_pool1d] = stack.max_pool1d
    own[functional.group_norm] = stack.group_norm
    own[functional.batch_norm] = stack.batch_norm
    own |= dict.fromkeys(TANHS, stack.tanh)

    def reshape(operator: Operator, x: Tensor, *args: Any, **options: Any) -> Any:
        if x.ndim == 4:
            x = _outside_vmap(stack.channels_first, x)
        return operator(x, *args, **options)

    operators = with_dropout(partial(_outside_vmap, stack.drop))
    operators |= {theirs: partial(_outside_vmap, ours) for theirs, ours in own.items()}
    operators |= {operator: partial(reshape, operator) for operator in RESHAPES}
    operators[Tensor.view] = operators[Tensor.reshape]
    return Substitutes(operators)


def seen(stacked: Tensor) -> Tensor:
    """Inside `vmap`, what one client sees of a tensor whose first axis is the client."""
    return torch._C._functorch._add_batch_dim(stacked, 0, torch._C._functorch.current_level())


def _outside_vmap(operator: Operator, *args: Any, **options: Any) -> Any:
    """Inside it, every call on whole stacks would pass through its dispatcher for nothing."""
    with temporarily_pop_interpreter_stack():
        return operator(*args, **options)


def _along_row(setting: Any, down: int = 1) -> Any:
    """A signal's kernel size, stride, padding or dilation, as an image's."""
    return setting if isinstance(setting, str) else (down, *_single(setting))


class _Stack:
    """Each operator takes and gives what one client sees, and works on all the clients at once.

    The public way out of `vmap`, a rule of one's own, costs more than a small layer does. Should
    the private one change, stacks fail their trial and replicas take over.
    """

    def __init__(self, generators: Sequence[torch.Generator], sizes: Sequence[int]) -> None:
        self.generators, self.sizes, self.count = generators, sizes, len(sizes)
        self.level = torch._C._functorch.current_level()

    def drop(self, x: Tensor, axes: int | None, p: float) -> Tensor:
        masks = torch.zeros(self.count, *mask_shape(x.shape, axes), dtype=x.dtype)
        for mask, generator, size in zip(masks, self.generators, self.sizes, strict=True):
            draw_mask(mask[: self._real(x, size)], p, generator)
        return self._each(self._all(x) * masks)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not any(each is not None and is_batchedtensor(each) for each in (weight, bias)):
            return self._each(products.linear(self._all(x), weight, bias))  # Frozen, so shared.
        rows = self._all(x).reshape(self.count, -1, x.shape[-1])
        product = products.StackedLinear.apply(rows, self._all(weight), self._all(bias))
        return self._each(product.view(self.count, *x.shape[:-1], -1))

    def tanh(self, input: Tensor) -> Tensor:
        return self._each(tanh(self._all(input)))

    def conv2d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **options: Any
    ) -> Tensor:
        return self._parted(images.convolve(*map(self._all, (x, weight, bias)), *args, **options))

    def conv1d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """A signal is an image of one row."""
        rows, kernels = self._all(x).unsqueeze(3), self._all(weight).unsqueeze(3)
        options = _along_row(stride), _along_row(padding, 0), _along_row(dilation), groups
        return self._parted(images.convolve(rows, kernels, self._all(bias), *options).squeeze(2))

    def max_pool1d(
        self, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, **options: Any
    ) -> Tensor:
        rows = images.joined(self._all(x).unsqueeze(3))
        steps = _along_row(stride or size), _along_row(padding, 0), _along_row(dilation)
        pooled = functional.max_pool2d(rows, _along_row(size), *steps, **options)
        return self._parted(pooled.squeeze(2))

    def group_norm(self, x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
        arrays = self._flat(weight), self._flat(bias)
        return self._parted(group_norm(self._joined(x), self.count * groups, *arrays, eps))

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

    def channels_first(self, x: Tensor) -> Tensor:
        stacked = self._all(x)
        return self._each(images.channels_first(stacked)) if stacked.stride(2) == 1 else x

    def _real(self, x: Tensor, size: int) -> int:
        """How much of the first axis a batch of this size fills."""
        return len(x) * size // max(self.sizes)

    def _all(self, seen: Tensor | None) -> Any:
        """Every client's, along a first axis."""
        if seen is None:
            return None
        tensor, axis = torch._C._functorch._unwrap_batched(seen, self.level)
        if axis is None:
            return tensor.expand(self.count, *tensor.shape)
        return tensor.movedim(axis, 0) if axis else tensor

    def _each(self, stacked: Tensor) -> Tensor:
        return torch._C._functorch._add_batch_dim(stacked, 0, self.level)

    def _flat(self, per_channel: Tensor | None) -> Any:
        return None if per_channel is None else self._all(per_channel).flatten(0, 1)

    def _joined(self, x: Tensor) -> Tensor:
        return images.joined(self._all(x))

    def _parted(self, joined: Tensor) -> Tensor:
        return self._each(images.parted(joined, self.count))
