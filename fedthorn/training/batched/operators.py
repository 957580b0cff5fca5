"""The operators that must run differently when clients train side by side or in a stack.

They are swapped in while a network's own `forward` runs, so the network needs no change.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Operator = Callable[..., Any]
RESHAPES = (Tensor.reshape, Tensor.flatten, torch.flatten)
POOLS = (functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d)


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
        mask = x.new_empty(_mask_shape(x.shape, axes)) if usual else torch.empty_like(x)
        return x * _draw_mask(mask, p, generator)

    return Substitutes(_shared(drop))


def for_stack(generators: Sequence[torch.Generator], sizes: Sequence[int]) -> Substitutes:
    """For clients under `vmap`, whose batches have these `sizes` before they are padded."""

    def drop(axes: int | None, p: float, x: Tensor) -> Tensor:
        masks = x.new_zeros(len(x), *_mask_shape(x.shape[1:], axes))
        for mask, generator, size in zip(masks, generators, sizes, strict=True):
            _draw_mask(mask[: len(mask) * size // max(sizes)], p, generator)
        return x * masks

    grouped = {
        functional.linear: _linear,
        functional.conv2d: _conv2d,
        functional.batch_norm: _batch_norm,
    }
    grouped |= {each: partial(_reshape, each) for each in RESHAPES}
    grouped[Tensor.view] = grouped[Tensor.reshape]
    grouped |= {pool: partial(_pool, pool) for pool in POOLS}
    return Substitutes(
        _shared(lambda x, axes, p: _OnStack.apply(partial(drop, axes, p), x)) | grouped
    )


def _shared(drop: Callable[[Tensor, int | None, float], Tensor]) -> dict[Operator, Operator]:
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


def _mask_shape(shape: Sequence[int], axes: int | None) -> tuple[int, ...]:
    """One draw for each position along the first `axes`, or along all."""
    drawn = shape[:axes]
    return (*drawn, *[1] * (len(shape) - len(drawn)))


def _draw_mask(mask: Tensor, p: float, generator: torch.Generator) -> Tensor:
    """The very draws that PyTorch's dropout makes from a generator in this state."""
    return mask.bernoulli_(1 - p, generator=generator).div_(1 - p)


class _OnStack(torch.autograd.Function):
    """Steps out of `vmap`: the operator gets each tensor with a first axis for the clients."""

    @staticmethod
    def forward(operator: Operator, *tensors: Tensor | None) -> Tensor:
        """Reached only if no tensor differs between clients, and so none needs a gradient."""
        return operator(*(None if each is None else each[None] for each in tensors))[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing to keep, as autograd records the operator's own steps."""

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], operator: Operator, *tensors: Any) -> Any:
        def stacked(tensor: Tensor | None, axis: int | None) -> Tensor | None:
            if tensor is None:
                return None
            return (
                tensor.expand(info.batch_size, *tensor.shape)
                if axis is None
                else tensor.movedim(axis, 0)
            )

        return operator(*map(stacked, tensors, axes[1:])), 0


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """(weight·xᵀ)ᵀ, in which order the weight's gradient needs no transposing."""

    def multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(len(x), -1, x.shape[-1]).mT
        product = weight.bmm(rows) if bias is None else bias.unsqueeze(2).baddbmm(weight, rows)
        return product.mT.contiguous().view(*x.shape[:-1], -1)

    return _OnStack.apply(multiply, x, weight, bias)


def _grouped(operator: Operator, x: Tensor, *per_channel: Tensor | None) -> Any:
    """`operator(clients, x, *per_channel)` once, on every client's channels laid side by side.

    `vmap`'s own rules move between layouts at every layer. Here images stay channels last.
    """

    def on_stack(x: Tensor, *per_channel: Tensor | None) -> Any:
        clients = len(x)
        joined = x.transpose(0, 1).flatten(1, 2).movedim(1, -1).contiguous().movedim(-1, 1)
        arrays = (None if array is None else array.flatten(0, 1) for array in per_channel)
        return operator(clients, joined, *arrays).unflatten(1, (clients, -1)).transpose(0, 1)

    return _OnStack.apply(on_stack, x, *per_channel)


def _conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    def convolve(clients: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.conv2d(x, weight, bias, stride, padding, dilation, clients * groups)

    if x.shape[1] == 3 and groups == 1:  # oneDNN is four times as slow on groups of three.
        x, weight = (functional.pad(each, (0, 0, 0, 0, 0, 1)) for each in (x, weight))
    return _grouped(convolve, x, weight, bias)


def _batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, **options: Any
) -> Any:
    def normalise(clients: int, *tensors: Any) -> Tensor:
        return functional.batch_norm(*tensors, **options)

    return _grouped(normalise, x, mean, variance, weight, bias)


def _reshape(reshape: Operator, x: Tensor, *args: Any, **options: Any) -> Any:
    """An image's gradient returns in the image's layout, or the layer before cannot vectorise."""

    def watch(x: Tensor) -> Tensor:
        x, like = x.view_as(x), x.detach()
        if x.requires_grad:
            x.register_hook(partial(laid_out_like, like))
        return x

    return reshape(_OnStack.apply(watch, x) if x.ndim == 4 else x, *args, **options)


def laid_out_like(like: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, copied if its values lie in another order in memory than those of `like`."""
    axes = zip(like.shape, like.stride(), tensor.stride(), strict=True)
    if all(length == 1 or ours == theirs for length, ours, theirs in axes):
        return tensor
    return torch.empty_like(like).copy_(tensor)


def _pool(pool: Operator, x: Tensor, *args: Any, **options: Any) -> Any:
    return _grouped(lambda clients, x: pool(x, *args, **options), x)
