"""The checks on values that every update passes before any rule sees it."""

import torch
from torch import Tensor

from fedthorn.aggregation.streamed import StreamedUpdates
from fedthorn.aggregation.updates import Updates
from fedthorn.core.layout import VARIANCE_NAMES, Model, as_real

NOT_FINITE = "its values are NaN, infinite, or overflow when squared"
LARGEST_NORM = torch.finfo(torch.float32).max ** 0.5 / 4  # distances must not overflow either
LARGEST_COUNT = 2**53


def count_fault(count: object) -> str:
    """What is wrong with a claimed sample count, or "" if nothing is."""
    if isinstance(count, int | float) and 0 < count <= LARGEST_COUNT:
        return ""
    return "its sample count is not a positive number of a possible size"


def screen(updates: Updates) -> tuple[Updates, dict[int, str]]:
    """The sound updates, and why each other client was dropped.

    Sound rows are moved up within `updates.values`, so that one bad reply costs no second copy.
    """
    # A NaN fails every comparison, so each test asks for what is sound.
    tests = [(updates.norms() <= LARGEST_NORM, NOT_FINITE), *_test_buffers(updates.buffers)]
    faults = [count_fault(count) for count in updates.counts.tolist()]
    for sound, fault in tests:
        faults = [
            old or ("" if ok else fault) for old, ok in zip(faults, sound.tolist(), strict=True)
        ]
    if not any(faults):
        return updates, {}

    kept = [row for row, fault in enumerate(faults) if not fault]
    dropped = {updates.clients[row]: fault for row, fault in enumerate(faults) if fault}
    if isinstance(updates, StreamedUpdates):
        return updates.select(kept), dropped
    values = updates.values
    for target, row in enumerate(kept):
        if target != row:
            values[target] = values[row]
    return updates.select(kept, values[: len(kept)]), dropped


def _test_buffers(buffers: Model) -> list[tuple[Tensor, str]]:
    """For each test, which clients pass it and what is wrong with the others."""
    passed, faults = [], []
    for name, stack in buffers.items():
        sent = as_real(stack)
        if not sent.is_floating_point():
            continue
        flat = sent.reshape(len(sent), sent[0].numel()).float()
        passed.append((flat.abs() <= LARGEST_NORM).all(1))
        faults.append(NOT_FINITE)
        if name.endswith(VARIANCE_NAMES):
            passed.append((flat >= 0).all(1))
            faults.append(f"its variance {name} is negative")
    return list(zip(torch.stack(passed).cpu(), faults, strict=True)) if passed else []
