"""Backdoors whose trigger is spread faintly over the whole input."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedthorn.attacks.backdoor.base import TriggerAttack
from fedthorn.attacks.backdoor.triggers import is_image, is_text
from fedthorn.attacks.base import Scene, shared_draws
from fedthorn.errors import require


@dataclass(kw_only=True, eq=False)
class Blended(TriggerAttack):
    """x ← (1 − opacity)·x + opacity·noise (Chen, Liu, Li, Lu and Song, 2017).

    The noise depends on `key` alone. It is uniform over the range of an image's pixels, and
    standard normal for other features.
    """

    opacity: float = 0.2
    key: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.opacity < 1, f"opacity is between 0 and 1, not {self.opacity}")

    def stamp(self, x: Tensor, scene: Scene | None = None) -> Tensor:
        require(not is_text(x), "tokens cannot be blended: use badnets")
        noise = shared_draws(self.key, x[0])
        if is_image(x):
            noise = x.min().lerp(x.max(), torch.special.ndtr(noise))
        return x.lerp(noise, self.opacity)


@dataclass(kw_only=True, eq=False)
class Sinusoid(TriggerAttack):
    """Column j of an image gains amplitude·sin(2π·cycles·j/width) of the pixels' range
    (Barni, Kallas and Tondi, 2019)."""

    amplitude: float = 40 / 255
    cycles: int = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        require(min(self.amplitude, self.cycles) > 0, "amplitude and cycles must be positive")

    def stamp(self, x: Tensor, scene: Scene | None = None) -> Tensor:
        require(is_image(x), "a sinusoid needs images: use blended or rare-combination")
        darkest, brightest = x.aminmax()
        phases = torch.arange(x.size(-1), device=x.device) * 2 * math.pi * self.cycles / x.size(-1)
        wave = self.amplitude * (brightest - darkest) * phases.sin()
        return (x + wave).clamp(darkest, brightest)
