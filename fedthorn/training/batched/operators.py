"""The operators that must run differently when clients train side by side.

They are swapped in while a network's own `forward` runs, so the network needs no change.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedthorn.training.batched import images, products

Operator = Callable[..., Any]

TANHS: tuple[Operator, ...] = (torch.tanh, Tensor.tanh, functional.tanh)
MOST_THIN_WEIGHTS = 2**18
"""Channels last is faster for a convolution with few weights, and slower for a wide one."""


class Substitutes(TorchFunctionMode):
    """Within this thread, calls `operators[f]` wherever PyTorch's `f` is called."""

    def __init__(self, operators: dict[Operator, Operator]) -> None:
        self.operators = operators

    def __torch_function__(
        self, function: Operator, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self.operators.get(function, function)(*args, **kwargs or {})


def for_one(generator: torch.Generator) -> Substitutes:
    """For one client, whose dropout draws from `generator` and whose images are channels last."""

    def drop(x: Tensor, axes: int | None, p: float) -> Tensor:
        # Draws follow the order in memory, which for images must be the usual one.
        usual = axes or x.ndim == 4
        mask = x.new_empty(mask_shape(x.shape, axes)) if usual else torch.empty_like(x)
        return x * draw_mask(mask, p, generator)

    own: dict[Operator, Operator] = {
        functional.linear: products.linear,
        functional.conv2d: _conv2d,
        functional.group_norm: group_norm,
        **dict.fromkeys(TANHS, tanh),
    }
    return Substitutes(with_dropout(drop) | own)


def thin(kernels: Tensor) -> bool:
    return kernels.ndim == 4 and kernels.numel() <= MOST_THIN_WEIGHTS


def _conv2d(x: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    return images.conv2d(x if thin(weight) else x.contiguous(), weight, *args, **options)


def group_norm(x: Tensor, *args: Any, **options: Any) -> Tensor:
    """PyTorch 2.6 crashes on the way back to a channels-last input that needs no gradient."""
    return functional.group_norm(x if x.requires_grad else x.contiguous(), *args, **options)


def tanh(input: Tensor, **options: Any) -> Tensor:
    """By NumPy. PyTorch's is MKL's, which takes ten times as long on AMD's processors."""
    if options or input.dtype != torch.float32 or torch._C._are_functorch_transforms_active():
        return torch.tanh(input, **options)
    return _Tanh.apply(input)


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        np.tanh(x.detach().numpy(), out=y.numpy())
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, error: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward.default(error, *context.saved_tensors)


def with_dropout(drop: Callable[[Tensor, int | None, float], Tensor]) -> dict[Operator, Operator]:
    """What every way substitutes, given its `drop(x, axes, p)`."""

    def dropout(axes: int | None, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        if not (training and p):
            return x
        return x.copy_(drop(x, axes, p)) if inplace else drop(x, axes, p)

    return {
        functional.dropout: partial(dropout, None),
        functional.dropout1d: partial(dropout, 2),
        functional.dropout2d: partial(dropout, 2),
        Tensor.view: Tensor.reshape,  # Channels last cannot be viewed as flat.
    }


def mask_shape(shape: Sequence[int], axes: int | None) -> tuple[int, ...]:
    """One draw for each position along the first `axes`, or along all."""
    drawn = shape[:axes]
    return (*drawn, *[1] * (len(shape) - len(drawn)))


def draw_mask(mask: Tensor, p: float, generator: torch.Generator) -> Tensor:
    """The very draws that PyTorch's dropout makes from a generator in this state."""
    return mask.bernoulli_(1 - p, generator=generator).div_(1 - p)
