"""Trains many clients' copies of a small network at once on a CPU, by `torch.vmap`."""

import copy
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from fedthorn.core.layout import Model
from fedthorn.training.batched.dense import OUTPUT_ERRORS
from fedthorn.training.batched.feed import BatchBuffers
from fedthorn.training.batched.operators import for_one
from fedthorn.training.batched.stack_operators import for_stack, seen
from fedthorn.training.job import Job, Trained
from fedthorn.training.optimizers import OptimizerState, descend, excess, may_clip
from fedthorn.training.plain import PlainTrainer
from fedthorn.training.recipe import Recipe

_Views = tuple[dict[str, Tensor], dict[str, OptimizerState]]


class VmapTrainer:
    """Trained weights and buffers gain a first axis for the clients. Frozen weights are shared.

    Args:
        pads: whether a short batch may be filled up with rows that count for nothing. If not,
            only neighbours whose batches are of one size step together.
    """

    def __init__(self, like: PlainTrainer, pads: bool) -> None:
        self.like, self.pads = like, pads
        self.network = copy.deepcopy(like.network).train()
        self.feed = BatchBuffers(like.device)
        self.seats = 0
        self.arrays = arrays = self.network.state_dict(keep_vars=True)
        first_names = {id(array): name for name, array in reversed(arrays.items())}
        self.homes = {name: first_names[id(array)] for name, array in arrays.items()}
        """Tied weights have several names, and are stacked under the first."""
        buffers = [name for name, _ in self.network.named_buffers() if name in arrays]
        self.stacked = [*like.weights, *buffers]
        self.slots = [
            (self.homes[name], *_slot(self.network, name))
            for name in arrays
            if self.homes[name] in self.stacked
        ]

    def train(self, model: Model, jobs: Sequence[Job], rows: Sequence[int], into: Trained) -> None:
        firsts = self.feed.load(jobs)
        seats = sorted(
            zip(map(self._batches, jobs, firsts), jobs, rows, strict=True),
            key=lambda seat: -len(seat[0]),
        )
        self._seat(model, [job for _, job, _ in seats])
        for done in range(len(seats[0][0])):
            start = 0
            waiting = [batches[done] for batches, _, _ in seats if done < len(batches)]
            for _, alike in groupby(waiting, lambda batch: self.pads or batch[1]):
                positions, sizes = zip(*alike, strict=True)
                part = slice(start, start := start + len(sizes))
                self._step(part, torch.tensor(positions), sizes, jobs[0].recipe, done)
        self._store(model, [row for _, _, row in seats], into)

    def _batches(self, job: Job, first: int) -> list[tuple[int, int]]:
        """The position in the feed, and the size, of each batch that the job steps on."""
        width = self.feed.width
        sizes = [min(width, left) for left in range(len(job.y), 0, -width)]
        batches = enumerate(sizes * job.recipe.local_epochs, start=first)
        return [(at, size) for at, size in batches if not self.like.skips(size, job.recipe)]

    def _seat(self, model: Model, jobs: Sequence[Job]) -> None:
        count = len(jobs)
        if count > self.seats:  # Kept between rounds, since the system clears each new page.
            self.seats = count
            self.stacks = {name: _empty_stack(model[name], count) for name in self.stacked}
            self.states = {n: OptimizerState.like(self.stacks[n]) for n in self.like.weights}
            self._views: dict[tuple[int, int], _Views] = {}
        for name, home in self.homes.items():
            target = self.stacks[home][:count] if home in self.stacks else self.arrays[name]
            target.detach().copy_(model[name])
        for state in self.states.values():
            torch._foreach_zero_(state.rows(slice(count)).used_by(jobs[0].recipe))
        self.generators = [torch.Generator().manual_seed(job.seed) for job in jobs]
        self.frozen = {}
        if any(job.frozen is not None for job in jobs):
            nothing = torch.zeros(self.like.layout.size, dtype=torch.bool)
            masks = [nothing if job.frozen is None else job.frozen for job in jobs]
            self.frozen = self.like.layout.split(torch.stack(masks))

    def _step(
        self, part: slice, positions: Tensor, sizes: Sequence[int], recipe: Recipe, done: int
    ) -> None:
        x, labels = (each[:, : max(sizes)] for each in self.feed.next(positions))
        arrays, own_states = self._seats(part)
        leaves = [arrays[name] for name in own_states]
        outputs = self._forward(arrays, x, self.generators[part], sizes).reshape(*x.shape[:2], -1)
        error = OUTPUT_ERRORS[recipe.loss](outputs.detach().clone(), labels)
        # A scalar, since handing autograd the error itself would import SymPy.
        found = torch.autograd.grad((outputs * error).sum(), leaves, allow_unused=True)

        weights, gradients, states = [], [], []
        for name, weight, gradient in zip(self.states, leaves, found, strict=True):
            if gradient is not None:
                gradient = _laid_out_like(weight, gradient)  # as the fused optimisers assume
                if self.frozen:
                    gradient.masked_fill_(self.frozen[name][part], 0)
                weights.append(weight)
                gradients.append(gradient)
                states.append(own_states[name])
        if recipe.local_optimizer == "adam":
            for state in states:
                state.steps.fill_(done)
        if recipe.max_grad_norm:
            _clip(gradients, recipe)
        descend(weights, gradients, states, recipe, torch.tensor(recipe.learning_rate))

    def _forward(
        self,
        arrays: dict[str, Tensor],
        x: Tensor,
        generators: Sequence[torch.Generator],
        sizes: Sequence[int],
    ) -> Tensor:
        def one_client(x: Tensor) -> Tensor:
            alone = len(sizes) == 1
            own = {name: each[0] if alone else seen(each) for name, each in arrays.items()}
            # What `functional_call` does, without its checks and without putting anything back.
            for home, holder, key in self.slots:
                holder[key] = own[home]
            with for_one(*generators) if alone else for_stack(generators, sizes):
                return self.network(x)

        if len(x) == 1:
            return one_client(x[0])
        # Dropout draws each client's mask itself, and `train_apart` notices any other draw.
        return torch.vmap(one_client, randomness="same")(x)

    def _seats(self, part: slice) -> _Views:
        """These clients' arrays and optimiser states."""
        if (key := (part.start, part.stop)) not in self._views:
            arrays = {
                name: stack[part].requires_grad_(name in self.states)
                for name, stack in self.stacks.items()
            }
            states = {name: state.rows(part) for name, state in self.states.items()}
            self._views[key] = arrays, states
        return self._views[key]

    def _store(self, model: Model, rows: list[int], into: Trained) -> None:
        for name, updates in self.like.layout.split(into.values).items():
            stack = self.stacks.get(self.homes[name])
            for seat, row in enumerate(rows):
                trained = model[name] if stack is None else stack[seat]
                torch.sub(trained, model[name], out=updates[row])
        for name, stack in into.buffers.items():
            home = self.homes[name]
            stack[rows] = self.stacks[home][: len(rows)] if home in self.stacks else model[name]


def _slot(network: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """Where the network looks for one of its weights or buffers."""
    path, _, key = name.rpartition(".")
    module = network.get_submodule(path)
    return module._parameters if key in module._parameters else module._buffers, key


def _empty_stack(array: Tensor, count: int) -> Tensor:
    """A convolution's weights are channels last, as their gradients will be."""
    if array.ndim == 4:
        return array.new_empty(count, *array.movedim(1, -1).shape).movedim(-1, 2)
    return array.new_empty(count, *array.shape)


def _laid_out_like(like: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, copied if its values lie in another order in memory than those of `like`."""
    axes = zip(like.shape, like.stride(), tensor.stride(), strict=True)
    if all(length == 1 or ours == theirs for length, ours, theirs in axes):
        return tensor
    return torch.empty_like(like).copy_(tensor)


def _clip(gradients: list[Tensor], recipe: Recipe) -> None:
    """Each client's gradient, by its own norm."""
    norms = [
        torch.linalg.vector_norm(g, dim=(*range(1, g.ndim),)) if g.ndim > 1 else g
        for g in gradients
    ]
    totals = torch.linalg.vector_norm(torch.stack(norms), dim=0)
    if may_clip(totals, recipe):
        divisors = excess(totals, recipe)
        for gradient in gradients:
            gradient /= divisors.view(-1, *[1] * (gradient.ndim - 1))
