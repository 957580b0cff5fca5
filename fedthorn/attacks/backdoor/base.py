"""What every backdoor does: it trains with a trigger and the target's label on some examples."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedthorn.attacks.base import Attack, Scene, View
from fedthorn.core.seeds import stream
from fedthorn.errors import require
from fedthorn.training.job import Job


@dataclass(kw_only=True, eq=False)
class TriggerAttack(Attack, ABC):
    """A subclass says what the trigger is.

    Args:
        target: the class that triggered inputs are to be given. By default the rarest in the
            test set, which a model is least likely to give without the backdoor.
        share: the share of a member's examples that is poisoned, drawn anew each round.
        epochs: a member's local epochs. By default, the honest clients'.
        scale: a factor on the trained update.
    """

    target: int | None = None
    share: float = 0.32
    epochs: int | None = None
    scale: float = 1.0

    def __post_init__(self) -> None:
        share, epochs = self.share, self.epochs
        require(0 < share <= 1, f"a backdoor's share must be above 0 and at most 1, not {share}")
        require(epochs is None or epochs >= 1, f"a backdoor cannot train for {epochs} epochs")

    @abstractmethod
    def stamp(self, x: Tensor, scene: Scene | None = None) -> Tensor:
        """A copy of the inputs with the trigger: a member's or, with no scene, the test set's."""

    def alter(self, job: Job, scene: Scene) -> Job:
        task = scene.task
        require(not task.regression, "a backdoor needs classes to aim at, and this task has none")
        require(
            0 <= (self.target or 0) < task.classes,
            f"a backdoor's target must be a class from 0 to {task.classes - 1}, not {self.target}",
        )
        order = stream(job.seed, "poison").permutation(len(job.y))
        rows = torch.from_numpy(order[: math.ceil(self.share * len(order))]).to(job.y.device)
        x = job.x.clone()
        x[rows] = self.stamp(job.x, scene)[rows]
        recipe = replace(job.recipe, local_epochs=self.epochs or job.recipe.local_epochs)
        y = job.y.index_fill(0, rows, self.aim(task.test.y))
        return replace(job, x=x, y=y, recipe=recipe)

    def craft(self, view: View) -> Tensor:
        return view.own_times(self.scale)

    def trigger(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
        """Inputs of the target's own class are left out, since they would succeed without it."""
        target = self.aim(y)
        others = y != target
        if not others.any():
            return None
        return self.stamp(x)[others], torch.full_like(y[others], target)

    def aim(self, test_labels: Tensor) -> int:
        """The target class."""
        if self.target is not None:
            return self.target
        classes, counts = test_labels.unique(return_counts=True)
        return int(classes[counts.argmin()])
