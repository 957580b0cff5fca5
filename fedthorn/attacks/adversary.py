"""The adversary: who is malicious, what they know, and what they send."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from torch import Tensor

from fedthorn.aggregation import Defense, Updates
from fedthorn.aggregation.base import require_shape
from fedthorn.aggregation.screening import LARGEST_NORM
from fedthorn.attacks.base import Attack, Knowledge, Scene, View
from fedthorn.attacks.modifiers import Disguise, Modifiers, build_attack
from fedthorn.catalog import Spec
from fedthorn.core.layout import Model
from fedthorn.core.state import Stateful
from fedthorn.tasks import Task
from fedthorn.training.job import Job
from fedthorn.training.trainer import Trainer

ALIASES_PER_ROUND = 2**32
"""Round t's aliases start at t times this, far above the number of any client of a run."""


class Forgery(NamedTuple):
    """What one malicious client sends."""

    update: Tensor
    count: float  # type: ignore[assignment]  # hides tuple.count, which nothing needs


class Coalition(Stateful):
    """Clients that run one attack together."""

    def __init__(
        self,
        attack: Attack,
        members: Sequence[int],
        knowledge: Knowledge,
        modifiers: Modifiers | None = None,
    ) -> None:
        self.attack = attack
        self.members = {client: place for place, client in enumerate(members)}
        self.modifiers = modifiers or Modifiers()
        self.knowledge = self.modifiers.knowledge or knowledge

    def parts(self) -> Sequence[Stateful]:
        return (self.attack,)

    def attacking(self, client: int, round: int) -> bool:
        involved = client in self.members and self.attack.involves(self.members[client])
        return involved and self.modifiers.active(round)

    def forge(
        self, seen: Updates, round_size: int, defense: Defense | None, aliases: Mapping[int, int]
    ) -> dict[int, Forgery]:
        forged = self._craft(seen, round_size, defense, aliases)
        if self.modifiers.claims != 1:
            for row, client in enumerate(seen.clients):
                if client in self.members:
                    honest = Forgery(seen.values[row], seen.counts[row].item())
                    update, count = forged.get(client, honest)
                    forged[client] = Forgery(
                        update, float(math.ceil(self.modifiers.claims * count))
                    )
        return forged

    def _craft(
        self, seen: Updates, round_size: int, defense: Defense | None, aliases: Mapping[int, int]
    ) -> dict[int, Forgery]:
        # Looked up first, so that a wrong layer is refused in round 1 even under a late start.
        layers = self.modifiers.poisoned_layers(seen.layout)
        rows = [
            row for row, client in enumerate(seen.clients) if self.attacking(client, seen.round)
        ]
        if not rows or not (own := _sound(seen.select(rows))):
            return {}
        known = _sound(seen) if self.knowledge == "full" else own

        disguise, noise = None, self.modifiers.noise
        if noise or self.modifiers.layer is not None:
            draws = self.randn_like(own.values) if noise else None
            disguise = Disguise(own.values, layers, noise, draws)
        studied = defense if self.attack.studies_defense else None
        view = View(own, known, round_size, studied, aliases, disguise)

        crafted, counts = self.attack.craft(view), self.attack.claim(view)
        name, size = type(self.attack).__name__, own.layout.size
        require_shape(crafted, f"what {name}.craft returns", (size,), (1, size), (len(own), size))
        require_shape(counts, f"what {name}.claim returns", (len(own),))
        crafted = crafted.expand(len(own), -1)
        sent = disguise(crafted) if disguise else crafted
        return dict(zip(own.clients, map(Forgery, sent, counts.double().tolist()), strict=True))


class Adversary(Stateful):
    """One or more coalitions, which do not share what they know."""

    def __init__(self, coalitions: Sequence[Coalition]) -> None:
        self.coalitions = tuple(coalitions)
        self._coalition_of = {client: each for each in coalitions for client in each.members}
        self._serial_of = {client: serial for serial, client in enumerate(self._coalition_of)}

    @classmethod
    def named(cls, text: str, members: Sequence[int], knowledge: Knowledge = "partial") -> Self:
        """The adversary that `text` names. In `lie+ipm`, each attack gets half of the members."""
        specs = Spec.parse_all(text)
        coalitions = []
        for index, spec in enumerate(specs):
            attack, modifiers = build_attack(spec)
            coalitions.append(Coalition(attack, members[index :: len(specs)], knowledge, modifiers))
        return cls(coalitions)

    def parts(self) -> Sequence[Stateful]:
        return self.coalitions

    def enlist(self, client: int) -> None:
        """Add a client to the smallest coalition."""
        if not self.controls(client):
            coalition = min(self.coalitions, key=lambda each: len(each.members))
            coalition.members[client] = len(coalition.members)
            self._coalition_of[client] = coalition
            self._serial_of[client] = len(self._serial_of)

    def controls(self, client: int) -> bool:
        return client in self._coalition_of

    def attacking(self, client: int, round: int) -> bool:
        """Whether the client misbehaves in this round. Only then should it be flagged."""
        return self.controls(client) and self._coalition_of[client].attacking(client, round)

    def forging(self, client: int, round: int) -> bool:
        """Whether `forge` changes the client's reply, if only its sample count."""
        lies = self.controls(client) and self._coalition_of[client].modifiers.claims != 1
        return lies or self.attacking(client, round)

    def alias(self, client: int, round: int) -> int:
        """The id under which the server sees the client in this round."""
        if self.controls(client) and self._coalition_of[client].modifiers.rejoin:
            return round * ALIASES_PER_ROUND + self._serial_of[client]
        return client

    @property
    def sees_honest_updates(self) -> bool:
        return any(each.knowledge == "full" for each in self.coalitions)

    @property
    def studies_defense(self) -> bool:
        return any(each.attack.studies_defense for each in self.coalitions)

    @property
    def plants_backdoor(self) -> bool:
        return any(type(each.attack).trigger is not Attack.trigger for each in self.coalitions)

    def alter(
        self, client: int, job: Job, *, round: int, task: Task, model: Model, trainer: Trainer
    ) -> Job:
        """The training that the client really does."""
        if not self.attacking(client, round):
            return job
        coalition = self._coalition_of[client]
        members = coalition.members
        scene = Scene(round, members[client], task, model, trainer, len(members))
        return coalition.attack.alter(job, scene)

    def finish(self, client: int, update: Tensor, job: Job, scene: Scene) -> Tensor:
        """What an attacking client makes of its trained update, given its honest job."""
        coalition = self._coalition_of[client]
        members = coalition.members
        scene = replace(scene, member=members[client], coalition_size=len(members))
        return coalition.attack.finish(update, job, scene)

    def forge(
        self, seen: Updates, round_size: int, defense: Defense | None = None
    ) -> dict[int, Forgery]:
        """What each malicious client in `seen` sends, if not the update it trained."""
        aliases = {client: self.alias(client, seen.round) for client in seen.clients}
        forged: dict[int, Forgery] = {}
        for coalition in self.coalitions:
            forged |= coalition.forge(seen, round_size, defense, aliases)
        return forged

    def trigger(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
        """The test of the first backdoor among the attacks, if there is one."""
        tests = (coalition.attack.trigger(x, y) for coalition in self.coalitions)
        return next((test for test in tests if test is not None), None)

    def adapt(self, x: Tensor, scene: Scene) -> Tensor:
        """`trigger`'s inputs, with any learned trigger as it would be for the scene's model."""
        for coalition in self.coalitions:
            x = coalition.attack.adapt(x, scene)
        return x


def _sound(updates: Updates) -> Updates:
    """Without the updates whose training diverged, any one of which would spoil a statistic."""
    sound = updates.norms() <= LARGEST_NORM
    return updates if sound.all() else updates.select(sound.nonzero().flatten().tolist())
