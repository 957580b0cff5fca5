"""Shares a round's jobs out among CPU threads, each of which has a trainer to itself."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Protocol

import torch

from fedthorn.core.layout import Model
from fedthorn.training.job import Job, Trained

MOST_THREADS = 4
"""More would queue for the interpreter, so further cores go to each thread's kernels."""
MOST_BYTES = 2**31
"""For all threads together. Steps that large keep every core busy by themselves."""


class BatchTrainer(Protocol):
    def train(self, model: Model, jobs: Sequence[Job], rows: Sequence[int], into: Trained) -> None:
        """Write the results of `jobs`, which differ only in epochs, to those `rows` of `into`.

        The longest job comes first.
        """


class ThreadedTrainer:
    """Whole jobs keep cores busier than small kernels split among them do.

    Args:
        make: builds one thread's trainer.
        size: the jobs that a trainer takes at a time.
        memory: the bytes that each trainer needs, if they could be many.
        cores_each: the cores that one trainer's kernels keep busy by themselves.
        splits_kernels: whether kernels take the spare cores. If not, the results are the same
            bit for bit on any number of cores.
    """

    def __init__(
        self,
        make: Callable[[], BatchTrainer],
        size: int,
        memory: int = 1,
        cores_each: int = 1,
        splits_kernels: bool = True,
    ) -> None:
        self.make, self.size, self.splits_kernels = make, size, splits_kernels
        self.most, self.cores_each = min(MOST_THREADS, MOST_BYTES // memory), cores_each
        self._idle: SimpleQueue[BatchTrainer] = SimpleQueue()

    def train(self, model: Model, jobs: Sequence[Job], rows: Sequence[int], into: Trained) -> None:
        def work(part: slice) -> None:
            trainer = self._idle.get()
            try:
                trainer.train(model, jobs[part], rows[part], into)
            finally:
                self._idle.put(trainer)

        cores = torch.get_num_threads()
        most = max(1, min(self.most, cores // self.cores_each))
        # Jobs that fit one trainer are left together, since their time is mostly Python's.
        shares = most if self.splits_kernels and len(jobs) > self.size else 1
        parts = divide([job.steps for job in jobs], self.size, shares)
        useful = len(parts)
        if self.splits_kernels:
            # A part that outlasts all the others is better off with every core in its kernels.
            loads = [sum(job.steps for job in jobs[part]) for part in parts]
            useful = round(sum(loads) / max(1, *loads))
        threads = max(1, min(most, useful))
        each = cores // threads if self.splits_kernels else 1
        while self._idle.qsize() < threads:
            self._idle.put(self.make())
        if each == cores:
            for part in parts:
                work(part)
            return
        try:
            with ThreadPoolExecutor(threads, "train", torch.set_num_threads, (each,)) as pool:
                list(pool.map(work, parts))
        finally:
            torch.set_num_threads(cores)  # Threads started later take the last number set.


def divide(loads: Sequence[int], size: int, shares: int) -> list[slice]:
    """Runs of at most `size` neighbours. Only a lone one may hold over Σ loads / `shares`."""
    parts, first, total = [], 0, sum(loads)
    for last in range(1, len(loads) + 1):
        full = last - first == size or shares * sum(loads[first : last + 1]) > total
        if full or last == len(loads):
            parts.append(slice(first, last))
            first = last
    return parts
