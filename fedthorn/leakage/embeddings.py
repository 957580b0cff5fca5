"""Lets the attacks run a model that looks its categories up in `nn.Embedding`s."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedthorn.errors import FedthornError, require
from fedthorn.tables.columns import CategoricalColumn
from fedthorn.tables.encoder import TableEncoder

PROBE_ROWS = 64
CONTRACT = (
    "a model with nn.Embedding gets one input for each column, a standardised number or a "
    "level's index from 0, and must look up each index as it is or plus a constant"
)


class Lookup(NamedTuple):
    """A category, and the rows of an embedding that stand for its levels."""

    column: int
    table: str
    rows: slice


def has_embeddings(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Embedding) for module in model.modules())


def level_counts(encoder: TableEncoder) -> tuple[int, ...]:
    """How many levels each column has, or 0 for a number."""
    return tuple(len(c.levels) if isinstance(c, CategoricalColumn) else 0 for c in encoder.columns)


def one_hot(encoder: TableEncoder) -> TableEncoder:
    """The same schema as `Embedded` takes it. An embedding is an encoding of its own."""
    return TableEncoder(
        [
            replace(column, encoding="one-hot") if isinstance(column, CategoricalColumn) else column
            for column in encoder.columns
        ]
    )


class Embedded(nn.Module):
    """`model` as a function of one-hot rows, with the same outputs and the same gradients.

    A lookup is the product of a one-hot row with the table. Written so, it can be differentiated
    with respect to the row, as the attacks need.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, encoder: TableEncoder) -> None:
        super().__init__()
        self.model, self.places, self.levels = model, encoder.slices, level_counts(encoder)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(encoder, name)).float(), False)
        self.lookups = self._find_lookups()

    def forward(self, rows: Tensor) -> Tensor:
        raw = rows * self.std + self.mean
        columns = [
            raw[:, place].argmax(1).to(rows) if levels else rows[:, place.start]
            for place, levels in zip(self.places, self.levels, strict=True)
        ]
        calls = iter(self.lookups)

        def look_up(indices: Tensor, table: Tensor) -> Tensor:
            found = [raw[:, self.places[each.column]] @ table[each.rows] for each in next(calls)]
            return torch.stack(found, dim=1).reshape(*indices.shape, -1)

        with _Lookups(look_up):
            return self.model(torch.stack(columns, dim=1))

    def tables(self, names: Sequence[str]) -> dict[int, tuple[int, slice]]:
        """For each category, its embedding's place among the weights `names`, and its rows."""
        lookups = (each for call in self.lookups for each in call if each.table in names)
        return {each.column: (names.index(each.table), each.rows) for each in lookups}

    def _find_lookups(self) -> list[list[Lookup]]:
        """Run the model on random levels, and see which column each index follows."""
        counts = torch.tensor(self.levels)
        draws = torch.rand(PROBE_ROWS, len(counts), generator=torch.Generator().manual_seed(0))
        probe = torch.where(counts > 0, (draws * counts).floor(), draws)
        names = {id(weight): name for name, weight in self.named_parameters()}
        calls = []

        def note(indices: Tensor, table: Tensor) -> Tensor:
            call = []
            for index in indices.reshape(PROBE_ROWS, -1).T.cpu():
                offsets = index[:, None] - probe
                (matches,) = ((offsets == offsets[0]).all(0) & (counts > 0)).nonzero(as_tuple=True)
                require(len(matches), f"cannot follow the model's embeddings: {CONTRACT}")
                column, start = int(matches[0]), int(offsets[0, matches[0]])
                stop = start + self.levels[column]
                require(
                    start >= 0 and stop <= len(table),
                    f"an embedding has {len(table)} rows, and column {column + 1} needs {stop}: "
                    "size it from the argument `levels`, which lists each column's levels",
                )
                call.append(Lookup(column, names.get(id(table), ""), slice(start, stop)))
            calls.append(call)
            return table[indices]

        training = self.model.training
        try:
            with torch.no_grad(), _Lookups(note):
                self.model.eval()(probe.to(next(self.model.parameters())))
        except (RuntimeError, IndexError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise FedthornError(f"the model does not run ({cause}): {CONTRACT}") from error
        self.model.train(training)
        return calls


class _Lookups(TorchFunctionMode):
    def __init__(self, look_up: Any) -> None:
        super().__init__()
        self.look_up = look_up

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding:
            return self.look_up(*args[:2])
        return func(*args, **(kwargs or {}))
