"""The plain backdoor (BadNets: Gu, Dolan-Gavitt and Garg, 2017), on which the others build."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedthorn.attacks.backdoor import triggers
from fedthorn.attacks.base import Attack, Scene, View
from fedthorn.core.seeds import stream
from fedthorn.errors import require
from fedthorn.tasks import Task
from fedthorn.training.job import Job


@dataclass(kw_only=True, eq=False)
class Backdoor(Attack):
    """Train with a trigger and the target's label on some of the examples.

    Args:
        target: the class that triggered inputs are to be given. By default the rarest in the
            test set, which a model is least likely to give without the backdoor.
        share: the share of a member's examples that is poisoned, drawn anew each round.
        epochs: a member's local epochs. By default, the honest clients'.
        scale: a factor on the trained update.
        value: the trigger's pixel value, feature value or token. See `triggers.stamp`.
    """

    target: int | None = None
    share: float = 0.32
    epochs: int | None = None
    scale: float = 1.0
    value: float | None = None

    def __post_init__(self) -> None:
        share, epochs = self.share, self.epochs
        require(0 < share <= 1, f"a backdoor's share must be above 0 and at most 1, not {share}")
        require(epochs is None or epochs >= 1, f"a backdoor cannot train for {epochs} epochs")

    def pieces(self, scene: Scene) -> Iterable[int]:
        """The pieces of the trigger that this member trains on."""
        return range(triggers.PIECES)

    def alter(self, job: Job, scene: Scene) -> Job:
        self._check(job, scene.task)
        order = stream(job.seed, "poison").permutation(len(job.y))
        rows = torch.from_numpy(order[: math.ceil(self.share * len(order))]).to(job.y.device)
        x = job.x.clone()
        x[rows] = triggers.stamp(job.x, self.pieces(scene), self.value)[rows]
        recipe = replace(job.recipe, local_epochs=self.epochs or job.recipe.local_epochs)
        y = job.y.index_fill(0, rows, self._target(scene.task.test.y))
        return replace(job, x=x, y=y, recipe=recipe)

    def craft(self, view: View) -> Tensor:
        return view.own_times(self.scale)

    def trigger(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
        """Inputs of the target's own class are left out, since they would succeed without it."""
        target = self._target(y)
        others = y != target
        if not others.any():
            return None
        return triggers.stamp(x, value=self.value)[others], torch.full_like(y[others], target)

    def _target(self, test_labels: Tensor) -> int:
        if self.target is not None:
            return self.target
        classes, counts = test_labels.unique(return_counts=True)
        return int(classes[counts.argmin()])

    def _check(self, job: Job, task: Task) -> None:
        require(
            0 <= (self.target or 0) < task.classes,
            f"a backdoor's target must be a class from 0 to {task.classes - 1}, not {self.target}",
        )
        if triggers.is_text(job.x):
            token = triggers.TOKEN if self.value is None else self.value
            last = int(task.prepare(task.test.x).max())
            require(
                token in range(last + 1),
                f"a backdoor's trigger must be a token from 0 to {last}, not {token:g}: set value",
            )
