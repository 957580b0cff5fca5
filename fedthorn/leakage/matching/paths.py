"""The weights that a client's steps met, estimated by replaying its training on a guess."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedthorn.leakage.dense import DenseStack
from fedthorn.leakage.problem import Problem
from fedthorn.training.functional.model import Weights
from fedthorn.training.functional.simulation import LocalStep, observe

#: Steps are merged into at most this many stretches of time, times this many groups of batches.
PASSES, SEGMENTS = 2, 16
#: Iterations between replays: one for each step of training, within these bounds.
REPLAY_EVERY = (50, 200)


class FrozenPath:
    """Holds the weights along the client's path still between replays.

    Nearby steps are merged into spans. All spans' gradients can then be computed at once, each at
    its own weights, and nothing is differentiated through earlier steps.
    """

    def __init__(self, problem: Problem, stack: DenseStack) -> None:
        self.problem, self.stack = problem, stack
        spans, shares = _merge_steps(problem)
        #: The span of each step.
        self.spans = torch.tensor(spans)
        members = [share.nonzero()[:, 0] for share in shares]
        kept = [share[member] for share, member in zip(shares, members, strict=True)]
        self.index = pad_sequence(members, batch_first=True).to(problem.space.device)
        #: The weight of each of a span's rows in the update's mean gradient.
        self.shares = pad_sequence(kept, batch_first=True)[..., None].to(problem.network.targets)
        self.weights: Weights = []
        self.uses = 0
        self.interval = min(max(len(spans), REPLAY_EVERY[0]), REPLAY_EVERY[1])

    def factors(
        self, rows: Tensor, targets: Tensor, sharpness: list[float]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return ``DenseStack.factors`` for every span."""
        if self.uses % self.interval == 0:
            self._replay(rows.detach(), targets.detach())
        self.uses += 1
        rows, targets = (
            values.index_select(0, self.index.flatten()).unflatten(0, self.index.shape)
            for values in (rows, targets)
        )
        return self.stack.factors(self.weights, rows, targets, self.shares, sharpness)

    def _replay(self, rows: Tensor, targets: Tensor) -> None:
        problem, start = self.problem, self.problem.network.weights
        self.weights = [part.new_zeros(len(self.index), *part.shape) for part in start]
        spans, visits = iter(self.spans.tolist()), self.spans.bincount()

        def gradient(weights: Weights, step: LocalStep) -> Weights:
            span = next(spans)
            for mean, weight in zip(self.weights, weights, strict=True):
                mean[span].add_(weight, alpha=1 / int(visits[span]))
            return self.stack.gradient(weights, rows[step.rows], targets[step.rows])

        training = problem.training
        update = observe(start, problem.clients, gradient, training)
        if training.sends == "weights" and not training.lossy:
            # The path's true end is known, so bend the replayed one to reach it.
            runs = [problem.steps] if training.topology == "ring" else problem.clients
            done = torch.cat([torch.arange(len(run)) / len(run) for run in runs])
            progress = (self.spans.bincount(done) / visits).to(rows)
            for mean, seen, ours in zip(self.weights, problem.update, update, strict=True):
                mean += torch.tensordot(progress, seen - ours, dims=0)


def _merge_steps(problem: Problem) -> tuple[list[int], list[Tensor]]:
    """Return each step's span, and for each span the weight of every row in its gradient."""
    training, clients = problem.training, problem.clients
    # A first shuffle only renames the rows. After a second, a row could be in any step; but Adam
    # feels the differences between batches, so for it any one order is nearer than their mean.
    anywhere = training.shuffle and training.local_epochs > 1 and problem.linear
    batches = len(problem.steps) // training.local_epochs
    weights = iter((problem.coefficients[1] / problem.coefficients[1].sum()).tolist())
    shares: dict[tuple[int, int], Tensor] = defaultdict(lambda: torch.zeros(problem.rows))
    keys, earlier = [], 0
    for number, steps in enumerate(clients):
        per_epoch = len(steps) // training.local_epochs
        own = torch.cat([step.rows for step in steps[:per_epoch]])
        for time, step in enumerate(steps):
            if anywhere:
                key = time * 2 * PASSES // len(steps), number * SEGMENTS // len(clients)
            else:
                place = earlier + time % per_epoch
                key = step.epoch * PASSES // training.local_epochs, place * SEGMENTS // batches
            rows = own if anywhere else step.rows
            shares[key][rows] += next(weights) / len(rows)
            keys.append(key)
        earlier += per_epoch
    return [list(shares).index(key) for key in keys], list(shares.values())
