"""Variances that the layout cannot recognise, as in a Keras model's list of unnamed arrays."""

import re

import torch
from torch import Tensor

from fedthorn.aggregation.updates import Updates
from fedthorn.core.layout import Model

MAY_BE_VARIANCE = re.compile(r"^[a-z]*[_-]?\d+$|var", re.IGNORECASE)  # "3", "arr_3", "bn/var"
ROUNDING = torch.finfo(torch.float32).eps


def mend_variances(updates: Updates, moved: Model) -> dict[str, Tensor]:
    """Replacements for those arrays of `moved` that look like variances but have gone negative.

    Such an array is one-dimensional, and has no negative value in the global model or in the
    clients' median. Noise, momentum or one attacker in a mean can still push it below zero, after
    which the model computes NaN. Those values take the clients' median instead.
    """
    mended = {}
    for layer in updates.layout.layers:
        old, new = updates.model[layer.name], moved[layer.name]
        if old.ndim != 1 or old.is_complex() or not MAY_BE_VARIANCE.search(layer.name):
            continue
        if not ((new < 0).any() & (old >= 0).all() & (old > 0).any()):
            continue
        typical = old + torch.cat(
            [block.median(dim=0).values for _, block in updates.blocks(layer)]
        )
        if (typical >= -ROUNDING * old).all():
            mended[layer.name] = torch.where(new < 0, typical.clamp(min=0).to(new), new)
    return mended
