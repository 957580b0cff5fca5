"""Thorn with one part taken out, for `ablation.toml`."""

import torch
from torch import Tensor

from fedthorn.aggregation import Updates
from fedthorn.aggregation.thorn.evidence import MEASURES, Evidence, Measure
from fedthorn.aggregation.thorn.records import BLANK
from fedthorn.aggregation.thorn.rule import Thorn


class Blinkered(Evidence):
    ignored: Measure

    def deviation(self, measure: Measure) -> Tensor:
        return super().deviation(measure) * (measure != self.ignored)


class WithoutMeasure(Thorn):
    """Ignores the measure that this method of `Evidence` takes."""

    def __init__(self, measure: str) -> None:
        super().__init__()
        self.ignored = {each.take.__name__: each for each in MEASURES}[measure]

    def examine(self, updates: Updates, voters: Tensor, say: Tensor) -> Evidence:
        evidence = Blinkered(updates, voters, say, self.rng)
        evidence.ignored = self.ignored
        return evidence


class WithoutMemory(Thorn):
    """Knows whom it has seen, but not what they did."""

    def examine(self, updates: Updates, voters: Tensor, say: Tensor) -> Evidence:
        self.records.update((client, BLANK) for client in updates.clients)
        return super().examine(updates, voters, torch.ones_like(say))


class WithoutMerging(Thorn):
    def merge_duplicates(self, cosines: Tensor) -> Tensor:
        return torch.arange(len(cosines))


class WithoutThinning(Thorn):
    def thin_blocs(self, votes: Tensor, cosines: Tensor, pull: Tensor) -> Tensor:
        return votes.expand_as(pull)


class WithoutSeniority(Thorn):
    def seniority(self, updates: Updates) -> Tensor:
        return torch.ones_like(updates.counts)


class WithoutStride(Thorn):
    def stride(self, shares: Tensor, evidence: Evidence) -> Tensor:
        return torch.ones_like(shares)


class WithoutSteadying(Thorn):
    def steady(self, step: Tensor) -> Tensor:
        return step
