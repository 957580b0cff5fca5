"""Neurotoxin (Zhang et al., ICML 2022): a backdoor kept where honest training will not erase it."""

from dataclasses import dataclass, replace

from fedthorn.attacks.backdoor.badnets import Backdoor
from fedthorn.attacks.base import Scene, largest
from fedthorn.errors import require
from fedthorn.training.job import Job


@dataclass(eq=False)
class Neurotoxin(Backdoor):
    """A backdoor whose gradient is zeroed on the `avoid` share of most used coordinates.

    Those are the largest of an honest update, which the member trains first on its clean data.
    """

    avoid: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.avoid < 1, f"Neurotoxin's avoid is between 0 and 1, not {self.avoid}")

    def alter(self, job: Job, scene: Scene) -> Job:
        honest = scene.train(job)
        return replace(super().alter(job, scene), frozen=largest(honest, self.avoid))
