"""Updates that are never all in memory: each block is taken from the clients' own arrays."""

import copy
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedthorn.aggregation.kernels import linear
from fedthorn.aggregation.updates import Updates
from fedthorn.core.layout import Layer, Layout, Model

Arrays = Mapping[str, NDArray[Any]]
"""A model's arrays by name, in NumPy, whose calls cost a tenth of PyTorch's."""

MOST_HELD = 2**25
"""Up to this many values (128 MiB), a round's updates are subtracted once and held."""
LONGEST_HELD = 2**21
"""Longer updates stream in blocks so wide that a pass costs less than fresh memory does."""
BLOCK = 2**21
"""Values per block, so that it stays in the last cache between being made and being used."""
NARROWEST, WIDEST = 2048, 2**17
"""Coordinates per block: enough to pay for a call per client, few enough for float32 sums."""


class Differences:
    """The `(n, d)` matrix of `trained[i] − model`, made piece by piece as `[:, index]` is read."""

    is_cpu = True
    device = torch.device("cpu")

    def __init__(self, trained: Sequence[Arrays], model: Model) -> None:
        layout = Layout.of(model)
        self.trained = trained
        self.shape = (len(trained), layout.size)
        self._layers = layout.layers
        self._stops = [layer.stop for layer in layout.layers]
        self._model = {layer.name: _flat(model[layer.name].numpy()) for layer in layout.layers}

    def __len__(self) -> int:
        return len(self.trained)

    def __getitem__(self, index: tuple[slice, slice | Tensor]) -> Tensor:
        rows, columns = index
        return torch.from_numpy(self.of(range(len(self))[rows]).block(columns))

    def detach(self) -> Self:
        return self

    def of(self, rows: Sequence[int]) -> Self:
        """Some clients' rows."""
        some = copy.copy(self)
        some.trained = [self.trained[row] for row in rows]
        some.shape = (len(rows), self.shape[1])
        return some

    def block(self, columns: slice | Tensor) -> NDArray[np.float32]:
        """Some coordinates of every row: a span of them, or any by number."""
        if isinstance(columns, Tensor):
            return self._scattered(columns.numpy())
        start, stop, _ = columns.indices(self.shape[1])
        block = np.empty((len(self), max(0, stop - start)), np.float32)
        for layer in self._layers[bisect_right(self._stops, start) :]:
            if layer.start >= stop:
                break
            low, high = max(start, layer.start), min(stop, layer.stop)
            within = slice(low - layer.start, high - layer.start)
            self._subtract(layer, within, block[:, low - start : high - start])
        return block

    def _scattered(self, columns: NDArray[np.int64]) -> NDArray[np.float32]:
        block = np.empty((len(self), len(columns)), np.float32)
        homes = np.searchsorted(self._stops, columns, side="right")
        for home in np.unique(homes):
            layer, chosen = self._layers[home], np.flatnonzero(homes == home)
            part = np.empty((len(self), len(chosen)), np.float32)
            self._subtract(layer, columns[chosen] - layer.start, part)
            block[:, chosen] = part
        return block

    def _subtract(
        self, layer: Layer, within: slice | NDArray[np.int64], out: NDArray[np.float32]
    ) -> None:
        """As in `Layout.subtract`, the difference is taken before narrowing to float32."""
        old = self._model[layer.name][within]
        old = old.astype(np.promote_types(old.dtype, np.float32), copy=False)
        with np.errstate(over="ignore", invalid="ignore"):  # screening reports these, per client
            for arrays, row in zip(self.trained, out, strict=True):
                np.subtract(_flat(arrays[layer.name])[within], old, row)


class StreamedUpdates(Updates):
    """`Updates` over `Differences`. Each pass over them subtracts anew, and keeps nothing."""

    _rows: Differences  # type: ignore[assignment]

    def spans(self, layer: Layer | None = None, *, copying: bool = True) -> list[slice]:
        start, stop = (0, self.layout.size) if layer is None else (layer.start, layer.stop)
        width = min(BLOCK // max(len(self._rows), 1), WIDEST)
        return linear.spans(start, stop, max(width, NARROWEST))

    def numpy_columns(self, span: slice) -> NDArray[np.float32]:
        block = self._rows.block(span)
        if self._mix is None:
            return block
        mix = self._mix.numpy().astype(np.float32)
        return mix @ block if mix.ndim == 2 else mix[:, None] * block

    def row(self, row: int) -> Tensor:
        return self.combine(torch.arange(len(self)) == row)

    def combine(self, weights: Tensor) -> Tensor:
        weights = weights.double()
        if self._mix is not None:
            weights = weights @ self._mix if self._mix.ndim == 2 else weights * self._mix
        used = weights.nonzero().flatten()
        rows, shares = self._rows.of(used.tolist()), weights[used].float().numpy()
        total = linear.empty_rows(1, self.layout.size)[0]
        out = total.numpy()

        def add_up(span: slice) -> None:
            out[span] = shares @ rows.block(span)

        linear.in_threads(add_up, self.spans(), len(rows))
        return total

    def select(self, rows: Sequence[int], values: Tensor | None = None) -> Updates:
        """Some clients' updates, still streamed unless they were mixed or are given `values`."""
        if values is not None or self._mix is not None:
            return super().select(rows, self.values[list(rows)] if values is None else values)
        chosen = copy.copy(self)
        vars(chosen).update(vars(super().select(rows, self._rows.of(rows))))  # type: ignore[arg-type]
        return chosen


def subtracted(
    trained: Mapping[int, Arrays], model: Model, *, hold: bool = False, **facts: Any
) -> Updates:
    """The updates of clients who `trained` a model: held if `hold` or if small, else streamed.

    Args:
        facts: the counts, round and so on, as `Updates` takes them.
    """
    rows = Differences(list(trained.values()), model)
    buffers = {}
    for name in Layout.of(model).buffers:
        like = model[name].numpy()
        stack = np.empty((len(rows), *like.shape), like.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            for row, arrays in enumerate(rows.trained):
                stack[row] = arrays[name]
        buffers[name] = torch.from_numpy(stack)
    facts |= {"clients": list(trained), "buffers": buffers}
    n, d = rows.shape
    if hold or (n * d <= MOST_HELD and d <= LONGEST_HELD):
        return Updates(rows[:, :], model, **facts)
    return StreamedUpdates(rows, model, **facts)  # type: ignore[arg-type]


def _flat(array: NDArray[Any]) -> NDArray[Any]:
    """An array's values in the flat vector's order, with complex ones as pairs of reals."""
    flat = array.ravel()
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
