"""Chooses how a CPU trains any network's clients: in stacks, as replicas, or one at a time.

The choice rests on the network as it was built and on the jobs' sizes. It never rests on a timing,
on the clients' data or on earlier rounds, so a resumed run makes the same choices.
"""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial

import torch

from fedthorn.core.layout import Model
from fedthorn.training.batched.operators import thin
from fedthorn.training.batched.replica import Replica
from fedthorn.training.batched.stacked import StackedTrainer, stack_size
from fedthorn.training.batched.threads import BatchTrainer, ThreadedTrainer
from fedthorn.training.batched.trial import SharedGeneratorError, Trial, Way, train_apart
from fedthorn.training.batched.vectorised import VmapTrainer
from fedthorn.training.job import Job, Trained
from fedthorn.training.plain import PlainTrainer

STACK_BYTES, ACTIVATION_BYTES = 2**24, 2**23
"""What a stack may hold in all, and of it in activations, so as to stay in the cache."""
ACTIVATION_BYTES_PER_CORE = 2**26
"""Kernels this large lose less by sharing cores than threads do by waiting for the longest job."""
FEWEST_STACKED, MOST_STACKED = 3, 32
"""A stack saves time in Python, but fewer clients would not pay for `vmap`'s own."""
KEPT_TRAINERS = 4
COPIES = 3
"""A trained weight, its gradient and its moment."""
MOST_COPIED_WEIGHTS = 2**25
"""Copies of a larger network would cost much memory and save little time."""


def for_cpu(plain: PlainTrainer, dense: bool) -> BatchTrainer | None:
    """How to train this network's clients, or None if always one at a time."""
    layout, device = plain.layout, plain.device
    _keep_freed_memory()
    if not dense:
        return CpuTrainer(plain) if layout.size <= MOST_COPIED_WEIGHTS else None
    make, size = partial(StackedTrainer, layout, device), stack_size(layout, device)
    # Layers too wide for a stack keep the cores busy by themselves.
    return ThreadedTrainer(make, size, splits_kernels=False) if size >= FEWEST_STACKED else make()


def _keep_freed_memory() -> None:
    """Stop glibc returning each step's activations to the system, which clears them for the next.

    It keeps twice the largest block that has been freed, if that was under 32 MiB: see mallopt(3).
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8)


class CpuTrainer:
    """A way is used only once it has passed its `Trial`."""

    def __init__(self, plain: PlainTrainer) -> None:
        self.plain = plain
        self._built = copy.deepcopy(plain.network.state_dict())
        self._threaded = lru_cache(KEPT_TRAINERS)(ThreadedTrainer)

    def train(self, model: Model, jobs: Sequence[Job], rows: Sequence[int], into: Trained) -> None:
        if chosen := self.choose(jobs):
            with suppress(SharedGeneratorError):
                return train_apart(chosen, model, jobs, rows, into)
        return self.plain.train(model, jobs, rows, into)

    def choose(self, jobs: Sequence[Job]) -> ThreadedTrainer | None:
        """The way to train these jobs, or None for one at a time."""
        if len(jobs) == 1:
            return None
        if not hasattr(self, "_trial"):
            self._trial = Trial(self.plain, self._built, jobs[0])
        if not self._replicas:
            return None
        width = min(jobs[0].recipe.batch_size, max(len(job.y) for job in jobs))
        weights = sum(weight.nbytes for weight in self.plain.weights.values())
        activations = max(1, width * self._trial.row_bytes)
        step = COPIES * weights + activations
        size = min(STACK_BYTES // step, ACTIVATION_BYTES // activations, MOST_STACKED)
        steps = [job.steps for job in jobs]
        network = sum(array.nbytes for array in self._built.values())
        if min(size, sum(steps) / max(1, *steps)) >= FEWEST_STACKED and self._stacks:
            return self._threaded(self._stacks, size, network + STACK_BYTES)
        cores = math.ceil(activations / ACTIVATION_BYTES_PER_CORE)
        return self._threaded(self._replicas, 1, network + step, cores)

    @cached_property
    def _replicas(self) -> Way | None:
        ways = [partial(Replica, self.plain, channels_last=False)]
        if any(map(thin, self.plain.network.parameters())):
            ways.insert(0, partial(Replica, self.plain, channels_last=True))
        return next(filter(self._trial.passes, ways), None)

    @cached_property
    def _stacks(self) -> Way | None:
        if self.plain.precision != "float32":
            return None
        ways = [partial(VmapTrainer, self.plain, pads=False)]
        if self._trial.ignores_padding():
            ways.insert(0, partial(VmapTrainer, self.plain, pads=True))
        return next(filter(self._trial.passes, ways), None)
