"""A backdoor that goes under the trigger test, which reads one layer."""

from dataclasses import replace

import torch
from torch import Tensor

from fedthorn.aggregation.trigger_test.dense import dense_layers
from fedthorn.attacks.backdoor.badnets import Backdoor
from fedthorn.attacks.base import Scene
from fedthorn.errors import require
from fedthorn.training.job import Job


class Burrow(Backdoor):
    """`badnets`, trained into the layers after the first dense one. The rest are sent honestly."""

    def alter(self, job: Job, scene: Scene) -> Job:
        return replace(super().alter(job, scene), frozen=_watched(scene))

    def finish(self, update: Tensor, job: Job, scene: Scene) -> Tensor:
        return scene.train(job).where(_watched(scene), update)


def _watched(scene: Scene) -> Tensor:
    """A mask of the coordinates up to the end of the first dense layer."""
    layout = scene.trainer.layout
    layers = dense_layers(layout)
    require(len(layers) > 1, "burrow needs two dense layers: use badnets")
    return torch.arange(layout.size, device=scene.trainer.device) < layers[0].bias.stop
