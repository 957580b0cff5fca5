"""The few operations whose fastest form differs between a CPU and an accelerator."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch import Tensor

Result = TypeVar("Result")

# Values per block, for work that makes temporary copies. On a CPU they stay in cache.
CPU_BLOCK = 2**19
GPU_BLOCK = 2**26
# Coordinates per block, for work that only reads: enough to stream from memory at full speed,
# and few enough that float32 sums over them stay accurate.
CPU_STREAM = 2**15
VALUES_PER_THREAD = 2**22  # on fewer, a thread costs more than it saves
# A matrix product first copies its factors, which for a few long rows is most of its work.
FEW_ROWS, LONG_ROW = 12, 2**13
# With AVX-512, OpenBLAS copies nothing for a product of up to 1,200 entries and 10⁶ terms in all.
UNPACKED_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")
TILE_ENTRIES, TILE_DEPTH, TILED_ROWS = 1200, 512, range(5, 101)


def empty_rows(n: int, d: int, device: torch.device | str = "cpu") -> Tensor:
    """An uninitialised `(n, d)` float32 tensor.

    On a CPU it comes from NumPy, which asks for huge pages: filling it is several times quicker.
    """
    if torch.device(device).type == "cpu":
        return torch.from_numpy(np.empty((n, d), np.float32))
    return torch.empty((n, d), dtype=torch.float32, device=device)


def spans(start: int, stop: int, width: int) -> list[slice]:
    width = max(1, width)
    return [slice(at, min(at + width, stop)) for at in range(start, stop, width)]


def in_threads(work: Callable[[slice], Result], spans: Sequence[slice], rows: int) -> list[Result]:
    """NumPy's `work` on each span of `rows` rows, on as many threads as PyTorch uses."""
    values = rows * sum(span.stop - span.start for span in spans)
    threads = min(torch.get_num_threads(), values // VALUES_PER_THREAD)
    with one_blas_thread():
        if threads <= 1:
            return [work(span) for span in spans]
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, spans))


@cache
def find_blas() -> ThreadpoolController:
    """The BLAS libraries in use. Finding them takes longer than a small round."""
    return ThreadpoolController().select(user_api="blas")


@cache
def multiplies_unpacked() -> bool:
    return any(each.get("architecture") in UNPACKED_KERNELS for each in find_blas().info())


def one_blas_thread() -> AbstractContextManager[object]:
    """Keep NumPy's BLAS to one thread.

    Its own threads share thin matrices out badly, and go on spinning afterwards, on the cores that
    PyTorch needs next.
    """
    return find_blas().limit(limits=1)


def gram(block: Tensor) -> Tensor:
    """`block @ block.T`. NumPy sees that the product is symmetric, and computes half of it."""
    if not block.is_cpu:
        return block @ block.T
    array = block.numpy()
    with np.errstate(over="ignore", invalid="ignore"):  # screening reports these, per client
        if len(array) in TILED_ROWS and array.shape[1] >= 4 * TILE_DEPTH and multiplies_unpacked():
            return torch.from_numpy(_gram_in_tiles(array))
        if len(array) > FEW_ROWS or array.shape[1] < LONG_ROW:
            return torch.from_numpy(array @ array.T)
        products = np.empty((len(array), len(array)), array.dtype)
        for row in range(len(array)):
            products[row, : row + 1] = products[: row + 1, row] = array[: row + 1] @ array[row]
        return torch.from_numpy(products)


def _gram_in_tiles(array: NDArray[Any]) -> NDArray[Any]:
    """The lower triangle as sums of small products, mirrored."""
    n, width = array.shape
    whole = width - width % TILE_DEPTH
    slabs = array[:, :whole].reshape(n, -1, TILE_DEPTH).swapaxes(0, 1)
    products = array[:, whole:] @ array[:, whole:].T
    for rows in spans(0, n, 4 * max(1, min(n // 8, TILE_ENTRIES // (4 * n)))):
        # One column more, or NumPy hands the first tile to the symmetric routine, which copies.
        columns = slice(rows.stop + 1)
        products[rows, columns] += (slabs[:, rows] @ slabs[:, columns].swapaxes(1, 2)).sum(0)
    return np.where(np.tri(n, dtype=bool), products, products.T)


def weighted_sum(weights: Tensor, rows: Tensor) -> Tensor:
    """`weights @ rows`. A CPU runs that on one thread, but a batch of them on several."""
    parts = min(torch.get_num_threads(), rows.numel() // VALUES_PER_THREAD)
    if not rows.is_cpu or parts <= 1:
        return weights @ rows
    total = rows.new_empty(rows.shape[1])
    even = len(total) - len(total) % parts
    batch = rows[:, :even].unflatten(1, (parts, -1)).transpose(0, 1)
    torch.bmm(weights.expand(parts, 1, -1), batch, out=total[:even].view(parts, 1, -1))
    total[even:] = weights @ rows[:, even:]
    return total


def unit(vectors: Tensor) -> Tensor:
    """At length 1 along the last axis. A zero vector stays zero."""
    return torch.nn.functional.normalize(vectors, dim=-1, eps=1e-30)


def squared_norms(block: Tensor) -> Tensor:
    return torch.linalg.vector_norm(block, dim=1).square_()


def kth_smallest(vector: Tensor, k: int) -> Tensor:
    """The `k`-th smallest value, counting from 1. `torch.kthvalue` is slow on every device."""
    if vector.is_cpu:
        return torch.as_tensor(np.partition(vector.numpy(), k - 1)[k - 1])
    return vector.sort().values[k - 1].clone()
