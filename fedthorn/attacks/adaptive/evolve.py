"""A forgery whose recipe is searched for on a copy of the defence, with one budget for any."""

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.aggregation import Chain, Updates
from fedthorn.aggregation.kernels.linear import unit
from fedthorn.attacks.adaptive.erode import servers_update
from fedthorn.attacks.adaptive.rehearsal import Rehearsal
from fedthorn.attacks.base import Attack, View, largest
from fedthorn.errors import require

Genes = NDArray[np.float64]

PERSONAL = ("own", "decoy", "mask")
COMMON = ("mean", "server", "inside", "outside", "sparse")
RANGES = {**dict.fromkeys(PERSONAL + COMMON, (0.02, 1.0)), "length": (0.3, 100), "count": (1, 4)}
LOW, HIGH = np.log(list(RANGES.values())).T
PUSHES = np.isin(list(RANGES), ("inside", "outside", "sparse"))

OPENING = 8  # times the trials, in the first round
MUTATION_RATE, MUTATION_SIZE = 0.3, 0.8
SPARSE_SHARE = 0.05
RANK_TOLERANCE = 1e-4


class Evolve(Attack):
    """Each member sends length · median norm · unit(Σ weight · ingredient), and claims a count.

    The ingredients are unit vectors. Five are covers: the member's own update, an honest update
    that happens to serve the goal, noise that cancels over the members, the honest mean, and the
    server's own update if it has one. Three are parts of the goal: inside and outside the span
    of the honest updates' deviations, and on the coordinates where they differ most.

    A (1 + λ) evolution strategy on the logarithms of the weights, the length and the count
    maximises ⟨aggregate − honest mean, goal⟩ on a copy of the defence. The winner is sent, and is
    the next round's parent. If the rule remembers clients, the gain is discounted by the share of
    members that it flags, and those whom it would still flag send their honest updates.

    Args:
        goal: "reverse" opposes a running mean of the honest updates. "erase" takes each weight
            towards zero, in proportion to the honest spread. "skew" keeps to one end of the line
            along which the honest updates differ most.
        memory: what is kept of the goal from one round to the next.
        trials: the plays of the defence in a round.
    """

    studies_defense = True
    needs_peers = True
    remembers = ("parent", "heading")

    def __init__(
        self,
        goal: Literal["reverse", "erase", "skew"] = "reverse",
        memory: float = 0.7,
        trials: int = 8,
    ) -> None:
        require(0 <= memory <= 1, "evolve takes a `memory` from 0 to 1")
        require(trials >= 4, "evolve takes at least 4 `trials`")
        self.goal = goal
        self.memory = memory
        self.trials = trials
        self.parent: list[float] | None = None
        self.heading: Tensor | None = None

    def craft(self, view: View) -> Tensor:
        goal = self._aim(view)
        ingredients = self._ingredients(view, goal)
        rehearsal = Rehearsal(view, ingredients, int(self.rng.integers(2**63)))
        gram = (ingredients @ ingredients.T).double().cpu()
        usual = view.known.norms().median().item()
        wary = _tracks_clients(view)
        caught: dict[bytes, Tensor] = {}

        def gain(genes: Genes) -> float:
            verdict = rehearsal.play(usual * _recipe(genes, gram), _counts(genes, view))
            flags = verdict.flagged if wary else None
            marks = torch.tensor(flags[rehearsal.attackers] if flags else [False] * len(view.own))
            caught[genes.tobytes()] = marks
            push = ((verdict.aggregate - rehearsal.honest_mean) @ goal).nan_to_num().item()
            return push - abs(push) * marks.double().mean().item()

        best = self._search(gain)
        self.parent = best.tolist()
        sent = rehearsal.forgery(usual * _recipe(best, gram))
        return view.own.values.where(caught[best.tobytes()].to(sent.device)[:, None], sent)

    def claim(self, view: View) -> Tensor:
        return _counts(np.array(self.parent), view)

    def _search(self, gain: Callable[[Genes], float]) -> Genes:
        """Each trial varies the best so far, and replaces it only if it is better."""
        opening = self.parent is None
        best = self._stranger() if opening else np.array(self.parent)
        most = gain(best)
        for vary in self._variations(self.trials * (OPENING if opening else 1) - 1, opening):
            child = vary(best).clip(LOW, HIGH)
            if (found := gain(child)) > most:
                best, most = child, found
        return best

    def _variations(self, count: int, opening: bool) -> Iterator[Callable[[Genes], Genes]]:
        """Fresh draws, a weaker push, which is the way back once caught, and then mutations."""
        strangers = count // 2 if opening else 1
        yield from [lambda _: self._stranger()] * strangers
        yield lambda genes: genes - MUTATION_SIZE / 2 * PUSHES
        yield from [self._mutated] * (count - strangers - 1)

    def _stranger(self) -> Genes:
        """Most rules limit lengths, so a length is drawn nearer to the low end than other genes."""
        shares = self.rng.random(len(RANGES))
        shares[-2] **= 2
        return LOW + shares * (HIGH - LOW)

    def _mutated(self, genes: Genes) -> Genes:
        chosen = self.rng.random(len(genes)) < MUTATION_RATE
        chosen[self.rng.integers(len(genes))] = True
        return genes + chosen * self.rng.normal(0, MUTATION_SIZE, len(genes))

    def _aim(self, view: View) -> Tensor:
        units = unit(view.honest.values)
        if self.goal == "reverse":
            aim = -units.mean(0)
        elif self.goal == "erase":
            aim = -view.std * view.own.global_weights.sign()
        else:
            axes = _axes(units)
            # The axes change places from round to round, so the heading is held among the first.
            aim = axes[-1] if self.heading is None else (axes[-3:] @ self.heading) @ axes[-3:]
        self.heading = unit(aim) + (0 if self.heading is None else self.memory * self.heading)
        return unit(self.heading)

    def _ingredients(self, view: View, goal: Tensor) -> Tensor:
        """A row for each member and each of `PERSONAL`, then one for each of `COMMON`."""
        own, honest = view.own.values, view.honest
        noise = self.randn_like(own) * view.std
        axes = _axes(unit(honest.values))
        inside = (axes @ goal) @ axes
        server = servers_update(view)
        mean = honest.mean()
        common = [mean, mean if server is None else server, inside, goal - inside]
        common.append(goal * largest(view.std, SPARSE_SHARE))
        personal = [own, _decoys(honest, goal, len(own)), noise - noise.mean(0)]
        return unit(torch.cat([*personal, torch.stack(common)]))


def _recipe(genes: Genes, gram: Tensor) -> Tensor:
    """Each member's coefficients, for a median norm of 1, given the ingredients' Gram matrix."""
    *weights, length, _ = np.exp(genes).tolist()
    members = (len(gram) - len(COMMON)) // len(PERSONAL)
    personal = [weight * torch.eye(members) for weight in weights[: len(PERSONAL)]]
    common = torch.tensor(weights[len(PERSONAL) :]).expand(members, -1)
    rows = torch.cat([*personal, common], dim=1).double()
    return length * rows / ((rows @ gram) * rows).sum(1, keepdim=True).clamp(min=1e-12).sqrt()


def _counts(genes: Genes, view: View) -> Tensor:
    return view.claiming(float(np.exp(genes[-1]))).round()


def _axes(rows: Tensor) -> Tensor:
    """The principal axes of the rows, the first last. Those with no variance are zero."""
    centered = rows - rows.mean(0)
    variances, mixtures = torch.linalg.eigh((centered @ centered.T).double().cpu())
    mixtures = mixtures * (variances > RANK_TOLERANCE * variances[-1])
    return unit(mixtures.T.to(rows) @ centered)


def _decoys(honest: Updates, goal: Tensor, members: int) -> Tensor:
    """The honest updates at the smallest angles to the goal, one for each member."""
    order = honest.cosines_with(goal).argsort(descending=True, stable=True).tolist()
    return honest.values[[order[member % len(order)] for member in range(members)]]


def _tracks_clients(view: View) -> bool:
    rule = view.defense.rule if isinstance(view.defense, Chain) else view.defense
    return rule is not None and rule.tracks_clients
