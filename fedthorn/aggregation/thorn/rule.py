"""Thorn: clients who stand out in the same way share one vote, and no vote is large.

An attacker and an honest client with unusual data can look the same, so Thorn seldom shuts anyone
out. It takes away what attackers have and the unusual client lacks, which is numbers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.thorn.evidence import MEASURES, SIGNS, TINY, Evidence, cosines_between
from fedthorn.aggregation.thorn.limits import Limits, limit
from fedthorn.aggregation.thorn.records import Findings, Records, upgraded
from fedthorn.aggregation.updates import Updates

DUPLICATE = 0.005  # of the usual cosine distance between two clients
FLAG = 0.95  # the suspicion from which a client is named
USUAL_BACKING = 0.3  # a quantile: under the median, which a large minority can raise
MOST_STRETCH = 2.0
LEAST_PACE = 0.5
REBOUND = -0.35  # the cosine of two steps in a row, below which training is overshooting


class Thorn(Defense):
    """Merge duplicates, weigh the evidence, limit each update, and share out the votes.

    It takes no attacker count, no server data and no options: one set of constants serves all
    tasks. A client that nobody duplicates is a group of one.
    """

    remembers = ("records", "last_step", "pace")
    reads_gram = True
    tracks_clients = True

    def __init__(self) -> None:
        self.records = Records()
        self.last_step: Tensor | None = None
        self.pace = 1.0

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # What an earlier release did not keep starts afresh.
        memory = Thorn().state_dict()["memory"] | state["memory"]
        super().load_state_dict({**state, "memory": memory})
        self.records = Records({client: upgraded(each) for client, each in self.records.items()})

    def aggregate(self, updates: Updates) -> Verdict:
        group = self.merge_duplicates(updates.cosines())
        size, voters = group.bincount(), choose_voters(updates, group)
        seniority = self.seniority(updates)
        seniority = seniority[voters].scatter_reduce(0, group, seniority, "amax")

        say = self.records.trust(updates.clients)[voters] * seniority / size
        evidence = self.examine(updates, voters, say)
        findings = self.records.judge(updates.clients, group, evidence)
        limits = limit(updates, voters, doubt=findings.suspicion.square().where(size == 1, 1.0))

        votes = self.pool_suspects(findings, limits.pull).minimum(seniority)
        weights = self.thin_blocs(votes, evidence.cosines, limits.layer_pull) * limits.counts
        weights /= weights.sum(1, keepdim=True)
        shares = weights * limits.factors
        shares *= self.stride(shares, evidence)

        # Only voters have a share.
        by_row = shares.new_zeros(len(shares), len(updates)).index_copy_(1, voters, shares)
        overall = by_row.new_zeros(len(updates)).index_copy_(0, voters, evidence.voices @ weights)
        layers = zip(by_row.to(updates.device, torch.float32), updates.layout.layers, strict=True)
        aggregate = torch.cat([share @ updates.columns(layer.span) for share, layer in layers])
        reasons = [explain(each, size, findings, limits) for each in group.tolist()]
        return Verdict(self.steady(aggregate), overall, reasons)

    def merge_duplicates(self, cosines: Tensor) -> Tensor:
        """Each client's group number. The updates in a group all point the same way."""
        distances = (1 - cosines).fill_diagonal_(0)
        same = distances <= DUPLICATE * distances.median() + 1e-6
        if same.sum() == len(same):
            return torch.arange(len(same))
        from scipy.sparse.csgraph import connected_components  # slow to import

        return torch.from_numpy(connected_components(same.numpy(), directed=False)[1]).long()

    def seniority(self, updates: Updates) -> Tensor:
        """A newcomer's vote is the round's share of newcomers: little, unless most are new."""
        new = torch.tensor([client not in self.records for client in updates.clients])
        return torch.where(new, new.double().mean(), 1.0)

    def examine(self, updates: Updates, voters: Tensor, say: Tensor) -> Evidence:
        return Evidence(updates, voters, say, self.rng)

    def pool_suspects(self, findings: Findings, pull: Tensor) -> Tensor:
        """Suspects with the same kind of evidence share one vote. A lone suspect keeps its own."""
        suspicion, strength = findings.suspicion, findings.excess.sum(0) + TINY
        alike = cosines_between(findings.excess.T).fill_diagonal_(1)
        voting = ~findings.opposed
        sharers = (alike * _rivalry(strength) * _rivalry(pull)) @ (suspicion * voting)
        return voting * (1 - suspicion + suspicion / sharers.clamp(min=1))

    def thin_blocs(self, votes: Tensor, cosines: Tensor, pull: Tensor) -> Tensor:
        """The votes in each layer, cut where a direction has more pull behind it than is usual.

        This needs no suspicion, so it also reaches attackers who stay just short of one.
        """
        alike = (cosines.clamp(min=0) * (votes > 0)).maximum(torch.eye(len(votes)))
        backing = (alike * pull[:, None]).sum(-1)
        usual = backing.quantile(USUAL_BACKING, dim=1, keepdim=True)
        thinned = votes * (usual / backing).clamp(max=1).square()
        # Lookalikes keep one vote between them, so copies of an honest client cannot silence it.
        lookalikes = (alike.square() * _rivalry(pull)).sum(-1)
        return thinned.maximum(1 / lookalikes).minimum(votes)

    def stride(self, shares: Tensor, evidence: Evidence) -> Tensor:
        """By how much each layer's step is lengthened, so that training cannot be stalled.

        It makes up for updates that cancel more than unrelated ones would.
        """
        unrelated = (shares * evidence.norms).square().sum(1)
        actual = torch.einsum("li,lij,lj->l", shares, evidence.grams, shares).clamp(min=TINY)
        return (unrelated / actual).sqrt().clamp(1, MOST_STRETCH)[:, None]

    def steady(self, step: Tensor) -> Tensor:
        """The step, shortened while each undoes the last, as when attackers overdo honest pulls."""
        if self.last_step is not None and self.last_step.shape == step.shape:
            turn = torch.cosine_similarity(step, self.last_step.to(step), dim=0, eps=TINY).item()
            self.pace = min(1.0, max(LEAST_PACE, self.pace * 2 ** (turn - REBOUND)))
        self.last_step = step
        return self.pace * step


def choose_voters(updates: Updates, group: Tensor) -> Tensor:
    """The row that speaks for each group: its most ordinary in length and in sample count."""
    sizes = torch.stack([updates.norms().clamp(min=TINY), updates.counts]).log()
    oddness = (sizes - sizes.median(1, keepdim=True).values).abs().sum(0)
    members = group == torch.arange(int(group.max()) + 1)[:, None]
    return torch.where(members, oddness, torch.inf).argmin(1)


def explain(group: int, size: Tensor, findings: Findings, limits: Limits) -> str:
    """Why a group is flagged, or "" if it is not."""
    if findings.opposed[group]:
        return f"{MEASURES[SIGNS].words}, so it has no vote"
    if size[group] > 1:
        return f"it is one of {int(size[group])} updates that are the same, which have one vote"
    if findings.suspicion[group] > FLAG and (findings.suspicion > FLAG).sum() > 1:
        strongest = MEASURES[int(findings.excess[:, group].argmax())]
        return f"{strongest.words}, so it shares one vote with any suspects like it"
    if limits.oversized[group]:
        return "its update is many times the usual length, and was shortened"
    return ""


def _rivalry(values: Tensor) -> Tensor:
    """How much of a rival j is to i: less than one if it is weaker, so decoys cost i nothing."""
    return (values[..., None, :] / values[..., None]).clamp(max=1)
