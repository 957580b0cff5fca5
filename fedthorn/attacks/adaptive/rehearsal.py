"""Trying forgeries on a copy of the server's defence, which never learns of it."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedthorn.aggregation import Defense, Updates, Verdict
from fedthorn.aggregation.kernels.linear import empty_rows
from fedthorn.aggregation.rules.detectors.history import HistoryDefense
from fedthorn.attacks.base import View, length
from fedthorn.core.layout import Layout, Model
from fedthorn.core.state import Stateful
from fedthorn.errors import FedthornError

REFINEMENTS = 4


def detached(defense: Defense, model: Model, round: int) -> Defense:
    """A copy of the defence for one round, which can be changed, copied or sent to an actor.

    A rule's `server_update` belongs to the server and its data. It is asked once, and the copy
    keeps only the answer. Any other method of an outside object is shared, not copied. So are the
    per-client vectors of a `HistoryDefense`, which replaces them and never writes into them.
    """
    steps = list(_within(defense))
    replaced: dict[int, Any] = {}
    for step in steps:
        for name, value in vars(step).items():
            if name == "server_update" and callable(value):
                nothing = Layout.of(model).flatten(model)[None][:0]
                replaced[id(value)] = _Answer(value(Updates(nothing, model, round=round)))
            elif inspect.ismethod(value) and not any(value.__self__ is each for each in steps):
                replaced[id(value)] = value
            elif isinstance(step, HistoryDefense) and isinstance(value, dict):
                replaced |= {id(item): item for item in value.values() if isinstance(item, Tensor)}
    return copy.deepcopy(defense, replaced)


class Rehearsal(Stateful):
    """This round as the attackers expect it, played as often as they like.

    Every candidate is a combination of a few `vectors`, so all share one Gram matrix. Rows are in
    the order of the honest clients, then of the attackers: see `attackers`.

    Under partial knowledge the honest clients are stand-ins: the attackers' honest updates, with
    the signs of their deviations from the mean drawn afresh for each further client.

    Args:
        view: the attack's view. The attack must set `studies_defense`.
        vectors: the `(k, d)` vectors that candidates are made of, or a list of them.
        seed: for the stand-ins and the copy's own random choices, which are not the server's.
    """

    def __init__(self, view: View, vectors: Tensor | Sequence[Tensor], seed: int) -> None:
        if view.defense is None:
            raise FedthornError("this attack tunes itself on a fedthorn defence, and has none")
        self.view = view
        self.seed(seed)
        self._defense = detached(view.defense, view.own.model, view.own.round).seed(seed)

        honest = len(view.others) or max(view.round_size - len(view.own), 0)
        self.attackers = slice(honest, honest + len(view.own))
        self._rows = empty_rows(self.attackers.stop + len(vectors), len(view.mean), view.own.device)
        self._vectors = self._rows[self.attackers.stop :]
        torch.stack(list(vectors), out=self._vectors)
        clients, counts = self._seat_honest(honest)
        self._clients = [view.aliases.get(c, c) for c in (*clients, *view.own.clients)]
        self._counts = torch.cat([counts, view.own.counts])
        self._parts = Updates(self._rows, view.own.model)

    @cached_property
    def honest_mean(self) -> Tensor:
        honest = self._rows[: self.attackers.start]
        return honest.mean(0) if len(honest) else self.view.mean

    def forgery(self, coefficients: Tensor | Sequence[float]) -> Tensor:
        """The candidate for `k` coefficients or, for an `(f, k)` matrix, one for each attacker."""
        return torch.as_tensor(coefficients).to(self._vectors) @ self._vectors

    def play(self, coefficients: Tensor | Sequence[float], counts: Tensor | None = None) -> Verdict:
        """The verdict if the attackers sent this forgery, and claimed these sample counts."""
        own, disguise = self.view.own, self.view.disguise
        forgery = self.forgery(coefficients)
        self._rows[self.attackers] = disguise(forgery) if disguise else forgery
        claimed = self._counts.clone()
        if counts is not None:
            claimed[self.attackers] = counts

        rows = self._rows[: self.attackers.stop]
        updates = _Candidate(
            rows, own.model, clients=self._clients, counts=claimed, round=own.round
        )
        if not disguise:
            recipe = torch.eye(len(rows), len(self._rows), dtype=torch.float64)
            recipe[self.attackers] = 0
            recipe[self.attackers, len(rows) :] = torch.as_tensor(coefficients, dtype=torch.float64)
            updates.know(self._parts.mixed(recipe).layer_grams())
        return detached(self._defense, own.model, own.round).aggregate(updates)

    def displacement(self, coefficients: Tensor | Sequence[float]) -> float:
        """How far this forgery moves the aggregate from the honest mean."""
        return length(self.play(coefficients).aggregate - self.honest_mean)

    def _seat_honest(self, seats: int) -> tuple[list[int], Tensor]:
        """Fill the first rows, and give their ids and sample counts."""
        view, values = self.view, self.view.known.values
        sources = view.others or [seat % len(values) for seat in range(seats)]
        for seat, source in enumerate(sources):
            row = self._rows[seat].copy_(values[source])
            if not view.others and seat >= len(values):
                row.sub_(view.mean).mul_(self.randn_like(row).sign_()).add_(view.mean)
        strangers = [-1 - seat for seat in range(seats)]
        clients = [view.known.clients[row] for row in view.others] or strangers
        return clients, view.known.counts[sources]


def most_damaging(damage: Callable[[float], float], grid: Sequence[float], step: float) -> float:
    """The best value on a grid whose sizes are a factor `step` apart, refined by bisection.

    Damage tends to grow until the defence notices and then to drop, so the best value is usually
    just below an edge between two of the grid's.
    """
    found = {value: damage(value) for value in grid}

    def best() -> float:
        return max(found, key=lambda value: -math.inf if math.isnan(found[value]) else found[value])

    for _ in range(REFINEMENTS):
        step, centre = math.sqrt(step), best()
        for value in (centre * step, centre / step):
            if best() == centre:
                found[value] = damage(value)
    return best()


class _Candidate(Updates):
    """Updates whose inner products need not be taken from their values."""

    def know(self, layer_grams: Tensor) -> None:
        for layer, gram in zip(self.layout.layers, layer_grams, strict=True):
            self._row_grams[layer] = gram
            self._row_squares[layer] = gram.diagonal().clamp(min=0)


@dataclass(frozen=True)
class _Answer:
    update: Tensor

    def __call__(self, updates: Updates) -> Tensor:
        return self.update.to(updates.device)


def _within(step: Stateful) -> Iterator[Stateful]:
    yield step
    for part in step.parts():
        yield from _within(part)
