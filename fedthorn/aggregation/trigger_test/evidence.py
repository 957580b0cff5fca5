"""The test's linear algebra, on one dense layer's updates stacked as clients × outputs × inputs.

Such an update is D = Σ δ·aᵀ over a client's inputs a, so the energy ‖D·v‖² says how much of
the input direction v its data holds, and D·v says to which output it is being wired.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import unit

SEARCH_STEPS = 5
TINY = 1e-12


def unit_matrices(matrices: Tensor) -> Tensor:
    return unit(matrices.flatten(1)).view(matrices.shape)


def upper_median(values: Tensor) -> Tensor:
    """Along the last axis, the value that only a strict minority exceeds."""
    return -(-values).median(dim=-1, keepdim=True).values


def over_median(values: Tensor) -> Tensor:
    return values / upper_median(values).clamp(min=TINY)


def balance(updates: Tensor, biases: Tensor, floor: float, cap: int) -> Tensor:
    """Unit updates in which no input stands out by its scale or its rarity.

    A column is divided by how much it varies for the median client, which is its energy off the
    bias update, since a constant input moves with the bias. Then each client's largest columns
    are shortened to its `cap`-th largest, so that a rare category cannot pass for a trigger.
    """
    updates = unit_matrices(updates)
    energy = updates.square().sum(1)
    varying = (energy - (unit(biases)[:, None] @ updates)[:, 0].square()).clamp(min=0)
    typical = (varying / varying.sum(1, keepdim=True).clamp(min=TINY)).median(0).values
    scales = (typical / typical.mean().clamp(min=TINY) + floor).rsqrt()
    energy = energy * scales.square()
    capped = energy.minimum(energy.topk(min(cap, len(scales))).values[:, -1:])
    shares = capped / capped.sum(1, keepdim=True).clamp(min=TINY)
    return updates * (scales * (shares / energy.clamp(min=TINY)).sqrt())[:, None]


class Components:
    """Each update as U·X, for its `rank` leading outputs U. Only the rows' products are kept,
    so nothing after this depends on the number of inputs."""

    def __init__(self, updates: Tensor, rank: int) -> None:
        self.outputs = torch.linalg.eigh(updates @ updates.mT).eigenvectors[..., -rank:]
        rows = (self.outputs.mT @ updates).flatten(0, 1)
        self.products = (rows @ rows.T).double()
        self.inputs = rows.size(1)


class Whitened:
    """The products Xᵢ·C⁻¹·Xⱼᵀ, for C = Σ (XᵀX + I/inputs) over the clients in `reference`."""

    def __init__(self, components: Components, reference: Tensor) -> None:
        products, self.outputs = components.products, components.outputs
        n, _, rank = self.outputs.shape
        rows, ridge = reference.repeat_interleave(rank), int(reference.sum()) / components.inputs
        among = products[rows][:, rows]
        among.diagonal().add_(ridge)
        factor = torch.linalg.cholesky(among)
        explained = torch.linalg.solve_triangular(factor, products[rows], upper=False)
        self.products = products.addmm(explained.T, explained, alpha=-1) / ridge
        self.own = self.products.view(n, rank, n, rank).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        # By Woodbury's identity, this factor takes a client's own update back out of C.
        self.left_out = torch.linalg.inv(torch.eye(rank) - self.own * reference[:, None, None])

    def respond(self, parts: Tensor) -> Tensor:
        """Each client's Xᵢ·v, for the directions v = C⁻¹·Σⱼ Xⱼᵀ·parts[direction, j] as fitted
        without that client: in so many dimensions, any update has one that fits it alone."""
        whole = (parts.flatten(1) @ self.products).view(parts.shape).transpose(0, 1)
        return ((whole - parts.transpose(0, 1) @ self.own) @ self.left_out).transpose(0, 1)


class Shared(NamedTuple):
    """One row for each direction, and one column for each client."""

    loudness: Tensor
    """The energy that the client wires to the direction's output, over the median response's."""
    responses: Tensor


def shared_directions(whitened: Whitened, contrast: float) -> Shared:
    """From each client, the direction that it comes to share with some others.

    The search alternates between a direction and the clients that wire it to one output.
    """
    outputs = whitened.outputs.double()
    n, _, rank = outputs.shape
    starts = parts = torch.eye(n)[..., None] * torch.eye(rank, dtype=torch.float64)[-1]
    for step in range(SEARCH_STEPS + 1):
        output = unit(parts.flatten(1) @ outputs.mT.flatten(0, 1))
        responses = whitened.respond(parts)
        along = (responses * (output @ outputs).transpose(0, 1)).sum(2).relu()
        if step == 0:  # the client that began a search joins it as loud as its nearest
            responses = responses + starts * along.amax(1)[:, None, None]
            along = along + along.amax(1).diag()
        energy = responses.square().sum(2).clamp(min=TINY)
        loudness = along.square() / energy * over_median(energy)
        parts = unit_matrices(unit(responses) * (loudness / (loudness + contrast))[..., None])
    return Shared(loudness, torch.einsum("djk,jok->djo", responses, outputs).float())


class Spikes(NamedTuple):
    """The direction in which each client most outweighs the reference without it."""

    first: Tensor
    """λ₁: by how much."""
    second: Tensor
    """λ₂: by how much in its next direction."""
    outputs: Tensor


def spikes(whitened: Whitened) -> Spikes:
    values, vectors = torch.linalg.eigh(whitened.own @ whitened.left_out)
    values = values.clamp(min=TINY)
    outputs = whitened.outputs @ vectors[..., -1:].float()
    return Spikes(values[:, -1], values[:, -2], outputs[..., 0])
