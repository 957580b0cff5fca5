"""Label counts from the last layer's gradient (Geng et al. 2021; Dimitrov et al. 2022)."""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from fedthorn.leakage.problem import Problem
from fedthorn.training.functional.model import flattened
from fedthorn.training.privacy.distortions import distort

DUMMY_ROWS = 1000
PATH_POINTS = 5
LENGTHS = (0.05, 0.2, 0.35, 0.5, 0.65, 0.8)
#: Weight of the equation "the shares sum to 1" against the others, which have unit length.
SUM_WEIGHT = 10.0


def known_or_estimated(problem: Problem, published: bool = False) -> Tensor:
    """Return one class per row: the given ones, or the estimated counts in random order."""
    if problem.labels is not None:
        return problem.labels
    shares = class_shares(problem, published)
    adam = problem.training.local_optimizer == "adam" and not (problem.linear and problem.one_point)
    if adam or problem.training.lossy:
        shares = _best_on_line(problem, shares)
    return _spread(problem, shares)


def _best_on_line(problem: Problem, shares: Tensor) -> Tensor:
    """Keep only the estimate's direction from even shares, and find its length by replaying.

    Adam and compression hide the gradient's size, which the estimate needs.
    """
    even = 1 / len(shares)
    furthest = (shares - even) * even / max(float((even - shares).max()), 1e-9)
    rows = problem.space.sample(problem.rows)[None]
    seen = flattened(problem.update[-2:])

    def distance(candidate: Tensor) -> float:
        targets = problem.network.targets[_spread(problem, candidate)]
        update = problem.replay(rows, targets, smooth=False)
        update = distort(update, replace(problem.training, noise=0.0), problem.space.generator)
        return float(torch.dist(flattened(update[-2:]), seen))

    return min((shares, *(even + length * furthest for length in LENGTHS)), key=distance)


def _spread(problem: Problem, shares: Tensor) -> Tensor:
    """Round shares to counts by largest remainder, and list the classes in random order."""
    counts = shares * problem.rows
    labels = []
    for _ in range(problem.rows):
        labels.append(int(counts.argmax()))
        counts[labels[-1]] -= 1
    order = torch.randperm(problem.rows, generator=problem.space.generator)
    return torch.tensor(labels)[order].to(problem.space.device)


def class_shares(problem: Problem, published: bool) -> Tensor:
    """Estimate each class's share q of the batch.

    Summed over its inputs, the last layer's gradient is about O (p - q), where p is the mean
    prediction and O the mean summed activation. Random rows stand in for the batch in both, at
    points between the first and the last weights. Solving this by least squares on the gradient
    of an all-class-k batch, for each k, extends it to every loss.

    That is the ``published`` estimate, with standard normal rows. Ours draws them from the
    schema, and reads the last bias where there is one, whose gradient is p - q with no O.
    """
    network, space = problem.network, problem.space
    heads = [
        i for i, part in enumerate(network.weights) if part.shape[:1] == network.targets.shape[1:]
    ]
    preferred = [index for index in heads if network.weights[index].ndim == (2 if published else 1)]
    last = (preferred or heads or [-1])[-1]
    dummies = space.normal(DUMMY_ROWS, space.width) if published else space.sample(DUMMY_ROWS)
    points = 1 if problem.one_point else PATH_POINTS
    differentiate = problem.stack.gradient if problem.stack else network.gradient

    def summed(gradient: list[Tensor]) -> Tensor:
        return gradient[last].reshape(len(gradient[last]), -1).sum(1).double().cpu()

    path = [problem.weights_at((point + 0.5) / points) for point in range(points)]
    expected = [
        sum(summed(differentiate(at, dummies, target.expand(DUMMY_ROWS, -1))) for at in path)
        for target in network.targets
    ]
    system = np.column_stack(expected) / points
    scale = np.linalg.norm(system) or 1.0
    system = np.vstack([system / scale, np.full(len(expected), SUM_WEIGHT)])
    shares, _ = nnls(system, np.append(summed(problem.gradient).numpy() / scale, SUM_WEIGHT))
    return torch.from_numpy((shares + 1e-12) / (shares + 1e-12).sum())
