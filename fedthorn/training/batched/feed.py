"""Many jobs' examples and batches in fixed buffers, from which a step fetches its own batch."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fedthorn.training.job import PADDING, Job

HEADROOM = 2
"""Buffers are made this much larger than needed, so that later rounds seldom outgrow them."""


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """`values` on the device, without waiting for the work that is queued there."""
    return torch.as_tensor(values).to(device, non_blocking=True)


class BatchBuffers:
    """A captured graph reads fixed addresses. `version` changes whenever a buffer moves."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.version = 0
        self.width = 0
        self._x = self._rows = self._labels = torch.empty(0, device=device)

    def load(self, jobs: Sequence[Job]) -> list[int]:
        """Take jobs of one batch size, and return the position of each one's first batch."""
        sizes = [len(job.y) for job in jobs]
        # Rounded up so that full-batch training does not meet a new shape in every round.
        self.width = min(jobs[0].recipe.batch_size, 2 ** (max(sizes) - 1).bit_length())
        steps = [job.steps for job in jobs]
        table = np.concatenate([job.schedule(self.width) for job in jobs])
        first_rows = np.repeat(np.cumsum(sizes) - sizes, steps)[:, None]
        # Padding repeats one of the job's own rows, under a label that counts for nothing.
        rows = upload(table.clip(min=0) + first_rows, self.device).flatten()
        padding = upload(table == PADDING, self.device).flatten()
        labels = torch.cat([job.y.reshape(len(job.y), -1) for job in jobs])[rows]
        labels.masked_fill_(padding[:, None], torch.nan if labels.is_floating_point() else PADDING)

        self._x = self._filled(self._x, [job.x for job in jobs])
        self._rows = self._filled(self._rows, [rows.view(-1, self.width)])
        self._labels = self._filled(self._labels, [labels.unflatten(0, (-1, self.width))])
        return (np.cumsum(steps) - steps).tolist()

    def next(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs and labels of the batch at each of `positions`, which then move on by one.

        Labels have a last axis, whose length is 1 unless a row has several targets.
        """
        rows = self._rows.index_select(0, positions)
        labels = self._labels.index_select(0, positions)
        positions += 1
        return self._x.index_select(0, rows.flatten()).unflatten(0, rows.shape), labels

    def _filled(self, buffer: Tensor, parts: list[Tensor]) -> Tensor:
        length, like = sum(map(len, parts)), parts[0]
        if length > len(buffer) or (buffer.shape[1:], buffer.dtype) != (like.shape[1:], like.dtype):
            buffer = like.new_empty(HEADROOM * length, *like.shape[1:])
            self.version += 1
        torch.cat(parts, out=buffer[:length])
        return buffer
