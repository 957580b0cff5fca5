"""Smooth stand-ins for a client's training, which gradient matching can search through.

A ReLU's slope is a step, whose zero derivative hides from a search which units should be on. So
each stand-in keeps the true slope forwards, and backwards lets it switch gradually, over
``softness`` deviations of the unit's input.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedthorn.leakage.dense import DenseStack
from fedthorn.leakage.matching.dropout import dropouts, masked
from fedthorn.leakage.matching.paths import FrozenPath
from fedthorn.leakage.problem import Problem
from fedthorn.training.functional.model import Weights, flattened
from fedthorn.training.privacy.distortions import quantization_step
from fedthorn.training.recipe import ADAM_BETAS

#: A sign is rounded off over this share of the entry's typical size.
SIGN_EDGE = 0.3
#: The ends of a range are rounded off over this many typical sizes, times the softness.
RANGE_EDGE = 2.0
#: Adam's moves are evaluated at this many of its steps, at most.
ADAM_STEPS = 16
#: Past this many steps, dropout is replaced by its mean.
MASKED_STEPS = 4
#: No entry's typical size is under this share of its tensor's mean.
SIZE_FLOOR = 0.5
SMALLEST_SIZE = 1e-8


class Surrogate(ABC):
    """Predicts ``problem.gradient`` from a guess."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.observed = [part.float() for part in problem.gradient]
        #: Further unknowns, each from 0 to 1, that the prediction depends on.
        self.masks: list[Tensor] = []
        training = problem.training
        alone = training.clients == 1 and problem.linear
        self.only_signs = alone and training.quantize_bits == 1 and not training.top_k
        ranged = alone and training.lossy and training.quantize_bits != 1
        self.ranges = _ranges(problem) if ranged else None

    @abstractmethod
    def predict(self, rows: Tensor, targets: Tensor, softness: float) -> Weights:
        """Return the guess's undistorted update, as a gradient."""

    def compare(self, rows: Tensor, targets: Tensor, softness: float) -> tuple[Weights, Weights]:
        """Return the prediction, and how far it is from anything that gives the same update."""
        predicted = self.predict(rows, targets, softness)
        if self.only_signs:
            predicted = [
                ours * _inverse_size(ours.square(), ours) * seen.abs().mean()
                for ours, seen in zip(predicted, self.observed, strict=True)
            ]
        parts = [part.detach() for part in predicted]
        if self.ranges is None:
            return predicted, [a - b for a, b in zip(parts, self.observed, strict=True)]
        residuals = []
        for ours, (low, high) in zip(parts, self.ranges, strict=True):
            edge = RANGE_EDGE * softness * _typical_size(ours)
            residuals.append(edge * (_ramp((ours - high) / edge) - _ramp((low - ours) / edge)))
        return predicted, residuals


def surrogate_for(problem: Problem) -> Surrogate:
    few_steps = len(problem.steps) <= MASKED_STEPS and problem.training.clip_norm is None
    if few_steps and dropouts(problem.network.model):
        return MaskedReplay(problem)
    if problem.stack is None:
        return Replayed(problem)
    if not problem.linear:
        return AdamSteps(problem, problem.stack)
    return (OneGradient if problem.one_point else SummedSteps)(problem, problem.stack)


class Replayed(Surrogate):
    """For any model: differentiates through the whole of local training."""

    def predict(self, rows: Tensor, targets: Tensor, softness: float) -> Weights:
        with _SoftRectifiers(softness):
            return self.problem.as_gradient(self.problem.replay(rows[None], targets))


class MaskedReplay(Replayed):
    """For a model with dropout: every step's masks are unknowns too."""

    def __init__(self, problem: Problem) -> None:
        self.layers = dropouts(problem.network.model)
        # A dense stack never calls the model, so it would leave the masks out.
        super().__init__(replace(problem, shortcuts=False))
        for layer in self.layers:
            layer.masks, layer.shapes = [], []
        rows = problem.space.sample(problem.rows)
        self.predict(rows, problem.network.targets[:1].expand(len(rows), -1), softness=1.0)
        for layer in self.layers:
            layer.masks = [rows.new_full(shape, layer.keep) for shape in layer.shapes]
            self.masks += [mask.requires_grad_() for mask in layer.masks]

    def predict(self, rows: Tensor, targets: Tensor, softness: float) -> Weights:
        with masked(self.layers):
            return super().predict(rows, targets, softness)


class OneGradient(Surrogate):
    """For a dense stack whose gradients were all taken at the global weights."""

    def __init__(self, problem: Problem, stack: DenseStack) -> None:
        super().__init__(problem)
        self.stack = stack
        self.spreads = [float(call.outputs.std(0).mean()) for call in problem.dense_calls]

    def sharpness(self, softness: float) -> list[float]:
        return [1 / (softness * (spread or 1)) for spread in self.spreads]

    def predict(self, rows: Tensor, targets: Tensor, softness: float) -> Weights:
        weights, sharpness = self.problem.network.weights, self.sharpness(softness)
        factors = self.stack.factors(weights, rows, targets, 1 / len(rows), sharpness)
        return self.stack.products(*factors)


class SummedSteps(OneGradient):
    """For a dense stack whose update is a weighted sum of many steps' gradients."""

    def __init__(self, problem: Problem, stack: DenseStack) -> None:
        super().__init__(problem, stack)
        self.path = FrozenPath(problem, stack)

    def predict(self, rows: Tensor, targets: Tensor, softness: float) -> Weights:
        inputs, errors = self.path.factors(rows, targets, self.sharpness(softness))
        return self.stack.products(
            [each.flatten(0, 1) for each in inputs], [each.flatten(0, 1) for each in errors]
        )


class AdamSteps(SummedSteps):
    """For a dense stack's weight change under Adam: the mean of m / sqrt(v) over its steps.

    Both of Adam's running means are fixed mixtures of the spans' gradients and their squares.
    """

    def __init__(self, problem: Problem, stack: DenseStack) -> None:
        super().__init__(problem, stack)
        training, steps = problem.training, len(problem.steps)
        lengths = torch.tensor([len(client) for client in problem.clients])
        client = torch.repeat_interleave(lengths)
        count = min(steps, ADAM_STEPS)
        chosen = ((torch.arange(count) + 0.5) * steps / count).long()
        age = chosen[:, None] - torch.arange(steps)
        remembered = (age >= 0) & (client[chosen, None] == client)
        membership = functional.one_hot(self.path.spans).float()
        self.mixtures = []
        for decay in ADAM_BETAS:
            memory = remembered * decay ** age.clamp_min(0)
            mixture = memory / memory.sum(1, keepdim=True) @ membership
            self.mixtures.append(mixture.to(problem.space.device))
        private = training.noise_multiplier * (training.clip_norm or 0)
        self.noise = private / len(problem.steps[0].rows)
        self.observed = [part / float(problem.coefficients[1].sum()) for part in problem.update]

    def predict(self, rows: Tensor, targets: Tensor, softness: float) -> Weights:
        inputs, errors = self.path.factors(rows, targets, self.sharpness(softness))
        totals = self.path.shares.sum(1, keepdim=True)
        gradients = self.stack.products(inputs, [error / totals for error in errors])
        moves = []
        for gradient, weights in zip(gradients, self.path.weights, strict=True):
            if decay := self.problem.training.weight_decay:
                gradient = gradient + decay * weights
            mean = torch.tensordot(self.mixtures[0], gradient, dims=1)
            square = torch.tensordot(self.mixtures[1], gradient.square(), dims=1) + self.noise**2
            moves.append((mean * _inverse_size(square, gradient.abs().mean(0))).mean(0))
        return moves


def _inverse_size(square: Tensor, example: Tensor) -> Tensor:
    """Return 1 / sqrt(square), levelled off for entries that are small for their place."""
    return (square + (SIGN_EDGE * _typical_size(example)).square()).rsqrt()


def _typical_size(part: Tensor) -> Tensor:
    """Model each entry's size as its row's times its column's.

    The floor matters: a unit that the guess never switches on would else swamp all the others.
    """
    sizes = part.abs()
    overall = sizes.mean() + SMALLEST_SIZE
    if part.ndim != 2:
        return overall
    return sizes.mean(1, keepdim=True) * (sizes.mean(0) / overall) + SIZE_FLOOR * overall


def _ramp(values: Tensor) -> Tensor:
    # The floor avoids subnormal numbers, which are many times slower.
    return functional.softplus(values.clamp_min(-20))


def _ranges(problem: Problem) -> list[tuple[Tensor, Tensor]]:
    """Bound each gradient entry, where sparsification or quantisation hid its exact value."""
    training = problem.training
    sizes = flattened(problem.update).abs()
    smallest_sent = float(sizes[sizes > 0].min()) if training.top_k else 0.0
    lows, highs = [], []
    for part in problem.update:
        gap = quantization_step(part, training.quantize_bits) / 2 if training.quantize_bits else 0.0
        reach = torch.where(part == 0, max(gap, smallest_sent), gap)
        lows.append(part - reach)
        highs.append(part + reach)
    ends = zip(problem.as_gradient(lows), problem.as_gradient(highs), strict=True)
    return [(torch.minimum(one, other), torch.maximum(one, other)) for one, other in ends]


class _SoftRectifiers(TorchFunctionMode):
    """Keeps each ReLU's value and slope, and gives it a softplus's second derivative."""

    RECTIFIERS = (functional.relu, functional.leaky_relu, torch.relu, Tensor.relu)

    def __init__(self, softness: float) -> None:
        super().__init__()
        self.softness = softness

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self.RECTIFIERS:
            return func(*args, **(kwargs or {}))
        values, still = args[0], args[0].detach()
        width = self.softness * still.square().mean().sqrt().clamp_min(SMALLEST_SIZE)
        peak = (still / width).sigmoid()
        # This term is zero, with zero slope, at the current values.
        bend = (values - still).square() * (peak * (1 - peak) / (2 * width))
        return func(values.clone(), *args[1:], **(kwargs or {})) + bend
