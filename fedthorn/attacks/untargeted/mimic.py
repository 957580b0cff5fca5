"""Mimic (Karimireddy, He and Jaggi, ICLR 2022): one honest client, over-represented."""

from torch import Tensor

from fedthorn.attacks.base import Attack, View, rescaled
from fedthorn.errors import require


class Mimic(Attack):
    """All copy the honest client that lies furthest along the direction of greatest variance.

    The direction is learnt by streaming power iteration in the first `warm_up` rounds. After that
    the same client is copied whenever it is sampled, and otherwise the furthest one present.
    Under partial knowledge the client is one of the attackers, with its honest update.
    """

    needs_peers = True
    remembers = ("steps", "centre", "direction", "copied")

    def __init__(self, warm_up: int = 10) -> None:
        require(warm_up >= 1, f"mimic's warm-up must be at least 1 round, not {warm_up}")
        self.warm_up = warm_up
        self.steps = 0
        self.centre: Tensor | None = None
        self.direction: Tensor | None = None
        self.copied: int | None = None

    def craft(self, view: View) -> Tensor:
        known = view.known
        learning = self.steps < self.warm_up
        direction = self.iterate(view) if learning or self.direction is None else self.direction
        rows = {known.clients[row]: row for row in view.others or range(len(known))}
        along = known.dot(direction).tolist()
        furthest = max(rows, key=lambda client: along[rows[client]])
        if learning:
            self.copied = furthest
        chosen = self.copied if self.copied is not None and self.copied in rows else furthest
        return known.row(rows[chosen]).clone()

    def iterate(self, view: View) -> Tensor:
        """Average Σ (u_i − centre)·((u_i − centre)·z), at unit length, into the direction z."""
        self.steps += 1
        centre = view.mean if self.centre is None else self.centre.lerp(view.mean, 1 / self.steps)
        direction = self.direction
        if direction is None or not direction.any():
            direction = self.randn_like(centre)
        along = view.known.dot(direction) - (centre @ direction).item()
        pull = view.known.combine(along) - along.sum().item() * centre
        self.centre = centre
        self.direction = rescaled(direction.lerp(rescaled(pull, 1.0), 1 / self.steps), 1.0)
        return self.direction
