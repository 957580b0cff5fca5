"""torchvision's image classifiers, untrained, and fitted to a task's images and classes."""

from collections import OrderedDict

import torchvision.models
from torch import Tensor, nn

from fedthorn.catalog.registry import suggest
from fedthorn.errors import require

SMALLEST_SIDE = 32
"""Most of them halve an image five times."""
FIXED_SIDE = ("vit_", "maxvit_")
WITH_SIDE_OUTPUTS = ("googlenet", "inception_v3")


def names() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))


def classifier(shape: tuple[int, ...], classes: int, name: str, size: int = 0) -> nn.Module:
    """Any of torchvision's classifiers, on images resized to `size`, or as little as it allows."""
    name = name.lower().replace("-", "_")
    require(name in names(), f"torchvision has no classifier {name!r}; {suggest(name, names())}")
    require(
        len(shape) == 3 and shape[0] in (1, 3),
        f"{name} takes grey or colour images, channels first, not inputs of shape {shape}",
    )
    least = min(each.meta["min_size"][0] for each in torchvision.models.get_model_weights(name))
    if name.startswith(FIXED_SIDE):
        require(size in (0, least), f"{name} takes only size={least}")
        size = least
    least = max(least, SMALLEST_SIDE)
    require(not size or size >= least, f"{name}'s size must be at least {least}, not {size}")
    sides = tuple(size or max(side, least) for side in shape[1:])
    options = {"aux_logits": False, "init_weights": True} if name in WITH_SIDE_OUTPUTS else {}
    layers = OrderedDict(
        resize=nn.Identity() if sides == shape[1:] else nn.Upsample(sides, mode="bilinear"),
        colour=ThreeChannels(),
        network=torchvision.models.get_model(name, num_classes=classes, **options),
    )
    return nn.Sequential(layers)


class ThreeChannels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.expand(-1, 3, -1, -1)
