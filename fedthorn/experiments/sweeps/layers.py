"""Records FedRoLA's index on every layer, for honest clients and attackers (Figures 2 to 4)."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from fedthorn.aggregation import Updates
from fedthorn.aggregation.aggregator import Aggregator, Outcome
from fedthorn.aggregation.rules.detectors.fedrola import FedRoLA
from fedthorn.catalog import DEFENSES
from fedthorn.core.layout import Model
from fedthorn.errors import require
from fedthorn.federation.federation import Federation
from fedthorn.federation.local_engine import LocalEngine
from fedthorn.federation.rounds import Run
from fedthorn.report import draw
from fedthorn.runs.folder import OutputFolder, Row
from fedthorn.settings.federation import RunSettings


class WatchedAggregator(Aggregator):
    """Keeps the updates of the round just played, as they reached the server."""

    received: Updates

    def step(self, updates: Updates, dropped: Mapping[int, str] | None = None) -> Outcome:
        self.received = updates.select(range(len(updates)), updates.values.clone())
        return super().step(updates, dropped)


class RecordingEngine(LocalEngine):
    """Scores each round's updates on the side. The run itself is unchanged."""

    aggregator: WatchedAggregator

    def __init__(self, federation: Federation, indices: Mapping[str, FedRoLA]) -> None:
        super().__init__(federation)
        plain = self.aggregator
        self.aggregator = WatchedAggregator(plain.defense, plain.optimizer, plain.min_replies)
        self.indices = indices
        self.rows: list[Row] = []

    def play(self, round: int, clients: Sequence[int], model: Model) -> Outcome:
        outcome = super().play(round, clients, model)
        attacking = torch.tensor([self.adversary.attacking(client, round) for client in clients])
        self.rows += self._score(self.aggregator.received, attacking)
        return outcome

    def _score(self, updates: Updates, attacking: torch.Tensor) -> Iterator[Row]:
        for name, index in self.indices.items():
            for layer, scores in enumerate(index.score(updates, list(updates.layout.layers)), 1):
                yield {
                    "round": updates.round,
                    "index": name,
                    "layer": layer,
                    "honest": _mean(scores.cpu()[~attacking]),
                    "malicious": _mean(scores.cpu()[attacking]),
                }


def build_indices(names: Sequence[str]) -> dict[str, FedRoLA]:
    indices = {name: DEFENSES.build(name) for name in names}
    for name, index in indices.items():
        require(isinstance(index, FedRoLA), f"layer-indices takes FedRoLA's variants, not {name}")
    return indices


def run_recording_layers(settings: RunSettings, names: Sequence[str]) -> OutputFolder:
    """A local run whose folder also holds `layers.csv`."""
    federation = Federation(settings)
    engine = RecordingEngine(federation, build_indices(names))
    folder = Run(federation, engine).play()
    folder.append("layers", engine.rows)
    draw(folder)
    return folder


def _mean(scores: torch.Tensor) -> float | None:
    mean = scores.mean()
    return round(mean.item(), 4) if mean.isfinite() else None
