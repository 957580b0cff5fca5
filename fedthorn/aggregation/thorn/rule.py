"""Thorn: FedAvg's shares, departed from only for a stated reason."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.sizes import middle
from fedthorn.aggregation.thorn import blocs, evidence
from fedthorn.aggregation.thorn.constants import LIMIT, MEMORY, NOISE, OPPOSITION, SKEW, SPREADS
from fedthorn.aggregation.thorn.geometry import Geometry
from fedthorn.aggregation.thorn.records import Archive, folded
from fedthorn.aggregation.thorn.sketch import WIDTH
from fedthorn.aggregation.trigger_test import TriggerTest
from fedthorn.aggregation.updates import Updates
from fedthorn.core.memory import require_memory
from fedthorn.core.state import Stateful
from fedthorn.errors import require

MOST_CLIENTS = 10_000
TABLES = 6
"""The most n × n tables of float64 that a round holds at once."""
FEWEST_TO_JUDGE = 3

HELD = "it was flagged in an earlier round, and has not yet cleared itself"
COPIED = "its update is a copy of another client's, which has the one vote"
CLAIMS = "it claims more data than the other clients' sizes and its own update bear out"
SUSPECT = "it is close to being flagged"
UNSUPPORTED = "no majority agrees with it, so it may pull only half as hard as the rest"
DOUBTED = "it has stood out for several rounds, and shares one vote with others that have"
CROWDED = "its direction has far more weight behind it than is usual in this round"
SHORTENED = "its update is longer than its sample count accounts for, and was shortened"


class Thorn(Defense):
    """Leave out whoever the evidence names, limit what the rest can do, and average.

    It takes no attacker count, no server data and no options. `docs/thorn.md` has the equations.
    """

    remembers = ("key", "rounds", "progress", "longest")
    tracks_clients = True

    def __init__(self) -> None:
        self.archive = Archive()
        self.trigger_test = TriggerTest()
        self.key: int | None = None
        """The secret behind the sketches, drawn in the first round."""
        self.rounds = 0
        self.progress = torch.zeros(WIDTH, dtype=torch.float64)
        """The sketch of the sum of all steps."""
        self.longest = 0.0
        """The highest median length of any round."""

    def parts(self) -> Sequence[Stateful]:
        return (self.archive, self.trigger_test)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "records" in state["memory"]:  # release 0.1 kept nothing else that is still of use
            self.rng.bit_generator.state = state["rng"]
            self.archive.migrate(state["memory"]["records"])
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
        clients = [updates.clients[row] for row in rows.tolist()]
        self.key = int(self.rng.integers(2**63)) if self.key is None else self.key
        self.rounds += 1
        g = Geometry(updates, rows, self.archive.read(clients), self.key)

        scores, charges = self.weigh_evidence(g, evidence.odd_statistics(updates.buffers, rows))
        cleared = torch.zeros(n, dtype=torch.bool).index_put((rows,), scores < 1)
        triggers = self.trigger_test.examine(updates, among=cleared)
        charges = [
            triggers.charge(row) or own for row, own in zip(rows.tolist(), charges, strict=True)
        ]
        copied = evidence.copies(g, torch.tensor([bool(charge) for charge in charges]))
        charges = [own or COPIED * copy for own, copy in zip(charges, copied.tolist(), strict=True)]
        flagged = torch.tensor([bool(charge) for charge in charges])
        voteless = flagged | torch.tensor([bool(triggers.reasons[row]) for row in rows.tolist()])
        cuts, shortening = self.limit(g, scores, voteless)

        weights = updates.counts.minimum(LIMIT * g.median_count.exp())
        weights = updates.counts.where(updates.vouched, weights)
        weights[rows] = updates.counts[rows] * ~voteless * _product(cuts)
        weights /= weights.sum()
        factors = weights.index_put((rows,), weights[rows] * shortening)
        self.remember(clients, g, scores, flagged, factors[rows])

        reasons, flags = [""] * n, [False] * n
        limits = _main_causes(cuts, shortening)
        for row, charge, limit in zip(rows.tolist(), charges, limits, strict=True):
            reasons[row], flags[row] = charge or triggers.reasons[row] or limit, bool(charge)
        for row in (2 * weights < updates.counts / updates.counts.sum()).nonzero().flatten():
            reasons[row] = reasons[row] or CLAIMS  # an idle client's
        step = triggers.withhold(updates.combine(factors), updates, factors)
        scores = torch.zeros_like(weights).index_put((rows,), scores.maximum(flagged.double()))
        return Verdict(step, weights, reasons, scores.maximum(triggers.scores), flags)

    def charges(self, g: Geometry, statistics: Tensor) -> dict[str, Tensor]:
        length = g.median_length.exp().item()
        self.longest = max(self.longest, length)
        of_direction = {
            evidence.OPPOSES: evidence.opposition(g, distress=length / self.longest),
            evidence.UNDOES: evidence.undoing(g, self.progress),
            evidence.DISCORDANT: evidence.discord(g),
        }
        at_stake = evidence.at_stake(g, torch.stack(list(of_direction.values())))
        return dict(zip(of_direction, at_stake, strict=True)) | {
            evidence.REVERSED: evidence.reversal(g),
            evidence.OVERSIZED: evidence.oversize(g),
            evidence.STATISTICS: statistics,
        }

    def weigh_evidence(self, g: Geometry, statistics: Tensor) -> tuple[Tensor, list[str]]:
        """Each client's score and, from a score of 1, the charge against it.

        Once a faulty client is left out, the others no longer pull against it, and the evidence
        fades. So half the evidence that it takes to flag a client is enough to keep it flagged.
        """
        charges = self.charges(g, statistics)
        today, strongest = torch.stack(list(charges.values())).max(0)
        today = today * (g.n >= FEWEST_TO_JUDGE)
        scores = today.maximum(MEMORY * g.records.score + g.held * today / 2).clamp(0, SPREADS)
        minority = scores > scores.sort().values[g.n // 2]
        scores = scores.where(minority, scores.clamp(max=1 / 2))
        words = list(charges)
        named = zip(scores.tolist(), today.tolist(), strongest.tolist(), strict=True)
        return scores, [
            "" if score < 1 else words[charge] if now >= 1 / 2 else HELD
            for score, now, charge in named
        ]

    def limit(
        self, g: Geometry, scores: Tensor, flagged: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The factors on each claimed count, by their reason, and the factor on each update."""
        shortening = g.shortening()
        cuts = {CLAIMS: (g.counts - g.claims).exp(), SUSPECT: (2 - 2 * scores).clamp(NOISE, 1)}

        def weights() -> Tensor:
            return g.claims.exp() * ~flagged * _product(cuts)

        if not g.many:
            pull = weights() * shortening * g.lengths.exp()
            return cuts | {UNSUPPORTED: self.hold_to_a_third(g, pull)}, shortening
        exposure = blocs.exposure(g, self.rounds)
        g.records.oddness = blocs.running_oddness(g, blocs.measures(g))
        g.records.doubt = doubt = blocs.doubt(g.records.oddness) * exposure
        cuts[DOUBTED] = blocs.pooling(g, doubt)
        privilege = (g.lengths + shortening.log() - g.median_length).clamp(min=0)
        shortening = shortening * (-doubt * privilege).exp()
        pull = weights() * shortening * g.sketches.norm(dim=1)
        cuts[CROWDED] = blocs.thinning(g, pull) ** exposure
        return cuts, shortening

    def hold_to_a_third(self, g: Geometry, pull: Tensor) -> Tensor:
        """A site that a majority does not side with may not rule the model, however large it is.

        With two classes that is any site whose share of them is unusual, so the rule is off.
        """
        typical = middle(g.support)
        apart = ~g.supported() & (typical - g.support > SKEW * OPPOSITION + SPREADS * g.skew)
        most = ((pull.sum() - pull) / (2 * pull)).clamp(NOISE**2, 1)
        return most.where(apart & (typical > 0), 1.0)

    def remember(
        self, clients: Sequence[int], g: Geometry, scores: Tensor, flagged: Tensor, factors: Tensor
    ) -> None:
        """A flagged update stays out of its client's signature, so that it remains a surprise."""
        self.progress = self.progress + factors @ g.sketches
        sent = folded(g.units) * g.excess_length.clamp(max=LIMIT)[:, None]
        kept = torch.where(flagged, 1.0, MEMORY**2 * ~g.new).double()
        records = g.records
        records.sign_discord = evidence.running_sign_discord(g)
        records.signature = sent.lerp(records.signature, kept[:, None])
        records.score, records.last_round = scores, torch.full_like(scores, self.rounds)
        self.archive.write(clients, records)


def _product(cuts: Mapping[str, Tensor]) -> Tensor:
    return torch.stack(list(cuts.values())).prod(0)


def _main_causes(cuts: Mapping[str, Tensor], shortening: Tensor) -> list[str]:
    """For each client whose limits together take half of its pull, the one that takes most."""
    limits = {**cuts, SHORTENED: shortening}
    words, deepest = list(limits), torch.stack(list(limits.values())).argmin(0).tolist()
    halved = (_product(limits) <= 1 / 2).tolist()
    return [words[cause] * cut for cause, cut in zip(deepest, halved, strict=True)]
