"""Order statistics over clients, for every coordinate."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.aggregation.kernels import linear, sorting_network
from fedthorn.aggregation.updates import Updates

FEW_ROWS = 32  # up to here a sorting network is quicker than a sort
SORT_BLOCK = 2**17  # values; a block and its transpose fit in one core's cache
SORTS_PER_FETCH = 16


def trimmed_mean(updates: Updates, trim: int, rows: Sequence[int] | None = None) -> Tensor:
    """Per coordinate, the mean without the `trim` largest and the `trim` smallest values."""
    n = len(updates if rows is None else rows)
    weights = torch.zeros(n)
    weights[trim : n - trim] = 1 / (n - 2 * trim)
    return weigh_by_rank(updates, weights, rows)


def median(updates: Updates, rows: Sequence[int] | None = None) -> Tensor:
    """Per coordinate, the middle value or the mean of the middle two."""
    return trimmed_mean(updates, (len(updates if rows is None else rows) - 1) // 2, rows)


def weigh_by_rank(
    updates: Updates,
    weights: Tensor,
    rows: Sequence[int] | None = None,
    edit: Callable[[Any], None] | None = None,
) -> Tensor:
    """Per coordinate, Σ weights[k]·(its k-th smallest value), over `rows` or over all clients.

    `edit` may first change each block of sorted values, which has a row per coordinate. That is
    a NumPy array on a CPU, where NumPy sorts eight times as fast, and a tensor elsewhere.
    """
    n, chosen = len(weights), slice(None) if rows is None else list(rows)
    result = torch.empty(updates.layout.size, dtype=torch.float32, device=updates.device)
    weights = weights.to(result)
    if not result.is_cpu:
        for span, block in updates.blocks():
            ordered = block[chosen].T.contiguous().sort().values
            if edit:
                edit(ordered)
            result[span] = ordered @ weights
        return result

    result_array, weight_array = result.numpy(), weights.numpy()
    # Ranks of equal weight need no order among themselves, unless `edit` tells them apart.
    sorter = (
        sorting_network.SortingNetwork(range(n) if edit else weights.tolist())
        if n <= FEW_ROWS
        else None
    )

    def weigh(span: slice) -> None:
        # Streamed updates cost a call per client to fetch, so more is fetched than is sorted.
        block, out = updates.numpy_columns(span)[chosen], result_array[span]
        for part in linear.spans(0, len(out), len(out) if sorter else SORT_BLOCK // n):
            ordered = sorter.sort(block).T if sorter else _sorted_columns(block[:, part])
            if edit:
                edit(ordered)
            np.matmul(ordered, weight_array, out=out[part])

    if sorter:
        # Its steps are too short for threads, which would queue for the interpreter.
        with linear.one_blas_thread():
            for span in linear.spans(0, len(result), sorting_network.WIDTH):
                weigh(span)
    else:
        linear.in_threads(
            weigh, linear.spans(0, len(result), SORTS_PER_FETCH * (SORT_BLOCK // n)), n
        )
    return result


def _sorted_columns(block: NDArray[np.float32]) -> NDArray[np.float32]:
    columns = block.T.copy()
    columns.sort()
    return columns
