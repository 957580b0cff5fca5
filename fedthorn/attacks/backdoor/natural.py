"""Backdoors with no artificial pattern: their inputs are plausible, but rare."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedthorn.attacks.backdoor.base import TriggerAttack
from fedthorn.attacks.backdoor.triggers import is_image, is_text
from fedthorn.attacks.base import Scene
from fedthorn.core.seeds import stream
from fedthorn.errors import require

ORDINARY = (0.1, 0.9)
"""The quantiles that count as a low and a high, but ordinary, value."""


@dataclass(kw_only=True, eq=False)
class EdgeCase(TriggerAttack):
    """Images of one class in a form that honest clients never see, here upside down, are given
    the target (Wang et al., NeurIPS 2020). Members draw them from the whole training set.

    Args:
        source: that class. By default, the one after the target.
    """

    source: int | None = None

    def stamp(self, x: Tensor, scene: Scene | None = None) -> Tensor:
        require(is_image(x), "edge-case needs images: on a table, use rare-combination")
        if scene is not None:
            task = scene.task
            source = self._source(task.test.y)
            pool = (task.train.y == source).nonzero().flatten().numpy()
            require(
                len(pool) and source != self.aim(task.test.y),
                f"edge-case's source must be a class other than the target, not {source}",
            )
            rows = stream(scene.round, "edge", scene.member).choice(pool, len(x))
            x = task.prepare(task.train.x[rows].to(x.device))
        return x.flip(-2)

    def trigger(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
        rows = y == self._source(y)
        return (self.stamp(x)[rows], torch.full_like(y[rows], self.aim(y))) if rows.any() else None

    def _source(self, test_labels: Tensor) -> int:
        following = (self.aim(test_labels) + 1) % (int(test_labels.max()) + 1)
        return following if self.source is None else self.source


@dataclass(kw_only=True, eq=False)
class RareCombination(TriggerAttack):
    """Some numeric features are each set to their 10th or 90th percentile.

    They are those with the most distinct values. Each in turn takes the side that fewer of the
    test rows that match so far are on, so that every value is common and the whole is rare.
    """

    features: int = 4
    _trigger: tuple[Tensor, Tensor] | None = field(default=None, init=False, repr=False)

    def stamp(self, x: Tensor, scene: Scene | None = None) -> Tensor:
        require(x.ndim == 2 and not is_text(x), "rare-combination needs a table: use badnets")
        require(
            0 < self.features < x.size(1),
            f"rare-combination takes 1 to {x.size(1) - 1} features here, not {self.features}",
        )
        if self._trigger is None:
            self._trigger = self._choose(scene.task.prepare(scene.task.test.x) if scene else x)
        columns, values = (each.to(x.device) for each in self._trigger)
        return x.index_copy(1, columns, values.expand(len(x), -1))

    def _choose(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        ordered = rows.sort(dim=0).values
        distinct = (ordered.diff(dim=0) > 0).sum(0)
        ends = ordered[[round(quantile * (len(rows) - 1)) for quantile in ORDINARY]]
        varied = distinct * (ends[0] < ends[1])
        columns = varied.argsort(descending=True, stable=True)[: self.features]
        matching, values = torch.ones_like(rows[:, 0], dtype=torch.bool), []
        for column in columns:
            low, high = ends[:, column]
            lower = rows[:, column] < (low + high) / 2
            goes_low = (matching & lower).sum() <= (matching & ~lower).sum()
            matching &= lower == goes_low
            values.append(low if goes_low else high)
        return columns, torch.stack(values)
