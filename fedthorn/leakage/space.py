"""The set of valid encoded rows, as tensors: what the attacks draw from, relax and round to."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedthorn.tables.columns import CategoricalColumn, NumericColumn
from fedthorn.tables.encoder import TableEncoder


@dataclass(frozen=True)
class Block:
    """A categorical column: its inputs, and each level's standardised code and share."""

    inputs: slice
    codes: Tensor
    shares: Tensor
    one_hot: bool


class RowSpace:
    """Bounds, codes and marginals of an encoder's inputs, all in standardised units.

    Rows have shape ``(..., width)``. Random draws come from a generator on the CPU, so that a
    seed means the same on every device.
    """

    def __init__(self, encoder: TableEncoder, device: torch.device, seed: int) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)
        self.width = encoder.width
        self.mean = torch.tensor(encoder.mean, device=device)
        self.std = torch.tensor(encoder.std, device=device)
        self.blocks: list[Block] = []
        low, high, grid = np.zeros((3, self.width))
        numeric, switches = np.zeros((2, self.width), dtype=bool)
        for column, part in zip(encoder.columns, encoder.slices, strict=True):
            if isinstance(column, NumericColumn):
                low[part], high[part], numeric[part] = column.low, column.high, True
                grid[part] = 0 if column.decimals is None else 10.0**-column.decimals
            else:
                low[part], high[part] = column.codes.min(axis=0), column.codes.max(axis=0)
                switches[part] = ((column.codes == low[part]) | (column.codes == high[part])).all()
                self.blocks.append(self._block(column, part))
        self.low = (torch.tensor(low, device=device) - self.mean) / self.std
        self.high = (torch.tensor(high, device=device) - self.mean) / self.std
        #: The gap between a number's possible values, or 0 if it has none.
        self.grid = torch.tensor(grid, device=device) / self.std
        self.numeric = torch.tensor(numeric, device=device)
        #: Inputs that take only their lowest or highest value: one-hot entries and bits.
        self.switches = torch.tensor(switches, device=device)
        #: A 0/1 matrix with a column for each one-hot block, marking its inputs.
        self.groups = self.membership([block for block in self.blocks if block.one_hot])

    def _block(self, column: CategoricalColumn, part: slice) -> Block:
        codes = torch.tensor(column.codes, device=self.device)
        return Block(
            inputs=part,
            codes=(codes - self.mean[part]) / self.std[part],
            shares=torch.tensor(column.shares, device=self.device),
            one_hot=np.array_equal(column.codes, np.eye(len(column.levels))),
        )

    def membership(self, blocks: list[Block]) -> Tensor:
        """Return a ``(width, len(blocks))`` matrix that marks each block's inputs."""
        matrix = torch.zeros(self.width, len(blocks), device=self.device)
        for index, block in enumerate(blocks):
            matrix[block.inputs, index] = 1
        return matrix

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator).to(self.device)

    def sample(self, rows: int, power: float = 1.0, allowed: Tensor | None = None) -> Tensor:
        """Draw rows with independent cells, levels in proportion to their share to ``power``.

        A one-hot input that is false in ``allowed`` is never set.
        """
        inputs = self.normal(rows, self.width).clamp(self.low.float(), self.high.float())
        for block in self.blocks:
            odds = block.shares**power
            if allowed is not None and block.one_hot:
                odds = odds * allowed[block.inputs]
            edges = odds.cumsum(0)
            levels = torch.searchsorted(
                edges[:-1], self.uniform(rows).double() * edges[-1], right=True
            )
            inputs[:, block.inputs] = block.codes[levels].float()
        return inputs

    def snap_categories(self, inputs: Tensor) -> Tensor:
        """Replace every category by its nearest code."""
        snapped = inputs.clone()
        for block in self.blocks:
            codes, weight = block.codes.to(inputs), self.std[block.inputs].square().to(inputs)
            closeness = 2 * inputs[..., block.inputs] @ (codes * weight).T - codes.square() @ weight
            snapped[..., block.inputs] = codes[closeness.argmax(-1)]
        return snapped

    def nearest_other_code(self, rows: Tensor) -> Tensor:
        """Return the shortest move that changes one of each valid row's categories."""
        nearest = torch.full_like(rows[:, 0], torch.inf)
        for block in self.blocks:
            codes = block.codes[block.shares > 0].to(rows)
            if len(codes) > 1:
                gaps = torch.cdist(rows[:, block.inputs], codes).topk(2, largest=False).values
                nearest = torch.minimum(nearest, gaps[:, 1])
        return nearest

    def snap_numbers(self, inputs: Tensor) -> Tensor:
        """Round every number to its column's decimals and range."""
        low, high, grid = self.low.to(inputs), self.high.to(inputs), self.grid.to(inputs)
        rounded = torch.where(grid > 0, low + ((inputs - low) / grid).round() * grid, inputs)
        return rounded.clamp(low, high)

    def snap(self, inputs: Tensor) -> Tensor:
        """Return the nearest valid rows."""
        return self.snap_numbers(self.snap_categories(inputs))
