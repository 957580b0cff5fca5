"""Poisson sampling: each batch takes every row with the same chance, and may be empty."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from fedthorn.errors import require

Collate = Callable[[list[Any]], Any]


def poisson_batches(
    dataset: Dataset[Any],
    rate: float,
    steps: int,
    generator: torch.Generator,
    collate_fn: Collate | None = None,
) -> DataLoader[Any]:
    from opacus.utils.uniform_sampler import UniformWithReplacementSampler

    collate = collate_fn or default_collate

    @cache
    def examples() -> tuple[Any, Any]:
        return collate([dataset[0]]), collate([dataset[0], dataset[0]])

    sampler = UniformWithReplacementSampler(
        num_samples=len(dataset),  # type: ignore[arg-type]
        sample_rate=rate,
        generator=generator,
        steps=steps,
    )
    return DataLoader(
        dataset,
        batch_sampler=sampler,
        collate_fn=lambda rows: collate(rows) if len(rows) else _emptied(*examples()),
        generator=generator,
    )


def _emptied(one: Any, two: Any) -> Any:
    """A batch of no rows, from those of one row and of two: whatever grew is cut to nothing."""
    if isinstance(one, torch.Tensor | np.ndarray):
        sizes = zip(one.shape, two.shape, strict=True)
        return one[tuple(slice(None if a == b else 0) for a, b in sizes)]
    if isinstance(one, Mapping):
        return type(one)({name: _emptied(one[name], two[name]) for name in one})  # type: ignore[call-arg]
    if isinstance(one, list | tuple):
        parts = list(map(_emptied, one, two)) if len(one) == len(two) else []
        return getattr(one, "_make", type(one))(parts)
    if dataclasses.is_dataclass(one) and not isinstance(one, type):
        return dataclasses.replace(one, **_emptied(vars(one), vars(two)))
    require(
        one is None or isinstance(one, Number | str | bytes),
        f"DP-SGD drew an empty batch, and cannot make an empty {type(one).__name__}: have "
        "collate_fn return tensors, arrays or lists, alone or in tuples, dicts or dataclasses",
    )
    return one
