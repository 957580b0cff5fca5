"""A site's updates as a linear model of the rows behind them, in coordinates with even noise.

Over a span, a layer's descent is y = c Σᵢ mᵢ δᵢ aᵢᵀ + e, where mᵢ is 1 for a member and else 0.
What the model leaves out, e, is large where gradients are: in the eigenvectors of E[δδᵀ] and
E[aaᵀ] its variance is taken as s λⱼ μₖ + σ², with σ the site's own noise (K-FAC's factorisation,
Martens and Grosse, ICML 2015). Dividing by it brings out what is particular to single rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fedthorn.leakage.inference.gradients import Candidates, Factors, mean_factors
from fedthorn.leakage.inference.transcript import Span, Transcript
from fedthorn.training.functional.model import FunctionalModel

LAYERS = 2
MOST_INPUTS, MOST_OUTPUTS = 256, 128
"""Of a wider layer only a part is read, which is as exact as the whole."""
RIDGE = 0.02
"""Eigenvalues are raised by this share of their mean."""
ADAM_POWER = 0.35
"""Adam divides by a gradient's root mean square, a power of 0.5, but knows it only roughly."""
LEAST_SIGNAL = 0.02
"""The rows are taken to cause at least this share of the energy that the site's noise has."""
TINY = 1e-30


@dataclass(frozen=True)
class Block:
    """One layer over one span, in the eigenvectors `left` and `right`."""

    inputs: Tensor
    errors: Tensor
    observed: Tensor
    precision: Tensor
    left: Tensor
    right: Tensor

    @classmethod
    def of(cls, rows: Factors, span: Span, transcript: Transcript) -> Self | None:
        """None if the rows have no gradient here, or the site sent nothing."""
        inputs, errors = rows.inputs[:, -MOST_INPUTS:], rows.errors[:, :MOST_OUTPUTS]
        observed = -rows.layer.joined(span.update)[:MOST_OUTPUTS, -MOST_INPUTS:]
        sizes = [float(each.abs().max()) for each in (inputs, errors, observed)]
        if not all(0 < size < torch.inf for size in sizes):
            return None
        # In units of their largest entries, so that no product leaves float32's range.
        inputs, errors, observed = inputs / sizes[0], errors / sizes[1], observed / sizes[2]
        noise = len(span.rounds) * (transcript.noise / sizes[2]) ** 2
        if transcript.training.optimizer == "adam" and not transcript.training.noise_multiplier:
            rescaled = (errors.square().T @ inputs.square() / len(inputs)) ** ADAM_POWER
            observed, noise = observed * rescaled, noise * float(rescaled.square().mean())
        (of_errors, left), (of_inputs, right) = _spectrum(errors), _spectrum(inputs)
        observed, shape = left.T @ observed @ right, torch.outer(of_errors, of_inputs)
        # Each entry estimates s, and counts for less the more of it is noise.
        rough = max(float(observed.square().mean()) - noise, LEAST_SIGNAL * noise) / shape.mean()
        trust = (rough * shape / (rough * shape + noise + TINY)).square()
        scale = (trust * (observed.square() - noise) / shape).sum() / (trust.sum() + TINY)
        scale = scale.clamp_min(LEAST_SIGNAL * noise / shape.mean() + TINY)
        left = left * scale.sqrt()
        return cls(
            inputs @ right,
            errors @ left,
            observed,
            1 / (scale * shape + noise + TINY),
            left / sizes[1],
            right / sizes[0],
        )

    def with_rows(self, rows: Factors) -> Self:
        inputs, errors = rows.inputs[:, -MOST_INPUTS:], rows.errors[:, :MOST_OUTPUTS]
        return replace(self, inputs=inputs @ self.right, errors=errors @ self.left)

    def combined(self, weights: Tensor) -> Tensor:
        """Σᵢ wᵢ δᵢ aᵢᵀ."""
        return (self.errors * weights[:, None]).T @ self.inputs

    def products(self, matrix: Tensor) -> Tensor:
        """Each row's product with `matrix`, weighted by the precision."""
        return torch.linalg.vecdot(self.inputs @ (matrix * self.precision).T, self.errors)

    def squares(self) -> Tensor:
        """Each row's product with itself."""
        return torch.linalg.vecdot(self.inputs.square() @ self.precision.T, self.errors.square())


def whitened(
    network: FunctionalModel, transcript: Transcript, rows: Candidates, points: int | None = None
) -> Iterator[tuple[Span, list[Block | None]]]:
    """Each span with its first layers' blocks, for gradients averaged over `points` of its path."""
    for span in transcript.spans:
        layers = mean_factors(network, thinned(span, points), rows, LAYERS)
        yield span, [Block.of(layer, span, transcript) for layer in layers]


def thinned(span: Span, points: int | None) -> list[list[Tensor]]:
    """At most so many points from the middle of a span's path."""
    start = max(0, (len(span.path) - (points or len(span.path))) // 2)
    return span.path[start:][:points]


def total(terms: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(terms)).sum(0)


def _spectrum(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of E[xxᵀ], raised by the ridge, and its eigenvectors."""
    values, vectors = torch.linalg.eigh((rows.T @ rows / len(rows)).double())
    return (values.clamp_min(0) + RIDGE * values.mean()).to(rows), vectors.to(rows)
