"""The evidence against each of the clients that the test compares with one another.

It is in powers of τ over its bar, so that it suffices from 0. docs/backdoors.md has the equations.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fedthorn.aggregation.kernels.linear import unit
from fedthorn.aggregation.trigger_test import evidence
from fedthorn.aggregation.trigger_test.evidence import Components, Spikes, Whitened, over_median
from fedthorn.aggregation.trigger_test.labels import Labels

CONTRAST = 8
"""τ: the ratio of energies that counts as standing apart."""
GROUP_BAR = 4
NARROWEST = 4
"""The fewest inputs that a trigger spans. Fewer are taken for rare categories."""
RANK = 8
"""How many outputs stand for an update."""
LONGEST_RECORD = 2
MEMORY = 0.75
"""μ: what a round leaves of a record, outside a suspect group."""


class Evidence(NamedTuple):
    """One value for each client."""

    own: Tensor
    """What its own update shows. Only this can name it."""
    suspect: Tensor
    """Whether that suffices with its record, or its group's evidence with theirs."""
    marked: Tensor
    """Whether the pattern may be on all of its inputs, as a scanner's mark is."""
    records: Tensor
    """Its record after this round."""


class Group(NamedTuple):
    members: Tensor
    evidence: Tensor
    record: Tensor
    marked: Tensor


def log(ratios: Tensor) -> Tensor:
    return ratios.log() / math.log(CONTRAST)


class Cohort:
    """Some clients' updates of one dense layer, with their labels, counts and records."""

    def __init__(
        self, weights: Tensor, biases: Tensor, labels: Labels, counts: Tensor, records: Tensor
    ) -> None:
        self.n = len(weights)
        self.everyone = torch.ones(self.n, dtype=torch.bool)
        self.biases, self.labels, self.records = unit(biases), labels, records
        lengths = over_median(weights.flatten(1).norm(dim=1).double())
        self.stakes = (lengths * over_median(counts).clamp(max=1)).clamp(max=CONTRAST**0.5)
        """A small site's noise resembles a faint trigger, but so short a pull cannot plant one."""
        self.minor = 2 * counts <= counts.sum()
        """To leave out most of the data costs too much for anything short of its own evidence."""
        balanced = evidence.balance(weights, biases, 1 / CONTRAST, NARROWEST)
        self.components = Components(balanced, RANK)
        self.whitened = Whitened(self.components, self.everyone)

    def weigh(self) -> Evidence:
        shared = torch.full_like(self.records, -math.inf)
        grouped, marked = ~self.everyone, ~self.everyone
        for members, found, record, mark in self.groups():
            shared[members] = shared[members].maximum(found)
            if found + record >= 0 and 2 * (grouped | members).sum() < self.n:
                marked[members & ~grouped] = mark
                grouped |= members
        own, own_marks = self.own_evidence(reference=~grouped)
        suspect = grouped | (own + self.records * self.minor >= 0)
        # A lone site that is left out stands out the more, as the model never learns its data. So
        # unless it is named its record fades, and it returns.
        gains = (own.where(own >= 0, -math.inf).maximum(shared) + 1).relu()
        records = self.records.where(grouped, MEMORY * self.records) + gains
        marked = marked.where(grouped, own_marks)
        return Evidence(own, suspect, marked, records.clamp(max=LONGEST_RECORD))

    def groups(self) -> Iterator[Group]:
        """The minorities that wire a direction to one output, while others who teach their class
        lack it. Without those witnesses, any class that few hold would be a trigger."""
        sizes = torch.arange(2, (self.n + 1) // 2)
        if not len(sizes):
            return
        ratios, responses = evidence.shared_directions(self.whitened, CONTRAST)
        loudness = log(ratios).relu()
        ordered, order = loudness.sort(descending=True, stable=True)
        inside, outside = ordered.cumsum(1)[:, sizes - 1] / sizes, ordered[:, sizes]
        groups = order.argsort()[:, None] < sizes[:, None]  # directions × sizes × clients
        teachers = self.labels.teachers(groups)
        witnesses = (teachers & ~groups).sum(2)
        voices = sizes.minimum(witnesses + 1).clamp(max=CONTRAST) * (witnesses > 0)
        gaps, best = (voices.sqrt() * (inside - outside)).max(1)

        tried = ~self.everyone
        likely = int((gaps >= GROUP_BAR - LONGEST_RECORD).sum())
        for direction in gaps.argsort(descending=True, stable=True)[:likely]:
            at = direction, best[direction]
            group = groups[at]
            if 2 * (group & tried).sum() > group.sum():
                continue
            tried |= group
            # A trigger is one direction. Data of another kind stands out in its second one too.
            foreign = log(over_median(self.spikes(~group).second).clamp(min=1 / 2))
            doubt = (foreign + ~teachers[at])[group].mean()
            yield Group(
                members=group & self.minor & (2 * loudness[direction] >= inside[at] + outside[at]),
                evidence=gaps[direction] - 2 * doubt - GROUP_BAR,
                record=self.records[group].mean(),
                marked=self.off_bias(responses[direction])[group].mean() < -1,
            )

    def own_evidence(self, reference: Tensor) -> tuple[Tensor, Tensor]:
        """How far each client's strongest direction stands out from its second, and from other
        clients' strongest, and whether it may be a mark."""
        first, second, outputs = self.spikes(reference)
        ordered, order = log(first).sort(descending=True, stable=True)
        steps = -ordered.diff()[: (self.n - 1) // 2]
        gaps = torch.zeros_like(first)
        gaps[order[: len(steps)]] = steps.flip(0).cummax(0).values.flip(0)
        # Where all updates are of rank one, as with one example each, λ₂ is only rounding.
        usual = evidence.upper_median(second).maximum(evidence.upper_median(first) / CONTRAST)
        spike = first / second.maximum(usual)
        own = log(spike * self.stakes / (self.n + CONTRAST)) + 2 * gaps - 1
        witnessed = (self.labels.peers() & reference).any(1)
        answerable = (gaps > 0) & (first >= CONTRAST**0.5 * second) & witnessed
        return own.where(answerable, -math.inf), self.off_bias(outputs) < -1

    def spikes(self, reference: Tensor) -> Spikes:
        whole = reference.all()
        return evidence.spikes(self.whitened if whole else Whitened(self.components, reference))

    def off_bias(self, responses: Tensor) -> Tensor:
        """The logarithm of the share of a response's energy that is not along the bias update.

        There is none for what all of a client's inputs have. That does not excuse one that teaches
        a single class, since the mark will mean that class.
        """
        along = (unit(responses) * self.biases).sum(1).square() * ~self.labels.single
        return log((1 - along).clamp(min=CONTRAST**-3))
