"""Rounds whose right answer is known by construction."""

import numpy as np
import torch

from fedthorn.aggregation import Updates
from fedthorn.aggregation.thorn.rule import Thorn

# No bias follows a matrix, so the trigger test, which has tests of its own, reads nothing.
SHAPES = {"hidden": (40, 30), "scale": (20, 1, 1), "head": (10, 40)}
SIZE, HEAD = 1620, slice(1220, None)
SIGNAL = np.random.default_rng(1000).normal(size=SIZE)
"""What the honest clients have in common."""


def thorn():
    return Thorn().seed(0)


def noise(n, seed=0):
    return np.random.default_rng(seed).normal(size=(n, SIZE))


def honest(n, seed=0, spread=1.0):
    """Updates whose cosine with one another is 1 / (1 + spread²)."""
    return SIGNAL + spread * noise(n, seed)


def play(defense, rows, shapes=SHAPES, **facts):
    model = {name: torch.zeros(shape) for name, shape in shapes.items()}
    return defense.aggregate(Updates(torch.tensor(rows, dtype=torch.float32), model, **facts))


def flagged(verdict):
    return {row for row, flag in enumerate(verdict.flagged) if flag}


def along(verdict, direction):
    """The step's part along a direction, as a multiple of it."""
    return verdict.aggregate.numpy() @ direction / (direction @ direction)


def shares(counts):
    return np.asarray(counts) / np.sum(counts)


def pulls_in(verdict, rows):
    """The length of each update's part in the step, found from the step alone."""
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)
    return np.linalg.lstsq(units.T, verdict.aggregate.numpy())[0]
