"""Exact row search: find rows in the gradient's row spaces, prove them, peel them off, repeat."""

import torch
from torch import Tensor

from fedthorn.leakage.dense import DenseCall, inputs_of
from fedthorn.leakage.descent import Coordinates, Descent, possible_inputs
from fedthorn.leakage.exact.certificates import Prover

#: Random rows per pass, doubled after each pass that proves nothing, up to a limit.
STARTS, MAX_GROWTH = 256, 4
#: The search ends after this many passes in a row that prove nothing.
PATIENCE = 3
STEPS = 80
#: Step sizes of categories, and of numbers, which have several deviations to cross.
RATE, NUMBER_RATE = 0.2, 0.5
#: Final strength of the push towards valid categories.
PUSH = 0.5
FAST, SLOW = 0.7, 0.9
#: Starts take levels by this power of their shares, so that rare ones are tried too.
POWER = 0.5
SPREAD = 0.7
#: One-hot inputs run out of rank early, so their test counts for less than the next layer's.
FIRST_LAYER = 0.1


def search(prover: Prover) -> None:
    """Offer candidates to ``prover`` until it has every row, or stops accepting any."""
    problem, failures = prover.problem, 0
    while prover.can_prove and failures < max(2, problem.budget(PATIENCE)):
        starts = STARTS * min(2**failures, MAX_GROWTH)
        failures = 0 if prover.offer(_propose(prover, starts)) else failures + 1


def _propose(prover: Prover, starts: int) -> Tensor:
    """Descend from random rows towards the row spaces, all at once."""
    problem, tests = prover.problem, prover.tests()
    network, coordinates = problem.network, Coordinates(problem.space, possible_inputs(problem))
    layers = [layer for layer, _ in tests]
    bases = [subspace.right.float() for _, subspace in tests]
    rates = torch.where(problem.space.numeric, NUMBER_RATE, RATE)[coordinates.kept]
    descent = Descent(coordinates, coordinates.draw(starts, POWER, SPREAD), FAST, SLOW)
    for step in range(STEPS):
        rows = coordinates.rows(descent.variables).requires_grad_()
        inputs = inputs_of(layers, network, rows)
        pulls = list(map(_pull, layers, inputs, bases))
        for earlier in pulls[:-1]:
            earlier.mul_(FIRST_LAYER)
        (gradient,) = torch.autograd.grad(inputs, rows, pulls)
        progress = step / STEPS
        rate = rates * min(1, 2 * (1 - progress))
        descent.step(coordinates.gradient(gradient), rate, PUSH * progress)
    return coordinates.rows(descent.variables)


def _pull(layer: DenseCall, inputs: Tensor, basis: Tensor) -> Tensor:
    """Return the gradient, with respect to a layer's inputs, of their squared miss."""
    inputs, own = inputs.detach(), basis[: inputs.shape[1]]
    inside = inputs @ own if layer.bias is None else torch.addmm(basis[-1], inputs, own)
    return torch.addmm(inputs, inside, own.T, alpha=-1)
