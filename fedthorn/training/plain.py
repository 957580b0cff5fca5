"""Trains any network, one step of one client at a time."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor, nn

from fedthorn.core.layout import Layout, Model
from fedthorn.core.seeds import torch_seeded
from fedthorn.training.job import PADDING, Job, Trained
from fedthorn.training.optimizers import OptimizerState, descend, excess
from fedthorn.training.recipe import Recipe


def mean_loss(outputs: Tensor, y: Tensor, recipe: Recipe) -> Tensor:
    """Cross-entropy against class numbers, or the squared error of each output."""
    if recipe.loss == "mse":
        return nn.functional.mse_loss(outputs, y.reshape(outputs.shape).float())
    return nn.functional.cross_entropy(outputs, y, ignore_index=PADDING)


class PlainTrainer:
    """One network that does one job after another. No tensor of its state is ever replaced."""

    def __init__(self, network: nn.Module, device: torch.device, precision: str) -> None:
        self.network = network
        self.device = device
        self.precision = precision
        self.layout = Layout.of(network.state_dict())
        self.weights = {name: w for name, w in network.named_parameters() if w.requires_grad}
        self.states = {name: OptimizerState.like(w) for name, w in self.weights.items()}
        self.rate = torch.zeros((), device=device)
        self.frozen = torch.zeros(self.layout.size, dtype=torch.bool, device=device)
        self._normalises = any(
            isinstance(module, nn.modules.batchnorm._BatchNorm) for module in network.modules()
        )

    def load(self, model: Model) -> None:
        self.network.load_state_dict(model)

    def begin(self, job: Job) -> None:
        used = [part for state in self.states.values() for part in state.used_by(job.recipe)]
        torch._foreach_zero_(used)
        self.rate.fill_(job.recipe.learning_rate)
        if job.frozen is not None:
            self.frozen.copy_(job.frozen)

    def skips(self, rows: int, recipe: Recipe) -> bool:
        """One row left over at the end of an epoch has no batch statistics."""
        return self._normalises and rows == 1 < recipe.batch_size

    def step(self, x: Tensor, y: Tensor, recipe: Recipe, freezing: bool) -> None:
        if self.skips(len(y), recipe):
            return
        for weight in self.weights.values():
            weight.grad = None
        reduced = self.precision == "bfloat16"
        with torch.autocast(self.device.type, torch.bfloat16, reduced, cache_enabled=False):
            loss = mean_loss(self._forward(x), y, recipe)
        with _summing_in_order() if x.is_cuda else nullcontext():
            loss.backward()

        named = {name: w.grad for name, w in self.weights.items() if w.grad is not None}
        if freezing:
            frozen = self.layout.split(self.frozen)
            for name, gradient in named.items():
                gradient.masked_fill_(frozen[name], 0)
        gradients = list(named.values())
        divisor = None
        if recipe.max_grad_norm:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            divisor = excess(norm.float(), recipe)
        weights: list[Tensor] = [self.weights[name] for name in named]
        states = [self.states[name] for name in named]
        descend(weights, gradients, states, recipe, self.rate, divisor)

    def train(self, model: Model, jobs: Sequence[Job], rows: Sequence[int], into: Trained) -> None:
        """Write the results of `jobs` to those `rows` of `into`."""
        self.network.train()
        for job, row in zip(jobs, rows, strict=True):
            self.load(model)
            self.begin(job)
            with self._seeded(job.seed):
                for batch in job.batches():
                    batch = batch.to(self.device)
                    x, y = job.x.index_select(0, batch), job.y.index_select(0, batch)
                    self.step(x, y, job.recipe, job.frozen is not None)
            self.store(model, into, row)

    def store(self, model: Model, into: Trained, row: int) -> None:
        """Write the change since `model` into one row of `into`."""
        trained = self.network.state_dict()
        self.layout.subtract(trained, model, out=into.values[row])
        for name, stack in into.buffers.items():
            stack[row] = trained[name]

    def _forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def _seeded(self, seed: int) -> AbstractContextManager[None]:
        return torch_seeded(seed, self.device)


@contextmanager
def _summing_in_order() -> Iterator[None]:
    """On a GPU some gradients, such as an embedding's, are otherwise summed as threads finish."""
    memory: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), memory.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(mode or "warn")
    memory.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        memory.fill_uninitialized_memory = fills
