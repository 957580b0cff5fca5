"""FedRoLA (Yan, Wang, Yuan and Li, KDD 2024): colluders are too alike, layer by layer."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.updates import Updates
from fedthorn.core.layout import Layer
from fedthorn.errors import require

THRESHOLDS = tuple(tenths / 10 for tenths in range(9, 0, -1))


class FedRoLA(Defense):
    """Algorithm 1. Each client's weight is its count × its reputation × a discount if flagged.

    Args:
        index: "pcsi" compares a client with its closest peers, "lasi" with the round's mean.
        top_k: how many closest peers PCSI averages over.
        delta: how soon the discount tanh(delta·round/2) on flagged clients wears off.
        whole_model: treat the model as one layer (the paper's Table 4).
    """

    needs_bound = True
    tracks_clients = True
    remembers = ("layer_records", "client_records")

    def __init__(
        self,
        index: Literal["lasi", "pcsi"] = "pcsi",
        top_k: int = 3,
        delta: float = 0.1,
        whole_model: bool = False,
    ) -> None:
        require(index in ("lasi", "pcsi"), f"FedRoLA's index is 'lasi' or 'pcsi', not {index!r}")
        require(top_k >= 1, f"FedRoLA's top-k must be at least 1, not {top_k}")
        require(delta > 0, f"FedRoLA's delta must be positive, not {delta}")
        self.index = index
        self.top_k = top_k
        self.delta = delta
        self.whole_model = whole_model
        # The paper's [α, β]: times a layer found someone or no one, a client passed or was flagged.
        self.layer_records: dict[int, list[int]] = {}
        self.client_records: dict[int, list[int]] = {}

    def aggregate(self, updates: Updates) -> Verdict:
        layers = (None,) if self.whole_model else updates.layout.layers
        drawn = self.select_layers(len(layers))
        suspects = [detect(scores) for scores in self.score(updates, [layers[i] for i in drawn])]
        for layer, found in zip(drawn, suspects, strict=True):
            _record(self.layer_records, layer, success=bool(found.any()))

        votes = torch.stack(suspects).sum(0)
        weights, reasons = updates.counts.clone(), []
        for row, flagged in enumerate(vote(votes).tolist()):
            client = updates.clients[row]
            _record(self.client_records, client, success=not flagged)
            weights[row] *= _probability(self.client_records, client)
            if flagged:
                weights[row] *= math.tanh(self.delta * updates.round / 2)
            reasons.append(self._reason(int(votes[row]), len(drawn)) if flagged else "")
        return Verdict.weighted(updates, weights, reasons)

    def select_layers(self, total: int) -> list[int]:
        """Draw half of the layers, favouring those that have found suspects before."""
        odds = np.array([_probability(self.layer_records, layer) for layer in range(total)])
        drawn = self.rng.choice(total, math.ceil(total / 2), replace=False, p=odds / odds.sum())
        return sorted(drawn.tolist())

    def score(self, updates: Updates, layers: list[Layer | None]) -> list[Tensor]:
        """Each client's index on each layer (equations 4 and 5). High is suspicious."""
        if self.index == "lasi":
            mean = updates.mean()
            return [updates.cosines_with(mean, layer) for layer in layers]
        return [pcsi(updates.cosines(layer), self.top_k) for layer in layers]

    def _reason(self, votes: int, layers: int) -> str:
        like = "the round's mean" if self.index == "lasi" else "its closest peers"
        return f"most like {like} in {votes} of {layers} layers checked"


def pcsi(cosines: Tensor, top_k: int) -> Tensor:
    """The mean of each client's `top_k` largest cosines with other clients."""
    if len(cosines) == 1:
        return cosines.new_zeros(1)
    with_others = cosines.clone().fill_diagonal_(-math.inf)
    return with_others.topk(min(top_k, len(cosines) - 1)).values.mean(1)


def detect(scores: Tensor) -> Tensor:
    """Algorithm 2: those at the highest threshold anyone reaches, unless they are half or more.

    The paper goes on lowering the threshold in that case, but this can only add clients.
    """
    highest = scores.max().item()
    suspects = scores >= next((level for level in THRESHOLDS if highest >= level), math.inf)
    return suspects if 2 * suspects.sum() < len(scores) else torch.zeros_like(suspects)


def vote(votes: Tensor) -> Tensor:
    """Algorithm 3: the clients that the most layers suspect."""
    return (votes == votes.max()) & (votes > 0)


def _record(records: dict[int, list[int]], key: int, *, success: bool) -> None:
    records.setdefault(key, [1, 1])[0 if success else 1] += 1


def _probability(records: dict[int, list[int]], key: int) -> float:
    alpha, beta = records.get(key, (1, 1))
    return alpha / (alpha + beta)
