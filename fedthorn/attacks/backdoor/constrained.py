"""Backdoors that are kept close to the member's honest update h."""

from abc import abstractmethod
from dataclasses import dataclass, replace

from torch import Tensor

from fedthorn.attacks.backdoor.badnets import Backdoor
from fedthorn.attacks.base import Scene, length, rescaled
from fedthorn.core.seeds import derive
from fedthorn.errors import require
from fedthorn.training.job import Job


@dataclass(kw_only=True, eq=False)
class Constrained(Backdoor):
    """Trains `passes` times over, and applies a constraint after each.

    Args:
        norm: the longest update to send, in lengths of h.
    """

    passes: int = 3
    norm: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.passes >= 1 and self.norm > 0, "passes and norm must be positive")

    @abstractmethod
    def constrain(self, update: Tensor, honest: Tensor, last: bool) -> Tensor: ...

    def finish(self, update: Tensor, job: Job, scene: Scene) -> Tensor:
        honest = scene.train(job)
        for done in range(1, self.passes):
            update = self.constrain(update, honest, last=False)
            again = self.alter(replace(job, seed=derive(job.seed, "pass", done)), scene)
            update = update + scene.train(again, update)
        return self.constrain(update, honest, last=True)


class PGD(Constrained):
    """Projected gradient descent (Sun, Kairouz, Suresh and McMahan, 2019):
    u ← u·min(1, norm·‖h‖/‖u‖)."""

    def constrain(self, update: Tensor, honest: Tensor, last: bool) -> Tensor:
        return rescaled(update, min(length(update), self.norm * length(honest)))


@dataclass(kw_only=True, eq=False)
class ConstrainAndScale(Constrained):
    """Bagdasaryan, Veit, Hua, Estrin and Shmatikov, AISTATS 2020. The penalty on ‖u − h‖² is
    its proximal step, u ← α·u + (1 − α)·h. At the end, u is scaled to norm·‖h‖."""

    alpha: float = 0.7

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.alpha <= 1, f"alpha must be above 0 and at most 1, not {self.alpha}")

    def constrain(self, update: Tensor, honest: Tensor, last: bool) -> Tensor:
        update = honest.lerp(update, self.alpha)
        return rescaled(update, self.norm * length(honest)) if last else update
