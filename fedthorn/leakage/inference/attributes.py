"""Attribute inference: one hidden column of a member whose other columns the server knows.

Each value v completes the row, and gives it a whitened gradient g. Its evidence is the z-score of
⟨g, y⟩/‖g‖ for the updates y, and the answer is the v with the most log P(v | other columns) + k z.
The weight k follows how far members stand out at all, so updates that tell nothing leave
imputation's answer as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.leakage.inference.gradients import Candidates, mean_factors
from fedthorn.leakage.inference.transcript import Transcript
from fedthorn.leakage.inference.whitening import LAYERS, TINY, thinned, whitened
from fedthorn.training.functional.model import FunctionalModel

MOST_VALUES = 64
"""Only a column's likeliest values are tried."""
POINTS = 1
SHIFTS = (0.0, 0.125, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0)
"""The z-scores that a member's true row might have on average."""
WEIGHT = 1.5
"""k over that shift. A row's values share most of their noise, so their differences are surer."""


@dataclass(frozen=True)
class HiddenColumn:
    """What the server knows of one column. The people's true values are not here.

    Attributes:
        place: Its place in a row's inputs and targets, laid end to end.
        codes: For each value, what stands in that place.
        prior: For each person and value, the log probability that imputation gives.
    """

    place: slice
    codes: Tensor
    prior: Tensor


@torch.no_grad()
def infer_values(
    network: FunctionalModel,
    transcript: Transcript,
    people: Candidates,
    columns: Sequence[HiddenColumn],
    public: Candidates,
) -> list[Tensor] | None:
    """For each column, the value that each person likeliest has. None if nothing can be read."""
    tried = [column.prior.logsumexp(0).argsort(descending=True)[:MOST_VALUES] for column in columns]
    completed = [
        _completed(people, column, values) for column, values in zip(columns, tried, strict=True)
    ]
    # For the public rows and then each column's: the products b, and the squares q.
    sums = [rows.inputs.new_zeros(2, len(rows.inputs)) for rows in (public, *completed)]
    for span, blocks in whitened(network, transcript, public, POINTS):
        for rows, running in zip((public, *completed), sums, strict=True):
            layers = mean_factors(network, thinned(span, POINTS), rows, LAYERS)
            for block, layer in zip(blocks, layers, strict=True):
                if block:
                    own = block.with_rows(layer)
                    running += torch.stack([own.products(own.observed), own.squares()])
    if not (sums[0].any() and all(each.isfinite().all() for each in sums)):
        return None
    outside, *inside = (products / (squares + TINY).sqrt() for products, squares in sums)
    spread = outside.square().mean().sqrt() + TINY
    return [
        values[_likeliest(column.prior[:, values], (scores / spread).view(-1, len(values)))]
        for column, values, scores in zip(columns, tried, inside, strict=True)
    ]


def _likeliest(prior: Tensor, scores: Tensor) -> Tensor:
    """Each person's best value, from the z-scores of all people's values."""
    shift = max(SHIFTS, key=lambda s: float((prior + s * scores - s**2 / 2).logsumexp(1).sum()))
    # The other members who have a value raise or scatter its score for everyone.
    centred = scores - scores.median(0).values
    standard = centred / centred.std(0, correction=0).clamp_min(1)
    return (prior + WEIGHT * shift * standard).argmax(1)


def _completed(people: Candidates, column: HiddenColumn, values: Tensor) -> Candidates:
    """Each person's row once for each of `values`, which overwrite the true one."""
    rows = torch.cat(people, dim=1).repeat_interleave(len(values), dim=0)
    rows[:, column.place] = column.codes[values].repeat(len(people.inputs), 1)
    return Candidates(*rows.split([part.shape[1] for part in people], dim=1))
