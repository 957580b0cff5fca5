"""The test's linear algebra, on one dense layer's updates stacked as clients × outputs × inputs.

Such an update is D = Σ δ·aᵀ over a client's inputs a, so the energy ‖D·v‖² says how much of
the input direction v its data holds, and D·v says to which output it is being wired.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import unit

SEARCH_STEPS = 6
TINY = 1e-12
ROUNDING = 1e-4
"""A share of an energy that is too small to tell from float32's errors."""


def unit_matrices(matrices: Tensor) -> Tensor:
    return unit(matrices.flatten(1)).view(matrices.shape)


def upper_median(values: Tensor) -> Tensor:
    """Along the last axis, the value that only a strict minority exceeds."""
    return -(-values).median(dim=-1, keepdim=True).values


def balance(updates: Tensor, biases: Tensor, floor: float, cap: int) -> tuple[Tensor, Tensor]:
    """Unit updates in which no input stands out by its scale or its rarity, and the scales.

    A column is divided by how much it varies for the median client, which is its energy off the
    bias update, since a constant input moves with the bias. Then each client's largest columns
    are shortened to its `cap`-th largest, so that a rare category cannot pass for a trigger.
    """
    energy = updates.square().sum(1)
    varying = (energy - (unit(biases)[:, None] @ updates)[:, 0].square()).clamp(min=0)
    typical = (varying / varying.sum(1, keepdim=True).clamp(min=TINY)).median(0).values
    scales = (typical / typical.mean().clamp(min=TINY) + floor).rsqrt()
    energy = energy * scales.square()
    capped = energy.minimum(energy.topk(min(cap, len(scales))).values[:, -1:])
    shares = capped / capped.sum(1, keepdim=True).clamp(min=TINY)
    return updates * (scales * (shares / energy.clamp(min=TINY)).sqrt())[:, None], scales


@dataclass(frozen=True)
class Sketch:
    """A count sketch: each input is added, with a sign, to one of `width` columns."""

    columns: Tensor
    signs: Tensor
    width: int

    def fold(self, updates: Tensor) -> Tensor:
        folded = updates.new_zeros(*updates.shape[:-1], self.width)
        return unit_matrices(folded.index_add_(2, self.columns, updates * self.signs))

    def unfold(self, directions: Tensor) -> Tensor:
        """The input directions that the sketch's `directions` stand for."""
        return directions[:, self.columns] * self.signs


class Whitened:
    """Y = Z·L⁻ᵀ, for L·Lᵀ = Σ (ZᵀZ + I/width) over the clients in the mask `reference`."""

    def __init__(self, updates: Tensor, reference: Tensor) -> None:
        rows = updates[reference].flatten(0, 1)
        moment = rows.T @ rows
        moment.diagonal().add_(int(reference.sum()) / len(moment))
        self.reference = reference
        self.factor = torch.linalg.cholesky(moment)
        self.updates = torch.linalg.solve_triangular(
            self.factor.T, updates.flatten(0, 1), upper=True, left=False
        ).view(updates.shape)
        self.grams = self.updates @ self.updates.mT

    def restore(self, directions: Tensor) -> Tensor:
        """The directions v with Z·v = Y·`directions`."""
        restored: Tensor = torch.linalg.solve_triangular(
            self.factor, directions, upper=False, left=False
        )
        return restored


def shared_directions(updates: Tensor, whitened: Whitened) -> tuple[Tensor, Tensor]:
    """From each client, the direction that it comes to share with some others, and every client's
    response to it, as directions × clients × outputs.

    A search alternates between the output u, the weights w of the clients that wire the direction
    to u, and the direction Σ w·Yᵀu. A client responds to the direction as fitted without it:
    in so many dimensions any update has one that fits it alone.
    """
    rows = whitened.updates.flatten(0, 1)
    outputs = torch.linalg.eigh(updates @ updates.mT).eigenvectors[..., -1]
    weights = torch.eye(len(updates), dtype=rows.dtype)
    for step in range(SEARCH_STEPS):
        parts = weights[..., None] * outputs[:, None]
        directions = parts.flatten(1) @ rows
        whole = (directions @ rows.T).view(parts.shape)
        responses = whole - (parts.transpose(0, 1) @ whitened.grams).transpose(0, 1)
        length = directions.square().sum(1, keepdim=True)
        without = length - (parts * (whole + responses)).sum(2)
        responses /= without.maximum(ROUNDING * length).clamp(min=TINY).sqrt()[..., None]
        agreement = (responses * outputs[:, None]).sum(2)
        if step == 0:  # the client that began a search joins its nearest
            agreement.diagonal().copy_(agreement.fill_diagonal_(0).amax(1))
        weights = unit(agreement.relu().square())
        if step > 0:
            outputs = unit((weights[..., None] * responses).sum(1))
    return whitened.restore(directions), responses


class Spikes(NamedTuple):
    """The direction in which each client most outweighs the reference without it."""

    first: Tensor
    """λ₁: by how much."""
    second: Tensor
    """λ₂: by how much in its next direction."""
    outputs: Tensor
    directions: Tensor


def spikes(whitened: Whitened) -> Spikes:
    values, vectors = torch.linalg.eigh(whitened.grams)
    values = values[:, -2:].clamp(min=TINY)
    # By Woodbury's identity, this takes a client's own update back out of the reference.
    values = torch.where(whitened.reference[:, None], values / (1 - values), values)
    outputs = vectors[..., -1]
    directions = whitened.restore((outputs[:, None] @ whitened.updates)[:, 0])
    return Spikes(values[:, 1], values[:, 0], outputs, directions)
