"""Thorn: FedAvg's shares, departed from only for a stated reason."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.thorn import evidence
from fedthorn.aggregation.thorn.constants import LIMIT, MEMORY
from fedthorn.aggregation.thorn.course import Course
from fedthorn.aggregation.thorn.geometry import Geometry
from fedthorn.aggregation.thorn.limits import CLAIMS, limit
from fedthorn.aggregation.thorn.records import Archive, folded
from fedthorn.aggregation.trigger_test import TriggerTest
from fedthorn.aggregation.updates import Updates
from fedthorn.core.memory import require_memory
from fedthorn.core.state import Stateful
from fedthorn.errors import require

MOST_CLIENTS = 10_000
TABLES = 6
"""The most n × n tables of float64 that a round holds at once."""


class Thorn(Defense):
    """Leave out whoever the evidence names, limit what the rest can do, and average.

    It takes no attacker count, no server data and no options. `docs/thorn.md` has the equations.
    """

    remembers = ("key", "rounds")
    tracks_clients = True

    def __init__(self) -> None:
        self.archive = Archive()
        self.trigger_test = TriggerTest()
        self.course = Course()
        self.key: int | None = None
        """The secret behind the sketches, drawn in the first round."""
        self.rounds = 0

    def parts(self) -> Sequence[Stateful]:
        return (self.archive, self.trigger_test, self.course)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        memory = state["memory"]
        if "records" in memory:  # release 0.1 kept nothing else that is still of use
            self.rng.bit_generator.state = state["rng"]
            self.archive.migrate(memory["records"])
        elif "progress" in memory:  # release 0.2 kept no last round
            course = Course().seed(0).state_dict()
            course["memory"] |= {name: memory[name] for name in ("progress", "longest")}
            super().load_state_dict({**state, "parts": [*state["parts"], course]})
        else:
            super().load_state_dict(state)

    def check(self, clients: int) -> None:
        require(
            clients <= MOST_CLIENTS,
            f"Thorn takes at most {MOST_CLIENTS:,} clients a round, not {clients:,}: sample fewer",
        )
        if clients > MOST_CLIENTS // 10:
            require_memory(8 * TABLES * clients**2, f"Thorn on {clients:,} clients", "sample fewer")

    def aggregate(self, updates: Updates) -> Verdict:
        n = len(updates)
        self.check(n)
        rows = updates.norms().nonzero().flatten()  # an idle client is no witness, and no suspect
        if not len(rows):
            return Verdict.weighted(updates, updates.counts, [""] * n)
        self.key = int(self.rng.integers(2**63)) if self.key is None else self.key
        self.rounds += 1
        g = Geometry(updates, rows, self.archive, self.key, self.rounds)

        statistics = evidence.odd_statistics(updates.buffers, rows)
        scores, charges = evidence.weigh(g, self.course, statistics)
        cleared = torch.zeros(n, dtype=torch.bool).index_put((rows,), scores < 1)
        triggers = self.trigger_test.examine(updates, among=cleared)
        charges = [
            triggers.charge(row) or own for row, own in zip(rows.tolist(), charges, strict=True)
        ]
        copied = evidence.copies(g, _given(charges))
        charges = [
            own or evidence.COPIED * copy
            for own, copy in zip(charges, copied.tolist(), strict=True)
        ]
        flagged = _given(charges)
        voteless = flagged | _given(triggers.reasons)[rows]
        weights, shortening, causes = limit(g, self.course, voteless)

        idle = updates.counts.minimum(LIMIT * g.median_count.exp())
        weights = updates.counts.where(updates.vouched, idle).index_put((rows,), weights)
        weights /= weights.sum()
        factors = weights.index_put((rows,), weights[rows] * shortening)
        factors *= self.course.relaxation(g, factors[rows])
        self.remember(g, scores.maximum(copied.double()), flagged, factors[rows])

        reasons, flags = [""] * n, [False] * n
        for row, charge, cause in zip(rows.tolist(), charges, causes, strict=True):
            reasons[row], flags[row] = charge or triggers.reasons[row] or cause, bool(charge)
        for row in (2 * weights < updates.counts / updates.counts.sum()).nonzero().flatten():
            reasons[row] = reasons[row] or CLAIMS  # an idle client's
        step = triggers.withhold(updates.combine(factors), updates, factors)
        scores = torch.zeros_like(weights).index_put((rows,), scores.maximum(flagged.double()))
        return Verdict(step, weights, reasons, scores.maximum(triggers.scores), flags)

    def remember(self, g: Geometry, scores: Tensor, flagged: Tensor, factors: Tensor) -> None:
        """A flagged update stays out of its client's signature, so that it remains a surprise."""
        self.course.advance(g, factors)
        records = g.records
        sent = folded(g.units) * g.excess_length.clamp(max=LIMIT)[:, None]
        kept = torch.where(flagged, 1.0, MEMORY**2 * records.signature.any(1)).double()
        records.signature = sent.lerp(records.signature, kept[:, None])
        records.score, records.last_round = scores, torch.full_like(scores, self.rounds)
        records.sign_discord = g.sign_discord
        self.archive.write(g.clients, records)


def _given(reasons: Sequence[str]) -> Tensor:
    return torch.tensor([bool(reason) for reason in reasons])
