"""One round's updates, with the statistics that several rules share."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.aggregation.kernels import linear
from fedthorn.aggregation.kernels.linear import squared_norms
from fedthorn.core.layout import Layer, Layout, Model
from fedthorn.core.memory import require_memory

Array = TypeVar("Array", Tensor, NDArray[np.float32])

SMALL_TABLES = 2**26
"""Bytes of `(n, n)` tables that any machine has room for."""


class Updates:
    """`n` clients' updates (weights minus the global weights) as an `(n, d)` float32 tensor.

    Vectors of length `d` stay on the updates' device. Whatever is per client (counts, norms,
    Gram matrices) is float64 on the CPU, and is computed at most once.

    Clipping and mixing are linear, so `scaled` and `mixed` only note a small matrix and share
    the rows. A rule that sticks to `gram`, `dot`, `combine` and `blocks` never copies them.
    """

    def __init__(
        self,
        values: Tensor,
        model: Model | None = None,
        *,
        clients: Sequence[int] | None = None,
        counts: Sequence[float] | Tensor | None = None,
        vouched: Sequence[bool] | Tensor | None = None,
        buffers: Model | None = None,
        round: int = 1,
    ) -> None:
        n, d = values.shape
        self.model = {"weights": values.new_zeros(d)} if model is None else model
        self.layout = Layout.of(self.model)
        self.clients = tuple(range(n) if clients is None else clients)
        self.counts = torch.as_tensor([1] * n if counts is None else counts, dtype=torch.float64)
        self.vouched = torch.as_tensor(
            [False] * n if vouched is None else vouched, dtype=torch.bool
        )
        """Whether each count is the operator's, and not the client's own claim."""
        self.buffers = buffers or {}
        """Each of the model's buffers as the clients sent it, stacked along a first axis."""
        self.round = round
        self.senders = self.clients
        """The clients that sent the rows. Unlike `clients`, mixing never changes it."""
        self.makeup: Tensor | None = None
        """After mixing, each sender's share in each update. Clipping does not count."""
        self._rows = values.detach()
        self._row_grams: dict[Layer, Tensor] = {}
        self._row_squares: dict[Layer, Tensor] = {}
        self._mix: Tensor | None = None  # a factor per row, or a matrix over the rows

    def __len__(self) -> int:
        return len(self.clients)

    @property
    def device(self) -> torch.device:
        return self._rows.device

    @property
    def values(self) -> Tensor:
        """The `(n, d)` tensor, to read. After `scaled` or `mixed` each access makes a copy."""
        return self.columns(slice(None))

    @cached_property
    def global_weights(self) -> Tensor:
        return self.layout.flatten(self.model).to(self.device)

    def columns(self, index: slice | Tensor) -> Tensor:
        """Some coordinates of every update."""
        columns = self._rows[:, index]
        return columns if self._mix is None else _apply(self._mix.to(columns), columns)

    def numpy_columns(self, span: slice) -> NDArray[np.float32]:
        """`columns` for a worker thread, in which PyTorch would start threads of its own."""
        columns = self._rows.numpy()[:, span]
        if self._mix is None:
            return columns
        return _apply(self._mix.numpy().astype(np.float32), columns)

    def row(self, row: int) -> Tensor:
        """One update, to read."""
        if self._mix is None:
            return self._rows[row]
        if self._mix.ndim == 1:
            return self._rows[row] * self._mix[row].item()
        return self._mix[row].to(self._rows) @ self._rows

    def part(self, row: int, layer: Layer) -> Tensor:
        """One layer of one update, in the layer's shape, to read."""
        if self._mix is not None and self._mix.ndim == 2:
            return self.columns(layer.span)[row].view(layer.shape)
        part = self._rows[row : row + 1, layer.span][0].view(layer.shape)
        return part if self._mix is None else part * self._mix[row].item()

    def spans(self, layer: Layer | None = None, *, copying: bool = True) -> list[slice]:
        """The coordinates of one layer, or of all, in blocks: wider if they are only read."""
        start, stop = (0, self.layout.size) if layer is None else (layer.start, layer.stop)
        if self._rows.is_cpu and not copying:
            return linear.spans(start, stop, linear.CPU_STREAM)
        block = linear.CPU_BLOCK if self._rows.is_cpu else linear.GPU_BLOCK
        return linear.spans(start, stop, block // max(len(self._rows), 1))

    def total(self, part: Callable[[slice], Tensor], layer: Layer | None = None) -> Tensor:
        """Σ part(span) over `spans`, in float64. It stays on the device, so no one waits for it."""
        return _total(map(part, self.spans(layer)))

    def blocks(self, layer: Layer | None = None) -> Iterator[tuple[slice, Tensor]]:
        """The coordinates of one layer, or of all, a cache-sized block at a time."""
        for span in self.spans(layer):
            yield span, self.columns(span)

    def combine(self, weights: Tensor) -> Tensor:
        """Σ weights[i]·u_i."""
        weights = weights.double()
        if self._mix is not None:
            weights = weights @ self.mix
        return linear.weighted_sum(weights.to(self._rows), self._rows)

    def mean(self) -> Tensor:
        return self.combine(torch.full((len(self),), 1 / len(self), dtype=torch.float64))

    def dot(self, vector: Tensor, layer: Layer | None = None) -> Tensor:
        """Each update's inner product with a vector of length `d`, on one layer or on all."""
        parts = (self._rows[:, span] @ vector[span] for span in self.spans(layer, copying=False))
        return self._mixed(_total(parts).cpu())

    def gram(self, layer: Layer | None = None) -> Tensor:
        """The `(n, n)` inner products between updates, on one layer or on all."""
        return self._mixed(self._mixed(self._grams(self._layers(layer)).sum(0)).T)

    def layer_grams(self) -> Tensor:
        """Every layer's Gram matrix, as `(layers, n, n)`. After it, norms cost nothing."""
        return self._mixed(self._mixed(self._grams(self.layout.layers)).mT)

    def norms(self, layer: Layer | None = None) -> Tensor:
        if self.makeup is not None:
            return self.gram(layer).diagonal().clamp(min=0).sqrt()
        return self._mixed(self._squares(self._layers(layer)).sum(0).sqrt()).abs()

    def cosines(self, layer: Layer | None = None) -> Tensor:
        """The `(n, n)` cosines between updates. The cosine with a zero update is 0."""
        gram = self.gram(layer)
        norms = gram.diagonal().clamp(min=0).sqrt()
        return cosine(gram, torch.outer(norms, norms))

    def cosines_with(self, vector: Tensor, layer: Layer | None = None) -> Tensor:
        """Each update's cosine with a vector of length `d`, on one layer or on all."""
        part = vector if layer is None else vector[layer.span]
        norm = torch.linalg.vector_norm(part, dtype=torch.float64).item()
        return cosine(self.dot(vector, layer), self.norms(layer) * norm)

    def squared_distances(self) -> Tensor:
        gram = self.gram()
        squares = gram.diagonal()
        return (squares[:, None] + squares - 2 * gram).clamp(min=0)

    @property
    def mix(self) -> Tensor:
        """The matrix that makes these updates out of the ones the clients sent."""
        mix = torch.ones(len(self), dtype=torch.float64) if self._mix is None else self._mix
        return mix.diag() if mix.ndim == 1 else mix

    def scaled(self, factors: Tensor) -> Self:
        """The updates `factors[i]·u_i`."""
        scaled = copy.copy(self)
        scaled._mix = factors.double() if self._mix is None else _apply(factors, self._mix)
        return scaled

    def clipped(self, limit: float | Tensor) -> Self:
        """Each update shortened to a norm of at most `limit`."""
        norms = self.norms()
        return self.scaled(torch.where(norms > limit, limit / norms, 1.0))

    def mixed(self, matrix: Tensor) -> Self:
        """The updates `matrix @ values`. With fewer rows than clients, they lose their ids."""
        mixed = copy.copy(self)
        mixed._mix = matrix.double() @ self.mix
        mixed.makeup = matrix.double() if self.makeup is None else matrix.double() @ self.makeup
        mixed.counts = matrix.double() @ self.counts
        if len(matrix) != len(self):
            mixed.clients = tuple(range(len(matrix)))
            mixed.vouched = torch.zeros(len(matrix), dtype=torch.bool)
        return mixed

    def select(self, rows: Sequence[int], values: Tensor | None = None) -> "Updates":
        """A copy of some clients' updates, or the same clients with other `values`."""
        rows = list(rows)
        if values is None:
            values = linear.empty_rows(len(rows), self.layout.size, self.device).to(self._rows)
            for span, block in self.blocks():
                values[:, span] = block[rows]
        return Updates(
            values,
            self.model,
            clients=[self.clients[row] for row in rows],
            counts=self.counts[rows],
            vouched=self.vouched[rows],
            buffers={name: stack[rows] for name, stack in self.buffers.items()},
            round=self.round,
        )

    def _layers(self, layer: Layer | None) -> Sequence[Layer]:
        return self.layout.layers if layer is None else (layer,)

    def _grams(self, layers: Sequence[Layer]) -> Tensor:
        """These layers' Gram matrices of the rows as sent, in one transfer from the device."""
        if missing := [layer for layer in layers if layer not in self._row_grams]:
            n = len(self._rows)
            # They are kept, their reader gets a copy, and distances take three tables more.
            needed = (len(missing) + len(layers) + 3) * n * n * torch.float64.itemsize
            if needed > SMALL_TABLES:
                what = f"comparing every pair of {n:,} clients"
                require_memory(needed, what, "take fewer a round, or use a rule such as median")
            grams = torch.zeros(len(missing), n, n, dtype=torch.float64, device=self.device)
            spans = [self.spans(layer, copying=False) for layer in missing]
            parts = self._gram_parts(list(chain.from_iterable(spans)))
            for gram, own in zip(grams, spans, strict=True):
                for part in islice(parts, len(own)):
                    gram += part
            for layer, gram in zip(missing, grams.cpu(), strict=True):
                self._row_grams[layer] = gram
                self._row_squares.setdefault(layer, gram.diagonal())
        return torch.stack([self._row_grams[layer] for layer in layers])

    def _gram_parts(self, spans: Sequence[slice]) -> Iterator[Tensor]:
        """Each span's Gram matrix, made in waves so that few are held at once."""

        def part(span: slice) -> Tensor:
            return linear.gram(self._rows[:, span])

        n = len(self._rows)
        width = max(torch.get_num_threads(), SMALL_TABLES // (4 * n * n or 1))
        for wave in linear.spans(0, len(spans), width):
            some = spans[wave]
            yield from linear.in_threads(part, some, n) if self._rows.is_cpu else map(part, some)

    def _squares(self, layers: Sequence[Layer]) -> Tensor:
        if missing := [layer for layer in layers if layer not in self._row_squares]:
            squares = [
                _total(
                    squared_norms(self._rows[:, span]) for span in self.spans(layer, copying=False)
                )
                for layer in missing
            ]
            self._row_squares.update(zip(missing, torch.stack(squares).cpu(), strict=True))
        return torch.stack([self._row_squares[layer] for layer in layers])

    def _mixed(self, per_row: Tensor) -> Tensor:
        return per_row if self._mix is None else _apply(self._mix, per_row)


def cosine(products: Tensor, norm_products: Tensor) -> Tensor:
    return torch.where(norm_products > 0, products / norm_products, 0.0).clamp(-1, 1)


def _total(parts: Iterator[Tensor]) -> Tensor:
    total = next(parts).to(torch.float64, copy=True)
    for part in parts:
        total += part
    return total


def _apply(mix: Array, rows: Array) -> Array:
    if mix.ndim == 2:
        return mix @ rows
    return mix * rows if rows.ndim == 1 else mix[:, None] * rows
