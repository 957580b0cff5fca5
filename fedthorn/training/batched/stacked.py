"""Trains many clients' copies of a dense ReLU network at once, as batched matrix products."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from fedthorn.core.layout import Layout, Model
from fedthorn.training.batched.dense import backpropagate
from fedthorn.training.batched.feed import BatchBuffers, upload
from fedthorn.training.batched.graphs import GraphStream, Stream
from fedthorn.training.job import Job, Trained
from fedthorn.training.optimizers import OptimizerState, descend, excess, may_clip
from fedthorn.training.recipe import Recipe

MOST_WEIGHTS_ON_CPU = 1_000_000
"""With their gradients and moments these take 12 to 16 MB, and so stay in the cache."""
MOST_WEIGHTS_ON_GPU = 64_000_000
MOST_CLIENTS = 64
ALIGNMENT = 16
"""Rows start on a cache line, which the fastest kernels need."""


def stack_size(layout: Layout, device: torch.device) -> int:
    most_weights = MOST_WEIGHTS_ON_GPU if device.type == "cuda" else MOST_WEIGHTS_ON_CPU
    return max(1, min(MOST_CLIENTS, most_weights // layout.size))


class StackedTrainer:
    """Each client has one row of flat weights, gradients and moments.

    Clients sit longest job first, so those still training always fill the first rows.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.on_gpu = device.type == "cuda"
        self.stream = GraphStream(device) if self.on_gpu else Stream(device)
        self.feed = BatchBuffers(device)
        self.size = stack_size(layout, device)
        shape = (self.size, math.ceil(layout.size / ALIGNMENT) * ALIGNMENT)
        self.weights, self.gradients = torch.zeros(2, *shape, device=device)
        self.state = OptimizerState.like(self.weights)
        self.frozen = torch.zeros(shape, dtype=torch.bool, device=device)
        self.positions = torch.zeros(self.size, dtype=torch.long, device=device)
        self.rate = torch.zeros((), device=device)
        self._layers: dict[int, tuple[list[Tensor], list[Tensor]]] = {}

    def train(self, model: Model, jobs: Sequence[Job], rows: Sequence[int], into: Trained) -> None:
        """Write the updates of `jobs`, which differ only in epochs, to those `rows` of `into`."""
        start = self.layout.flatten(model).to(self.weights.device)
        for first in range(0, len(jobs), self.size):
            part = slice(first, first + self.size)
            index = upload(rows[part], start.device)
            into.values.index_copy_(0, index, self._train_together(start, jobs[part]))

    def _train_together(self, start: Tensor, jobs: Sequence[Job]) -> Tensor:
        recipe, weights = jobs[0].recipe, self.weights[: len(jobs), : len(start)]
        self.positions[: len(jobs)] = upload(self.feed.load(jobs), start.device)
        self.rate.fill_(recipe.learning_rate)
        weights.copy_(start)
        torch._foreach_zero_(self.state.rows(slice(len(jobs))).used_by(recipe))
        freezing = any(job.frozen is not None for job in jobs)
        if freezing:
            for mask, job in zip(self.frozen, jobs, strict=False):
                mask[: len(start)] = False if job.frozen is None else job.frozen

        self.stream.fork(self.feed.version)
        try:
            # Without autograd's bookkeeping, a small network's step is a tenth shorter.
            with self.stream.current(), nullcontext() if self.on_gpu else torch.inference_mode():
                self._run_steps(jobs, freezing)
        finally:
            self.stream.join()
        return weights.sub_(start)

    def _run_steps(self, jobs: Sequence[Job], freezing: bool) -> None:
        recipe, done = jobs[0].recipe, 0
        for count in range(len(jobs), 0, -1):
            step = partial(self._step, count, recipe, freezing)
            for _ in range(done, jobs[count - 1].steps):
                self.stream.run((count, recipe.step_rule, freezing), step)
            done = jobs[count - 1].steps

    def _step(self, count: int, recipe: Recipe, freezing: bool) -> None:
        weights, gradients = self.weights[:count], self.gradients[:count]
        if count not in self._layers:
            split = self.layout.split
            self._layers[count] = [*split(weights).values()], [*split(gradients).values()]
        x, labels = self.feed.next(self.positions[:count])
        backpropagate(x.flatten(2), labels, *self._layers[count], recipe.loss)
        if freezing:
            gradients.masked_fill_(self.frozen[:count], 0)
        if recipe.max_grad_norm:
            norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
            # Clipping is rare, but a graph cannot branch.
            if self.on_gpu or may_clip(norms, recipe):
                gradients /= excess(norms, recipe)
        descend([weights], [gradients], [self.state.rows(slice(count))], recipe, self.rate)
