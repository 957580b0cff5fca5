"""What the schema alone says about a row. It steers matching where the update says little."""

import torch
from torch import Tensor
from torch.nn import functional

from fedthorn.leakage.descent import Coordinates
from fedthorn.leakage.problem import Problem
from fedthorn.leakage.space import RowSpace

#: Keeps a number's prior finite at the ends of its range, in standard deviations.
EDGE = 0.1
RAREST = 1e-9
#: Degrees of freedom of a relaxed input's error about its code.
TAILS = 8


class Marginals:
    """Independent cells: levels by their shares, other inputs by a beta distribution.

    The beta has the input's range, mean 0 and variance 1. It piles up at one end for a column
    that is nearly always zero, where a normal distribution would not.
    """

    def __init__(self, coordinates: Coordinates) -> None:
        space = coordinates.space
        costs = torch.zeros(space.width, device=space.device)
        for block in space.blocks:
            if block.one_hot:
                costs[block.inputs] = -block.shares.clamp_min(RAREST).log().float()
        self.costs = functional.pad(costs[coordinates.kept], (0, coordinates.classes))
        self.low, self.high = coordinates.low, coordinates.high
        concentration = (-self.low * self.high - 1).clamp_min(0)
        mean = -self.low / (self.high - self.low).clamp_min(RAREST)
        loose = 1 - coordinates.switches
        self.towards_low = (1 - concentration * mean) * loose
        self.towards_high = (1 - concentration * (1 - mean)) * loose

    def gradient(self, variables: Tensor) -> Tensor:
        """Return the gradient of minus the log-probability."""
        down = self.towards_low / (variables - self.low + EDGE)
        return self.costs + down - self.towards_high / (self.high - variables + EDGE)


class Codes:
    """The codes of the columns that are not one-hot, to which relaxed rows are drawn."""

    def __init__(self, space: RowSpace) -> None:
        blocks = [block for block in space.blocks if not block.one_hot]
        padded = [
            functional.pad(block.codes, (block.inputs.start, space.width - block.inputs.stop))
            for block in blocks
        ]
        self.codes = torch.cat(padded).float()
        self.shares = torch.cat([block.shares for block in blocks]).float()
        ones = [torch.ones_like(block.shares)[:, None] for block in blocks]
        self.column_of_level = torch.block_diag(*ones).float()
        self.column_of_input = space.membership(blocks)

    def expected(self, rows: Tensor, blur: float) -> Tensor:
        """Return the mean code, given the shares and that ``rows`` are off by about ``blur``."""
        lengths = rows.square() @ self.column_of_input @ self.column_of_level.T
        squares = lengths - 2 * rows @ self.codes.T + self.codes.square().sum(1)
        odds = self.shares * (1 + squares.clamp_min(0) / (TAILS * blur**2)) ** (-TAILS / 2)
        chances = odds / (odds @ self.column_of_level @ self.column_of_level.T)
        return torch.where(self.column_of_input.any(dim=1), chances @ self.codes, rows)


def recentre(problem: Problem, guesses: Tensor) -> Tensor:
    """Where batch normalisation hides a batch's mean, give its numbers the column's, in range."""
    network, space = problem.network, problem.space
    plain, moved = (network.outputs(network.weights, problem.probe + shift) for shift in (0, 1))
    if (plain - moved).norm() > 1e-3 * plain.norm():
        return guesses
    centred = guesses.clone()
    for step in problem.steps:
        if step.epoch == 0:
            batch = guesses[:, step.rows]
            shift = torch.maximum(-batch.mean(1), space.low.float() - batch.amin(1))
            centred[:, step.rows] = batch + (shift * space.numeric)[:, None]
    return centred
