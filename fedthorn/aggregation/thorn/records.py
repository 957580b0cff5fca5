"""What Thorn remembers of each client, and the suspicion that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from fedthorn.aggregation.thorn.evidence import MEASURES, SIGNS, Evidence, low_spread

FEWEST_TO_JUDGE = 4
MOST_REMEMBERED = 100_000
"""Past this many clients, those not seen for the longest are forgotten."""
MEMORY = 0.85
"""What is kept of a client's evidence from one of its rounds to the next."""
EVIDENCE_RANGE = (-2.0, 16.0)
"""Good behaviour earns little credit to spend later."""
ABSENT_PEERS = 3
"""Records compared for each one in the round, which by chance can be mostly attackers."""
NEVER_SUSPECT = 0.58
"""This share of the records has no suspicion at all, so a coalition cannot frame the majority."""

CONTRARY_ONSET = 3.3  # in deviations of a record from the others
STEEPNESS = 1.5  # suspicion is 1 − exp(−STEEPNESS · excess)
SAY_POWER = 1.5  # a suspect loses its say faster than its vote
LEAST_TRUST = 0.01

BLANK = [0.0] * (len(MEASURES) + 2)


@dataclass(frozen=True)
class Findings:
    """What the records say of each group of duplicates."""

    excess: Tensor
    """Deviations past each measure's onset, as a `(measures, groups)` tensor."""
    suspicion: Tensor
    """From 0 to 1."""
    opposed: Tensor
    """Whether the group's signs stand out, and are against the others'."""


class Records(dict[int, list[float]]):
    """Each client's decayed sum of every measure, its decayed rounds, and its last suspicion.

    The clients seen last come last.
    """

    def trust(self, clients: Sequence[int]) -> Tensor:
        suspicion = _table([self.get(client, BLANK) for client in clients])[:, -1]
        return (1 - suspicion).clamp(min=LEAST_TRUST) ** SAY_POWER

    def judge(self, clients: Sequence[int], group: Tensor, evidence: Evidence) -> Findings:
        """Add this round's evidence to these clients' records, and compare them."""
        # Where the same clients take part every time, absent records are abandoned ids.
        regulars = set(islice(reversed(self), len(clients))).intersection(clients)
        absent = 0 if len(regulars) > len(clients) / 2 else ABSENT_PEERS * len(clients)
        table = _table([self.pop(client, BLANK) for client in clients])
        if len(evidence.rows) < FEWEST_TO_JUDGE:
            nothing = table.new_zeros(len(MEASURES), len(evidence.rows))
            findings = Findings(nothing, nothing.sum(0), nothing.any(0))
        else:
            # Copying a client must not taint it, and a copy can be doctored where it hardly
            # shows. So a group's update is no evidence, and it has its best member's record.
            alone = group.bincount() == 1
            today = evidence.deviations().clamp(*EVIDENCE_RANGE) * alone
            table[:, :-1] *= MEMORY
            table[:, :-2] += today.T[group]
            table[:, -2] += alone[group]
            means = _means(table)
            best = means[:, evidence.rows].scatter_reduce(1, group.expand_as(means), means, "amin")
            recent = _table(list(islice(reversed(self.values()), absent)))
            others = _means(recent[recent[:, -2] > 0])  # blank records would narrow the spread
            findings = _compare(torch.cat([best, others], dim=1), evidence, alone)
            table[:, -1] = findings.suspicion[group]

        self.update(zip(clients, table.tolist(), strict=True))
        while len(self) > MOST_REMEMBERED:
            del self[next(iter(self))]
        return findings


def upgraded(record: list[float]) -> list[float]:
    """A stored record, with no evidence on the measures that its release did not have."""
    *sums, rounds, suspicion = record
    return [*sums, *BLANK[len(record) :], rounds, suspicion]


def _compare(means: Tensor, evidence: Evidence, alone: Tensor) -> Findings:
    """The findings on the round's groups, which come first among these records.

    The median and the spread ignore trust, or a coalition that once had it could keep it.
    """
    present = slice(len(alone))
    spread = low_spread(means) + evidence.natural_spread()
    standing = (means - means.median(1, keepdim=True).values) / spread

    excess = (standing - standing.new_tensor([[each.onset] for each in MEASURES])).clamp(min=0)
    excess[torch.tensor([each.takes_sides for each in MEASURES]), present] *= evidence.heft()
    total = excess.sum(0)
    total = (total - total.quantile(NEVER_SUSPECT)).clamp(min=0)
    return Findings(
        excess[:, present],
        suspicion=1 - (-STEEPNESS * total[present]).exp(),
        opposed=alone & evidence.contrary() & (standing[SIGNS, present] > CONTRARY_ONSET),
    )


def _table(records: Sequence[list[float]]) -> Tensor:
    return torch.tensor(records, dtype=torch.float64).view(len(records), len(BLANK))


def _means(table: Tensor) -> Tensor:
    """As `(measures, clients)`, with one blank round added, so that a short record says less."""
    return (table[:, :-2] / (table[:, -2:-1] + 1)).T
