"""The client's dropout masks, which the attacker does not know but can search for."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class UnknownDropout(nn.Module):
    """Stands in for ``nn.Dropout``: its mean, the identity, unless it is given masks to apply."""

    def __init__(self, keep: float) -> None:
        super().__init__()
        self.keep = keep
        #: Each unit's chance of having been kept, for each time that training ran this layer.
        self.masks: list[Tensor] = []
        self.shapes: list[torch.Size] = []
        self.uses: int | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        if self.uses is None:
            return inputs
        self.uses += 1
        if not self.masks:
            self.shapes.append(inputs.shape)
            return inputs
        return inputs * self.masks[self.uses - 1] / self.keep


def with_unknown_dropout(model: nn.Module) -> nn.Module:
    """Return a copy of ``model`` whose dropout draws no random masks."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        if isinstance(parent, nn.MultiheadAttention | nn.AlphaDropout | nn.Dropout1d):
            parent.eval()
        for name, child in parent.named_children():
            if isinstance(child, nn.Dropout) and child.training and 0 < child.p < 1:
                setattr(parent, name, UnknownDropout(1 - child.p))
    return model


def dropouts(model: nn.Module) -> list[UnknownDropout]:
    return [module for module in model.modules() if isinstance(module, UnknownDropout)]


@contextmanager
def masked(layers: list[UnknownDropout]) -> Iterator[None]:
    """Apply the layers' masks during one run of training. With none yet, note their shapes."""
    for layer in layers:
        layer.uses = 0
    try:
        yield
    finally:
        for layer in layers:
            layer.uses = None
