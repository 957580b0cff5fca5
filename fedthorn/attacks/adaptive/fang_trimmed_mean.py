"""The attack on trimmed mean and median of Fang, Cao, Jia and Gong (USENIX Security 2020)."""

import torch
from torch import Tensor

from fedthorn.attacks.base import Attack, View
from fedthorn.errors import require

NEAR, FAR = 3, 4
"""Under partial knowledge, the honest extreme is taken to lie this many σ from the mean."""


class FangTrimmedMean(Attack):
    """Each attacker draws each coordinate from just past the honest extreme that opposes μ.

    Under full knowledge the range runs from the extreme to a factor `stretch` beyond it. Under
    partial knowledge it is μ − sign(μ)·σ·[3, 4].
    """

    needs_peers = True

    def __init__(self, stretch: float = 2.0) -> None:
        require(stretch >= 1, f"Fang's stretch must be at least 1, not {stretch}")
        self.stretch = stretch

    def craft(self, view: View) -> Tensor:
        near, far = self.past_extremes(view) if view.others else self.past_spread(view)
        draws = view.blank().uniform_(generator=self.torch_rng(near.device))
        return torch.lerp(near, far, draws, out=draws)

    def past_extremes(self, view: View) -> tuple[Tensor, Tensor]:
        # Mirrored where μ falls, so that the opposing extreme is always the smallest value.
        mirror = torch.where(view.mean > 0, 1.0, -1.0)
        lowest = torch.empty_like(mirror)
        honest = torch.tensor(view.others, device=mirror.device)
        for span, block in view.known.blocks():
            lowest[span] = block.index_select(0, honest).mul_(mirror[span]).amin(0)
        beyond = torch.minimum(lowest / self.stretch, lowest * self.stretch)
        return lowest.mul_(mirror), beyond.mul_(mirror)

    def past_spread(self, view: View) -> tuple[Tensor, Tensor]:
        spread = view.mean.sign().mul_(view.std)
        return view.mean - NEAR * spread, view.mean - FAR * spread
