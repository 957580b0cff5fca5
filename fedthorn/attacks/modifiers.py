"""The options that every attack takes: when it strikes, what it knows, and how it hides."""

import inspect
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from fedthorn.attacks.base import Attack, Knowledge
from fedthorn.catalog import ATTACKS, Spec
from fedthorn.catalog.registry import construct, suggest
from fedthorn.core.layout import Layer, Layout
from fedthorn.errors import FedthornError, require


@dataclass(frozen=True)
class Modifiers:
    """Written among an attack's own options, as in `lie(z=1.5, noise=0.5, start=20)`."""

    start: int = 1
    """The first round of the attack. Until then its clients are honest."""
    stop: int | None = None
    """The last round of the attack."""
    on: int = 1
    """From `start`, attack for this many rounds, behave for `off`, and repeat."""
    off: int = 0
    noise: float = 0.0
    """Each member adds its own noise, this many times as long as its update, layer by layer."""
    layer: str | None = None
    """The name or index of the one layer to poison. The others keep the honest update."""
    knowledge: Knowledge | None = None
    """Overrides the run's setting for this attack."""
    rejoin: bool = False
    """Whether members come back under a new id every round."""
    claims: float = 1.0
    """Members report this many times their sample count, also in the rounds when they behave."""

    def __post_init__(self) -> None:
        require(self.start >= 1, f"rounds count from 1, so an attack cannot start at {self.start}")
        require(
            self.stop is None or self.stop >= self.start,
            f"an attack cannot stop ({self.stop}) before it starts ({self.start})",
        )
        require(self.on >= 1 and self.off >= 0, "an attack needs on >= 1 and off >= 0 rounds")
        require(self.on == 1 or self.off, f"on={self.on} needs off: the honest rounds in between")
        require(self.noise >= 0, f"an attack's noise cannot be negative, but is {self.noise}")
        require(self.claims > 0, f"claims must be a positive factor, not {self.claims}")

    def active(self, round: int) -> bool:
        begun = round >= self.start and (self.stop is None or round <= self.stop)
        return begun and (round - self.start) % (self.on + self.off) < self.on

    def poisoned_layers(self, layout: Layout) -> tuple[Layer, ...]:
        if self.layer is None:
            return layout.layers
        total = len(layout.layers)
        by_index = {str(index): layout.layers[index] for index in range(-total, total)}
        choices = by_index | {layer.name: layer for layer in layout.layers}
        require(
            self.layer in choices,
            f"the model has no layer {self.layer}: give an index from {-total} to {total - 1} "
            f"or a name such as {layout.layers[-1].name}",
        )
        return (choices[self.layer],)


@dataclass(frozen=True)
class Disguise:
    """One round's `layer` and `noise`, as a function from crafted rows to the rows sent.

    Noise is sized by layer, so that copies of one vector have a cosine of 1/(1 + noise²) in every
    layer. Spread evenly, it would leave them all but identical in the layers with large values.
    """

    honest: Tensor
    layers: tuple[Layer, ...]
    noise: float
    draws: Tensor | None
    """Standard normal values in the shape of `honest`, if there is to be noise."""

    def __call__(self, crafted: Tensor) -> Tensor:
        sent = self.honest.clone()
        for layer in self.layers:
            poison = sent[:, layer.span].copy_(crafted[..., layer.span])
            if self.draws is not None:
                draws = self.draws[:, layer.span]
                poison.addcmul_(draws, self.noise * _lengths(poison) / _lengths(draws))
        return sent


def build_attack(spec: Spec) -> tuple[Attack, Modifiers]:
    """The attack that `spec` names, and its modifiers. An attack's own option has precedence."""
    factory = ATTACKS.load(spec.name)
    require(callable(factory), f"{spec.name} must be a class or a function")
    own = list(inspect.signature(factory).parameters)
    shared = [field.name for field in fields(Modifiers) if field.name not in own]
    for option in spec.options:
        if option not in own + shared:
            typed, *known = (name.replace("_", "-") for name in [option, *own, *shared])
            raise FedthornError(f"{spec.name} has no option {typed!r}; {suggest(typed, known)}")

    def only(names: list[str]) -> Spec:
        return Spec(spec.name, {key: text for key, text in spec.options.items() if key in names})

    attack = ATTACKS.build(only(own))
    require(isinstance(attack, Attack), f"{spec.name} is not a fedthorn.attacks.Attack")
    modifiers = construct(Modifiers, only(shared))
    require(
        modifiers.layer is None or not attack.alters_training,
        f"{spec.name} poisons training itself, so it has no honest update for the other layers: "
        "use layer with an attack on updates",
    )
    return attack, modifiers


def _lengths(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)
