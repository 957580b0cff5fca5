"""Where each of a model's arrays lies in one flat vector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

Model = Mapping[str, Tensor]
"""A model's arrays by name, as in a PyTorch state dict."""

VARIANCE_NAMES = ("running_var", "moving_variance")
COUNTER_NAME = "num_batches_tracked"
"""A buffer even as a float, which is what Flower's FedAvg makes of it."""
STATISTIC_NAMES = ("running_mean", "moving_mean", COUNTER_NAME, *VARIANCE_NAMES)


@dataclass(frozen=True)
class Layer:
    """One trained array. A weight and its bias are two layers.

    A complex array gains a last axis, for its real and imaginary parts.
    """

    name: str
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)


@dataclass(frozen=True)
class Layout:
    """A model's trained layers, and its buffers: counters and normalisation statistics.

    Buffers stay out of the flat vector. They move on another scale than weights do, so they
    would drown every norm and angle.
    """

    layers: tuple[Layer, ...]
    buffers: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Model) -> Self:
        layers, buffers, start = [], [], 0
        for name, array in model.items():
            real = as_real(array)
            if real.is_floating_point() and real.numel() and not name.endswith(STATISTIC_NAMES):
                layers.append(Layer(name, tuple(real.shape), start, start + real.numel()))
                start += real.numel()
            else:
                buffers.append(name)
        return cls(tuple(layers), tuple(buffers))

    @property
    def size(self) -> int:
        return self.layers[-1].stop if self.layers else 0

    def flatten(self, model: Model) -> Tensor:
        """The model's layers as one float32 vector."""
        return torch.cat([as_real(model[layer.name]).reshape(-1).float() for layer in self.layers])

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of `flat`, whose last axis is the flat vector, in each layer's shape."""
        return {
            layer.name: flat[..., layer.span].view((*flat.shape[:-1], *layer.shape))
            for layer in self.layers
        }

    def subtract(self, trained: Model, model: Model, out: Tensor) -> Tensor:
        """Write the update `trained - model` into the flat vector `out`.

        The difference is taken before narrowing to float32, so that a tiny update on large
        float64 weights survives.
        """
        for name, target in self.split(out).items():
            torch.sub(_widened(trained[name]), as_real(model[name]), out=target)
        return out

    def add(self, model: Model, update: Tensor) -> dict[str, Tensor]:
        """A new model, `model + update`, in which every array keeps its dtype."""
        moved = dict(model)
        for name, change in self.split(update).items():
            moved[name] = as_dtype(_widened(model[name]) + change, model[name].dtype)
        return moved


def as_real(array: Tensor) -> Tensor:
    """A complex array as pairs of reals, sharing its memory. Any other array as it is."""
    return torch.view_as_real(array) if array.is_complex() else array


def as_dtype(real: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `as_real`, for an array that is to have `dtype`."""
    return (torch.view_as_complex(real.contiguous()) if dtype.is_complex else real).to(dtype)


def _widened(array: Tensor) -> Tensor:
    real = as_real(array)
    return real.to(torch.promote_types(real.dtype, torch.float32))
