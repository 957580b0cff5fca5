"""A client's protection, applied to real weights just as the audit simulates it."""

import math

import torch
from torch import Tensor

from fedthorn.core.entropy import secret_generator
from fedthorn.core.layout import VARIANCE_NAMES, Layout, Model
from fedthorn.errors import require
from fedthorn.settings.privacy import SitePrivacy
from fedthorn.training.privacy.distortions import distort


def protect(trained: Model, received: Model | None, privacy: SitePrivacy) -> dict[str, Tensor]:
    """Return `received + distort(trained - received)`, in the trained arrays' types.

    Normalisation statistics are averages of the rows, so they are distorted too, but apart from
    the weights, which they would crowd out of the top k. A complex number counts as two real ones.
    Integer counters pass unchanged. With nothing `received`, `trained` is itself the update.
    """
    starts, changes = {}, {}
    for name, array in trained.items():
        if (array.is_floating_point() or array.is_complex()) and array.numel():
            wide = array.to(torch.promote_types(array.dtype, torch.float32))
            starts[name] = _real(received[name].to(wide) if received else torch.zeros_like(wide))
            changes[name] = _real(wide) - starts[name]
    generator = secret_generator(privacy.seed, changes.values())
    buffers = Layout.of(changes).buffers
    sent = dict(trained)
    for statistics in (False, True):
        names = [name for name in changes if (name in buffers) == statistics]
        if not names:
            continue
        parts = distort(
            _bounded([changes[name] for name in names], privacy.max_norm), privacy, generator
        )
        for name, change in zip(names, parts, strict=True):
            moved = starts[name] + change
            moved = torch.view_as_complex(moved) if trained[name].is_complex() else moved
            moved = moved.abs() if name.endswith(VARIANCE_NAMES) else moved
            sent[name] = moved.to(trained[name].dtype)
    return sent


def _real(array: Tensor) -> Tensor:
    return torch.view_as_real(array) if array.is_complex() else array


def _bounded(parts: list[Tensor], max_norm: float | None) -> list[Tensor]:
    norm = math.hypot(*(float(part.double().norm()) for part in parts))
    # Noise cannot hide which entries overflowed, and the server chooses the weights.
    require(math.isfinite(norm), "the update is not finite, so it was not sent")
    return [part * (max_norm / norm) for part in parts] if max_norm and norm > max_norm else parts
