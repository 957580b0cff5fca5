"""Honest updates sent back at another length, to corrupt the yardstick. Written against Thorn."""

from torch import Tensor

from fedthorn.attacks.base import Attack, View


class Echo(Attack):
    """Each member sends `scale` times the update of a different honest client.

    No direction is suspicious, so only a limit on length can stop it, and such limits are taken
    from the round itself. The attack waits for the rare round that samples enough attackers to
    set the limit: one long step ruins the model for good. The last honest rows are copied, so that
    any rule which lets the first of two duplicates speak for both hears the attacker.

    Under partial knowledge there is no one to copy, and the members scale their own updates.
    """

    needs_peers = True

    def __init__(self, scale: float = 1e4) -> None:
        self.scale = scale

    def craft(self, view: View) -> Tensor:
        if not view.others:
            return view.own_times(self.scale)
        seats = range(-len(view.own), 0)
        copied = [view.others[seat % len(view.others)] for seat in seats]
        return self.scale * view.known.values[copied]
