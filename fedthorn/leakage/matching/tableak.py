"""The published attacks: DLG, Inverting Gradients and TabLeak.

Zhu et al., Deep Leakage from Gradients, NeurIPS 2019.
Geiping et al., Inverting Gradients, NeurIPS 2020.
Vero et al., TabLeak: Tabular Data Leakage in Federated Learning, ICML 2023.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedthorn.leakage.dense import DenseStack, Rectifier
from fedthorn.leakage.matching.labels import known_or_estimated
from fedthorn.leakage.matching.pooling import align, entropy_confidence
from fedthorn.leakage.problem import Guess, Problem
from fedthorn.leakage.space import RowSpace
from fedthorn.training.functional.losses import CrossEntropy
from fedthorn.training.functional.model import flattened
from fedthorn.training.functional.training import Training

LEARNING_RATE = 0.06
#: Keeps the softmax clear of overflow and of slow subnormal numbers.
MAX_LOGIT = 30.0
TINY = 1e-30
#: An output error this small is rounding.
NEGLIGIBLE = 1e-6

Distance = Callable[[Problem, Tensor, Tensor], Tensor]


def cosine_distance(problem: Problem, rows: Tensor, targets: Tensor) -> Tensor:
    """Return, per member, 1 - cos(its update, the observed one) over all tensors joined."""
    seen = flattened(problem.update)
    if problem.stack and problem.training == Training(loss=problem.training.loss):
        inner, square = _stack_products(problem, problem.stack, rows[:, 0], targets)
    else:
        guess = torch.cat([part.flatten(1) for part in problem.replay(rows, targets)], dim=1)
        inner, square = guess @ seen, guess.square().sum(1)
    return 1 - inner * (square + TINY).rsqrt() / seen.norm()


def squared_distance(problem: Problem, rows: Tensor, targets: Tensor) -> Tensor:
    """Return, per member, the sum over tensors of the mean squared error."""
    pairs = zip(problem.replay(rows, targets), problem.update, strict=True)
    return torch.stack([(ours - seen).square().flatten(1).mean(1) for ours, seen in pairs]).sum(0)


def _stack_products(
    problem: Problem, stack: DenseStack, rows: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Return <g, observed> and <g, g> from the layers' factors, never forming a member's g."""
    inputs, errors = stack.factors(problem.network.weights, rows, targets)
    errors, sizes = _directions(stack, errors)
    inner = pairs = square = rows.new_zeros(())
    for (weight, bias), active, error in zip(stack.layers, inputs, errors, strict=True):
        inner = inner + torch.linalg.vecdot(error @ problem.update[weight], active)
        if bias is not None:
            inner = inner + error @ problem.update[bias]
        if rows.shape[1] < max(problem.update[weight].shape):
            pairs = torch.addcmul(
                pairs, _Gram.apply(active) + (bias is not None), _Gram.apply(error)
            )
        else:
            sized = error * sizes[..., None]
            square = square + (sized.mT @ active).square().sum((1, 2))
            square = square + sized.sum(1).square().sum(1) * (bias is not None)
    if pairs.ndim:
        square = square + (sizes[:, None] @ pairs @ sizes[..., None]).flatten()
    return (inner * sizes).sum(1), square


def _directions(stack: DenseStack, errors: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Write each row's errors as directions times a size of 1.

    With rectifiers and two classes only the size has a derivative, which halves the backward pass.
    """
    last = errors[-1][..., 0]
    rectified = all(isinstance(activation, Rectifier) for activation in stack.activations)
    opposed = errors[-1].shape[-1] == 2 and isinstance(stack.network.loss, CrossEntropy)
    if not (rectified and opposed):
        return errors, torch.ones_like(last)
    value = last.detach()
    sizes = 1 + (last - value) / torch.where(value.abs() > NEGLIGIBLE, value, torch.inf)
    return [error.detach() for error in errors], sizes


class _Gram(torch.autograd.Function):
    """``a @ a.T``, with one product backwards where autograd would use two."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return rows @ rows.mT

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        rows: Tensor = ctx.saved_tensors[0]
        return (upstream + upstream.mT) @ rows


class Relaxation:
    """Maps free variables to rows: a softmax over some blocks, a bounded sigmoid elsewhere."""

    def __init__(self, space: RowSpace, groups: Tensor) -> None:
        soft = groups.any(dim=1)
        self.free = (~soft).float()
        self.blocks = torch.cat([groups, self.free.diag()[:, ~soft]], dim=1)
        # Logits are the de-standardised variables.
        self.scale = torch.where(soft, space.std, 1).float()
        self.shift = torch.where(soft, space.mean, 0).float()
        self.span = torch.where(soft, 1 / space.std, space.high - space.low).float()
        self.low = torch.where(soft, -space.mean / space.std, space.low).float()
        self.limit = MAX_LOGIT / self.scale

    def __call__(self, variables: Tensor) -> Tensor:
        return torch.addcmul(self.low, _Chances.apply(variables, self), self.span)

    def block_sums(self, values: Tensor) -> Tensor:
        """Return at each input the sum over its block, which outside the blocks is itself."""
        return values @ self.blocks @ self.blocks.T


class _Chances(torch.autograd.Function):
    """Every softmax and sigmoid at once: a sigmoid is a softmax against a constant."""

    @staticmethod
    def forward(ctx: Any, variables: Tensor, relaxation: Relaxation) -> Tensor:
        odds = torch.addcmul(relaxation.shift, variables, relaxation.scale).exp_()
        chances = odds.div_(relaxation.block_sums(odds).add_(relaxation.free))
        ctx.save_for_backward(chances)
        ctx.relaxation = relaxation
        return chances

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (chances,), relaxation = ctx.saved_tensors, ctx.relaxation
        weighted = upstream * chances
        weighted.addcmul_(relaxation.block_sums(weighted), chances, value=-1)
        return weighted.mul_(relaxation.scale), None


@dataclass(frozen=True)
class PublishedAttack:
    """Gradient matching by Adam on the gradient's sign, from several starts that are then pooled.

    With more than one epoch, each has its own copy of the rows, tied by TabLeak's order-invariant
    prior. An attack that is not ``adapted`` is TabLeak as written for one-hot FedSGD, whatever
    the client did: a softmax over every category's inputs, and one gradient at the global weights.
    """

    name: str
    distance: Distance = cosine_distance
    relaxed: bool = False
    members: int = 1
    fedavg_members: int = 1
    steps: int = 1500
    epoch_prior: float = 0.01
    adapted: bool = True

    def __call__(self, problem: Problem) -> Guess:
        if not self.adapted:
            gradient = [part.float() for part in problem.gradient]
            plain = Training(loss=problem.training.loss, classes=problem.training.classes)
            problem = replace(problem, update=gradient, training=plain)
        space, encoder = problem.space, problem.encoder
        labels = known_or_estimated(problem, published=True)
        full = self.members if problem.one_point else self.fedavg_members
        # Less effort means fewer members and shorter runs alike; more means longer runs.
        members = max(1, round(full * math.sqrt(min(problem.effort, 1))))
        steps = problem.budget(self.steps * full) // members or 1
        targets = problem.network.targets[labels].expand(members, -1, -1)
        copies = self.optimise(problem, targets, steps)
        ensemble = torch.stack([align(epochs, 0, encoder).mean(0) for epochs in copies])
        best = int(self.distance(problem, space.snap(ensemble)[:, None], targets).argmin())
        ensemble = align(ensemble, best, encoder)
        confidence = entropy_confidence(ensemble, encoder)
        unexplained = None
        if self.adapted and problem.linear and not problem.training.distorted:
            cosine = 1 - float(cosine_distance(problem, copies, targets).min())
            unexplained = 1 - max(cosine, 0) ** 2
        pooled = ensemble.median(0).values
        return Guess.unproved(pooled, labels, confidence, self.name, unexplained)

    def optimise(self, problem: Problem, targets: Tensor, steps: int) -> Tensor:
        """Run one member per row of ``targets``; return ``(members, epochs, rows, width)``."""
        space, epochs = problem.space, problem.training.local_epochs
        relax = Relaxation(space, space.groups if self.adapted else space.membership(space.blocks))
        variables = 2 * space.uniform(len(targets), epochs, problem.rows, space.width) - 1
        optimizer = torch.optim.Adam([variables.requires_grad_()], lr=LEARNING_RATE, fused=True)
        for _ in range(steps):
            rows = relax(variables) if self.relaxed else variables
            loss = self.distance(problem, rows, targets).sum()
            if epochs > 1:
                means = rows.mean(2)
                gaps = (means[:, None] - means[:, :, None]).square().sum()
                loss = loss + self.epoch_prior * gaps / (epochs**2 * space.width)
            variables.grad = torch.autograd.grad(loss, variables)[0].sign_()
            optimizer.step()
            variables.detach().clamp_(-relax.limit, relax.limit)
        return relax(variables.detach()) if self.relaxed else variables.detach()


DLG = PublishedAttack("dlg", distance=squared_distance)
INVERTING_GRADIENTS = PublishedAttack("inverting-gradients")
TABLEAK = PublishedAttack("tableak", relaxed=True, members=30, fedavg_members=15)
TABLEAK_UNADAPTED = replace(TABLEAK, name="tableak-unadapted", adapted=False)
