"""What a defence is: a map from one round's updates to a verdict."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from types import MappingProxyType
from typing import ClassVar, Self

import torch
from torch import Tensor

from fedthorn.aggregation.updates import Updates
from fedthorn.core.state import Stateful
from fedthorn.errors import require


@dataclass(frozen=True)
class Verdict:
    """The step for the global model and, in the updates' order, what became of each client."""

    aggregate: Tensor
    weights: Tensor | None = None
    """Each client's share of the aggregate. None where it differs between coordinates."""
    reasons: Sequence[str] | None = None
    """Why each client was flagged, or "" if it was not. None for a rule that flags no one."""
    scores: Tensor | None = None
    """How suspect each client is, for a rule that measures it. Thorn flags from 1."""
    flags: Sequence[bool] | None = None
    """Who was flagged, if not all who have a reason: the others' says why they were limited."""

    @classmethod
    def weighted(
        cls,
        updates: Updates,
        weights: Tensor | Sequence[float],
        reasons: Sequence[str] | None = None,
    ) -> Self:
        """The weighted mean of the updates, or no step if every weight is zero."""
        weights = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
        total = weights.sum()
        shares = weights / total if total > 0 else torch.zeros_like(weights)
        return cls(updates.combine(shares), shares, reasons)

    @property
    def flagged(self) -> list[bool] | None:
        flags = self.reasons if self.flags is None else self.flags
        return None if flags is None else [bool(flag) for flag in flags]


def lowest(scores: Tensor, count: int) -> Tensor:
    """A mask of the `count` lowest scores. Of equal scores, the earlier ones come first."""
    mask = torch.zeros_like(scores, dtype=torch.bool)
    return mask.scatter_(-1, scores.argsort(stable=True)[..., :count], True)


def explain(flagged: Tensor, reason: str) -> list[str]:
    """The same reason for every flagged client."""
    return [reason if flag else "" for flag in flagged.tolist()]


def require_shape(value: object, what: str, *shapes: tuple[int, ...]) -> None:
    """Refuse what a user's own code returned, unless it is a tensor of one of these shapes."""
    found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    wanted = " or ".join(map(str, shapes))
    require(found in shapes, f"{what} must be a torch.Tensor of shape {wanted}, not {found}")


class Step(Stateful):
    """A rule or a stage. Neither is ever told who is malicious."""

    reads_gram: ClassVar[bool] = False
    """Whether it takes every layer's Gram matrix, from which screening then gets its norms."""

    def check(self, clients: int) -> None:
        """Refuse, before training starts, settings that rounds of this size cannot meet."""


class Defense(Step, ABC):
    """An aggregation rule."""

    needs_bound: ClassVar[bool] = False
    """Whether, as published, one client's norm or sample count can take the aggregate over."""
    tracks_clients: ClassVar[bool] = False
    """Whether it remembers clients by id, which a stage that merges them would defeat."""

    @abstractmethod
    def aggregate(self, updates: Updates) -> Verdict: ...

    def judge(self, updates: Updates) -> Verdict:
        """`aggregate`, with a verdict of the wrong form refused here, where its cause is known."""
        verdict, method = self.aggregate(updates), f"{type(self).__name__}.aggregate"
        require(
            isinstance(verdict, Verdict),
            f"{method} must return a fedthorn.aggregation.Verdict, not {type(verdict).__name__}",
        )
        require_shape(verdict.aggregate, f"the aggregate of {method}", (updates.layout.size,))
        if verdict.weights is not None:
            require_shape(verdict.weights, f"the weights of {method}", (len(updates),))
            require(
                verdict.weights.is_floating_point(),
                f"the weights of {method} must be shares, not {verdict.weights.dtype}: "
                "for the mean of a mask, return Verdict.weighted(updates, mask)",
            )
        if (reasons := verdict.reasons) is not None:
            require(
                len(reasons) == len(updates) and all(isinstance(each, str) for each in reasons),
                f'the reasons of {method} must be a text for each client: "" if it is not flagged',
            )
        return verdict

    def prepare(self, updates: Updates) -> None:
        """Before screening, take the statistics that will give it the norms at no cost."""
        if self.reads_gram:
            updates.layer_grams()

    def merge_statistic(self, sent: Tensor, verdict: Verdict) -> Tensor:
        """Combine one buffer as the clients sent it: by the median of those not flagged.

        A client can be honest in its weights and lie in its BatchNorm statistics, so the
        verdict's weights are no protection here.
        """
        if not sent.is_floating_point() and sent.dtype != torch.int64:
            # PyTorch has no median for booleans and wide unsigned integers.
            return Defense.merge_statistic(self, sent.long(), verdict).to(sent.dtype)
        trusted = [row for row, flag in enumerate(verdict.flagged or ()) if not flag]
        if 2 * len(trusted) > len(sent):
            sent = sent[trusted]
        return sent.median(dim=0).values


class Stage(Step, ABC):
    """Prepares the updates for a rule, by clipping or mixing them."""

    merges_clients: ClassVar[bool] = False
    """Whether its output's rows no longer stand for single clients."""
    removed: Mapping[int, str] = MappingProxyType({})
    """Why the last `apply` left out each client that it did."""

    @abstractmethod
    def apply(self, updates: Updates) -> Updates: ...

    def output_size(self, clients: int) -> int:
        return clients


class AssumesAttackers(Step):
    """A step that is told how many of a round's clients to expect to be malicious.

    Left unsaid, it expects a quarter and at least one, but no more than it can withstand.
    """

    def __init__(self, assumed_malicious: int | None = None) -> None:
        require(
            isinstance(assumed_malicious, Integral | None),
            f"the assumed attackers are a whole number of clients, not {assumed_malicious!r}",
        )
        require((assumed_malicious or 0) >= 0, "the assumed number of attackers cannot be negative")
        self.assumed_malicious = assumed_malicious

    def tolerated(self, clients: int) -> int:
        """The most attackers the step is defined for among this many clients."""
        return (clients - 1) // 2

    def attackers(self, clients: int, senders: int | None = None) -> int:
        """The number to use in a round, lowered if the round came up short.

        Buckets are fewer than their `senders`, but as many of them can be poisoned.
        """
        quarter = max(1, (senders or clients) // 4)
        assumed = quarter if self.assumed_malicious is None else self.assumed_malicious
        return max(0, min(assumed, self.tolerated(clients)))

    def assume(self, updates: Updates) -> tuple[Updates, int]:
        """The updates to work on, and the number of attackers to assume among them.

        In a round too small for the number asked for, the rule's guarantee is gone (Bulyan on
        six clients is a plain mean), so the updates are clipped to their median norm as well.
        """
        attackers = self.attackers(len(updates), len(updates.senders))
        if attackers < (1 if self.assumed_malicious is None else self.assumed_malicious):
            updates = updates.clipped(updates.norms().median())
        return updates, attackers

    def check(self, clients: int) -> None:
        most = max(0, self.tolerated(clients))
        require(
            (self.assumed_malicious or 0) <= most,
            f"{type(self).__name__} withstands at most {most} attackers among {clients} clients "
            f"a round, not {self.assumed_malicious}: assume fewer, or sample more clients",
        )


class CountingDefense(AssumesAttackers, Defense):
    """A rule that assumes a number of attackers."""
