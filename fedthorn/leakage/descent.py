"""Projected descent over relaxed rows, shared by the exact search and gradient matching."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.leakage.problem import Problem
from fedthorn.leakage.space import RowSpace

#: A level is absent if its trace is within this many deviations of the noise...
ABSENT_DEVIATIONS = 10.0
#: ...provided that this is a negligible share of the largest level's trace.
ABSENT_SHARE = 1e-3
PROJECTION_ROUNDS = 3
TINY = 1e-30


def possible_inputs(problem: Problem) -> Tensor:
    """Mark the inputs that the batch may use: all but the one-hot levels that no row has.

    Undoing the standardisation in the first layer's gradient gives, for each level, the sum of
    the errors of the rows that have it. That is zero for an absent level, after any number of
    steps.
    """
    space, training = problem.space, problem.training
    possible = torch.ones_like(space.switches)
    one_hot = space.groups.any(dim=1)
    first = next(iter(problem.dense_calls), None)
    if first is None or first.weight is None or first.bias is None or not one_hot.any():
        return possible
    if not torch.equal(first.inputs, problem.probe) or training.top_k:
        return possible
    if not problem.linear:
        if training.distorted or training.weight_decay:
            return possible
        # Adam drops the gradient's scale, so an absent level's column moves against the bias.
        gaps = (problem.update[first.weight] + problem.update[first.bias][:, None]).abs()
        moved = (gaps > 0.1 * training.learning_rate).float().mean(0) > 0.02
        return (moved & (space.mean > 0)) | ~one_hot
    weight, bias = problem.gradient[first.weight], problem.gradient[first.bias]
    traces = (weight * space.std + bias[:, None] * space.mean).norm(dim=0)
    noise = max(problem.noise[first.weight], problem.noise[first.bias]) * len(bias) ** 0.5
    if ABSENT_DEVIATIONS * noise > ABSENT_SHARE * traces[one_hot].max():
        return possible
    present = (traces > ABSENT_DEVIATIONS * noise) & one_hot
    # Under batch normalisation the errors sum to zero, so a level that every row has leaves none.
    informative = space.groups @ (present.float() @ space.groups) > 0
    return present | ~informative


class Coordinates:
    """Free variables for rows: each one-hot block on its simplex, each other input in its range.

    One-hot entries and bits run from 0 to 1, whatever their standardised size. The last
    ``classes`` variables are one more simplex, for an unknown label.
    """

    def __init__(self, space: RowSpace, possible: Tensor, classes: int = 0) -> None:
        self.space, self.possible, self.classes = space, possible, classes
        self.kept = possible.nonzero()[:, 0]
        switches = space.switches & (space.high > space.low)
        scale = torch.where(switches, space.high - space.low, 1).float()
        self.offset = torch.where(switches, space.low, 0).float()
        self.scale = scale[self.kept]
        label = torch.ones(classes, device=space.device)
        self.low = torch.cat([torch.where(switches, 0, space.low).float()[self.kept], 0 * label])
        self.high = torch.cat([torch.where(switches, 1, space.high).float()[self.kept], label])
        self.switches = torch.cat([switches[self.kept].float(), label])
        self.groups = space.groups[self.kept]
        if classes:
            self.groups = torch.block_diag(self.groups, label[:, None])
        self.grouped = self.groups.sum(1)
        self.size = len(self.kept)

    def rows(self, variables: Tensor) -> Tensor:
        rows = self.offset.repeat(len(variables), 1)
        return rows.index_add_(1, self.kept, variables[:, : self.size] * self.scale)

    def variables(self, rows: Tensor) -> Tensor:
        return (rows - self.offset)[:, self.kept] / self.scale

    def gradient(self, of_rows: Tensor) -> Tensor:
        """Turn a gradient with respect to rows into one with respect to their variables."""
        return of_rows.index_select(1, self.kept).mul_(self.scale)

    def draw(self, rows: int, power: float, spread: float) -> Tensor:
        """Return variables ``spread`` of the way from the mean row to random ones."""
        return self.variables(spread * self.space.sample(rows, power, self.possible))

    def project(self, variables: Tensor) -> Tensor:
        """Return the nearest valid variables, by a few rounds of Michelot's simplex algorithm."""
        active = self.grouped.expand_as(variables)
        for _ in range(PROJECTION_ROUNDS):
            excess = ((variables * active) @ self.groups - 1) / (active @ self.groups)
            variables = torch.addmm(variables, excess, self.groups.T, alpha=-1)
            active = variables.sign().clamp_min_(0)
            variables = torch.maximum(variables, self.low)
        return torch.minimum(variables, self.high)

    def tangent(self, variables: Tensor, gradient: Tensor) -> Tensor:
        """Remove each block's common part of the gradient, which no move on a simplex feels."""
        active = variables.sign()
        common = ((gradient * active) @ self.groups) / (active @ self.groups)
        return torch.addmm(gradient, common, self.groups.T, alpha=-1)


@dataclass
class Descent:
    """Adam with a short memory, kept on the simplices, with a push towards their corners."""

    coordinates: Coordinates
    variables: Tensor
    fast: float
    slow: float

    def __post_init__(self) -> None:
        self.mean = torch.zeros_like(self.variables)
        self.square = torch.zeros_like(self.variables)
        self.steps = 0

    def step(self, gradient: Tensor, rate: Tensor | float, push: Tensor | float) -> None:
        gradient = self.coordinates.tangent(self.variables, gradient)
        self.steps += 1
        self.mean.lerp_(gradient, 1 - self.fast)
        self.square.lerp_(gradient.square_().add_(TINY), 1 - self.slow)
        move = self.square.rsqrt().mul_(self.mean).mul_(-((1 - self.slow**self.steps) ** 0.5))
        move.addcmul_(self.variables - 0.5, push * self.coordinates.switches)
        self.variables = self.coordinates.project(move.mul_(rate).add_(self.variables))
