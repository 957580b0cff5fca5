"""Label flipping: honest training on dishonest labels."""

from dataclasses import replace

from fedthorn.attacks.base import Attack, Scene
from fedthorn.errors import require
from fedthorn.training.job import Job


class LabelFlip(Attack):
    """Train on y ← C − 1 − y, for C classes, or with class `source` relabelled as `target`.

    A continuous target is mirrored in the task's mean.
    """

    def __init__(self, source: int | None = None, target: int | None = None) -> None:
        require((source is None) == (target is None), "label-flip takes source and target together")
        self.source = source
        self.target = target

    def alter(self, job: Job, scene: Scene) -> Job:
        if scene.task.regression:
            require(self.source is None, "label-flip's source and target need a task with classes")
            return replace(job, y=2 * scene.task.train.y.mean().item() - job.y)
        last = scene.task.classes - 1
        if self.source is None or self.target is None:
            return replace(job, y=last - job.y)
        require(
            0 <= self.source <= last and 0 <= self.target <= last,
            f"label-flip's source and target must be classes from 0 to {last}",
        )
        return replace(job, y=job.y.masked_fill(job.y == self.source, self.target))
