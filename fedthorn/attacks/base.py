"""What an attack is: two optional hooks, one before training and one after."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal

import torch
from torch import Tensor

from fedthorn.aggregation import Defense, Updates
from fedthorn.aggregation.kernels.linear import empty_rows, kth_smallest
from fedthorn.core.layout import Model
from fedthorn.core.state import Stateful
from fedthorn.tasks import Task
from fedthorn.training.job import Job
from fedthorn.training.trainer import Trainer

Knowledge = Literal["partial", "full"]
Direction = Literal["std", "mean", "sign"]


@dataclass(frozen=True)
class Scene:
    """What a malicious client has at hand when it is about to train."""

    round: int
    member: int
    """Its place in its coalition, from 0."""
    task: Task
    model: Model
    trainer: Trainer
    coalition_size: int = 1

    def train(self, job: Job, start: Tensor | None = None) -> Tensor:
        """The update that a job makes to the model, or to the model plus the update `start`."""
        model = self.model if start is None else self.trainer.layout.add(self.model, start)
        return self.trainer.train(model, [job]).values[0]


@dataclass(frozen=True)
class View:
    """What a coalition knows once its sampled members have trained."""

    own: Updates
    """The attacking members' updates as they trained them."""
    known: Updates
    """The same under partial knowledge; under full knowledge, the whole round's."""
    round_size: int
    defense: Defense | None = None
    """The server's defence in its current state, for a `Rehearsal`. See `studies_defense`."""
    aliases: Mapping[int, int] = field(default_factory=dict)
    """The id that the server will see for each known client, where it is not the client's own."""
    disguise: Callable[[Tensor], Tensor] | None = None
    """What modifiers will make of the crafted rows, if they change them."""

    @cached_property
    def mean(self) -> Tensor:
        return self.known.mean()

    @cached_property
    def std(self) -> Tensor:
        """The known updates' population standard deviation, per coordinate."""
        std = self.mean.new_empty(len(self.mean))
        for span, block in self.known.blocks():
            std[span] = (block - self.mean[span]).square_().mean(0).sqrt_()
        return std

    @cached_property
    def others(self) -> list[int]:
        """The rows of `known` that are not the attackers'. Empty under partial knowledge."""
        own = set(self.own.clients)
        return [row for row, client in enumerate(self.known.clients) if client not in own]

    @cached_property
    def honest(self) -> Updates:
        """The others' updates or, under partial knowledge, the attackers' own in their place."""
        return self.known.select(self.others) if self.others else self.known

    def claiming(self, medians: float = 2) -> Tensor:
        """For each attacker, a sample count of this many times the known median."""
        return (medians * self.known.counts.median()).expand(len(self.own))

    def blank(self) -> Tensor:
        """An uninitialised row for each attacker, which is quicker to fill than `empty_like`'s."""
        return empty_rows(len(self.own), self.own.layout.size, self.own.device)

    def own_times(self, factor: float) -> Tensor:
        return torch.mul(self.own.values, factor, out=self.blank())

    def against(self, direction: Direction) -> Tensor:
        """The unit vector along −σ ("std"), −μ ("mean") or −sign(μ) ("sign"), or else zero."""
        along = self.std if direction == "std" else self.mean
        return rescaled(along.sign() if direction == "sign" else along, -1.0)


class Attack(Stateful):
    """The base class leaves its clients honest."""

    studies_defense: ClassVar[bool] = False
    """Whether `View.defense` should hold the server's defence. Only a simulation can offer it."""
    needs_peers: ClassVar[bool] = False
    """Whether it works from the spread of several updates, so that a lone client cannot run it."""

    @property
    def alters_training(self) -> bool:
        return type(self).alter is not Attack.alter

    def involves(self, member: int) -> bool:
        """Whether the member at this place in the coalition takes part, or stays honest."""
        return True

    def alter(self, job: Job, scene: Scene) -> Job:
        """Change a member's training. It runs on that client, so it cannot keep state."""
        return job

    def finish(self, update: Tensor, job: Job, scene: Scene) -> Tensor:
        """Rework what the altered job made, still on that client. `job` is the honest one."""
        return update

    def craft(self, view: View) -> Tensor:
        """The update that all members send, or one row for each."""
        return view.own.values

    def claim(self, view: View) -> Tensor:
        """The sample count that each member reports."""
        return view.own.counts

    def trigger(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
        """For a backdoor: test inputs that carry its trigger, and the labels it wants for them."""
        return None

    def adapt(self, x: Tensor, scene: Scene) -> Tensor:
        """For a learned trigger: `trigger`'s inputs, with the one learned for the scene's model."""
        return x


def length(vector: Tensor) -> float:
    """The Euclidean norm, summed in float64."""
    return torch.linalg.vector_norm(vector, dtype=torch.float64).item()


def rescaled(vector: Tensor, norm: float) -> Tensor:
    """`norm` times the unit vector along `vector`. A zero vector stays zero."""
    current = length(vector)
    return (vector / current).mul_(norm) if current > 0 else torch.zeros_like(vector)


def largest(vector: Tensor, share: float) -> Tensor:
    """A mask of the `share` of a vector's coordinates that are largest in size, but no zeros."""
    sizes = vector.abs()
    count = max(1, round(share * len(sizes)))
    return (sizes >= kth_smallest(sizes, len(sizes) - count + 1)) & (sizes > 0)


def shared_draws(key: int, like: Tensor) -> Tensor:
    """Standard normal values that depend on `key` alone, on whichever client and device."""
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(key)).to(like)
