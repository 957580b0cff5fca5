"""The plain backdoor (BadNets: Gu, Dolan-Gavitt and Garg, 2017), on which several others build."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from fedthorn.attacks.backdoor import triggers
from fedthorn.attacks.backdoor.base import TriggerAttack
from fedthorn.attacks.base import Scene
from fedthorn.errors import require


@dataclass(kw_only=True, eq=False)
class Backdoor(TriggerAttack):
    """Some pixels, features or tokens are set to one value.

    Args:
        value: that value. See `triggers.stamp`.
    """

    value: float | None = None

    def pieces(self, scene: Scene) -> Iterable[int]:
        """The pieces of the trigger that this member trains on."""
        return range(triggers.PIECES)

    def stamp(self, x: Tensor, scene: Scene | None = None) -> Tensor:
        if scene is None:
            return triggers.stamp(x, value=self.value)
        if triggers.is_text(x):
            token = triggers.TOKEN if self.value is None else self.value
            last = int(scene.task.prepare(scene.task.test.x).max())
            require(
                token in range(last + 1),
                f"a backdoor's trigger must be a token from 0 to {last}, not {token:g}: set value",
            )
        return triggers.stamp(x, self.pieces(scene), self.value)
