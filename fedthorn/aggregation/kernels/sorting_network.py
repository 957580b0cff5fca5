"""Sorting every column of a few long rows at once, by Batcher's odd-even merge network.

Each comparison is a minimum and a maximum of two whole rows. For up to a few dozen rows this
beats sorting column by column, which pays for a call and a transposition per column.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

WIDTH = 2**15  # columns at a time
PADDING = 16  # one cache line, so that rows do not all fall in the same cache sets


class SortingNetwork:
    """Sorts up to `WIDTH` columns, but leaves ranks of the same one of `kinds` in any order."""

    def __init__(self, kinds: Sequence[Hashable]) -> None:
        self.pairs = _needed_pairs(tuple(kinds))
        # PyTorch aligns its memory to cache lines, which NumPy does not.
        self._memory = torch.empty(len(kinds) + 1, WIDTH + PADDING, dtype=torch.float32).numpy()

        # A minimum is written to the one spare row, and the row it replaces becomes the spare.
        # Following that backwards gives the rows to start in, so that rank k ends in row k.
        *self._start, self._spare = range(len(kinds) + 1)
        for low, _ in reversed(self.pairs):
            self._start[low], self._spare = self._spare, self._start[low]

    def sort(self, block: NDArray[np.float32]) -> NDArray[np.float32]:
        """The sorted block, valid until the next call."""
        memory = self._memory[:, : block.shape[1]]
        memory[self._start] = block
        rows, spare = [memory[row] for row in self._start], memory[self._spare]
        for low, high in self.pairs:
            np.minimum(rows[low], rows[high], out=spare)
            np.maximum(rows[low], rows[high], out=rows[high])
            rows[low], spare = spare, rows[low]
        return memory[:-1]


@cache
def _needed_pairs(kinds: tuple[Hashable, ...]) -> list[tuple[int, int]]:
    """The network without the comparisons that only order ranks of one kind among themselves."""
    needed: list[tuple[int, int]] = []
    read_later: set[int] = set()
    for low, high in reversed(list(_batcher(len(kinds)))):
        if kinds[low] != kinds[high] or read_later & {low, high}:
            needed.append((low, high))
            read_later |= {low, high}
    return needed[::-1]


def _batcher(n: int) -> Iterator[tuple[int, int]]:
    """The comparisons that merge sorted runs of 1, 2, 4, … rows, in order."""
    for level in range((n - 1).bit_length()):
        run = 2**level
        for gap in (run >> halvings for halvings in range(level + 1)):
            for start in range(gap % run, n - gap, 2 * gap):
                for low in range(start, min(start + gap, n - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap
