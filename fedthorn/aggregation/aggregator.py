"""The server's half of a round, shared by every engine and strategy: screen, defend, apply."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fedthorn.aggregation.base import Defense, Verdict
from fedthorn.aggregation.kernels.linear import find_blas
from fedthorn.aggregation.optimizers import OPTIMIZERS, ServerOptimizer
from fedthorn.aggregation.screening import NOT_FINITE, screen
from fedthorn.aggregation.updates import Updates
from fedthorn.aggregation.variances import mend_variances
from fedthorn.core.layout import as_dtype, as_real
from fedthorn.core.state import Stateful
from fedthorn.errors import DivergedError, FedthornError, require

PATIENCE = 5
"""Failed rounds in a row after which an experiment ends."""


@dataclass(frozen=True)
class Decision:
    """What became of one client in one round."""

    client: int
    weight: float | None = None
    flagged: bool | None = None
    dropped: bool = False
    reason: str = ""
    score: float | None = None
    """How suspect the rule found it, if it measures that. See `Verdict.scores`."""


@dataclass(frozen=True)
class Outcome:
    """The new global model, or None if it stays as it was, and a decision on each client."""

    model: dict[str, Tensor] | None
    decisions: Sequence[Decision]
    failure: str = ""
    seconds: float = 0.0
    """The time that screening and the defence took."""


class Aggregator(Stateful):
    """Takes a round's updates to the next global model.

    Args:
        defense: the rule, with any stages.
        optimizer: a server optimiser or its name.
        min_replies: the sound replies a round needs. By default two, since nothing can be said
            about a lone update, or one if only one client took part.
        patience: the failed rounds in a row that raise an error.
    """

    remembers = ("failures",)

    def __init__(
        self,
        defense: Defense,
        optimizer: ServerOptimizer | str = "sgd",
        min_replies: int | None = None,
        patience: float = PATIENCE,
    ) -> None:
        require(min_replies is None or min_replies >= 1, "min-replies must be at least 1")
        self.defense = defense
        self.optimizer = OPTIMIZERS.build(optimizer) if isinstance(optimizer, str) else optimizer
        require(
            isinstance(self.optimizer, ServerOptimizer),
            f"the server optimizer must be a ServerOptimizer or a name such as 'fedavgm', "
            f"not {optimizer!r}",
        )
        self.min_replies = min_replies
        self.patience = patience
        self.failures = 0
        find_blas()  # now, and not in the first round

    def parts(self) -> Sequence[Stateful]:
        return (self.defense, self.optimizer)

    def step(self, updates: Updates, dropped: Mapping[int, str] | None = None) -> Outcome:
        """Play one round. `dropped` holds the clients already set aside, each with its reason."""
        require(
            updates.layout.size or not len(updates),
            "the model has no floating-point weights to aggregate",
        )
        started = time.perf_counter()
        dropped = dict(dropped or {})
        needed = self.min_replies or (1 if len(updates) + len(dropped) <= 1 else 2)
        if len(updates):
            self.defense.prepare(updates)
            updates, unsound = screen(updates)
            dropped |= unsound
        decisions = [Decision(client, 0.0, None, True, why) for client, why in dropped.items()]

        if len(updates) < needed:
            cause = f"{len(updates)} sound replies where {needed} are needed"
            if dropped:
                fault, times = Counter(dropped.values()).most_common(1)[0]
                cause += f"; {times} dropped because {fault}"
            return self._fail(cause, decisions + [Decision(c, 0.0) for c in updates.clients])

        verdict = self.defense.judge(updates)
        decisions += _decisions(updates, verdict)
        model = self._apply(updates, verdict)
        if model is None:
            return self._fail(f"the new model was set aside because {NOT_FINITE}", decisions)
        self.failures = 0
        return Outcome(model, decisions, seconds=time.perf_counter() - started)

    def _apply(self, updates: Updates, verdict: Verdict) -> dict[str, Tensor] | None:
        # Optimisers replace their tensors and never write to them, so this is a true snapshot.
        before = self.optimizer.state_dict()
        step = self.optimizer.step(verdict.aggregate)
        model = updates.layout.add(updates.model, step)
        # A finite step can still overflow an array narrower than float32.
        narrow = [
            array for array in model.values() if array.is_floating_point() and array.itemsize < 4
        ]
        if not (step.sum().isfinite() and all(array.isfinite().all() for array in narrow)):
            self.optimizer.load_state_dict(before)
            return None
        model |= mend_variances(updates, model)
        for name, sent in updates.buffers.items():
            model[name] = as_dtype(self.defense.merge_statistic(as_real(sent), verdict), sent.dtype)
        return model

    def _fail(self, cause: str, decisions: Sequence[Decision]) -> Outcome:
        self.failures += 1
        if self.failures >= self.patience:
            error = DivergedError if cause.endswith(NOT_FINITE) else FedthornError
            raise error(f"{self.failures} rounds in a row failed, the last with {cause}")
        return Outcome(None, decisions, cause)


def _decisions(updates: Updates, verdict: Verdict) -> list[Decision]:
    unknown = [None] * len(updates)
    shares = verdict.weights
    weights = shares.tolist() if shares is not None and shares.isfinite().all() else unknown
    flags = verdict.flagged or unknown
    reasons = verdict.reasons or [""] * len(updates)
    scores = unknown
    if verdict.scores is not None:
        scores = [None if math.isnan(score) else score for score in verdict.scores.tolist()]
    return [
        Decision(client, weight, flagged, reason=reason, score=score)
        for client, weight, flagged, reason, score in zip(
            updates.clients, weights, flags, reasons, scores, strict=True
        )
    ]
