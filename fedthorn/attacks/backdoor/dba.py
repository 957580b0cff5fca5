"""The distributed backdoor attack (Xie, Huang, Chen and Li, ICLR 2020)."""

from collections.abc import Iterable

from fedthorn.attacks.backdoor.badnets import Backdoor
from fedthorn.attacks.backdoor.triggers import PIECES
from fedthorn.attacks.base import Scene


class DBA(Backdoor):
    """Each member trains on one of the trigger's four pieces, and only the test has them all.

    Fewer than four members share the pieces out among them.
    """

    def pieces(self, scene: Scene) -> Iterable[int]:
        groups = min(PIECES, scene.coalition_size)
        return range(scene.member % groups, PIECES, groups)
