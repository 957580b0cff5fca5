"""FLDetector (Zhang, Cao, Jia and Gong, KDD 2022): honest updates are predictable."""

import math
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.aggregation.base import Verdict
from fedthorn.aggregation.kernels import order_statistics
from fedthorn.aggregation.kernels.linear import squared_norms
from fedthorn.aggregation.rules.detectors.history import HistoryDefense, gram_of, stack
from fedthorn.aggregation.updates import Updates
from fedthorn.errors import require

REFERENCE_SAMPLES = 10
REASON = "its updates stray from what its earlier ones predict"


class FLDetector(HistoryDefense):
    """The median of the clients whose updates follow from their earlier ones.

    A client last seen in round t′ should now send u_i(t′) + H·(w_t − w_t′), where H is the L-BFGS
    estimate of how updates change with the model. Its score is its mean error lately. If the gap
    statistic finds the scores clustered, the higher of two clusters sits the round out.

    The paper fits H to differences of consecutive aggregates. With sampled clients those mostly
    show who was drawn, so here both aggregates are of the same clients: now, and when last seen.

    It keeps each client's last update and the model it came from: up to two vectors a client.

    Args:
        window: the rounds behind H, and the errors behind a score. Scoring starts once H has them.
    """

    remembers = ("moves", "changes", "last_sent", "last_seen", "models", "errors")

    def __init__(self, window: int = 10, max_history_gib: float | None = None) -> None:
        super().__init__(max_history_gib)
        require(window >= 1, f"FLDetector's window must be at least 1, not {window}")
        self.window = window
        self.moves: list[Tensor] = []  # S: how the model moved while clients were away
        self.changes: list[Tensor] = []  # Y: how their median update changed meanwhile
        self.last_sent: dict[int, Tensor] = {}
        self.last_seen: dict[int, int] = {}  # a key of `models`
        self.models: dict[int, Tensor] = {}
        self.errors: dict[int, list[float]] = {}

    def aggregate(self, updates: Updates) -> Verdict:
        seen = len(self.last_sent.keys() | updates.clients)
        self.reserve(seen + len(self.models) + 2 * self.window + 2, seen, updates)
        suspects = self._suspects(updates) if len(self.moves) == self.window else set()
        kept = [row for row in range(len(updates)) if row not in suspects]
        aggregate = order_statistics.median(updates, kept)
        self._add_secant(updates, [row for row in kept if updates.clients[row] in self.last_sent])
        self._remember(updates)
        reasons = [REASON if row in suspects else "" for row in range(len(updates))]
        return Verdict(aggregate, None, reasons)

    def _suspects(self, updates: Updates) -> set[int]:
        rows = [row for row, client in enumerate(updates.clients) if client in self.last_sent]
        if not rows:
            return set()
        errors = self._prediction_errors(updates, rows)
        if not (errors.isfinite().all() and errors.any()):
            return set()
        scores = []
        # Scaled to a mean of 1, so that rounds with different numbers of scored clients compare.
        for row, error in zip(rows, (errors / errors.mean()).tolist(), strict=True):
            client = updates.clients[row]
            self.errors[client] = [*self.errors.get(client, []), error][-self.window :]
            scores.append(fmean(self.errors[client]))
        higher = higher_cluster(np.array(scores), self.rng)
        suspects = {row for row, high in zip(rows, higher, strict=True) if high}
        # Otherwise a few very predictable attackers could have the median to themselves.
        return suspects if 2 * len(suspects) < len(updates) else set()

    def _prediction_errors(self, updates: Updates, rows: list[int]) -> Tensor:
        clients = [updates.clients[row] for row in rows]
        basis = [*self.moves, *self.changes]

        def moved(span: slice) -> Tensor:
            then = stack([self.models[self.last_seen[client]] for client in clients], span)
            return updates.global_weights[span] - then

        gram = gram_of(basis, updates)
        along = updates.total(lambda span: moved(span) @ stack(basis, span).T).cpu()
        if not (gram.isfinite().all() and along.isfinite().all()):
            return torch.zeros(len(rows))
        gamma, mix = hessian_products(gram, along)
        mix, index = mix.to(basis[0]), torch.tensor(rows, device=updates.device)

        def squared_errors(span: slice) -> Tensor:
            predicted = stack([self.last_sent[client] for client in clients], span)
            predicted.add_(moved(span), alpha=gamma).addmm_(mix, stack(basis, span))
            return squared_norms(predicted.sub_(updates.columns(span)[index]))

        return updates.total(squared_errors).sqrt().cpu()

    def _add_secant(self, updates: Updates, rows: list[int]) -> None:
        """A column of S and of Y, from the clients in `rows`, all of which were seen before."""
        if not rows:
            return
        clients = [updates.clients[row] for row in rows]
        sent = [self.last_sent[client] for client in clients]
        models = [self.models[self.last_seen[client]] for client in clients]
        change = order_statistics.median(updates, rows)
        move = torch.empty_like(change)
        for span in updates.spans():
            change[span] -= order_statistics.median(Updates(stack(sent, span)))
            move[span] = (updates.global_weights[span] - stack(models, span)).mean(0)
        self.moves = [*self.moves, move][-self.window :]
        self.changes = [*self.changes, change][-self.window :]

    def _remember(self, updates: Updates) -> None:
        now = max(self.models, default=0) + 1
        self.models[now] = updates.global_weights
        for row, client in enumerate(updates.clients):
            self.last_sent[client], self.last_seen[client] = updates.row(row).clone(), now
        self.models = {key: self.models[key] for key in set(self.last_seen.values())}


def hessian_products(gram: Tensor, along: Tensor) -> tuple[float, Tensor]:
    """γ and the matrix M for which H·v_k = γ·v_k + M[k]·[S; Y], by L-BFGS in compact form.

    `gram` holds the inner products among the rows of [S; Y], and `along[k]` theirs with v_k.
    """
    window = len(gram) // 2
    ss, sy = gram[:window, :window], gram[:window, window:]
    gamma = (sy[-1, -1] / ss[-1, -1]).item() if ss[-1, -1] > 0 else 0.0
    lower = sy.tril(-1)
    middle = torch.cat(
        [torch.cat([gamma * ss, lower], 1), torch.cat([lower.T, -sy.diag().diag()], 1)]
    )
    scales = gram.new_tensor([gamma] * window + [1.0] * window)
    return gamma, -(along * scales) @ torch.linalg.pinv(middle, hermitian=True) * scales


def higher_cluster(scores: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.bool_]:
    """The higher of two clusters, or no one if the gap statistic prefers a single cluster."""
    if len(scores) < 3 or np.ptp(scores) == 0:
        return np.zeros(len(scores), dtype=bool)
    scaled = (scores - scores.min()) / np.ptp(scores)
    samples = np.sort([scaled, *rng.uniform(size=(REFERENCE_SAMPLES, len(scores)))])
    as_one = samples.var(axis=1) * len(scores)
    # Two-means is exact in one dimension: cut where the variance between the parts is largest.
    sizes = np.arange(1, len(scores))
    below = (samples - samples.mean(axis=1, keepdims=True)).cumsum(axis=1)[:, :-1]
    between = below**2 * len(scores) / (sizes * sizes[::-1])
    as_two = np.maximum(as_one - between.max(axis=1), np.finfo(float).tiny)

    one, two = np.log(as_one), np.log(as_two)
    margin = math.sqrt(1 + 1 / REFERENCE_SAMPLES) * two[1:].std()
    clustered = one[1:].mean() - one[0] < two[1:].mean() - two[0] - margin
    return clustered & (scaled > samples[0, between[0].argmax()])
