"""What DP-SGD has made while answering one message, which is all that its ε covers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

ROUNDING = 4 * torch.finfo(torch.float32).eps
SUMMING = 1e-3
"""The share of its largest entry by which sums of many gradients may differ through rounding."""
GLANCE = 64
"""So many entries tell most layers of one shape apart, which saves comparing them whole."""


class Witness:
    """`dp_sgd` shows it each round, and the mod asks it about each array of the reply."""

    def __init__(self) -> None:
        self.arrays: list[Tensor] = []
        self._directions: list[Tensor] = []

    @contextmanager
    def watching(self, model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
        """`optimizer` is the one inside DP-SGD's, so its gradients are clipped and noisy."""
        starts = {weight: weight.detach().clone() for weight in model.parameters()}
        last: dict[Tensor, Tensor] = {}
        sums: dict[Tensor, Tensor] = {}

        def note(*_: Any) -> None:
            for weight in (each for group in optimizer.param_groups for each in group["params"]):
                if weight.grad is not None:
                    last[weight] = weight.grad.detach().clone()
                    sums[weight] = last[weight] + sums.get(weight, 0)

        with optimizer.register_step_pre_hook(note):
            yield
        changes = [weight.detach() - start for weight, start in starts.items()]
        self._directions += [each.cpu() for each in (*sums.values(), *last.values(), *changes)]
        arrays = (*model.parameters(), *model.buffers())
        self.arrays += [array.detach().to("cpu", copy=True) for array in arrays]

    def knows(self, array: Tensor, received: Iterable[Tensor]) -> bool:
        """Whether the array is as DP-SGD left it, or as the server sent it."""
        flat = array.reshape(-1)
        return any(
            _same(each[:GLANCE], flat[:GLANCE]) and _same(each, flat)
            for each in _shaped_like(array, [*self.arrays, *received])
        )

    def knows_gradient(self, array: Tensor) -> bool:
        """Whether it is a multiple of the last noisy gradient, their sum, or the weight change."""
        flat = array.reshape(-1)
        return not flat.any() or any(
            _parallel(flat, each) for each in _shaped_like(array, self._directions)
        )


def _shaped_like(array: Tensor, others: Iterable[Tensor]) -> Iterator[Tensor]:
    return (each.reshape(-1) for each in others if each.shape == array.shape)


def _same(one: Tensor, other: Tensor) -> bool:
    scale = max(1.0, float(other.abs().nan_to_num(0, 0).max())) if len(other) else 0.0
    return torch.allclose(one.to(other.dtype), other, 0, ROUNDING * scale, equal_nan=True)


def _parallel(array: Tensor, direction: Tensor) -> bool:
    peak = direction.abs().argmax()
    rest = array - array[peak] * (direction / direction[peak])
    return bool(rest.abs().max() <= SUMMING * array.abs().max())
