"""Membership inference: which of some candidate rows explain a site's updates together?

With G the candidates' whitened gradients and y the whitened updates, the ridge regression
m = (GᵀG + Λ)⁻¹ Gᵀy estimates each candidate's share in them. A non-member that only resembles
members gets none, because they have explained that part already. Conjugate gradients solve it
from the gradients' factors, in time and memory that are linear in the candidates.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedthorn.leakage.inference.gradients import Candidates
from fedthorn.leakage.inference.transcript import Transcript
from fedthorn.leakage.inference.whitening import TINY, Block, total, whitened
from fedthorn.training.functional.model import FunctionalModel

FIRST, SECOND = (0.08, 6), (0.02, 14)
"""Each fit's ridge, as a share of a row's ‖g‖² plus the median row's, and its iterations."""
TOLERANCE = 1e-6
"""A fit ends early once its residual has this share of the energy that it began with."""
RESIDUAL_FLOOR = 0.1
LEAST_SCALE = 1e-3
KNEES = (0.1, 0.3, 1.0, 2.0, 3.0, 5.0, 10.0, 30.0)


@torch.no_grad()
def membership_scores(
    network: FunctionalModel, transcript: Transcript, candidates: Candidates
) -> Tensor | None:
    """A score for each candidate, higher for members. None if there is nothing to read."""
    spans = whitened(network, transcript, candidates)
    blocks = [block for _, layers in spans for block in layers if block]
    if not blocks:
        return None
    # Under DP-SGD, noise is most of the residual, and its size is known.
    if not transcript.training.noise_multiplier:
        shares, _ = _fit(blocks, *FIRST)
        for index, block in enumerate(blocks):
            blocks[index] = _reweighted(block, shares)
    scores = _standardised(*_fit(blocks, *SECOND))
    return scores if scores.isfinite().all() else None


def _fit(blocks: Sequence[Block], ridge: float, iterations: int) -> tuple[Tensor, Tensor]:
    """The shares m, by conjugate gradients with Jacobi's preconditioner, and each row's ‖g‖²."""
    squares = total([block.squares() for block in blocks])
    squares = squares + 1e-9 * squares.mean() + TINY
    penalty = ridge * (squares + squares.median())
    residual = total([block.products(block.observed) for block in blocks])
    shares, direction, previous = torch.zeros_like(residual), torch.zeros_like(residual), 1.0
    enough = 0.0
    for _ in range(iterations):
        descent = residual / (squares + penalty)
        energy = float(residual @ descent)
        enough = enough or TOLERANCE * energy
        if energy <= enough + TINY:
            break
        direction = descent + energy / previous * direction
        image = penalty * direction + total([b.products(b.combined(direction)) for b in blocks])
        step = energy / (direction @ image)
        shares, residual, previous = shares + step * direction, residual - step * image, energy
    return shares, squares


def _standardised(shares: Tensor, squares: Tensor) -> Tensor:
    """Shares over their deviation √(1 + k / r), for a row whose ‖g‖² is r times the median.

    No true share is negative, so the negative ones are errors, and k is what explains them best.
    """
    ratio, negative = squares / squares.median(), shares < 0
    variances = 1 + shares.new_tensor(KNEES)[:, None] / ratio
    shrunk = (variances * (ratio / (ratio + SECOND[0] * (ratio + 1))).square())[:, negative]
    misfit = (shares[negative].square() / shrunk).mean(1).log() + shrunk.log().mean(1)
    return shares / variances[misfit.nan_to_num().argmin()].sqrt()


def _reweighted(block: Block, shares: Tensor) -> Block:
    """The block with the scale that fits it best, and the precision that its residual shows."""
    fitted = block.combined(shares)
    weighted = fitted * block.precision
    scale = ((weighted * block.observed).sum() / (weighted * fitted).sum()).nan_to_num(0, 0, 0)
    scale = scale.clamp_min(LEAST_SCALE)
    misses = (block.observed - scale * fitted).square() * block.precision + TINY
    mean = misses.mean()
    variance = torch.outer(misses.mean(1) / mean, misses.mean(0)) + RESIDUAL_FLOOR * mean
    # A block with fewer entries than there are candidates can be fitted whatever it holds.
    variance = variance.clamp_min(LEAST_SCALE)
    return replace(block, errors=block.errors * scale, precision=block.precision / variance)
