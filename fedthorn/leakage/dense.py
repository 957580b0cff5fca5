"""Finds a model's dense layers by watching it run, and speeds up plain stacks of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedthorn.training.functional.model import FunctionalModel, Weights, flattened

TINY = 1e-20


@dataclass(frozen=True)
class DenseCall:
    """One use of a dense layer. ``weight`` and ``bias`` index the weights; None if frozen."""

    weight: int | None
    bias: int | None
    inputs: Tensor
    outputs: Tensor
    position: int

    def joined(self, parts: Weights) -> Tensor:
        """Return this layer's part of a gradient as one matrix, the bias as its last column."""
        assert self.weight is not None
        if self.bias is None:
            return parts[self.weight]
        return torch.cat([parts[self.weight], parts[self.bias][:, None]], dim=1)

    def features(self, inputs: Tensor) -> Tensor:
        """Return inputs of this layer, with the constant 1 that a bias multiplies."""
        return inputs if self.bias is None else functional.pad(inputs, (0, 1), value=1.0)


class _EnoughError(Exception):
    """Ends a forward pass once it has reached the last layer of interest."""


class _Recorder(TorchFunctionMode):
    def __init__(self, weights: Weights, limit: int | None = None) -> None:
        super().__init__()
        self.position = {id(weight): index for index, weight in enumerate(weights)}
        self.limit = limit
        self.inputs: list[Tensor] = []
        self.calls: list[DenseCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear:
            return func(*args, **(kwargs or {}))
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        self.inputs.append(given["input"])
        if len(self.inputs) == self.limit:
            raise _EnoughError
        outputs = func(**given)
        weight, bias = (self.position.get(id(given.get(key))) for key in ("weight", "bias"))
        self.calls.append(DenseCall(weight, bias, given["input"], outputs, len(self.calls)))
        return outputs.clone()  # An in-place activation must not overwrite the record.


def trace(
    network: FunctionalModel, rows: Tensor, weights: Weights | None = None
) -> tuple[list[DenseCall], Tensor]:
    """Run the model, by default at its own weights; return its dense calls and its outputs."""
    weights = weights or network.weights
    with _Recorder(weights) as recorder:
        outputs = network.outputs(weights, rows)
    return recorder.calls, outputs


def row_wise(calls: Sequence[DenseCall], rows: int) -> list[DenseCall]:
    """Return the dense layers that train and run once, on a matrix of so many rows."""
    uses = Counter(call.weight for call in calls)
    return [
        call
        for call in calls
        if call.weight is not None and uses[call.weight] == 1 and call.inputs.shape[:-1] == (rows,)
    ]


def inputs_of(layers: Sequence[DenseCall], network: FunctionalModel, rows: Tensor) -> list[Tensor]:
    """Return what these dense layers are given, running the model no further than the last."""
    with suppress(_EnoughError), _Recorder(network.weights, layers[-1].position + 1) as recorder:
        network.outputs(network.weights, rows)
    return [recorder.inputs[layer.position] for layer in layers]


class _Step(torch.autograd.Function):
    """The step function forwards, and a sigmoid's derivative backwards."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, sharpness: float) -> Tensor:
        ctx.save_for_backward(values)
        ctx.sharpness = sharpness
        return values.sign().clamp_min_(0)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (values,), sharpness = ctx.saved_tensors, ctx.sharpness
        smooth = (values * sharpness).sigmoid_()
        return torch.ops.aten.sigmoid_backward(upstream, smooth).mul_(sharpness), None


@dataclass(frozen=True)
class Rectifier:
    """ReLU, or leaky ReLU with slope ``leak``."""

    leak: float = 0.0

    def __call__(self, values: Tensor, sharpness: float | None = None) -> tuple[Tensor, Tensor]:
        """Return the activation and its slope.

        The slope is a step, so its true derivative is zero and tells a search nothing about
        which units should be on. With ``sharpness`` it takes that of ``sigmoid(sharpness * z)``.
        """
        if sharpness is None:
            step = values.detach().sign().clamp_min_(0)
        else:
            step = _Step.apply(values, sharpness)
        if not self.leak:
            return values.relu(), step
        return functional.leaky_relu(values, self.leak), self.leak + (1 - self.leak) * step


@dataclass(frozen=True)
class Smooth:
    """Any differentiable activation that acts on each unit alone."""

    function: Callable[[Tensor], Tensor]

    def __call__(self, values: Tensor, sharpness: float | None = None) -> tuple[Tensor, Tensor]:
        tracked = values if values.requires_grad else values.detach().requires_grad_()
        with torch.enable_grad():
            active = self.function(tracked)
            (slope,) = torch.autograd.grad(active.sum(), tracked, create_graph=values.requires_grad)
        return (active if values.requires_grad else active.detach()), slope


Activation = Rectifier | Smooth
SMOOTH: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.tanh,
    torch.sigmoid,
    functional.gelu,
    partial(functional.gelu, approximate="tanh"),
    functional.silu,
    functional.elu,
    functional.selu,
    functional.softplus,
)


@dataclass(frozen=True)
class DenseStack:
    """A model that is nothing but dense layers and activations, with its backward pass written out.

    A layer's gradient is then ``errors.T @ inputs``. Rows and weights may have leading
    dimensions, so a whole ensemble runs as one batch.
    """

    network: FunctionalModel
    layers: Sequence[tuple[int, int | None]]
    activations: Sequence[Activation]

    @classmethod
    def find(cls, network: FunctionalModel, probe: Tensor) -> Self | None:
        """Return the stack that has the model's gradient on the rows ``probe``, if there is one."""
        calls, _ = trace(network, probe)
        layers = [(call.weight, call.bias) for call in calls if call.weight is not None]
        used = sorted(index for layer in layers for index in layer if index is not None)
        if len(layers) != len(calls) or used != list(range(len(network.weights))):
            return None
        if not (_same(calls[0].inputs, probe) and _same_shape(calls[-1].outputs, network, probe)):
            return None
        found = [_activation(a.outputs, b.inputs) for a, b in pairwise(calls)]
        activations = [activation for activation in found if activation is not None]
        if len(activations) != len(found):
            return None
        stack = cls(network, layers, activations)
        targets = network.targets[torch.arange(len(probe)) % len(network.targets)]
        ours = stack.gradient(network.weights, probe, targets)
        theirs = network.gradient(network.weights, probe, targets)
        # As one vector, since a small tensor's terms may cancel until only rounding is left.
        return stack if _same(flattened(ours), flattened(theirs)) else None

    def factors(
        self,
        weights: Weights,
        rows: Tensor,
        targets: Tensor,
        shares: Tensor | float = 1.0,
        sharpness: Sequence[float] | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return each layer's inputs and the errors at its outputs, weighted by ``shares``."""
        inputs, slopes = [rows], []
        for depth, activation in enumerate(self.activations):
            values = self._apply(weights, depth, inputs[-1])
            active, slope = activation(values, sharpness[depth] if sharpness else None)
            inputs.append(active)
            slopes.append(slope)
        errors = [self.network.loss.error(self._apply(weights, -1, inputs[-1]), targets) * shares]
        for (weight, _), slope in zip(self.layers[:0:-1], slopes[::-1], strict=True):
            errors.insert(0, errors[0] @ weights[weight] * slope)
        return inputs, self._clip(inputs, errors, shares)

    def gradient(self, weights: Weights, rows: Tensor, targets: Tensor) -> Weights:
        """Return the rows' mean gradient, in the order of the network's weights."""
        return self.products(*self.factors(weights, rows, targets, 1 / rows.shape[-2]))

    def products(self, inputs: list[Tensor], errors: list[Tensor]) -> Weights:
        """Multiply ``factors`` out, summing over rows."""
        gradients = {}
        for (weight, bias), active, error in zip(self.layers, inputs, errors, strict=True):
            gradients[weight] = error.mT @ active
            if bias is not None:
                gradients[bias] = error.sum(-2)
        return [gradients[index] for index in range(len(gradients))]

    def _apply(self, weights: Weights, depth: int, inputs: Tensor) -> Tensor:
        weight, bias = self.layers[depth]
        if weights[weight].ndim == 2:
            return functional.linear(
                inputs, weights[weight], None if bias is None else weights[bias]
            )
        values = inputs @ weights[weight].mT
        return values if bias is None else values + weights[bias].unsqueeze(-2)

    def _clip(
        self, inputs: list[Tensor], errors: list[Tensor], shares: Tensor | float
    ) -> list[Tensor]:
        if self.network.clip_norm is None:
            return errors
        squares = [
            error.square().sum(-1) * (active.square().sum(-1) + (bias is not None))
            for (_, bias), active, error in zip(self.layers, inputs, errors, strict=True)
        ]
        scale = self.network.clipping(torch.stack(squares).sum(0)[..., None] / (shares**2 + TINY))
        return [error * scale for error in errors]


def _activation(before: Tensor, after: Tensor) -> Activation | None:
    if before.shape != after.shape:
        return None
    lowest = before.argmin()
    leak = float(after.flatten()[lowest] / before.flatten()[lowest])
    candidates: list[Activation] = [Rectifier(), Rectifier(leak), *map(Smooth, SMOOTH)]
    return next((each for each in candidates if _same(each(before)[0], after)), None)


def _same(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= 1e-5 * theirs.norm())


def _same_shape(last: Tensor, network: FunctionalModel, probe: Tensor) -> bool:
    return last.shape == (len(probe), network.targets.shape[1])
