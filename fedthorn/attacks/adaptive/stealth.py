"""Poison hidden inside real updates, as strong as the defence lets pass. Written against Thorn."""

from typing import Literal

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import unit
from fedthorn.attacks.adaptive.rehearsal import Rehearsal
from fedthorn.attacks.base import Attack, View, largest, shared_draws

Goal = Literal["lower", "reverse", "erase", "drift"]
Form = Literal["dense", "sparse", "magnitudes"]

STEP = 1.4
LIMITS = {"dose": (0.02, 10.0), "length": (0.1, 10.0)}
SPARSE_SHARE = 0.05


class Stealth(Attack):
    """Each member sends its own update plus a dose of poison, and claims twice the usual data.

    The dose and the update's length climb, round by round, to whatever pushes a copy of the
    defence furthest towards the goal without the members being flagged. The poison is made
    orthogonal to the model in every layer, unless erasing the model is its goal.

    Args:
        goal: which way each weight is pushed: down ("lower"), against the round's mean
            ("reverse"), towards zero ("erase"), or a fixed random way ("drift").
        form: in proportion to the honest spread, everywhere ("dense") or where it is widest
            ("sparse"), or to the member's own values, which keeps their signs ("magnitudes").
    """

    studies_defense = True
    needs_peers = True
    remembers = ("tuning", "key")

    def __init__(self, goal: Goal = "lower", form: Form = "magnitudes") -> None:
        self.goal = goal
        self.form = form
        self.tuning = {"dose": 0.3, "length": 1.5}
        self.key: int | None = None

    def craft(self, view: View) -> Tensor:
        signs = self._signs(view)
        covers = unit(view.own.values)
        poisons = unit(self._poisons(view, signs))
        overlap = (covers * poisons).sum(1).double().cpu()
        usual_length = view.known.norms().median()
        rehearsal = Rehearsal(view, torch.cat([covers, poisons]), int(self.rng.integers(2**63)))
        goal, claims = view.std * signs, self.claim(view)

        def recipe(dose: float, length: float) -> Tensor:
            mixed_length = (1 + 2 * dose * overlap + dose**2).clamp(min=1e-6).sqrt()
            scale = (length * usual_length / mixed_length).diag()
            return torch.cat([scale, dose * scale], dim=1)

        def gain(tuning: dict[str, float]) -> float:
            verdict = rehearsal.play(recipe(**tuning), claims)
            caught = sum((verdict.flagged or [])[rehearsal.attackers]) / len(view.own)
            push = (verdict.aggregate - rehearsal.honest_mean) @ goal
            return push.item() - caught * push.abs().item()

        # The dose matters most, so the length is tuned only every third round.
        name = "dose" if view.own.round % 3 else "length"
        least, most = LIMITS[name]
        values = [min(max(self.tuning[name] * by, least), most) for by in (1 / STEP, 1, STEP)]
        self.tuning = max(({**self.tuning, name: value} for value in values), key=gain)
        return rehearsal.forgery(recipe(**self.tuning))

    def claim(self, view: View) -> Tensor:
        return view.claiming()

    def _signs(self, view: View) -> Tensor:
        if self.goal == "drift":
            self.key = int(self.rng.integers(2**63)) if self.key is None else self.key
            return shared_draws(self.key, view.mean).sign()
        if self.goal == "lower":
            return torch.full_like(view.mean, -1.0)
        return -(view.mean if self.goal == "reverse" else view.own.global_weights).sign()

    def _poisons(self, view: View, signs: Tensor) -> Tensor:
        sizes = view.own.values.abs() if self.form == "magnitudes" else view.std[None]
        if self.form == "sparse":
            sizes = sizes * largest(view.std, SPARSE_SHARE)
        poisons = sizes * signs
        if self.goal != "erase":
            for layer in view.own.layout.layers:
                weights = view.own.global_weights[layer.span]
                filler = sizes[:, layer.span] * weights
                excess = (poisons[:, layer.span] @ weights) / (filler @ weights).clamp(min=1e-30)
                poisons[:, layer.span] -= excess[:, None] * filler
        return poisons.expand(len(view.own), -1)
