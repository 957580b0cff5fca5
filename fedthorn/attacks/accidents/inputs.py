"""Honest training on inputs that the site has prepared wrongly."""

from dataclasses import replace

import torch
from torch import Tensor

from fedthorn.attacks.base import Attack, Scene
from fedthorn.errors import require
from fedthorn.training.job import Job


class UnscaledInputs(Attack):
    """Train on factor·(x − min x), as a site does that forgets to standardise.

    The default turns standardised pixels back into about 0 to 255.
    """

    def __init__(self, factor: float = 80.0) -> None:
        require(factor > 0, f"the factor on the inputs must be positive, not {factor}")
        self.factor = factor

    def alter(self, job: Job, scene: Scene) -> Job:
        require(job.x.is_floating_point(), "unscaled-inputs needs numbers as inputs, not tokens")
        return replace(job, x=self.factor * (job.x - job.x.amin(0)))


class SwappedColumns(Attack):
    """Train with this `share` of the columns out of place. Each member has its own fixed order."""

    def __init__(self, share: float = 1.0) -> None:
        require(0 < share <= 1, f"the share of columns must be above 0 and at most 1, not {share}")
        self.share = share

    def alter(self, job: Job, scene: Scene) -> Job:
        return replace(job, x=job.x[..., self._order(job.x.shape[-1], scene.member)])

    def _order(self, columns: int, member: int) -> Tensor:
        require(columns > 1, "swapped-columns needs inputs of at least two columns")
        shuffled = torch.randperm(columns, generator=torch.Generator().manual_seed(member))
        moved = shuffled[: max(2, round(self.share * columns))]
        return torch.arange(columns).index_copy_(0, moved, moved.roll(1))
