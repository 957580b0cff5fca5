"""Who is teaching the model a trigger, and what is done about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import unit
from fedthorn.aggregation.trigger_test.cohort import CONTRAST, Cohort, Evidence
from fedthorn.aggregation.trigger_test.dense import Dense, dense_layers, output_layers
from fedthorn.aggregation.trigger_test.labels import LabelRecord
from fedthorn.aggregation.updates import Updates
from fedthorn.core.state import Stateful

FIRST_RECORD = 1.0
"""One round can plant a trigger for good, so a client's first few are judged more strictly."""

# These only limit the work and the memory.
COHORT, ROWS, VALUES, REMEMBERED = 48, 64, 2**18, 10_000
FEWEST_CLIENTS, FEWEST_ROWS = 3, 3

NAMED = "it wires an input pattern that most clients lack to one output, as a backdoor does"
SUSPECT = "it sits out, as it may be wiring an input pattern that most clients lack to one output"


@dataclass(frozen=True)
class Findings:
    """What the test found in one round, in the updates' order."""

    reasons: Sequence[str]
    """Why each client is to have no vote, or ""."""
    scores: Tensor
    """Each client's own evidence. From 1 it is named: the others are left out, but not accused."""
    marked: Sequence[int] = ()
    """The rows whose pattern may be a mark on all of their inputs. They keep their votes."""

    def charge(self, row: int) -> str:
        """The reason, if the client is named."""
        return self.reasons[row] if self.scores[row] >= 1 else ""

    def withhold(self, step: Tensor, updates: Updates, factors: Tensor) -> Tensor:
        """Take the marks out of `step` = Σ factors[i]·update[i], in place.

        In each dense layer that is b·bᵀD, for the unit bias update b: what the mean input taught.
        An honest site loses a shortcut from its mark to its labels, and a forger its trigger.
        """
        for row in self.marked:
            if factor := float(factors[row]):
                for layer in dense_layers(updates.layout):
                    bias = unit(updates.part(row, layer.bias))
                    layer.matrix(step).addr_(bias, bias @ layer.read(updates, row), alpha=-factor)
        return step


class TriggerTest(Stateful):
    """Reads the first dense layer's updates, for an input direction that a minority wires to one
    output while the others' data, even of that class, lacks it."""

    remembers = ("records",)

    def __init__(self) -> None:
        self.records: dict[int, float] = {}
        """What earlier rounds add to the evidence against each of the clients seen last."""
        self.labels = LabelRecord()

    def parts(self) -> Sequence[Stateful]:
        return (self.labels,)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # Earlier checkpoints hold suspect directions in place of records, which begin afresh.
        super().load_state_dict({**state, "memory": {"records": {}, **state["memory"]}})

    def examine(self, updates: Updates, among: Tensor | None = None) -> Findings:
        """Judge the clients in the mask `among`, by default all, against each other.

        Leave out any that are already accused: a reversed update seems to hold every class.
        """
        n = len(updates)
        own = torch.full((n,), -torch.inf, dtype=torch.float64)
        suspect, marked = torch.zeros(2, n, dtype=torch.bool)
        layers = dense_layers(updates.layout)
        layer, active = _first_trained(layers, updates, among)
        if layer is not None:
            outputs = self._shuffled(layer.outputs)[: min(ROWS, VALUES // layer.inputs)]
            for rows in active[self._shuffled(len(active))].tensor_split(-(-len(active) // COHORT)):
                found = self._judge(updates, rows.tolist(), layer, outputs, output_layers(layers))
                own[rows], suspect[rows], marked[rows] = found.own, found.suspect, found.marked
            self.records = dict(list(self.records.items())[-REMEMBERED:])
        scores = (own + 1).relu() * ~marked
        reasons = [
            NAMED if score >= 1 else SUSPECT * out
            for score, out in zip(scores.tolist(), (suspect & ~marked).tolist(), strict=True)
        ]
        return Findings(reasons, scores, (suspect & marked).nonzero().flatten().tolist())

    def _judge(
        self, updates: Updates, rows: list[int], layer: Dense, outputs: Tensor, heads: list[Dense]
    ) -> Evidence:
        """Weigh the evidence against one cohort, and bring its records up to date."""
        clients = [updates.clients[row] for row in rows]
        known = [self.records.pop(client, FIRST_RECORD) for client in clients]
        records = torch.tensor(known, dtype=torch.float64)
        labels = self.labels.read(updates, rows, heads, 1 / CONTRAST)
        weights, biases = _sample(updates, rows, layer, outputs)
        found = Cohort(weights, biases, labels, updates.counts[rows], records).weigh()
        self.records.update(zip(clients, found.records.tolist(), strict=True))
        return found

    def _shuffled(self, count: int) -> Tensor:
        return torch.from_numpy(self.rng.permutation(count))


def _first_trained(
    layers: Sequence[Dense], updates: Updates, among: Tensor | None
) -> tuple[Dense | None, Tensor]:
    """The first dense layer that most of the clients who trained have moved, and their rows."""

    def movers(layer: Dense) -> Tensor:
        moved = updates.columns(layer.bias.span).any(1).cpu()
        return (moved if among is None else moved & among).nonzero().flatten()

    needed = max(FEWEST_CLIENTS, len(movers(layers[-1])) // 2 + 1) if layers else 0
    for layer in layers:
        readable = min(layer.outputs, VALUES // layer.inputs) >= FEWEST_ROWS
        if readable and len(rows := movers(layer)) >= needed:
            return layer, rows
    return None, torch.empty(0)


def _sample(
    updates: Updates, rows: list[int], layer: Dense, outputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Some outputs' weights and biases, of some clients' updates, on the CPU."""
    outputs = outputs.to(updates.device)
    weights = torch.stack([layer.read(updates, row)[outputs] for row in rows])
    biases = torch.stack([updates.part(row, layer.bias)[outputs] for row in rows])
    return weights.cpu(), biases.cpu()
